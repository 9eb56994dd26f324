"""EdgeBoxes (Zitnick and Dollár 2014) on a gradient edge map, which needs no model file."""

from dataclasses import dataclass
from typing import Annotated

import cv2
import numpy as np
from msgspec import Meta

from sotlab.boxes import FloatArray, Image
from sotlab.trackers.base import Component
from sotlab.utils.validation import UnitFloat

BLUR_SIGMA = 1.5
MIN_PEAK_MAGNITUDE = 16.0  # Sobel units; keeps the noise of a flat region from being normalised to edges


@dataclass(kw_only=True)
class EdgeBoxes(Component):
    """Edges weaker than `edge_threshold` times the image's strongest are ignored."""

    max_proposals: Annotated[int, Meta(ge=1, le=100_000)] = 20
    edge_threshold: UnitFloat = 0.2

    def propose(self, image: Image) -> FloatArray:
        # OpenCV's object keeps state between images, so it cannot be reused.
        search = cv2.ximgproc.createEdgeBoxes(maxBoxes=self.max_proposals, edgeMinMag=self.edge_threshold)
        boxes, _ = search.getBoundingBoxes(*compute_edge_map(image))
        # OpenCV's coordinates are 1-based, and its sizes are the distance from the first pixel to the last.
        return np.reshape(boxes, (-1, 4)) + np.array([-1.0, -1.0, 1.0, 1.0])


def compute_edge_map(image: Image) -> tuple[Image, Image]:
    """Return the thinned edges (0 to 1) of `image` and their normals (0 to π), by steepest Lab channel."""
    lab = cv2.GaussianBlur(cv2.cvtColor(image, cv2.COLOR_BGR2Lab), (0, 0), BLUR_SIGMA)
    dx, dy = cv2.Sobel(lab, cv2.CV_16S, 1, 0), cv2.Sobel(lab, cv2.CV_16S, 0, 1)
    is_edge = cv2.Canny(dx, dy, 1, 1, L2gradient=True) > 0
    gradients = np.stack([dx[is_edge], dy[is_edge]], axis=-1).astype(np.float32)
    magnitudes = np.linalg.norm(gradients, axis=-1)
    steepest = np.arange(len(magnitudes)), magnitudes.argmax(axis=1)
    edges, normals = np.zeros((2, *is_edge.shape), np.float32)
    edges[is_edge] = magnitudes[steepest] / magnitudes.max(initial=MIN_PEAK_MAGNITUDE)
    normals[is_edge] = np.arctan2(*gradients[steepest].T[::-1]) % np.pi
    return edges, normals
