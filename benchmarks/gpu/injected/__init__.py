"""Modules that run in a checkout's environment, so they use Python 3.8's syntax and do not import sotlab."""
