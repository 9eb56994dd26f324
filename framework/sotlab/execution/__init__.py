"""Scheduling trackers on worker processes, and what those processes run."""
