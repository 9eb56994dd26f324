import numpy as np
import pytest

from sotlab.trackers.gsdt.features import ColourContrastModel, SearchRegion
from sotlab.trackers.gsdt.parameters import GSDTParameters

BOX = np.array([40.0, 40, 20, 20])


def create_search_region(left):
    image = np.full((100, 100, 3), 90, np.uint8)
    image[40:60, left : left + 20] = (20, 20, 220)
    return SearchRegion(image, np.full(2, 50.0), np.full(2, 50.0), BOX[2:], GSDTParameters())


def test_contrast_is_the_target_fraction_of_a_box_minus_that_of_its_ring():
    contrast = ColourContrastModel(create_search_region(40), BOX)
    contrast.set_search_region(create_search_region(60))
    on_target, half_on_target, off_target, outside = contrast.score_boxes(
        BOX + np.outer([20, 10, -20, 500], [1, 0, 0, 0])
    )
    assert on_target == pytest.approx(1, abs=1e-3)
    assert half_on_target == pytest.approx(0.5 - 5 * 20 / (30 * 30 - 20 * 20), abs=1e-3)
    assert off_target == pytest.approx(0, abs=1e-3) and outside == 0
