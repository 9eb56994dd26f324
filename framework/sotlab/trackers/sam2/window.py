"""Search windows, and the mapping between a frame's coordinates and those of the network's input."""

from math import ceil
from typing import Any, Self

import cv2
import numpy as np

from sotlab.boxes import BoolArray, Box, FloatArray, Image
from sotlab.structures.regions import Region


class SearchWindow:
    """A `box` of whole pixels inside the frame, which is resized to a square of `input_size`."""

    def __init__(self, left: int, top: int, width: int, height: int, input_size: int) -> None:
        self.box, self.input_size = np.array([left, top, width, height], float), input_size
        self._offset = np.array([left, top, 0.0, 0.0])
        self._scale = np.array([width / input_size, height / input_size] * 2)

    @classmethod
    def from_centre(cls, image: Image, centre: FloatArray, side: float, input_size: int) -> Self:
        """Return a square of `side` at `centre`, shifted and clipped into `image`."""
        # Padding is avoided, since SAM 2 was not trained on it.
        (frame_height, frame_width), (x, y) = image.shape[:2], centre.tolist()
        width, height = ceil(min(side, frame_width)), ceil(min(side, frame_height))
        left = min(max(round(x - width / 2), 0), frame_width - width)
        top = min(max(round(y - height / 2), 0), frame_height - height)
        return cls(left, top, width, height, input_size)

    @classmethod
    def from_frame(cls, image: Image, input_size: int) -> Self:
        """Return the window that covers all of `image`."""
        return cls(0, 0, image.shape[1], image.shape[0], input_size)

    def map_points_to_input(self, points: FloatArray) -> FloatArray:
        """Map `points` from frame to input coordinates."""
        return (points - self._offset[:2]) / self._scale[:2]

    def map_corners_to_input(self, box: Box) -> FloatArray:
        """Map the top left and bottom right corners of `box` from frame to input coordinates."""
        return self.map_points_to_input(np.array([box[:2], box[:2] + box[2:]]))

    def map_boxes_to_input(self, boxes: Any) -> FloatArray:
        """Map `boxes` from frame to input coordinates."""
        return (boxes - self._offset) / self._scale

    def map_boxes_to_frame(self, boxes: FloatArray) -> FloatArray:
        """Map `boxes` from input to frame coordinates."""
        return boxes * self._scale + self._offset

    def map_mask_to_frame(self, logits: Any) -> Region:
        """Resize square `logits` that cover the window, and threshold them to a mask in frame coordinates."""
        left, top, width, height = self.box.tolist()
        x, y, columns, rows = cv2.boundingRect((logits > 0).view(np.uint8))
        step_x, step_y = len(logits) / width, len(logits) / height
        # Only the pixels within one cell of a positive logit are interpolated.
        x0, x1 = int(max((x - 1) / step_x, 0)), ceil(min((x + columns + 1) / step_x, width))
        y0, y1 = int(max((y - 1) / step_y, 0)), ceil(min((y + rows + 1) / step_y, height))
        warp = np.array([[step_x, 0, (x0 + 0.5) * step_x - 0.5], [0, step_y, (y0 + 0.5) * step_y - 0.5]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        patch = cv2.warpAffine(logits, warp, (x1 - x0, y1 - y0), flags=flags, borderMode=cv2.BORDER_REPLICATE)
        return Region.from_mask(patch > 0, int(left) + x0, int(top) + y0)

    def rasterise_box(self, box: Box) -> BoolArray:
        """Return `box`, given in frame coordinates, as a mask of the input's size."""
        low, high = self.map_corners_to_input(box)
        return Region.from_box([*low, *np.maximum(high - low, 1)]).pixels((self.input_size, self.input_size))
