"""Colour histogram binning."""

import numpy as np

from sotlab.boxes import Image, IntArray


def get_colour_bins(pixels: Image, levels: int) -> IntArray:
    """Return the joint histogram bin of each of the 8-bit BGR `pixels`, with `levels` bins per channel."""
    bins = (pixels.astype(np.uint16) * levels >> 8).astype(np.intp)
    return (bins[..., 0] * levels + bins[..., 1]) * levels + bins[..., 2]
