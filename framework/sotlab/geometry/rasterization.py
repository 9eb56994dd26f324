"""Scanline kernels that count the pixels shared by regions, without rendering them.

A span is a half-open range of pixels in one image row, with each end encoded as `y * STRIDE + x`.
"""

from typing import NamedTuple

import numpy as np

from sotlab.boxes import FloatArray, IntArray
from sotlab.structures.mask_kernels import wrap_position
from sotlab.utils.jit import jit_compile

MAX_RASTER_COORDINATE = 20_000  # outside any image; bounds the work for an extreme box
NO_BOUNDS = (-MAX_RASTER_COORDINATE, -MAX_RASTER_COORDINATE, MAX_RASTER_COORDINATE, MAX_RASTER_COORDINATE)
STRIDE = 2**32
Window = tuple[int, int, int, int]  # left, top, right, bottom


class PackedRegions(NamedTuple):
    """Row i is the mask `numbers[offsets[i]:offsets[i + 1]]`, or else a polygon, or else an integer box.

    A polygon covers the pixels whose centres it contains or, `with_boundary`, all that the VOT toolkit fills.
    """

    boxes: FloatArray
    polygons: FloatArray
    numbers: np.ndarray
    offsets: IntArray
    with_boundary: bool


@jit_compile(error_model="numpy")
def compute_raster_overlaps(first: FloatArray, second: FloatArray, bounds: Window) -> FloatArray:
    """Return the VOT IoU of the convex integer quadrilaterals `first` and `second` (N, 8); 0 for NaN.

    Only pixels within the inclusive `bounds` are counted.
    """
    overlaps = np.zeros(len(first))
    extents = np.empty((4, bounds[3] - bounds[1] + 1))
    for frame in range(len(first)):
        a, b = first[frame], second[frame]
        if not np.isfinite(a.sum() + b.sum()):
            continue
        top = max(min(a[1::2].min(), b[1::2].min()), bounds[1])
        bottom = min(max(a[1::2].max(), b[1::2].max()), bounds[3])
        if bottom < top:
            continue
        height = int(bottom - top) + 1
        _fill_row_extents(a, top, extents[0, :height], extents[1, :height])
        _fill_row_extents(b, top, extents[2, :height], extents[3, :height])
        intersection = total_area = 0.0
        for row in range(height):
            a_left, a_right = max(extents[0, row], bounds[0]), min(extents[1, row], bounds[2])
            b_left, b_right = max(extents[2, row], bounds[0]), min(extents[3, row], bounds[2])
            intersection += max(min(a_right, b_right) - max(a_left, b_left) + 1, 0)
            total_area += max(a_right - a_left + 1, 0) + max(b_right - b_left + 1, 0)
        if intersection > 0:
            overlaps[frame] = intersection / (total_area - intersection)
    return overlaps


@jit_compile(error_model="numpy")
def _fill_row_extents(corners: FloatArray, top: float, lefts: FloatArray, rights: FloatArray) -> None:
    """Fill `lefts` and `rights` with the columns that the quadrilateral spans in each row from `top`."""
    lefts[:], rights[:] = np.inf, -np.inf
    for corner in range(4):
        x1, y1 = corners[2 * corner], corners[2 * corner + 1] - top
        x2, y2 = corners[(2 * corner + 6) % 8], corners[(2 * corner + 7) % 8] - top
        low, high = min(max(min(y1, y2), 0), len(lefts)), min(max(max(y1, y2) + 1, 0), len(lefts))
        height = y2 - y1 if y1 != y2 else 1.0
        for row in range(int(low), int(high)):
            crossing = np.floor(x1 + (row - y1) * (x2 - x1) / height)
            lefts[row], rights[row] = min(lefts[row], crossing), max(rights[row], crossing)


@jit_compile()
def count_pixels(
    first: PackedRegions, second: PackedRegions, ignored: PackedRegions, windows: IntArray
) -> IntArray:
    """Count intersection and union (N, 2) of `first` and `second` in half-open `windows`, less `ignored`."""
    capacity = max(_get_capacity(first, windows), _get_capacity(second, windows))
    buffers = np.empty((5, 3 * (1 + max(capacity, _get_capacity(ignored, windows))), 2), dtype=np.int64)
    counts = np.zeros((len(windows), 2), dtype=np.int64)
    for row in range(len(windows)):
        window = windows[row, 0], windows[row, 1], windows[row, 2], windows[row, 3]
        a = _rasterize_region(first, row, window, buffers[0])
        b = _rasterize_region(second, row, window, buffers[1])
        excluded = _rasterize_region(ignored, row, window, buffers[2])
        area = _sum_area(_intersect_spans(a, b, buffers[3]), excluded, buffers[4])
        counts[row, 0] = area
        counts[row, 1] = _sum_area(a, excluded, buffers[4]) + _sum_area(b, excluded, buffers[4]) - area
    return counts


@jit_compile()
def _get_capacity(regions: PackedRegions, windows: IntArray) -> int:
    """Return an upper bound on the span count of any one of `regions`."""
    capacity, spans_per_line = 0, 1 + regions.polygons.shape[1]
    for row in range(len(windows)):
        height = max(windows[row, 3] - windows[row, 1], 0)
        capacity = max(capacity, regions.offsets[row + 1] - regions.offsets[row] + height * spans_per_line)
    return capacity


@jit_compile()
def _rasterize_region(regions: PackedRegions, row: int, window: Window, spans: IntArray) -> IntArray:
    """Write the spans of `row` of `regions` inside `window` to the buffer `spans`; return the used part."""
    box, polygon, count = regions.boxes[row], regions.polygons[row], 0
    if regions.offsets[row + 1] > regions.offsets[row]:
        mask = regions.numbers[regions.offsets[row] : regions.offsets[row + 1]]
        count = _rasterize_mask(mask, window, spans)
    elif len(polygon) and not np.isnan(polygon[0]):
        points = polygon[~np.isnan(polygon)].reshape(-1, 2)
        count = _rasterize_polygon(points, regions.with_boundary, window, spans)
    elif not np.isnan(box[0]):
        for y in range(max(int(box[1]), window[1]), min(int(box[1] + box[3]), window[3])):
            start, end = _clip_span(y, int(box[0]), int(box[0] + box[2]), window)
            spans[count, 0], spans[count, 1] = start, end
            count += start < end
    return spans[:count]


@jit_compile(forceinline=True)
def _clip_span(y: int, start: int, end: int, window: Window) -> tuple[int, int]:
    """Encode the columns `start` to `end` of row `y`. The span is empty or reversed outside `window`."""
    if not window[1] <= y < window[3]:
        return 0, 0
    return y * STRIDE + max(start, window[0]), y * STRIDE + min(end, window[2])


@jit_compile(error_model="numpy")
def _rasterize_mask(mask: np.ndarray, window: Window, spans: IntArray) -> int:
    left, top, width = mask[0], mask[1], mask[2]
    count, y, x = 0, 0, 0
    for index in range(5, len(mask) if width else 0, 2):
        y, x = wrap_position(y, x + mask[index - 1], width)
        remaining = mask[index]
        while remaining:
            length = min(remaining, width - x)
            start, end = _clip_span(top + y, left + x, left + x + length, window)
            spans[count, 0], spans[count, 1] = start, end
            count, remaining = count + (start < end), remaining - length
            y, x = wrap_position(y, x + length, width)
    return count


@jit_compile()
def _rasterize_polygon(points: FloatArray, with_boundary: bool, window: Window, spans: IntArray) -> int:
    """Fill `spans` between pairs of edge crossings in each row, and return their count."""
    count, crossings = 0, np.empty(len(points), dtype=np.int64)
    for y in range(max(int(points[:, 1].min()), window[1]), min(int(points[:, 1].max()) + 1, window[3])):
        crossing_count, index = _find_crossings(points, y, with_boundary, window[0], crossings), 0
        while index < crossing_count - 1:
            if with_boundary and crossings[index] == crossings[index + 1] and index < crossing_count - 2:
                index += 1  # a vertex, crossed by both of its edges
                continue
            start, end = _clip_span(y, crossings[index], crossings[index + 1] + with_boundary, window)
            start = max(start, spans[count - 1, 1]) if count else start  # adjacent spans may share a pixel
            spans[count, 0], spans[count, 1] = start, end
            count, index = count + (start < end), index + 2
    return count


@jit_compile()
def _find_crossings(points: FloatArray, y: int, with_boundary: bool, left: int, columns: IntArray) -> int:
    """Fill `columns` with the sorted crossings of the polygon's edges with row `y`; return their count."""
    count, centre = 0, y + 0.5
    for corner in range(len(points)):
        (x1, y1), (x2, y2) = points[corner], points[corner - 1]
        if with_boundary and min(y1, y2) <= y <= max(y1, y2):
            # Relative to the window's `left` edge, to reproduce the toolkit's rounding.
            column = left + int(x1 - left + ((y - y1) / (y2 - y1) * (x2 - x1) if y2 != y1 else 0.0))
        elif not with_boundary and (y1 <= centre) != (y2 <= centre):
            column = int(np.floor(x1 + (centre - y1) * (x2 - x1) / (y2 - y1) + 0.5))
        else:
            continue
        index, count = count, count + 1
        while index and columns[index - 1] > column:
            columns[index], index = columns[index - 1], index - 1
        columns[index] = column
    return count


@jit_compile()
def _intersect_spans(first: IntArray, second: IntArray, buffer: IntArray) -> IntArray:
    count = i = j = 0
    while i < len(first) and j < len(second):
        start, end = max(first[i, 0], second[j, 0]), min(first[i, 1], second[j, 1])
        if start < end:
            buffer[count, 0], buffer[count, 1] = start, end
            count += 1
        if first[i, 1] < second[j, 1]:
            i += 1
        else:
            j += 1
    return buffer[:count]


@jit_compile()
def _sum_area(spans: IntArray, excluded: IntArray, buffer: IntArray) -> int:
    area, removed = 0, _intersect_spans(spans, excluded, buffer)
    for index in range(len(spans)):
        area += spans[index, 1] - spans[index, 0]
    for index in range(len(removed)):
        area -= removed[index, 1] - removed[index, 0]
    return area
