import numpy as np
import pytest

import sotlab
from sotlab.boxes import compute_iou


@pytest.mark.parametrize("name", ["csrt", "kcf", "mosse"])
@pytest.mark.parametrize("box", [(5, 5, 500, 10), (40, 20, 7, 600), (100, 100, 400, 12)])
def test_a_thin_target_is_tracked(name, box):
    image = np.random.default_rng(0).integers(0, 256, (640, 640, 3), dtype=np.uint8)
    tracker = sotlab.create("tracker", name)
    tracker.init(image, np.array(box, dtype=float))
    assert compute_iou(tracker.update(image).box, box) > 0.6
