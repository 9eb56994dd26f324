"""Crops of one frame in OpenCV. `tensor_crops` has the same ones for a batch in PyTorch."""

from collections.abc import Sequence

import cv2
import numpy as np

from sotlab.boxes import Image

MAX_PADDED_SIDE = 4096
MIN_ANTIALIAS_STEP = 1.5  # in pixels of the frame per pixel of the crop


def crop_image(
    image: Image, box: Sequence[float], size: int, fill: Sequence[int] | None = None, antialias: bool = False
) -> Image:
    """Crop the whole-pixel `box` from `image`, and resize it bilinearly to a square of side `size`.

    Pixels outside `image` have the colour `fill`, or that of the nearest edge if it is None. With
    `antialias`, a box that shrinks by more than `MIN_ANTIALIAS_STEP` is averaged by area.
    """
    left, top, width, height = map(int, box)
    patch = image[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    if patch.size == 0 and fill is not None:
        return np.full((size, size, 3), fill, np.uint8)
    if patch.shape[:2] != (height, width):
        if patch.size == 0 or max(width, height) > MAX_PADDED_SIDE:  # bounds the memory of a padded copy
            return _sample_box(image, box, size, fill)
        pad_top, pad_left = max(-top, 0), max(-left, 0)
        padding = pad_top, height - pad_top - patch.shape[0], pad_left, width - pad_left - patch.shape[1]
        patch = cv2.copyMakeBorder(patch, *padding, _get_border_mode(fill), value=fill or 0)
    is_averaged = antialias and min(width, height) > MIN_ANTIALIAS_STEP * size
    return cv2.resize(patch, (size, size), interpolation=cv2.INTER_AREA if is_averaged else cv2.INTER_LINEAR)


def warp_image(image: Image, box: Sequence[float], size: int) -> Image:
    """Warp the sub-pixel `box` of `image` to a square of side `size`, with 2 by 2 samples for each pixel."""
    return cv2.resize(_sample_box(image, box, 2 * size, None), (size, size), interpolation=cv2.INTER_AREA)


def _sample_box(image: Image, box: Sequence[float], size: int, fill: Sequence[int] | None) -> Image:
    x_step, y_step = box[2] / size, box[3] / size
    warp = np.array([[x_step, 0, box[0] + (x_step - 1) / 2], [0, y_step, box[1] + (y_step - 1) / 2]])
    flags, mode = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, _get_border_mode(fill)
    return cv2.warpAffine(image, warp, (size, size), flags=flags, borderMode=mode, borderValue=fill or 0)


def _get_border_mode(fill: Sequence[int] | None) -> int:
    return cv2.BORDER_REPLICATE if fill is None else cv2.BORDER_CONSTANT
