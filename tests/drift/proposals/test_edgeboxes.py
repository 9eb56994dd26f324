import cv2
import numpy as np
import pytest

from sotlab.boxes import compute_iou
from sotlab.drift.proposals.edgeboxes import EdgeBoxes, compute_edge_map


@pytest.mark.parametrize("seed", range(4))
def test_the_best_proposal_encloses_a_single_shape(seed):
    rng = np.random.default_rng(seed)
    centre, axes = rng.integers(60, (160, 100)), rng.integers(22, 45, 2)
    image = rng.integers(90, 110, (160, 220, 3), np.uint8)
    cv2.ellipse(image, centre.tolist(), axes.tolist(), 0, 0, 360, (30, 40, 220), cv2.FILLED)
    boxes = EdgeBoxes(max_proposals=7).propose(image)
    assert len(boxes) <= 7
    assert compute_iou(boxes[0], [*(centre - axes), *(2 * axes + 1)]) > 0.75


def test_a_blank_image_has_no_proposals():
    assert EdgeBoxes().propose(np.full((90, 120, 3), 77, np.uint8)).shape == (0, 4)


def test_edges_are_thin_with_perpendicular_normals():
    image = np.zeros((40, 40, 3), np.uint8)
    image[20:] = 200
    edges, normals = compute_edge_map(image)
    assert (np.count_nonzero(edges, axis=0) == 1).all()
    np.testing.assert_allclose(normals[edges > 0], np.pi / 2, rtol=1e-6)
