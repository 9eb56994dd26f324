import subprocess
import sys

import cv2
import numpy as np
import pytest

from sotlab.boxes import compute_iou, is_valid_box
from sotlab.datasets.davis import DAVIS
from sotlab.datasets.folder import Folder
from sotlab.datasets.otb import OTB
from sotlab.inference import sessions
from sotlab.inference.devices import DeviceConfig
from sotlab.inference.lightning import run_batched_in_lightning
from sotlab.structures.tracker import init_tracker, update_tracker
from sotlab.trackers.sam2.tracker import Sam2
from sotlab.utils.errors import InputError

BALL_SIDE = 36


@pytest.fixture
def tracker(nanotrack_root, sam2_directory):
    return Sam2(weights_root=nanotrack_root)


def render_frame(*corners):
    """Return a frame with a striped ball at each of the top left `corners`."""
    noise = np.random.default_rng(0).integers(0, 70, (45, 80, 3), np.uint8)
    image = cv2.resize(noise + np.uint8([40, 110, 50]), (640, 360), interpolation=cv2.INTER_CUBIC)
    for x, y in corners:
        cv2.circle(image, (x + 18, y + 18), 18, (30, 40, 230), cv2.FILLED)
        cv2.line(image, (x + 8, y + 12), (x + 28, y + 24), (250, 250, 250), 4)
    return image


def get_ball_box(x, y):
    return np.array([x, y, BALL_SIDE, BALL_SIDE], float)


def track_ball(tracker, frame_count=3):
    tracker.init(render_frame((60, 60)), get_ball_box(60, 60))
    return [tracker.update(render_frame((60 + 3 * frame, 60))) for frame in range(1, frame_count + 1)]


@pytest.mark.parametrize(
    "start", [get_ball_box(60, 60), (70, 86), (render_frame((60, 60)) != render_frame()).any(axis=2)]
)
def test_a_box_a_click_and_a_mask_each_give_the_whole_ball(tracker, start):
    tracker.init(render_frame((60, 60)), start)
    estimate = tracker.update(render_frame((66, 63)))
    actual, expected = (
        estimate.region.pixels((360, 640)),
        (render_frame((66, 63)) != render_frame()).any(axis=2),
    )
    assert (actual & expected).sum() > 0.9 * (actual | expected).sum()
    assert compute_iou(estimate.box, get_ball_box(66, 63)) > 0.85
    assert estimate.confidence > 0.8
    assert not estimate.absent


def test_a_click_on_fur_segments_the_whole_animal(tracker, reference_root):
    sequence = Folder(root=reference_root / "data/vot_masks").load("monkey")
    first, second = sequence.frames.read(range(2))
    tracker.init(first, (200, 360))
    assert compute_iou(tracker.update(second).box, sequence.boxes[1]) > 0.8


def test_an_absent_target_is_redetected_across_the_frame(tracker):
    track_ball(tracker)
    absent_estimates = [tracker.update(render_frame()) for _ in range(4)]
    assert all(
        estimate.absent and estimate.region is None and estimate.confidence < 0.1
        for estimate in absent_estimates
    )
    redetected = next(
        estimate for _ in range(30) if not (estimate := tracker.update(render_frame((540, 280)))).absent
    )
    assert compute_iou(redetected.box, get_ball_box(540, 280)) > 0.8


def test_move_keeps_the_memory_bank(tracker):
    track_ball(tracker)
    tracker.move(get_ball_box(500, 250))
    assert compute_iou(tracker.update(render_frame((70, 60), (508, 255))).box, get_ball_box(508, 255)) > 0.8


def test_a_nearby_distractor_stays_out_of_the_mask(tracker):
    track_ball(tracker)
    for x in range(10, 130, 15):
        estimate = tracker.update(render_frame((70, 60), (x, 102)))
        assert compute_iou(estimate.region.box, get_ball_box(70, 60)) > 0.8


def test_abrupt_camera_motion_does_not_cause_a_jump_to_a_distractor(tracker):
    scene = render_frame((300, 160), (200, 160))
    tracker.init(scene, get_ball_box(300, 160))
    tracker.update(scene)
    assert compute_iou(tracker.update(np.roll(scene, 70, axis=1)).box, get_ball_box(370, 160)) > 0.8


def test_a_head_mask_does_not_leak_to_the_body(tracker, reference_root):
    sequence = OTB(root=reference_root / "data/otb").load("DragonBaby")
    first, *others = sequence.frames.read(range(20))
    tracker.init(first, sequence.boxes[0])
    assert compute_iou([tracker.update(image).box for image in others], sequence.boxes[1:20]).min() > 0.5


def test_int8_masks_are_close_to_float_masks(tracker, reference_root):
    unquantised = Sam2(weights_root=tracker.weights_root, int8=False)
    sequence = DAVIS(root=reference_root / "data/davis").load("libby")
    first, *others = sequence.frames.read(range(4))
    for variant in (tracker, unquantised):
        variant.init(first, sequence.regions[0])
    for image in others:
        one, other = (variant.update(image).region.pixels(image.shape) for variant in (tracker, unquantised))
        assert (one & other).sum() > 0.9 * (one | other).sum()


def test_results_do_not_depend_on_the_thread_count(tracker, monkeypatch):
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(sessions._settings, "thread_count", threads)
        results.append([(*estimate.box, estimate.confidence) for estimate in track_ball(tracker)])
    assert results[0] == results[1]


def test_the_memory_bank_is_bounded_and_stays_on_the_device(tracker):
    def track():
        yield from init_tracker(tracker, render_frame((60, 60)), get_ball_box(60, 60))
        for frame in range(1, 9):
            estimate = yield from update_tracker(tracker, render_frame((60 + frame, 60)))
        assert compute_iou(estimate.box, get_ball_box(68, 60)) > 0.85

    run_batched_in_lightning([track()], DeviceConfig(precision="bf16-mixed"))
    assert [memory.frame for memory in tracker._segmenter.memory.recent] == [8, 7, 6, 5, 4, 3]
    assert not isinstance(tracker._segmenter.operations.table.arrays["memories 0"], np.ndarray)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("shape", "box"),
    [
        ((360, 640), (630, 350, 40, 40)),
        ((360, 640), (100, 0, 1, 360)),
        ((360, 640), (-10, -10, 1e6, 1e6)),
        ((360, 640), (70, 70, 1.5, 1.5)),
        ((3, 5), (1, 1, 2, 2)),
    ],
)
def test_degenerate_initial_boxes_give_valid_boxes(tracker, shape, box):
    image = render_frame((60, 60))[: shape[0], : shape[1]]
    tracker.init(image, box)
    assert all(is_valid_box(tracker.update(frame).box) for frame in (image, np.zeros_like(image), image))


def test_invalid_input_is_named(tracker, tmp_path):
    with pytest.raises(InputError, match=r"700.*640x360"):
        tracker.init(render_frame(), get_ball_box(700, 0))
    with pytest.raises(InputError, match=r"uint8.*\(360, 640\)"):
        tracker.init(render_frame()[..., 0], get_ball_box(0, 0))
    with pytest.raises(InputError, match=r"size.*230"):
        Sam2(size=230)
    with pytest.raises(InputError, match="tiny, small"):
        Sam2.weight_files(model=str(tmp_path))


def test_a_click_initialises_every_tracker_of_a_job(tracker, workspace):
    (workspace.path / "clip").mkdir()
    for frame in range(3):
        cv2.imwrite(str(workspace.path / f"clip/{frame}.png"), render_frame((60 + 3 * frame, 60)))
    overrides = "dataset=video", "dataset.path=clip", f"weights_root={tracker.weights_root}", "export=[pysot]"
    directory = workspace.run(*overrides, "dataset.click=[70,86]", "tracker=[sam2,csrt]").directory
    files = list(directory.rglob("clip.txt"))
    assert len(files) == 2
    for path in files:
        assert (
            compute_iou(np.loadtxt(path, delimiter=","), [get_ball_box(x, 60) for x in (60, 63, 66)]).min()
            > 0.8
        )


def test_a_warm_cache_avoids_importing_pytorch_and_transformers(tracker):
    track_ball(tracker, 1)
    code = f"""
import sys, numpy, sotlab
tracker = sotlab.create("tracker", "sam2", weights_root={str(tracker.weights_root)!r})
image = numpy.zeros((99, 99, 3), "uint8")
tracker.init(image, (9, 9, 30, 30)), tracker.update(image)
print(*{{"torch", "lightning", "transformers"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
