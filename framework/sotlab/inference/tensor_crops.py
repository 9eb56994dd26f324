"""The crops of `crops` for frames of any sizes in one flat tensor, with a fixed number of operators."""

from typing import NamedTuple

import torch
from torch import Tensor

from sotlab.inference.crops import MIN_ANTIALIAS_STEP

WEIGHT_SCALE = 2048  # OpenCV resizes 8-bit images in fixed point, with 11 fractional bits


class PackedFrames(NamedTuple):
    """Frame i has the width and height `sizes[i]`, and starts at row `offsets[i]` of `pixels` (N, 3)."""

    pixels: Tensor
    offsets: Tensor
    sizes: Tensor


def crop_frames(
    frames: PackedFrames, boxes: Tensor, size: int, fill: Tensor | None, antialias: bool
) -> Tensor:
    """Return `crop_image` of each frame, for `boxes` (B, 4) and `fill` (B, 3).

    The result is identical to OpenCV's, except that `antialias` averages 2 by 2 samples instead of areas.
    """
    origins, extents = boxes[:, :2].long(), boxes[:, 2:].long()
    steps = boxes[:, 2:, None].trunc() / size
    positions = _compute_positions(steps, size)
    if not antialias:
        return _sample_frames(frames, origins, extents, positions, fill).to(torch.uint8)
    shifts = steps / 4 * (steps.amin(1, keepdim=True) > MIN_ANTIALIAS_STEP)
    antidiagonal = torch.stack([shifts[:, 0], -shifts[:, 1]], dim=1)
    offsets = (shifts, -shifts, antidiagonal, -antidiagonal)
    samples = (_sample_frames(frames, origins, extents, positions + offset, fill) for offset in offsets)
    return (sum(samples, next(samples) + 2) >> 2).to(torch.uint8)


def warp_frames(frames: PackedFrames, boxes: Tensor, size: int) -> Tensor:
    """Return `warp_image` of each frame for `boxes` (B, 4), to within one grey level."""
    positions = boxes[:, :2, None] + _compute_positions(boxes[:, 2:, None] / (2 * size), 2 * size)
    samples = _sample_frames(frames, torch.zeros_like(frames.sizes), frames.sizes, positions, None)
    return (samples.reshape(-1, size, 2, size, 2, 3).sum((2, 4), dtype=torch.int32) + 2 >> 2).to(torch.uint8)


def _compute_positions(steps: Tensor, size: int) -> Tensor:
    """Return the x and y coordinates (B, 2, `size`) of samples that are `steps` (B, 2, 1) pixels apart."""
    return (torch.arange(size, dtype=steps.dtype, device=steps.device) + 0.5) * steps - 0.5


def _sample_frames(
    frames: PackedFrames, origins: Tensor, extents: Tensor, positions: Tensor, fill: Tensor | None
) -> Tensor:
    """Return bilinear samples (B, S, S, 3) at `positions` in the rectangles at `origins` with `extents`."""
    positions = positions.float()
    lower = positions.floor()
    fractions = positions - lower
    # The axes are the row of the batch, x or y, the lower or upper neighbour, and the position.
    weights = (torch.stack([1 - fractions, fractions], dim=2) * WEIGHT_SCALE).round().int()
    neighbours = torch.stack([lower, lower + 1], dim=2).long()
    neighbours = origins[..., None, None] + _clip_indices(neighbours, extents)
    clipped = _clip_indices(neighbours, frames.sizes)  # also for NaN, so no row can read out of bounds
    row_starts = frames.offsets[:, None, None] + clipped[:, 1] * frames.sizes[:, :1, None]
    values = frames.pixels[row_starts[..., None, None] + clipped[:, 0, None, None]]  # (B, 2, S, 2, S, 3)
    if fill is not None:
        is_inside = clipped == neighbours
        is_inside = is_inside[:, 1, :, :, None, None, None] & is_inside[:, 0, None, None, :, :, None]
        values = torch.where(is_inside, values, fill.to(torch.uint8).reshape(-1, 1, 1, 1, 1, 3))
    x_weights, y_weights = weights[:, 0, None, None, :, :, None], weights[:, 1, :, :, None, None]
    rows = values[:, :, :, 0] * x_weights[:, :, :, 0] + values[:, :, :, 1] * x_weights[:, :, :, 1]
    rows = (rows >> 4) * y_weights >> 16
    return rows[:, 0] + rows[:, 1] + 2 >> 2


def _clip_indices(indices: Tensor, lengths: Tensor) -> Tensor:
    return torch.minimum(indices, lengths[..., None, None] - 1).clamp(min=0)
