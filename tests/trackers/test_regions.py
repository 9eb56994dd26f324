"""Polygons and masks, from a tracker's output to the scores, the store, the videos and VOT's files."""

import logging
import re
import zipfile
from argparse import Namespace

import cv2
import numpy as np
import pytest

import sotlab
from sotlab.drift.base import Corrector, Detector, Verdict
from sotlab.drift.module import DriftModule
from sotlab.structures.steps import run_steps
from sotlab.structures.tracker import init_tracker, to_estimate, update_tracker
from sotlab.worker.adapters import adapt_tracker
from tests import toolkit
from tests.support import FAST_OVERRIDES, write_lines

IMAGE = np.zeros((20, 30, 3), np.uint8)
MASK = np.pad(np.eye(4, dtype=bool), ((2, 14), (5, 21)))
DIAMOND = [[7, 2], [9, 4], [7, 6], [5, 4]]
REGIONS = {
    "box": sotlab.Region.from_box([5, 2, 4, 4]),
    "polygon": sotlab.Region.from_polygon(DIAMOND),
    "mask": sotlab.Region.from_mask(MASK),
}
THRESHOLD_TRACKER_SOURCE = """
    @sotlab.register("tracker", "bright")
    class ThresholdTracker:
        starts_from = "mask"
        deterministic = True

        def init(self, image, mask):
            assert mask[image[..., 0] > 200].all()

        def update(self, image):
            return image[..., 0] > 200, 0.5
"""


def write_disc_sequence(directory, length=12, masks=True):
    """Write a sequence of a moving white disc, which is absent on the fifth frame."""
    rows = []
    directory.mkdir(parents=True)
    for frame in range(length):
        image = np.full((64, 96, 3), 60, np.uint8)
        cv2.circle(image, (20 + 3 * frame, 30), 12, (255,) * 3 if frame != 4 else (60,) * 3, -1)
        cv2.imwrite(str(directory / f"{frame + 1}.png"), image)
        region = sotlab.Region.from_mask(image[..., 0] > 200)
        rows.append((region if masks else sotlab.Region(region.box)).to_text())
    write_lines(directory / "groundtruth.txt", *rows)


@pytest.mark.parametrize(
    ("output", "kind"),
    [
        (MASK, "mask"),
        ((MASK.astype(np.uint8) * 255, 0.5), "mask"),
        (MASK[None].astype(np.float32), "mask"),
        (sotlab.Region.from_mask(np.eye(4), x=5, y=2), "mask"),
        (sotlab.Estimate([5, 2, 4, 4], region=MASK), "mask"),
        (DIAMOND, "polygon"),
        ((np.ravel(DIAMOND), 0.5), "polygon"),
        (np.array([[5, 2, 4, 4]]), "box"),
    ],
)
def test_every_output_form_converts_to_an_estimate(output, kind):
    estimate = to_estimate(to_estimate(output, IMAGE), IMAGE)
    assert estimate.box.tolist() == [5, 2, 4, 4]
    assert estimate.whole_region().to_text() == REGIONS[kind].to_text()


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (MASK * 0.7, "scores.*float64"),
        (np.ones((8, 8)), r"shape \(8, 8\)"),
        ([1, 1, 5, 5, 0.9, 0], r"got \[1, 1, 5, 5, 0\.9, 0\]"),
    ],
)
def test_an_ambiguous_output_is_rejected(output, message):
    with pytest.raises(TypeError, match=message):
        to_estimate(output, IMAGE)


def test_an_empty_mask_means_an_absent_target():
    assert to_estimate((~np.ones_like(MASK), 0.1), IMAGE) == sotlab.Estimate(None, 0.1, absent=True)


@pytest.mark.parametrize("region_kind", REGIONS)
def test_a_tracker_is_initialised_with_the_form_in_starts_from(region_kind):
    received = {}

    class RecordingTracker:
        def __init__(self, starts_from):
            self.starts_from = starts_from

        def init(self, image, start):
            received[self.starts_from] = start

    for form in (*REGIONS, "richest"):
        run_steps(init_tracker(RecordingTracker(form), IMAGE, REGIONS[region_kind]))
    expected_polygon = DIAMOND if region_kind == "polygon" else [[5, 2], [9, 2], [9, 6], [5, 6]]
    assert received["box"].tolist() == [5, 2, 4, 4]
    assert received["richest"].to_text() == REGIONS[region_kind].to_text()
    assert received["polygon"].tolist() == expected_polygon
    assert received["mask"].shape == (20, 30)
    assert received["mask"].sum() == {"box": 16, "polygon": 8, "mask": 4}[region_kind]


@pytest.mark.parametrize("region_kind", ["box", "mask"])
def test_pytracking_and_pysot_segmenters_are_adapted(region_kind):
    class Pytracking:
        def initialize(self, image, info):
            assert ("init_mask" in info) == (region_kind == "mask")

        def track(self, image, info):
            return {"target_bbox": [5, 2, 4, 4], "segmentation": MASK.astype(np.float32)}

    class Pysot:
        def init(self, image, box):
            pass

        def track(self, image):
            return {"bbox": [5, 2, 4, 4], "mask": 0.1 + 0.3 * MASK, "polygon": np.ravel(DIAMOND).tolist()}

    for style, kind in ((Pytracking, "mask"), (Pysot, "mask" if region_kind == "mask" else "polygon")):
        tracker = adapt_tracker(style())
        tracker.init(IMAGE, REGIONS[region_kind])
        assert run_steps(update_tracker(tracker, IMAGE)).region.to_text() == REGIONS[kind].to_text()


def test_masks_from_another_interpreter_reach_the_store_the_video_and_the_toolkit(workspace, other_python):
    workspace.write_plugin("bright", THRESHOLD_TRACKER_SOURCE)
    write_disc_sequence(workspace.path / "videos/disc")
    overrides = (
        "dataset=folder",
        "dataset.root=videos",
        "tracker=[bright,mosse]",
        "protocol=anchors",
        *FAST_OVERRIDES,
    )
    result = workspace.run(*overrides, f"python={other_python}", "video=true", "export=[vot,vot_binary]")
    scores = sotlab.load(result.directory)
    assert scores.basis.overlaps == ("mask",)
    (warning,) = [item for item in result.warnings if item.code == "mixed_region_kinds"]
    assert warning.tracker == "mosse" and re.search("boxes.*masks", warning.message)
    assert scores.totals["accuracy"][0] == pytest.approx(11 / 12) and scores.totals["accuracy"][1] < 0.7

    stored = [sotlab.read_run(path) for path in workspace.list_stored_runs() if path.parent.name == "bright"]
    (run,) = [run for run in stored if run.backward]
    ground_truth = (workspace.path / "videos/disc/groundtruth.txt").read_text().split()
    assert [run.regions[1].to_text(), bool(run.absent[7])] == [ground_truth[10], True]
    assert np.loadtxt(workspace.list_stored_runs()[0], delimiter=",").shape == (12, 8)
    assert workspace.run(*overrides, f"python={other_python}").tracked_count == 0

    capture = cv2.VideoCapture(str(result.directory / "videos/disc.mp4"))
    blue, _, red = [capture.read()[1] for _ in range(3)][2][150, 130]
    assert red > 230 and blue < 200  # the white disc, under the first tracker's orange

    for kind in ("vot", "vot_binary"):
        directory = result.directory / "export" / kind
        toolkit.assert_scores_match(scores, toolkit.compute_anchor_scores(directory))
        pytest.importorskip("vot.utilities.cli").do_pack(
            Namespace(workspace=str(directory), tracker="bright")
        )
        with zipfile.ZipFile(next(directory.glob("bright_*.zip"))) as archive:
            assert {"manifest.yml", "baseline/disc/disc_00000011_time.value"} <= set(archive.namelist())


class ThresholdTracker:
    starts_from = "mask"

    def init(self, image, mask):
        assert mask[image[..., 0] > 200].all()

    def update(self, image):
        return image[..., 0] > 200


def test_a_mask_tracker_on_boxes_and_under_resets_and_drift_correction(tmp_path):
    write_disc_sequence(tmp_path / "boxes/disc", masks=False)
    write_disc_sequence(tmp_path / "masks/disc", length=16)
    on_boxes = sotlab.evaluate(tmp_path / "boxes", ThresholdTracker, measures="aor", store=tmp_path / "store")
    assert (on_boxes.totals["aor"], on_boxes.basis.overlaps) == ([1], ("box",))
    (warning,) = [item for item in on_boxes.diagnostics if item.code == "mixed_region_kinds"]
    assert warning.tracker == "ThresholdTracker" and re.search("masks.*boxes", warning.message)
    options = {"protocol": "reset", "drift": NoOpDriftModule, "store": tmp_path / "store"}
    reset = sotlab.evaluate(tmp_path / "masks", ThresholdTracker, **options)
    assert (reset.totals["failures"], reset.totals["accuracy"]) == ([0, 0], [1, 1])
    assert not [item for item in reset.diagnostics if item.severity == logging.ERROR]


class NoOpDriftModule:
    """A drift module whose detector never reports drift."""

    def wrap(self, tracker):
        detector = type("NeverDrifted", (Detector,), {"check": lambda *_: Verdict(False)})
        return DriftModule(detector(), Corrector()).wrap(tracker)


def test_another_initial_mask_with_the_same_box_invalidates_the_run(tmp_path):
    write_disc_sequence(tmp_path / "d/disc")
    path, tracked_counts = tmp_path / "d/disc/groundtruth.txt", []
    for first in (path.read_text().split()[0], "m8,18,25,25,0,625"):
        write_lines(path, first, *path.read_text().split()[1:])
        tracked_counts.append(
            sotlab.evaluate(tmp_path / "d", "mosse", store=tmp_path / "store").runs.tracked_count
        )
    assert tracked_counts == [1, 1]


def test_a_sequence_with_only_initial_masks_is_tracked_and_exported_as_a_workspace(workspace):
    workspace.write_plugin("bright", THRESHOLD_TRACKER_SOURCE)
    directory = workspace.path / "data/vots/disc"
    write_disc_sequence(directory)
    first = (directory / "groundtruth.txt").read_text().split()[0]
    (directory / "groundtruth.txt").unlink()
    write_lines(directory / "groundtruth_1.txt", first)
    write_lines(directory / "groundtruth_2.txt", first, *[0] * 11)
    result = workspace.run("dataset=vots", "tracker=bright")
    assert "unscorable_dataset" in result.codes
    pytest.importorskip("vot.utilities.cli").do_pack(
        Namespace(workspace=str(result.directory / "export/vot"), tracker="bright")
    )
    with zipfile.ZipFile(next(result.directory.glob("export/vot/*.zip"))) as archive:
        assert len(archive.read("baseline/disc/disc_2_001.txt").split()) == 12


@pytest.mark.parametrize("corners", [0, 1, 2])
def test_a_contour_without_area_is_invalid(corners):
    assert to_estimate(np.full((corners, 1, 2), 9), IMAGE) == sotlab.Estimate(None, None, True, ("invalid",))


def test_a_segmenter_is_not_rescaled_after_a_rescaled_start(tmp_path):
    write_disc_sequence(tmp_path / "d/disc", length=3, masks=False)
    scores = sotlab.evaluate(
        tmp_path / "d", PromptFreeTracker, protocol="sre", store=tmp_path / "store", workers=1
    )
    assert scores.totals["aor"] == [1]


class PromptFreeTracker(ThresholdTracker):
    def init(self, image, mask):
        pass


def test_tensors_are_accepted_as_boxes_masks_and_confidences():
    import torch

    for region in (torch.tensor([[5.0, 2, 4, 4]]), torch.from_numpy(MASK)):
        estimate = to_estimate((region, torch.tensor([[0.5]])), IMAGE)
        assert (estimate.box.tolist(), estimate.confidence) == ([5, 2, 4, 4], 0.5)
    with pytest.raises(TypeError, match=r"Estimate\(box, region=mask\)"):
        to_estimate(([5, 2, 4, 4], MASK), IMAGE)
