"""Errors, files, names, parsing and validation. Python 3.8 syntax, for trackers' own interpreters."""
