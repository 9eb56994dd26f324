"""Hydra configuration: one group per kind of component, one file per choice."""
