"""The scalar paths for one box against the vectorised ones."""

import numpy as np

from sotlab.boxes import compute_iou, is_valid_box


def test_single_boxes_give_exactly_the_results_of_arrays():
    rng = np.random.default_rng(0)
    boxes = rng.uniform(0, 10, (2, 2000, 4))
    is_special = rng.random(boxes.shape) < 0.1
    boxes[is_special] = rng.choice([0, -3, np.nan, np.inf, -np.inf, 1e300], is_special.sum())
    first, second = boxes
    second[:100] = first[:100]
    np.testing.assert_array_equal(list(map(compute_iou, first, second)), compute_iou(first, second))
    np.testing.assert_array_equal(list(map(is_valid_box, first)), is_valid_box(first))
