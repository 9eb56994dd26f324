"""Overlap and rasterisation of regions, and box format conversion."""
