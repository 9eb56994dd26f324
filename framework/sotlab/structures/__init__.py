"""Regions, runs, steps and the tracker interface, shared by all processes. Python 3.8 syntax."""
