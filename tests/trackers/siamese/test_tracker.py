import subprocess
import sys

import cv2
import numpy as np
import pytest
from skimage import data

from sotlab.boxes import compute_iou, is_valid_box
from sotlab.inference.crops import crop_image
from sotlab.inference.devices import DeviceConfig
from sotlab.inference.lightning import run_batched_in_lightning
from sotlab.structures.tracker import init_tracker, update_tracker
from sotlab.trackers.siamese.tracker import compute_mean_colour
from sotlab.trackers.siamese.variants import DaSiamRPN, NanoTrack
from sotlab.utils.errors import InputError
from sotlab.utils.processes import get_default_worker_count

TARGET_BOX = np.array([205.0, 151, 17, 50])


@pytest.fixture
def tracker(reference, random_nanotrack):
    return NanoTrack(weights_root=reference / "weights" if reference else random_nanotrack)


@pytest.fixture
def frame(reference):
    if reference:
        return cv2.imread(str(reference / "data/otb/Crossing/img/0001.jpg"))
    return cv2.resize(data.astronaut(), (360, 240))


def test_move_keeps_the_template(nanotrack_root, frame):
    tracker, shift = NanoTrack(weights_root=nanotrack_root), np.array([-150, 0, 0, 0])
    tracker.init(frame, TARGET_BOX)
    tracker.move(TARGET_BOX + shift + [12, 9, 0, 0])
    estimate = tracker.update(np.roll(frame, -150, axis=1))
    assert compute_iou(estimate.box, TARGET_BOX + shift) > 0.7


@pytest.mark.parametrize(
    "box", [(0, 0, 0.2, 0.2), (-500, -500, 20, 20), (0, 0, 360, 240), (10, 10, 1e6, 1e6), (100, 0, 1, 240)]
)
@pytest.mark.filterwarnings("error")
def test_extreme_boxes_give_valid_boxes(tracker, frame, box):
    tracker.init(frame, box)
    assert all(is_valid_box(tracker.update(frame).box) for _ in range(2))


def track_in_both_precisions(tracker, frame):
    estimates = []

    def track():
        yield from init_tracker(tracker, frame, TARGET_BOX)
        estimates.append((yield from update_tracker(tracker, frame)))

    for precision in ("32-true", "bf16-mixed"):
        run_batched_in_lightning([track()], DeviceConfig(precision=precision))
    return estimates


def test_mixed_precision_changes_the_confidence_slightly(tracker, frame):
    full, mixed = track_in_both_precisions(tracker, frame)
    assert 0 < abs(full.confidence - mixed.confidence) < 0.2


@pytest.mark.usefixtures("reference_root")  # random weights give no clear peak
def test_mixed_precision_gives_nearly_the_same_box(tracker, frame):
    full, mixed = track_in_both_precisions(tracker, frame)
    assert 0.8 < compute_iou(full.box, mixed.box) < 1


def test_a_warped_crop_is_close_to_a_padded_one(frame, monkeypatch):
    smooth = cv2.GaussianBlur(frame, (0, 0), 2)
    arguments = (smooth, (-210, -50, 500, 500), 255, compute_mean_colour(frame))
    padded = crop_image(*arguments)
    monkeypatch.setattr("sotlab.inference.crops.MAX_PADDED_SIDE", 100)
    assert np.abs(crop_image(*arguments).astype(int) - padded).max() <= 3


def test_invalid_input_is_named(tracker, frame):
    with pytest.raises(InputError, match=r"uint8.*\(240, 360\)"):
        tracker.init(frame[..., 0], TARGET_BOX)
    with pytest.raises(InputError, match=r"box.*0\D+5"):
        tracker.init(frame, [1, 1, 0, 5])
    with pytest.raises(InputError, match="window_weight"):
        NanoTrack(window_weight=2)


def test_missing_weights_are_an_error(tmp_path):
    with pytest.raises(InputError, match=f"drive/folders/.*{tmp_path}"):
        DaSiamRPN(weights_root=tmp_path).init(np.zeros((50, 50, 3), np.uint8), [5, 5, 20, 20])


def test_torch_is_imported_only_when_a_tracker_starts():
    code = """
import sys
from sotlab.inference.devices import resolve_devices
from sotlab.trackers.siamese import variants
variants.NanoTrack(), variants.DaSiamRPN(), variants.SiamRPNPP()
resolve_devices(dict(accelerator="cpu", devices=1, precision=32, batch_size=8))
print(*{"torch", "lightning", "numba"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_a_users_network_bypasses_the_onnx_cache(tracker, frame):
    class ZeroLogitTracker(NanoTrack):
        @classmethod
        def build_network(cls):
            network = super().build_network()
            network.ban_head.cls_logits.register_forward_hook(lambda _, __, logits: logits * 0)
            return network

    modified = ZeroLogitTracker(weights_root=tracker.weights_root)
    modified.init(frame, TARGET_BOX)
    assert modified.update(frame).confidence == 0.5
    assert callable(modified.load(modified.weights_root).features)


@pytest.mark.usefixtures("two_cores")
def test_a_cpu_job_needs_no_pytorch_and_gives_a_single_video_all_cores(tracker, frame, workspace):
    tracker.init(frame, TARGET_BOX)
    tracker.update(frame)  # which fills the cache
    overrides = (
        "tracker=nanotrack",
        f"weights_root={tracker.weights_root}",
        "report=false",
        *workspace.write_videos(1),
    )
    workspace.run(*overrides)
    stored = "".join(
        path.read_text() for path in (workspace.path / "outputs/store/nanotrack").rglob("*") if path.is_file()
    )
    assert "onnxruntime" in stored and "torch" not in stored and "lightning" not in stored
    assert f'"threads":{get_default_worker_count()}' in stored.replace(" ", "")
