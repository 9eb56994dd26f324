"""The overlap (IoU) of regions, by each method that a benchmark uses, and the offsets of their centres."""

from typing import TYPE_CHECKING, Literal

import numpy as np

from sotlab.boxes import (
    MAX_COORDINATE,
    MAX_MASK_SIDE,
    BoolArray,
    FloatArray,
    compute_iou,
    get_bounding_boxes,
    is_valid_box,
    round_half_away,
)
from sotlab.structures.regions import CHUNK_ROWS, Regions

if TYPE_CHECKING:  # imports Numba, so functions import it lazily
    from sotlab.geometry.rasterization import PackedRegions

type OverlapMethod = Literal["boxes", "exact", "raster", "pixels", "toolkit"]
# Each completes the sentence "Overlap ...".
OVERLAP_DESCRIPTIONS: dict[OverlapMethod, str] = {
    "boxes": "is the IoU of axis-aligned boxes",
    "exact": "uses exact polygon areas",
    "raster": "counts pixels of rounded polygons, boundary included",
    "pixels": "counts pixels, a box covering w by h of them",
    "toolkit": "counts pixels as the Python VOT toolkit does, a box covering w by h of them",
}


def compute_overlaps(
    first: Regions,
    second: Regions,
    method: OverlapMethod,
    image_size: tuple[int, int] | None = None,
    ignored: Regions | None = None,
) -> FloatArray:
    """Return the IoU of each row of `first` and `second` by `method`; 0 where either region is missing.

    `exact` and `raster` need quadrilaterals, and fall back to `pixels`. Pixels outside `image_size` or in
    `ignored` are not counted. Under `toolkit`, two missing regions have an overlap of 1.
    """
    if method == "boxes":
        return compute_iou(first.boxes, second.boxes)
    if method in ("exact", "raster"):
        a, b = first.to_quadrilaterals(), second.to_quadrilaterals()
        if a is not None and b is not None:
            a, b, is_valid = _clip(a), _clip(b), is_valid_box(first.boxes) & is_valid_box(second.boxes)
            if method == "exact":
                return _compute_exact_overlaps(a, b, is_valid)
            from sotlab.geometry.rasterization import NO_BOUNDS, compute_raster_overlaps

            bounds = NO_BOUNDS if image_size is None else (0, 0, *image_size)
            return compute_raster_overlaps(round_half_away(a), round_half_away(b), bounds) * is_valid
    ignored = Regions(np.full((len(first), 4), np.nan)) if ignored is None else ignored
    overlaps = np.empty(len(first))
    for start in range(0, len(first), CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        packed = [_pack_regions(regions.take(rows), method) for regions in (first, second, ignored)]
        overlaps[rows] = _compute_pixel_overlaps(packed, image_size or (2 * MAX_MASK_SIDE,) * 2)
    return overlaps


def is_nonempty_in_toolkit(regions: Regions) -> BoolArray:
    """Return which `regions` are non-empty to the VOT toolkit, which excludes masks 1 pixel wide or high."""
    return is_valid_box(regions.boxes) & ~(regions.is_mask & (regions.boxes[:, 2:] == 1).any(axis=1))


def compute_centre_offsets(ground_truth: FloatArray, predicted: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the x and y offsets from the centres of `ground_truth` to those of `predicted`."""
    difference = predicted - ground_truth
    offsets = difference[:, :2] + 0.5 * difference[:, 2:]
    return offsets[:, 0], offsets[:, 1]


def compute_distances(dx: FloatArray, dy: FloatArray) -> FloatArray:
    """Return the Euclidean lengths of the offsets `dx`, `dy`."""
    return np.sqrt(dx * dx + dy * dy)


def _compute_exact_overlaps(first: FloatArray, second: FloatArray, is_valid: BoolArray) -> FloatArray:
    import cv2

    overlaps = np.zeros(len(is_valid))
    for row in np.flatnonzero(is_valid):
        a, b = (polygons[row].reshape(4, 2).astype(np.float32) for polygons in (first, second))
        area = max(cv2.intersectConvexConvex(a, b)[0], 0)
        overlaps[row] = min(area / max(cv2.contourArea(a) + cv2.contourArea(b) - area, 1e-12), 1)
    return overlaps


def _compute_pixel_overlaps(packed: list["PackedRegions"], image_size: tuple[int, ...]) -> FloatArray:
    """Return the IoU of the first two of `packed`, ignoring the pixels of the third."""
    from sotlab.geometry.rasterization import count_pixels

    # The toolkit places a missing region on the first pixel.
    a, b = (np.where(np.isnan(regions.boxes), (0, 0, 1, 1), regions.boxes) for regions in packed[:2])
    low, high = np.minimum(a[:, :2], b[:, :2]), np.maximum(a[:, :2] + a[:, 2:], b[:, :2] + b[:, 2:])
    windows = np.hstack([np.maximum(low, 0), np.minimum(high, image_size)]).astype(np.int64)
    intersection, union = count_pixels(packed[0], packed[1], packed[2], windows).T
    overlaps = intersection / np.maximum(union, 1)
    if packed[0].with_boundary:  # the toolkit counts nothing in a window 1 pixel wide or high
        overlaps[(windows[:, 2:] - windows[:, :2] <= 1).any(axis=1)] = 0
        overlaps[(high - low <= 1).any(axis=1)] = 1
    return overlaps


def _pack_regions(regions: Regions, method: OverlapMethod) -> "PackedRegions":
    """Return `regions` as arrays for the kernels, with each box bounding the pixels of its region."""
    from sotlab.geometry.rasterization import PackedRegions
    from sotlab.structures.mask_kernels import compute_mask_boxes

    is_toolkit, is_finite = method == "toolkit", np.isfinite(regions.boxes).all(axis=1, keepdims=True)
    boxes = _round_to_pixels(np.where(is_finite, regions.boxes, np.nan))
    polygons = np.empty((len(boxes), 0)) if regions.polygons is None else _round_to_pixels(regions.polygons)
    if (is_polygon := regions.is_polygon).any():
        boxes[is_polygon] = get_bounding_boxes(polygons[is_polygon]) + np.array([0, 0, 1, 1])
    if regions.polygons is not None and not is_toolkit:
        polygons = np.ascontiguousarray(_clip(regions.polygons))
    numbers, offsets = np.empty(0, dtype=np.int32), np.zeros(len(boxes) + 1, dtype=np.int64)
    if regions.masks is not None:
        (numbers, offsets), is_mask = regions.masks.decode_rows(), regions.is_mask
        boxes[is_mask] = compute_mask_boxes(numbers, offsets)[is_mask]
        if is_toolkit and not regions.masks.is_binary:  # it parses a single-column mask as empty
            for row in np.flatnonzero(is_mask & (boxes[:, 2] == 1)):
                if boxes[row, 0] == numbers[offsets[row]]:
                    boxes[row], numbers[offsets[row] + 4 : offsets[row + 1]] = np.nan, 0
    return PackedRegions(boxes, polygons, numbers, offsets, is_toolkit)


def _round_to_pixels(values: FloatArray) -> FloatArray:
    """Round `values` as the toolkit does: in single precision, half to even."""
    return np.rint(_clip(values).astype(np.float32)).astype(np.float64, order="C")


def _clip(values: FloatArray) -> FloatArray:
    return np.clip(values, -MAX_COORDINATE, MAX_COORDINATE)
