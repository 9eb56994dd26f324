"""Operators on batches of masks (N, S, S) in OpenCV. `tensor_operators` has the same ones in PyTorch."""

from typing import Any

import cv2
import numpy as np

BACKGROUND_LOGIT = -10.0
DILATION_SIZE = 7


def resize_logits(logits: Any, size: int) -> Any:
    """Return `logits` resized bilinearly to (N, `size`, `size`)."""
    return np.stack([cv2.resize(plane, (size, size)) for plane in logits])


def label_components(logits: Any) -> tuple[Any, Any, Any]:
    """Find the 8-connected components of the positive `logits`.

    Returns:
        Labels (N, S, S), with 0 for the background, and the boxes (N, K, 4) and areas (N, K) of the labels 1
        to K. Unused labels have the area 0.
    """
    labels, tables = np.zeros(logits.shape, np.int32), []
    for mask, mask_labels in zip((logits > 0).view(np.uint8), labels, strict=True):
        left, top, width, height = cv2.boundingRect(mask)
        patch = np.s_[top : top + max(height, 1), left : left + max(width, 1)]
        _, mask_labels[patch], table, _ = cv2.connectedComponentsWithStats(mask[patch])
        tables.append(table[1:] + np.array([left, top, 0, 0, 0]))
    stats = np.zeros((len(tables), max(1, *map(len, tables)), 5))
    for padded, table in zip(stats, tables, strict=True):
        padded[: len(table)] = table
    return labels, stats[..., :4], stats[..., 4]


def erase_components(logits: Any, labels: Any, is_selected: Any) -> Any:
    """Return `logits` without the components in `labels` for which `is_selected` (N, K) is false.

    If a mask loses a component, it keeps its logits only near the selected ones.
    """
    logits, kernel = logits.copy(), np.ones((DILATION_SIZE, DILATION_SIZE), np.uint8)
    for plane, mask_labels, flags in zip(logits, labels, is_selected, strict=True):
        if flags.sum() < mask_labels.max():
            selected = np.append(False, flags).view(np.uint8).take(mask_labels)
            plane[cv2.dilate(selected, kernel) == 0] = BACKGROUND_LOGIT
    return logits
