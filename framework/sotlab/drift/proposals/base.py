"""The interfaces of proposal sources, and the crops on which they run."""

from typing import NamedTuple, Protocol

import numpy as np

from sotlab.boxes import Box, FloatArray, Image
from sotlab.structures.steps import Steps

MIN_CROP_SIDE = 8  # pixels; a thinner crop holds no object, and resizes badly to a network's input


class ProposalSource(Protocol):
    def propose(self, image: Image) -> FloatArray:
        """Return class-agnostic proposals (N, 4) in `image`, best first. N may be 0."""


class TargetAwareSource:
    """A source conditioned on the target's template. An instance serves one run."""

    def init(self, image: Image, box: Box) -> Steps[None]:
        """Compute the template from `box` on the first frame `image`."""
        raise NotImplementedError

    def propose_near(self, image: Image, box: Box, margin: float) -> Steps[FloatArray]:
        """Return proposals (N, 4) in `image` within about `margin` pixels of `box`, best first."""
        raise NotImplementedError


class ImageCrop(NamedTuple):
    """Adding `offset`, which is (left, top, 0, 0), maps a box from crop to frame coordinates."""

    pixels: Image
    offset: FloatArray


def crop_box(image: Image, box: Box, margin: float = 0) -> ImageCrop:
    """Return a view, possibly empty, of `box` padded by `margin` and clipped to `image`."""
    corners = np.array([box[:2] - margin, box[:2] + box[2:] + margin])
    (left, top), (right, bottom) = np.clip(np.rint(corners), 0, image.shape[1::-1]).astype(int)
    return ImageCrop(image[top:bottom, left:right], np.array([left, top, 0.0, 0.0]))


def propose_in_crop(source: ProposalSource, image: Image, box: Box, margin: float) -> FloatArray:
    """Return the proposals (N, 4) of `source` within `margin` of `box`, in the coordinates of `image`."""
    crop = crop_box(image, box, margin)
    if min(crop.pixels.shape[:2]) < MIN_CROP_SIDE:
        return np.empty((0, 4))
    return np.reshape(source.propose(crop.pixels), (-1, 4)) + crop.offset
