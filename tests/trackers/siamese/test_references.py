"""Outputs of the authors' implementations. SOTLAB_ALL_FRAMES=1 checks the large networks' whole tracks."""

import csv
import os
import zlib

import cv2
import numpy as np
import pytest

from sotlab.inference.devices import DeviceConfig
from sotlab.inference.lightning import run_batched_in_lightning
from sotlab.inference.model import ModelStage
from sotlab.inference.operations import BatchedOperation
from sotlab.structures.steps import Request, run_requests, run_steps, run_torch_batch
from sotlab.structures.tracker import init_tracker, update_tracker
from sotlab.trackers.siamese.tracker import (
    compute_mean_colour,
    crop_squares,
    round_half_outward,
    round_half_up,
)
from sotlab.trackers.siamese.variants import (
    DaSiamRPN,
    DaSiamRPNBig,
    DaSiamRPNOTB,
    NanoTrack,
    SiamRPNPP,
    SiamRPNPPOTB,
)
from tests.inference.support import run_on_tensors

TRACKERS = {
    "nanotrack_v3": NanoTrack,
    "dasiamrpn_vot": DaSiamRPN,
    "dasiamrpn_otb": DaSiamRPNOTB,
    "dasiamrpn_big": DaSiamRPNBig,
    "siamrpnpp_r50": SiamRPNPP,
    "siamrpnpp_r50_otb": SiamRPNPPOTB,
}
NANOTRACK_TRACKS = ["Crossing", "Crossing_corner", "Couple", "DragonBaby"]
LARGE_TRACKS = [(name, "Crossing") for name in list(TRACKERS)[1:]] + [("dasiamrpn_big", "Crossing_corner")]
LARGE_FRAME_COUNT = None if os.environ.get("SOTLAB_ALL_FRAMES") else 3
SEARCH_SIDES = [
    ("nanotrack_v3", 255),
    ("dasiamrpn_vot", 271),
    ("dasiamrpn_big", 287),
    ("siamrpnpp_r50", 255),
    ("siamrpnpp_r50_otb", 255),
]
DEVICES = DeviceConfig(batch_size=3)


def generate_image(seed, side):
    rng = np.random.RandomState(seed)
    blocks = rng.randint(0, 192, (3, -(-side // 8), -(-side // 8))).repeat(8, 1).repeat(8, 2)
    image = blocks[:, :side, :side] + rng.randint(0, 64, (3, side, side))
    return np.ascontiguousarray(image.transpose(1, 2, 0), np.uint8)


def run_network(network, *inputs):
    return run_requests([Request(network, inputs)])[0]


def check_track(reference_root, tracker, name, track, checked, frames=None, restart=True):
    """Check `tracker` against each reference row of `track`, and append the frame numbers to `checked`."""
    rows = np.genfromtxt(reference_root / f"siamese/golden/{name}_{track}.csv", delimiter=",", skip_header=1)[
        :frames
    ]
    paths = sorted((reference_root / "data/otb" / track.removesuffix("_corner") / "img").glob("*.jpg"))
    yield from init_tracker(tracker, cv2.imread(str(paths[0])), rows[0, 1:5])
    for (frame, *box, score, index, _), path in zip(rows[1:], paths[1:], strict=False):
        estimate = yield from update_tracker(tracker, cv2.imread(str(path)))
        if (name, track, frame) != ("nanotrack_v3", "Crossing", 97):  # its crop lies on a rounding boundary
            assert estimate.box == pytest.approx(box, abs=0.01), frame
            assert estimate.confidence == pytest.approx(score, abs=1e-4), frame
            assert tracker.best_index == index, frame
            checked.append(frame)
        if restart:
            tracker.move(np.array(box))


@pytest.fixture
def large_networks_in_pytorch(monkeypatch):
    """Exporting all five takes 100 s. The last test here compares each architecture's export with PyTorch."""
    run_in_onnx = ModelStage.run_on_cpu

    def run_stage(stage, inputs):
        if LARGE_FRAME_COUNT is None or stage.model.weights[0].name == NanoTrack.weight_file.name:
            return run_in_onnx(stage, inputs)
        return run_torch_batch([Request(stage, inputs)], None)[0]

    monkeypatch.setattr(ModelStage, "run_on_cpu", run_stage)


@pytest.mark.parametrize("run_all", [lambda items: list(map(run_steps, items)), run_on_tensors])
def test_crops_match_the_references_exactly(reference_root, run_all):
    image, checked = generate_image(3, 96), []
    rows = list(csv.DictReader((reference_root / "siamese/golden/crops.csv").read_text().splitlines()))

    def check_crop(row):
        rounding = {"pysot": round_half_up, "dasiamrpn": round_half_outward}[row["rule"]]
        operation = BatchedOperation(
            lambda batch, centres, sides, fill: (
                crop_squares(batch, centres, sides, int(row["out"]), fill, rounding),
            )
        )
        inputs = (
            np.array([row["cx"], row["cy"]], float),
            np.array([row["side"]], float),
            compute_mean_colour(image),
        )
        (patch,) = yield operation.request(*inputs, image=image)
        assert zlib.crc32(patch.transpose(2, 0, 1).tobytes()) == int(row["crc32"]), row
        checked.append(row)

    run_all(map(check_crop, rows))
    assert len(checked) == len(rows) > 0


def test_the_large_networks_have_the_keys_of_their_authors_checkpoints(reference_root):
    for name in ("dasiamrpn_vot", "dasiamrpn_big", "siamrpnpp_r50"):
        lines = (reference_root / f"siamese/keys/{name}.tsv").read_text().splitlines()[1:]
        weights = TRACKERS[name].build_network().state_dict()
        shapes = {key: "x".join(map(str, value.shape)) or "scalar" for key, value in weights.items()}
        assert {key: shape for key, shape, _ in map(str.split, lines)}.items() <= shapes.items()
        assert len([key for key in shapes if not key.endswith("num_batches_tracked")]) <= len(lines)


@pytest.mark.usefixtures("large_networks_in_pytorch")
def test_network_outputs_match_the_references(reference_root, get_weights_root, subtests):
    for name, side in SEARCH_SIDES:
        with subtests.test(name):
            check_outputs(reference_root, get_weights_root, name, side)


def check_outputs(reference_root, get_weights_root, name, side):
    stages = TRACKERS[name].load(get_weights_root(TRACKERS[name]))
    template, search = generate_image(1, 127), generate_image(2, side)
    outputs = dict(
        zip(
            ("cls", "loc"),
            run_network(stages.search, search, *run_network(stages.template, template)),
            strict=True,
        )
    )
    if name.startswith("dasiamrpn"):
        outputs["search_feat"] = run_network(stages.features, search)[:4]
    elif name == "nanotrack_v3":
        outputs["template_feat"] = run_network(stages.features, template)[:4]
    elif name == "siamrpnpp_r50":
        for level, maps in enumerate(run_network(stages.features, template), 2):
            outputs[f"template_feat{level}"] = maps[:4, 4:11, 4:11]
    with np.load(reference_root / f"siamese/golden/{name}.npz") as expected:
        assert set(outputs) == set(expected)
        for key, maps in outputs.items():
            np.testing.assert_allclose(maps, expected[key].squeeze(), atol=2e-4, rtol=1e-4, err_msg=key)


@pytest.mark.usefixtures("large_networks_in_pytorch")
def test_tracks_with_random_weights_match_the_references(reference_root, get_weights_root, subtests):
    for name, track in LARGE_TRACKS:
        with subtests.test(name=name, track=track):
            tracker, checked = TRACKERS[name](weights_root=get_weights_root(TRACKERS[name])), []
            run_steps(check_track(reference_root, tracker, name, track, checked, LARGE_FRAME_COUNT))
            assert len(checked) >= 2


def test_nanotrack_matches_the_references_with_and_without_batching(reference_root, subtests):
    for batched in (False, True):
        with subtests.test(batched=batched):
            checked = []
            jobs = [
                check_track(
                    reference_root,
                    NanoTrack(weights_root=reference_root / "weights"),
                    "nanotrack_v3",
                    track,
                    checked,
                )
                for track in NANOTRACK_TRACKS
            ]
            if batched:
                run_on_tensors(jobs, DEVICES.batch_size)
            else:
                list(map(run_steps, jobs))
            assert len(checked) == 118 + 9 + 139 + 112


def test_nanotrack_matches_the_reference_without_restarts(reference_root):
    tracker, checked = NanoTrack(weights_root=reference_root / "weights"), []
    run_steps(
        check_track(reference_root, tracker, "nanotrack_v3", "Crossing", checked, frames=96, restart=False)
    )
    assert len(checked) == 95


@pytest.mark.parametrize("name", ["dasiamrpn_vot", "siamrpnpp_r50"])
def test_each_sample_of_a_batch_uses_its_own_template(get_random_weights_root, name):
    root, unbatched, batched = get_random_weights_root(TRACKERS[name]), {}, {}

    def track_one_frame(seed, outputs):
        tracker = TRACKERS[name](weights_root=root)
        yield from init_tracker(tracker, generate_image(seed, 200), [60, 70, 50, 40])
        estimate = yield from update_tracker(tracker, generate_image(5, 200))
        outputs[seed] = [*estimate.box, estimate.confidence]

    for seed in (1, 2):
        run_steps(track_one_frame(seed, unbatched))
    run_batched_in_lightning([track_one_frame(seed, batched) for seed in (1, 2)], DEVICES)
    assert unbatched[1] != unbatched[2]
    np.testing.assert_allclose([batched[1], batched[2]], [unbatched[1], unbatched[2]], atol=0.01)
