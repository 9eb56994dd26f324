"""Statistics of batches of masks and the choice among them, for NumPy or PyTorch as `xp`.

Boxes are in the coordinates of the network's input.
"""

from typing import Any, NamedTuple

import numpy as np

from sotlab.trackers.sam2 import array_operators

MIN_COMPONENT_FRACTION = 0.15  # of the largest component's area, or as the IoU with the expected boxes
MAX_BOX_GROWTH = 1.15  # in area, when a component is added
TRIMMED_FRACTION, TRIMMED_BOX_SCALE = 0.005, 1.04
EPSILON = 1e-9


def get_operators(xp: Any) -> Any:
    """Return the module of mask operators for the arrays of `xp`."""
    if xp is np:
        return array_operators
    from sotlab.trackers.sam2 import tensor_operators

    return tensor_operators


class Components(NamedTuple):
    """For N masks: `labels` (N, S, S), `is_selected` (N, K) for each label from 1, and the selection's box.

    The box of an empty mask has the size 0.
    """

    labels: Any
    is_selected: Any
    boxes: Any


def select_components(xp: Any, logits: Any, expected_boxes: Any) -> Components:
    """Select the target's components in `logits` (N, S, S). A distractor is often a separate component.

    The one that best fits `expected_boxes` (N, E, 4) is selected, and others that add little to its box.
    """
    labels, boxes, areas = get_operators(xp).label_components(logits)
    ious = compute_ious(xp, boxes, expected_boxes).sum(2)
    is_large = areas >= MIN_COMPONENT_FRACTION * xp.amax(areas, 1)[:, None]
    is_eligible = (areas > 0) & (is_large | (ious >= MIN_COMPONENT_FRACTION))
    scores = xp.where(ious > 0, ious, -1 / (areas + 1))  # components without overlap are ordered by area
    order = xp.argsort(xp.where(is_eligible, -scores, 2), stable=True)
    rows = xp.arange(len(order), device=order.device)[:, None]
    boxes, is_selected = boxes[rows, order], is_eligible[rows, order]
    lows, highs = boxes[..., :2], boxes[..., :2] + boxes[..., 2:]
    low, high = lows[:, 0], highs[:, 0]
    expected_area = xp.amax(_compute_areas(expected_boxes[..., 2:]), 1)
    max_area = MAX_BOX_GROWTH * xp.maximum(_compute_areas(high - low), expected_area)
    for index in range(1, order.shape[1]):
        union_low, union_high = xp.minimum(low, lows[:, index]), xp.maximum(high, highs[:, index])
        is_selected[:, index] &= _compute_areas(union_high - union_low) <= max_area
        is_added = is_selected[:, index, None]
        low, high = xp.where(is_added, union_low, low), xp.where(is_added, union_high, high)
    return Components(labels, is_selected[rows, xp.argsort(order)], xp.concatenate([low, high - low], 1))


def compute_ious(xp: Any, first: Any, second: Any) -> Any:
    """Return the IoUs (N, A, B) of the boxes `first` (N, A, 4) with the boxes `second` (N, B, 4)."""
    first, second = first[:, :, None], second[:, None]
    low = xp.maximum(first[..., :2], second[..., :2])
    high = xp.minimum(first[..., :2] + first[..., 2:], second[..., :2] + second[..., 2:])
    intersection = _compute_areas((high - low).clip(0))
    union = _compute_areas(first[..., 2:]) + _compute_areas(second[..., 2:]) - intersection
    return intersection / union.clip(EPSILON)


def compute_trimmed_boxes(xp: Any, masks: Any, dtype: Any) -> Any:
    """Return the boxes between extreme quantiles of the coordinates of `masks`, which ignore thin limbs."""
    counts = xp.stack([masks.sum(axis, dtype=xp.int32) for axis in (1, 2)], 1)  # (N, 2, S): x, then y
    counts = xp.asarray(counts, dtype=dtype)
    cumulative = counts.cumsum(2)
    # A quantile is the sum over all columns or rows of the fraction of their pixels that lies before it.
    low, high = (
        (1 - (cumulative - quantile * cumulative[..., -1:]) / counts.clip(EPSILON)).clip(0, 1).sum(2)
        for quantile in (TRIMMED_FRACTION, 1 - TRIMMED_FRACTION)
    )
    size = (high - low) * TRIMMED_BOX_SCALE
    return xp.concatenate([(low + high - size) / 2, size], 1)


def _compute_areas(sizes: Any) -> Any:
    return sizes[..., 0] * sizes[..., 1]
