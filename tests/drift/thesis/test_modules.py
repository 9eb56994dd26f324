"""Each detector with each corrector, around a tracker."""

from functools import partial

import cv2
import numpy as np
import pytest

from sotlab.boxes import compute_iou, is_valid_box
from sotlab.drift.base import Observation
from sotlab.drift.module import DriftModule
from sotlab.drift.proposals.edgeboxes import EdgeBoxes
from sotlab.drift.thesis.correctors import ForegroundCorrector, GrabCutCorrector, ProposalCorrector
from sotlab.drift.thesis.detectors import ForegroundDetector, SaliencyDetector, SaliencyObjectnessDetector
from sotlab.structures.runs import CORRECTED, DETECTED
from sotlab.structures.steps import run_steps, to_steps
from sotlab.utils.errors import InputError
from tests.drift.support import DEGENERATE_BOXES, ReplayTracker, create_test_frame


def create_foreground_corrector(**params):
    return ForegroundCorrector(proposals=EdgeBoxes(), **params)


def create_rpn_corrector(**params):
    return ProposalCorrector(proposals=EdgeBoxes(), **params)


@pytest.mark.parametrize("detector", [SaliencyDetector, SaliencyObjectnessDetector, ForegroundDetector])
@pytest.mark.parametrize("corrector", [create_rpn_corrector, create_foreground_corrector, GrabCutCorrector])
@pytest.mark.parametrize("kind", ["colour", "grey", "blank"])
def test_degenerate_frames_and_boxes_give_valid_estimates(detector, corrector, kind):
    image = create_test_frame(kind)
    for first in (DEGENERATE_BOXES[0], DEGENERATE_BOXES[2]):
        always_drifted = detector(saliency_low=1, saliency_high=1)
        tracker = DriftModule(always_drifted, corrector()).wrap(ReplayTracker(DEGENERATE_BOXES))
        tracker.init(image, first)
        estimates = [tracker.update(image) for _ in DEGENERATE_BOXES]
        assert all(is_valid_box(estimate.box) for estimate in estimates)
        assert DETECTED in estimates[2].events
        assert estimates[2].box.tolist() == [500, 500, 20, 20]


@pytest.mark.parametrize(
    "create_corrector",
    [
        partial(create_rpn_corrector, aspect_tolerance=1, area_tolerance=1),
        partial(create_foreground_corrector, accept_from=0, lead=0),
        partial(GrabCutCorrector, seed_distance=0, min_shift=0),
    ],
    ids=["rpn", "foreground", "grabcut"],
)
def test_a_correction_is_a_valid_box_on_frames_of_any_size(create_corrector):
    corrections = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        size = np.ceil(rng.uniform(0, 11, 2) ** 2).astype(int)
        image = cv2.resize(rng.integers(0, 256, (12, 12, 3), np.uint8), size.tolist(), interpolation=0)
        first, observation = (
            Observation(image, rng.uniform((-0.3, -0.3, 0, 0), 1) * np.tile(size, 2)) for _ in "12"
        )
        corrector = create_corrector()
        run_steps(to_steps(corrector.init(first)))
        if (correction := run_steps(to_steps(corrector.correct(observation)))) is not None:
            assert is_valid_box(correction.box), seed
            corrections.append(correction)
    assert corrections


def test_a_drifted_box_is_corrected():
    image = np.full((200, 300, 3), 110, np.uint8)
    cv2.circle(image, (150, 100), 22, (30, 30, 220), cv2.FILLED)
    target, shifted = np.array([125, 75, 50, 50]), np.array([85, 75, 50, 50])
    # On a bare background EdgeBoxes also proposes loose boxes, which raise the objectness.
    detector = SaliencyObjectnessDetector(objectness_threshold=0.6)
    tracker = DriftModule(detector, create_rpn_corrector()).wrap(ReplayTracker([target, shifted]))
    tracker.init(image, target)
    assert tracker.update(image).events == ()
    estimate = tracker.update(image)
    assert estimate.events == (DETECTED, CORRECTED)
    assert compute_iou(estimate.box, target) > 3 * compute_iou(shifted, target)


@pytest.mark.parametrize(
    ("part_class", "name", "value"),
    [
        (SaliencyDetector, "saliency_high", 0.2),
        (SaliencyDetector, "spatial_sigma", 0),
        (SaliencyObjectnessDetector, "objectness_threshold", 40),
        (SaliencyObjectnessDetector, "max_proposals", 2.5),
        (create_rpn_corrector, "margin", float("nan")),
        (create_rpn_corrector, "histogram_bins", "many"),
        (GrabCutCorrector, "iterations", 0),
    ],
)
def test_an_invalid_parameter_is_named(part_class, name, value):
    with pytest.raises(InputError, match=f"{name}.*{value}"):
        part_class(**{name: value})


def test_the_proposal_corrector_needs_a_source():
    with pytest.raises(InputError, match="proposals=None"):
        ProposalCorrector(proposals=None)
