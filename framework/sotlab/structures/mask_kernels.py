"""Numba kernels that parse run-length encoded masks and compute their bounding boxes.

A batch of masks is a pair `numbers, offsets`, where mask i is `numbers[offsets[i]:offsets[i + 1]]`.
"""

from __future__ import annotations

import numpy as np

from sotlab.boxes import MAX_MASK_SIDE, FloatArray, IntArray
from sotlab.utils.jit import jit_compile

NOT_INTEGERS, TOO_FEW_VALUES, TOO_LARGE, NEGATIVE_VALUE, RUNS_OVERFLOW = range(1, 6)
EXPECTED_FORMAT = "expected m, then x, y, width, height and run lengths"
ERROR_MESSAGES = {
    NOT_INTEGERS: f"the mask has a missing or non-integer value; {EXPECTED_FORMAT}",
    TOO_FEW_VALUES: f"the mask has fewer than four values; {EXPECTED_FORMAT}",
    TOO_LARGE: f"the mask's size or position exceeds {MAX_MASK_SIDE} pixels; check its first four values",
    NEGATIVE_VALUE: f"the mask has a negative size or run length; {EXPECTED_FORMAT}",
    RUNS_OVERFLOW: "the mask's run lengths sum to more than width * height; regenerate the file",
}
MAX_INT32 = 2**31 - 1
ZERO, NINE, MINUS, COMMA, SEMICOLON, QUOTE, SPACE = b'09-,;" '


@jit_compile()
def decode_masks(
    content: np.ndarray, extents: IntArray, is_binary: bool
) -> tuple[np.ndarray, IntArray, int, int]:
    """Parse the byte `extents` of `content` into a batch; also return the first invalid row and its code."""
    numbers = np.empty((extents[:, 1] - extents[:, 0]).sum() // 2 + len(extents), dtype=np.int32)
    offsets = np.zeros(len(extents) + 1, dtype=np.int64)
    for row in range(len(extents)):
        offsets[row + 1] = offsets[row]
        if extents[row, 1] <= extents[row, 0]:
            continue
        encoded, output = content[extents[row, 0] : extents[row, 1]], numbers[offsets[row] :]
        count = _parse_binary(encoded, output) if is_binary else _parse_text(encoded, output)
        if error_code := NOT_INTEGERS if count < 0 else _get_error_code(output[:count]):
            return numbers, offsets, row, error_code
        offsets[row + 1] += count
    return numbers, offsets, 0, 0


@jit_compile()
def gather_masks(source: np.ndarray, extents: IntArray) -> tuple[np.ndarray, IntArray]:
    """Concatenate the `extents` of the parsed numbers `source` into a batch."""
    numbers = np.empty((extents[:, 1] - extents[:, 0]).sum(), dtype=np.int32)
    offsets = np.zeros(len(extents) + 1, dtype=np.int64)
    for row in range(len(extents)):
        mask, output = source[extents[row, 0] : extents[row, 1]], numbers[offsets[row] :]
        for index in range(len(mask)):
            output[index] = mask[index]
        offsets[row + 1] = offsets[row] + len(mask)
    return numbers, offsets


@jit_compile(error_model="numpy")
def compute_mask_boxes(numbers: np.ndarray, offsets: IntArray) -> FloatArray:
    """Return the bounding box of each mask in the batch `numbers, offsets`; NaN for an empty mask."""
    boxes = np.full((len(offsets) - 1, 4), np.nan)
    for row in range(len(boxes)):
        mask = numbers[offsets[row] : offsets[row + 1]]
        left, right, top, bottom, x, y = MAX_MASK_SIDE, 0, -1, 0, 0, 0
        for index in range(4, len(mask)):
            if not mask[index]:
                continue
            end = x + mask[index]
            if index % 2:
                wraps = end > mask[2]
                left, right = min(left, 0 if wraps else x), max(right, mask[2] if wraps else end)
                top, bottom = y if top < 0 else top, y + (end - 1) // mask[2] + 1 if wraps else y + 1
            y, x = wrap_position(y, end, mask[2])
        if top >= 0:
            boxes[row, 0], boxes[row, 1] = mask[0] + left, mask[1] + top
            boxes[row, 2], boxes[row, 3] = right - left, bottom - top
    return boxes


@jit_compile(forceinline=True, error_model="numpy")
def wrap_position(y: int, x: int, width: int) -> tuple[int, int]:
    """Wrap column `x` of row `y` at `width`. Most runs end within the next row, which avoids a division."""
    if x < width:
        return y, x
    if x < 2 * width:
        return y + 1, x - width
    return y + x // width, x % width


@jit_compile()
def _parse_text(text: np.ndarray, numbers: np.ndarray) -> int:
    """Parse `text` after its `m` into `numbers`, and return their count, or -1 on a syntax error.

    Quotes, spaces and trailing empty cells, which spreadsheets add, are skipped.
    """
    count, comma_count, index = 0, 0, 1
    while index < len(text):
        character = text[index]
        if character == MINUS or ZERO <= character <= NINE:
            if comma_count > (count > 0):
                return -1
            index += character == MINUS
            start, value = index, 0
            while index < len(text) and ZERO <= text[index] <= NINE:
                value = min(10 * value + (text[index] - ZERO), MAX_INT32)
                index += 1
            if index == start or (index < len(text) and text[index] == MINUS):
                return -1
            numbers[count] = -value if character == MINUS else value
            count, comma_count = count + 1, 0
            continue
        if character == COMMA or character == SEMICOLON:  # noqa: SIM109
            comma_count += 1
        elif character > SPACE and character != QUOTE:
            return -1
        index += 1
    return count


@jit_compile()
def _parse_binary(content: np.ndarray, numbers: np.ndarray) -> int:
    """Parse two int16 and then uint16 values into `numbers`, skipping the fifth, which is the run count."""
    count = 0
    for index in range(len(content) // 2):
        value = content[2 * index] + 256 * np.int64(content[2 * index + 1])
        if index != 4:
            numbers[count] = value - 65536 if index < 2 and value >= 32768 else value
            count += 1
    return count


@jit_compile()
def _get_error_code(mask: np.ndarray) -> int:
    if len(mask) < 4:
        return TOO_FEW_VALUES
    if max(abs(mask[0]), abs(mask[1]), mask[2], mask[3]) > MAX_MASK_SIDE:
        return TOO_LARGE
    pixel_count = 0
    for index in range(2, len(mask)):
        if mask[index] < 0:
            return NEGATIVE_VALUE
        pixel_count += mask[index] if index >= 4 else 0
    return RUNS_OVERFLOW if pixel_count > mask[2] * mask[3] else 0
