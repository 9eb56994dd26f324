"""Evaluation protocols: how a tracker is initialised on a sequence, and what happens when it fails.

Stored runs record each protocol's module and class name, so renaming one invalidates them.
"""
