import numpy as np
import pytest

from sotlab.boxes import get_centres
from sotlab.drift.appearance import WindowScheduler, crop_patch
from sotlab.drift.proposals.siamese import tile_frame
from sotlab.trackers.siamese.tracker import compute_context_size


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_the_frame_nearest_first(seed):
    rng = np.random.default_rng(seed)
    frame_size = rng.integers(20, 900, 2)
    origin = np.r_[rng.uniform(0, frame_size), rng.uniform(10, 200, 2)]
    centres = get_centres(tile_frame(np.zeros((*frame_size[::-1], 3)), origin))
    points = rng.uniform(0, frame_size, (50, 1, 2))
    assert np.abs(points - centres).max(axis=2).min(axis=1).max() <= 0.7 * compute_context_size(*origin[2:])
    assert (np.diff(np.linalg.norm(centres - get_centres(origin), axis=1)) > -1e-9).all()


def draw_red_box(x, y):
    image = np.full((480, 640, 3), 90, np.uint8)
    image[y : y + 20, x : x + 30] = (0, 0, 220)
    return image, np.array([x, y, 30.0, 20.0])


def test_the_first_window_is_the_colour_peak_and_the_second_is_the_nearest_tile():
    (before, origin), (after, moved) = draw_red_box(20, 30), draw_red_box(560, 400)
    scheduler = WindowScheduler()
    scheduler.update(crop_patch(before, origin), origin)
    scheduler.restart()
    assert scheduler.select_next_window(after, origin) == pytest.approx(moved, abs=6)
    assert scheduler.select_next_window(after, origin) == pytest.approx(origin, abs=40)
