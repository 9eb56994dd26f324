"""Scoring runs into scoreboards, and ranking, saving and joining those."""
