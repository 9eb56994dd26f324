"""DAVIS's region similarity J and boundary accuracy F, excluding a run's first and last frames."""

import math
from functools import partial

import numpy as np

from sotlab.boxes import BoolArray, is_valid_box
from sotlab.measures.base import Measure
from sotlab.measures.comparison import RunComparison, require_frame_size
from sotlab.structures.regions import Region
from sotlab.structures.runs import Run

BOUNDARY_TOLERANCE = 0.008  # of the image's diagonal


class RegionSimilarity(Measure):
    key = "j"

    def statistic(self, comparison: RunComparison) -> float:
        return comparison.get_or_compute(_compute_mean_j)


class BoundaryAccuracy(Measure):
    key = "f"

    def statistic(self, comparison: RunComparison) -> float:
        return comparison.get_or_compute(_compute_mean_f)


class RegionAndBoundary(Measure):
    key = "jf"

    def statistic(self, comparison: RunComparison) -> float:
        return (comparison.get_or_compute(_compute_mean_j) + comparison.get_or_compute(_compute_mean_f)) / 2


def _compute_mean_j(comparison: RunComparison) -> float:
    overlaps = comparison.concatenate_runs(partial(comparison.compute_run_overlaps, score_absence=True))
    values = overlaps[comparison.concatenate_runs(partial(_is_scored, comparison))]
    return float(values.sum()) / max(len(values), 1)


def _compute_mean_f(comparison: RunComparison) -> float:
    sequence, values = comparison.sequence, []
    size = require_frame_size(sequence, "the measure f")
    radius = math.ceil(BOUNDARY_TOLERANCE * math.hypot(*size))
    disk = (np.hypot(*np.mgrid[-radius : radius + 1, -radius : radius + 1]) <= radius).astype(np.uint8)
    for run in comparison.runs:
        rows = np.flatnonzero(_is_scored(comparison, run))
        ground_truth = sequence.regions.clear_except(~sequence.invisible).take(run.frame_slice).take(rows)
        reported = run.regions.clear_except(run.is_target_reported()).take(rows)
        values += [_compute_f(*pair, size, disk) for pair in zip(ground_truth, reported, strict=True)]
    return sum(values) / max(len(values), 1)


def _is_scored(comparison: RunComparison, run: Run) -> BoolArray:
    is_scored = (comparison.sequence.annotated | comparison.sequence.invisible)[run.frame_slice]
    is_scored[[0, -1]] = False
    return is_scored


def _compute_f(first: Region, second: Region, size: tuple[int, int], disk: np.ndarray) -> float:
    """Return the F-measure of the boundary pixels of `first` and `second` within `disk` of each other."""
    import cv2

    # A tracker's box need not enclose its mask, so the mask's own box is used.
    regions = [region for region in (first, second) if is_valid_box(region.box)]
    if not regions:
        return 1.0
    points = np.vstack([(r if r.mask is None else Region(r.mask.get_box())).points() for r in regions])
    # Crop with a margin of background, except at the image's border.
    low = np.clip(np.floor(points.min(axis=0)) - 2, 0, size).astype(int)
    width, height = np.clip(np.ceil(points.max(axis=0)) + 2, 0, size).astype(int) - low
    a, b = (_find_boundary(region.pixels((height, width), *low.tolist())) for region in (first, second))
    if not a.any() or not b.any():
        return float(a.any() == b.any())
    recall = cv2.dilate(b.view(np.uint8), disk)[a].mean()
    precision = cv2.dilate(a.view(np.uint8), disk)[b].mean()
    return float(2 * precision * recall / (precision + recall)) if precision + recall else 0.0


def _find_boundary(pixels: BoolArray) -> BoolArray:
    """Mark the `pixels` that differ from their right, lower or lower-right neighbour."""
    if not pixels.size:
        return pixels
    padded = np.pad(pixels, (0, 1), mode="edge")
    return (pixels != padded[:-1, 1:]) | (pixels != padded[1:, :-1]) | (pixels != padded[1:, 1:])
