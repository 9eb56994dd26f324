"""A constant-velocity motion model with camera motion compensation."""

from collections.abc import Iterable
from math import dist, sqrt

import numpy as np

from sotlab.boxes import Box, FloatArray, Image, get_centres, make_centred_boxes
from sotlab.structures.steps import Steps
from sotlab.trackers.camera import ESTIMATE_SHIFT, STORE_THUMBNAIL, THUMBNAILS

SIZE_RATE, VELOCITY_RATE = 0.3, 0.5
MIN_WINDOW_DISTANCE = 0.6  # in target sizes; one search window covers positions that are closer


class MotionModel:
    """Velocity is relative to the background, so it cancels the shift of a camera that follows the target."""

    def __init__(self, box: Box) -> None:
        self._slot = THUMBNAILS.create_slot()
        self.reset(box)

    def init_steps(self, image: Image) -> Steps[None]:
        """Take `image` as the first frame."""
        yield STORE_THUMBNAIL.request(image=image, slot=self._slot)

    def reset(self, box: Box) -> None:
        """Set the state to `box`, with zero velocity."""
        self.centre, self.size = get_centres(box), np.array(box[2:], dtype=float)
        self._velocity, self._warped_centre = np.zeros(2), self.centre

    def predict(self, image: Image) -> Steps[list[Box]]:
        """Advance to the next frame `image`; return the last box, and the predicted one if it is distant."""
        shift, is_reliable = yield ESTIMATE_SHIFT.request(image=image, slot=self._slot)
        if is_reliable:
            self._warped_centre = np.minimum(np.maximum(self._warped_centre + shift, 0), image.shape[1::-1])
        predicted, (width, height) = self._warped_centre + self._velocity, self.size.tolist()
        is_distant = dist(predicted, self.centre) > MIN_WINDOW_DISTANCE * sqrt(width * height)
        centres = [self.centre, predicted] if is_distant else [self.centre]
        return [make_centred_boxes(centre, self.size) for centre in centres]

    def update(self, box: Box, *, was_lost: bool) -> None:
        """Update the state from the observed `box`. If the target `was_lost`, the velocity is unchanged."""
        self.centre = get_centres(box)
        self.size = self.size + SIZE_RATE * (box[2:] - self.size)
        if not was_lost:
            self._velocity += VELOCITY_RATE * (self.centre - self._warped_centre - self._velocity)
        self._warped_centre = self.centre

    def reset_velocity(self) -> None:
        """Set the velocity to zero, for a frame without an observation."""
        self._velocity = np.zeros(2)


def sort_grid_by_distance(axes: Iterable[FloatArray], origin: Box) -> FloatArray:
    """Return the points (N, 2) of the grid with the x and y `axes`, nearest to the box `origin` first."""
    points = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    return points[np.linalg.norm(points - get_centres(origin), axis=1).argsort()]
