"""OpenCV's classical trackers."""

import math
from typing import Any

import cv2
import numpy as np

from sotlab.boxes import Box, Image, get_centres, make_centred_boxes
from sotlab.structures.tracker import Estimate
from sotlab.utils.errors import InputError

SMALLEST_SIDE = 6  # below this, CSRT raises and MIL's feature search does not terminate


class OpenCVTracker:
    """A lost target keeps its last box, with confidence 0."""

    deterministic = True
    border_margin = 0
    needs_contrib = True

    def __init__(self) -> None:
        if self.needs_contrib and not hasattr(cv2, "TrackerCSRT"):
            raise InputError(
                "this OpenCV lacks the contrib trackers, as when opencv-python is installed over the contrib "
                "build; run: pip uninstall -y opencv-python opencv-python-headless && "
                "pip install --force-reinstall --no-deps opencv-contrib-python-headless"
            )

    def create_backend(self) -> Any:
        """Return an uninitialised `cv2` tracker."""
        raise NotImplementedError

    def init(self, image: Image, box: Box) -> None:
        self._box = np.array(box, dtype=np.float64)
        self._initial_box = round_to_valid_box(self._box, image, self.border_margin)
        # The backend is not reused: KCF raises when it is re-initialised at another size.
        self._backend = self.create_backend()
        self._backend.init(image, self._initial_box)

    def update(self, image: Image) -> Estimate:
        try:
            is_found, box = self._backend.update(image)
        except cv2.error:  # raised when the search window has left the image
            return Estimate(self._box, 0.0)
        if is_found := is_found and box[2] > 0 and box[3] > 0:
            self._box = np.array(box, dtype=np.float64)
        return Estimate(self._box, float(is_found))


class CSRT(OpenCVTracker):
    def create_backend(self) -> Any:
        # The search window is a square of the mean side plus padding, and must contain the long side.
        params, (width, height) = cv2.TrackerCSRT.Params(), self._initial_box[2:]  # type: ignore[attr-defined]
        min_padding = (abs(width - height) / 2 + 1) / math.sqrt(width * height)
        if min_padding > params.padding:
            params.padding = 1.1 * min_padding
        return cv2.TrackerCSRT.create(params)  # type: ignore[attr-defined]


class KCF(OpenCVTracker):
    def create_backend(self) -> Any:
        return cv2.TrackerKCF.create()  # type: ignore[attr-defined]


class MIL(OpenCVTracker):
    deterministic = False
    border_margin = 2  # MIL finds no samples around a box that touches the border
    needs_contrib = False

    def create_backend(self) -> Any:
        return cv2.TrackerMIL.create()


class MOSSE(OpenCVTracker):
    def create_backend(self) -> Any:
        return cv2.legacy.TrackerMOSSE.create()  # type: ignore[attr-defined]


def round_to_valid_box(box: Box, image: Image, margin: int) -> tuple[int, ...]:
    """Return the integer box nearest to `box` that is `margin` inside `image` and large enough for OpenCV."""
    limit = np.array(image.shape[1::-1]) - margin
    low = np.clip(box[:2], margin, limit)
    visible = np.concatenate([low, np.clip(box[:2] + box[2:], margin, limit) - low])
    size = np.maximum(np.rint(visible[2:]), SMALLEST_SIDE)
    corner = np.clip(np.rint(make_centred_boxes(get_centres(visible), size)[:2]), margin, limit - size)
    return tuple(int(value) for value in (*corner, *size))
