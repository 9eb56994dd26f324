from dataclasses import fields

import cv2
import numpy as np
import pytest

import sotlab
from sotlab.boxes import compute_iou, get_centres, is_valid_box, make_centred_boxes
from sotlab.geometry.overlap import compute_overlaps
from sotlab.trackers.gsdt.parameters import GSDTParameters
from sotlab.trackers.gsdt.tracker import GSDT, RotatingGSDT
from sotlab.utils.errors import InputError


def generate_texture(seed, width, height):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 6, width // 6, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


BACKGROUND, TARGET = generate_texture(0, 320, 240), generate_texture(1, 48, 36)
INITIAL_BOX = np.array([76.0, 82, 48, 36])


def render_frame(x=100, y=100, scale=1.0, degrees=0.0):
    warp = cv2.getRotationMatrix2D((23.5, 17.5), degrees, scale)
    warp[:, 2] += x - 24, y - 18
    return cv2.warpAffine(TARGET, warp, (320, 240), BACKGROUND.copy(), borderMode=cv2.BORDER_TRANSPARENT)


def create_initialised_tracker(tracker_class=GSDT, **parameters):
    tracker = tracker_class(**parameters)
    tracker.init(render_frame(), INITIAL_BOX)
    return tracker


def test_follows_a_target_that_moves_and_grows():
    tracker = create_initialised_tracker()
    for step in range(1, 31):
        x, y, scale = 100 + 4 * step, 100 + 20 * np.sin(step / 4), 1.01**step
        estimate = tracker.update(render_frame(x, y, scale))
        assert compute_iou(estimate.box, make_centred_boxes([x, y], INITIAL_BOX[2:] * scale)) > 0.75
        assert 0.5 < estimate.confidence <= 1


def test_the_rotating_tracker_follows_a_quarter_turn():
    tracker = create_initialised_tracker(RotatingGSDT)
    for degrees in range(3, 91, 3):
        box = tracker.update(render_frame(degrees=degrees)).box
    assert compute_iou(box, make_centred_boxes([100, 100], [36, 48])) > 0.85
    tracker.move(box + np.array([90, 50, 0, 0]))
    assert (
        compute_iou(
            tracker.update(render_frame(190, 150, degrees=90)).box, make_centred_boxes([190, 150], [36, 48])
        )
        > 0.85
    )


@pytest.mark.parametrize(
    "parameters",
    [
        {"beta": 0},
        {"kernel": "linear"},
        {"graph": "zhang"},
        {"negative_rule": "lowest"},
        {"score": "distance"},
        {"dimensions": 2},
        {"rounds": 1},
        {"temperature": 0},
        {"colour_weight": 0},
        {"object_affinity": 0, "background_affinity": 0},
        {"patch_size": 24, "block_size": 4, "particles": 150, "positives": 20, "negatives": 100},
    ],
    ids=str,
)
def test_each_variant_tracks_and_differs_from_the_default(parameters):
    frames = [render_frame(100 + 3 * step, 100 - 2 * step) for step in range(1, 5)]
    *_, default = map(create_initialised_tracker().update, frames)
    *_, variant = map(create_initialised_tracker(**parameters).update, frames)
    assert compute_iou(variant.box, INITIAL_BOX + np.array([12, -8, 0, 0])) > 0.7
    assert not np.array_equal(variant.box, default.box)


def test_the_seed_determines_the_boxes_even_after_reinitialisation():
    tracker = create_initialised_tracker(seed=3)
    first = tracker.update(render_frame(105, 98)).box
    tracker.init(render_frame(), INITIAL_BOX)
    assert np.array_equal(tracker.update(render_frame(105, 98)).box, first)
    assert not np.array_equal(create_initialised_tracker(seed=4).update(render_frame(105, 98)).box, first)


def test_an_occlusion_lowers_the_confidence_until_the_target_reappears():
    tracker = create_initialised_tracker()
    for _ in range(15):
        tracker.update(render_frame())
    assert max(tracker.update(BACKGROUND).confidence for _ in range(8)) < 0.35
    estimate = tracker.update(render_frame(125, 110))
    assert compute_iou(estimate.box, make_centred_boxes([125, 110], INITIAL_BOX[2:])) > 0.8
    assert estimate.confidence > 0.6


def test_move_keeps_the_model():
    tracker = create_initialised_tracker()
    tracker.move(make_centred_boxes([250, 175], INITIAL_BOX[2:]))
    assert get_centres(tracker.update(render_frame(260, 180)).box) == pytest.approx([260, 180], abs=1.5)


@pytest.mark.parametrize("tracker_class", [GSDT, RotatingGSDT])
@pytest.mark.parametrize(
    ("first", "later", "box"),
    [
        (BACKGROUND * 0, BACKGROUND * 0, INITIAL_BOX),
        (BACKGROUND * 0 + 200, BACKGROUND, INITIAL_BOX),
        (BACKGROUND, BACKGROUND * 0, INITIAL_BOX),
        (BACKGROUND, BACKGROUND, [50, 50, 1, 1]),
        (BACKGROUND, BACKGROUND, [50, 50, 0.01, 200]),
        (BACKGROUND, BACKGROUND, [-24, -18, 48, 36]),
        (BACKGROUND, BACKGROUND, [900, 900, 48, 36]),
        (BACKGROUND, BACKGROUND, [-1e6, -1e6, 3e6, 3e6]),
        (BACKGROUND[:1, :1], BACKGROUND[:1, :1], [0, 0, 1, 1]),
    ],
    ids=["black", "flat", "goes black", "tiny", "thin", "half outside", "outside", "huge", "one pixel"],
)
def test_degenerate_input_gives_finite_boxes(tracker_class, first, later, box):
    tracker = tracker_class()
    tracker.init(first, np.array(box, float))
    for _ in range(4):
        estimate = tracker.update(later)
        assert is_valid_box(estimate.box)
        assert 0 <= estimate.confidence <= 1


def test_the_smallest_sizes_give_finite_boxes():
    sizes = {"particles": 10, "rounds": 5, "positives": 2, "negatives": 2, "anchors": 1, "near_negatives": 1}
    tracker = create_initialised_tracker(**sizes, patch_size=4, block_size=4, template_size=2, dimensions=10)
    assert all(is_valid_box(tracker.update(render_frame(102, 101)).box) for _ in range(4))


@pytest.mark.parametrize("parameter", [field.name for field in fields(GSDTParameters)])
@pytest.mark.parametrize("value", [-1, float("nan"), "text"])
def test_an_invalid_parameter_is_named(parameter, value):
    with pytest.raises(InputError, match=f"{parameter}.*{value}"):
        GSDT(**{parameter: value})


@pytest.mark.parametrize("parameters", [{"block_size": 5}, {"anchors": 50}, {"particles": 20.5}])
def test_inconsistent_parameters_are_rejected(parameters):
    with pytest.raises(InputError, match=next(iter(parameters))):
        GSDT(**parameters)


def test_a_box_without_area_is_rejected():
    with pytest.raises(InputError, match=r"box.*0\D+5"):
        create_initialised_tracker().move(np.array([1.0, 1, 0, 5]))


def test_deer_is_within_the_papers_centre_error(reference_root):
    deer = sotlab.create("dataset", "otb", data_root=reference_root / "data").load("Deer")
    frames, tracker = deer.frames.read(range(len(deer))), sotlab.create("tracker", "gsdt")
    tracker.init(next(frames), deer.boxes[0])
    boxes = [tracker.update(image).box for image in frames]
    assert np.linalg.norm(get_centres(boxes) - get_centres(deer.boxes[1:]), axis=1).mean() < 9.3


def test_a_rotated_initial_box_gives_rotated_boxes():
    def create_rotated_box(degrees):
        return sotlab.Region.from_polygon(cv2.boxPoints(((100, 100), (48, 36), -degrees)))

    tracker = RotatingGSDT()
    tracker.init(render_frame(degrees=30), create_rotated_box(30))
    reported = sotlab.Regions.of(
        [tracker.update(render_frame(degrees=30 + 2 * step)).region for step in range(20)]
    )
    ground_truth = sotlab.Regions.of([create_rotated_box(30 + 2 * step) for step in range(20)])
    assert compute_overlaps(ground_truth, reported, "exact").min() > 0.8
    assert create_initialised_tracker(RotatingGSDT).update(render_frame()).region is None
