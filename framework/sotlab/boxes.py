"""Box geometry, other programs' box formats, and the conventions that hold throughout sotlab.

A box is `(x, y, width, height)` in float pixels from the top left, in the annotation file's own origin.
An image is `uint8` of shape (height, width, 3), in OpenCV's BGR order.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from math import isfinite
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    FloatArray = NDArray[np.float64]
    BoolArray = NDArray[np.bool_]
    IntArray = NDArray[np.intp]
    Box = NDArray[np.float64]
    Image = NDArray[Any]
else:  # a tracker's environment may have a NumPy without `numpy.typing`
    FloatArray = BoolArray = IntArray = Box = Image = np.ndarray

MAX_COORDINATE = 1e6  # pixels; outside any image, and exact in single precision
MAX_MASK_SIDE = 2**14  # pixels; twice the width of an 8K video

BoxFormat = Literal[
    "xywh", "corners", "centre", "yxhw", "yx_corners", "fractions", "corner_fractions", "centre_fractions"
]
XYWH: BoxFormat = "xywh"
FORMAT_EVENT_PREFIX = "fits "
# Boxes match another format if converting from it gives at least this overlap and this gain in overlap.
MIN_OVERLAP, MIN_OVERLAP_GAIN = 0.5, 0.3


def is_valid_box(boxes: ArrayLike) -> BoolArray:
    """Return whether each of `boxes` (..., 4) is finite, with a positive width and height."""
    if _is_single_box(boxes):
        values = np.asarray(boxes).tolist()
        return np.bool_(all(map(isfinite, values)) and min(values[2:]) > 0)  # type: ignore[return-value]
    x, y, width, height = _split_columns(boxes)
    is_finite = np.isfinite(x) & np.isfinite(y) & np.isfinite(np.maximum(width, height))
    return is_finite & (width > 0) & (height > 0)


def get_centres(boxes: ArrayLike) -> FloatArray:
    """Return the centres (..., 2) of `boxes` (..., 4)."""
    boxes = np.asarray(boxes, dtype=np.float64)
    return boxes[..., :2] + boxes[..., 2:] / 2


def make_centred_boxes(centre: ArrayLike, size: ArrayLike) -> FloatArray:
    """Return boxes (..., 4) with the given `centre` (..., 2) and `size` (..., 2)."""
    centre, size = np.asarray(centre, np.float64), np.asarray(size, np.float64)
    if centre.shape != size.shape:
        centre, size = np.broadcast_arrays(centre, size)
    return np.concatenate([centre - size / 2, size], axis=-1)


def compute_iou(first: ArrayLike, second: ArrayLike) -> FloatArray:
    """Return the IoU of boxes `first` and `second` (..., 4), broadcast; 0 where either is empty or NaN."""
    if _is_single_box(first) and _is_single_box(second):
        iou = _compute_scalar_iou(np.asarray(first).tolist(), np.asarray(second).tolist())
        if iou is not None:
            return np.float64(iou)  # type: ignore[return-value]
    x1, y1, w1, h1 = _split_columns(first)
    x2, y2, w2, h2 = _split_columns(second)
    with np.errstate(all="ignore"):
        width = np.minimum(x1 + w1, x2 + w2) - np.maximum(x1, x2)
        height = np.minimum(y1 + h1, y2 + h2) - np.maximum(y1, y2)
        intersection = np.maximum(width, 0) * np.maximum(height, 0)
        return np.minimum(np.fmax(intersection / (w1 * h1 + w2 * h2 - intersection), 0), 1)


def get_corners(boxes: ArrayLike) -> FloatArray:
    """Return `boxes` (..., 4) as polygons (..., 8), clockwise from the top left."""
    x, y, width, height = _split_columns(boxes)
    return np.stack([x, y, x + width, y, x + width, y + height, x, y + height], axis=-1)


def get_bounding_boxes(polygons: FloatArray) -> FloatArray:
    """Return the axis-aligned boxes (N, 4) of `polygons` (N, 2 * corners), ignoring NaN padding."""
    points = polygons.reshape(len(polygons), polygons.shape[1] // 2, 2)
    by_corner = points.swapaxes(0, 1)  # NumPy is slow to reduce a short axis
    low = reduce(np.fmin, by_corner)
    return np.concatenate([low, reduce(np.fmax, by_corner) - low], axis=1)


def round_half_away(values: ArrayLike) -> FloatArray:
    """Round `values` half away from zero, as MATLAB, C and the benchmarks' toolkits do."""
    return np.trunc(values + np.copysign(0.5, values))


def _is_single_box(boxes: ArrayLike) -> bool:
    """Return whether `boxes` is one float64 box, for which Python's arithmetic is faster than NumPy's."""
    return type(boxes) is np.ndarray and boxes.shape == (4,) and boxes.dtype == np.float64


def _compute_scalar_iou(first: list[float], second: list[float]) -> float | None:
    """Return the IoU of `first` and `second`, or None if a value is not finite or the union is empty."""
    (x1, y1, w1, h1), (x2, y2, w2, h2) = first, second
    width, height = min(x1 + w1, x2 + w2) - max(x1, x2), min(y1 + h1, y2 + h2) - max(y1, y2)
    intersection = max(width, 0.0) * max(height, 0.0)
    union = w1 * h1 + w2 * h2 - intersection
    return min(intersection / union, 1.0) if union > 0 and isfinite(x1 + y1 + x2 + y2 + union) else None


def _split_columns(boxes: ArrayLike) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    boxes = np.asarray(boxes, dtype=np.float64)
    return boxes[..., 0], boxes[..., 1], boxes[..., 2], boxes[..., 3]


class FormatDefinition(NamedTuple):
    """`convert` maps rows (..., 4) to x, y, width, height. Normalised values are fractions of the frame."""

    description: str
    convert: Callable[[FloatArray], FloatArray]
    is_normalised: bool = False


def convert_corners(rows: FloatArray) -> FloatArray:
    """Convert `rows` (..., 4) of x1, y1, x2, y2 to x, y, width, height."""
    return np.concatenate([rows[..., :2], rows[..., 2:] - rows[..., :2]], axis=-1)


def _convert_centres(rows: FloatArray) -> FloatArray:
    return make_centred_boxes(rows[..., :2], rows[..., 2:])


def _swap_axes(rows: FloatArray) -> FloatArray:
    return rows[..., [1, 0, 3, 2]]


BOX_FORMATS: dict[BoxFormat, FormatDefinition] = {
    "xywh": FormatDefinition("x,y,width,height", np.asarray),
    "corners": FormatDefinition("x1,y1,x2,y2", convert_corners),
    "centre": FormatDefinition("centre and size", _convert_centres),
    "yxhw": FormatDefinition("y,x,height,width", _swap_axes),
    "yx_corners": FormatDefinition("y1,x1,y2,x2", lambda rows: convert_corners(_swap_axes(rows))),
    "fractions": FormatDefinition("fractions of the image", np.asarray, True),
    "corner_fractions": FormatDefinition("x1,y1,x2,y2 in fractions of the image", convert_corners, True),
    "centre_fractions": FormatDefinition("centre and size in fractions of the image", _convert_centres, True),
}


def convert_boxes(rows: FloatArray, source: BoxFormat, frame_size: tuple[int, int] = (1, 1)) -> FloatArray:
    """Convert `rows` (..., 4) from the format `source`. If normalised, it needs `frame_size` (w, h)."""
    definition = BOX_FORMATS[source]
    return definition.convert(rows * np.tile(frame_size, 2) if definition.is_normalised else rows)
