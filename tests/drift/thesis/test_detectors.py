from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from skimage import data

from benchmarks.drift_detector import detect_drift_reference
from sotlab.drift.base import Observation
from sotlab.drift.thesis.detectors import SaliencyDetector, SaliencyObjectnessDetector

OBSERVATION = Observation(np.zeros((50, 50, 3), np.uint8), np.array([10.0, 10, 20, 20]))


def stub_measurements(detector, saliency, objectness):
    detector.find_salient_regions = lambda _: SimpleNamespace(fraction=saliency)
    detector.compute_objectness = lambda _: objectness
    return detector


@pytest.mark.parametrize(
    ("saliency", "is_out_of_range"), [(0, 1), (0.375, 1), (0.38, 0), (0.62, 0), (0.625, 1), (1, 1)]
)
@pytest.mark.parametrize(("objectness", "is_low"), [(0, 1), (0.4, 1), (0.41, 0)])
def test_equation_36_with_its_bounds(saliency, is_out_of_range, objectness, is_low):
    assert stub_measurements(SaliencyObjectnessDetector(), saliency, objectness).check(
        OBSERVATION
    ).drifted == (is_out_of_range and is_low)
    assert (
        stub_measurements(SaliencyDetector(), saliency, objectness).check(OBSERVATION).drifted
        == is_out_of_range
    )


@pytest.mark.parametrize("params", [{"saliency_low": 0.1}, {"objectness_threshold": 0.2}])
def test_thresholds_change_the_decision(params):
    assert not stub_measurements(SaliencyObjectnessDetector(**params), 0.3, 0.3).check(OBSERVATION).drifted


def test_objectness_is_not_computed_when_saliency_is_in_range():
    detector = stub_measurements(SaliencyObjectnessDetector(), 0.5, 0)
    detector.compute_objectness = lambda _: pytest.fail("objectness was computed")
    assert not detector.check(OBSERVATION).drifted


def test_objectness_is_high_on_an_object_and_low_beside_it():
    image = np.full((300, 400, 3), 90, np.uint8)
    cv2.circle(image, (250, 180), 25, (20, 200, 240), cv2.FILLED)
    objectness = SaliencyObjectnessDetector().compute_objectness
    assert objectness(Observation(image, np.array([225.0, 155, 50, 50]))) > 0.7
    assert objectness(Observation(image, np.array([180.0, 155, 50, 50]))) < 0.4


def test_decisions_match_the_reference_implementation_on_photographs():
    rng, decisions = np.random.default_rng(0), []
    for name in ("astronaut", "chelsea", "coffee", "rocket"):
        image, box = getattr(data, name)()[..., ::-1].copy(), np.array([160.0, 110, 90, 90])
        for shift in rng.uniform(-1, 1, (8, 2)):
            observation = Observation(image, box + np.r_[shift * box[2:], 0, 0])
            decisions.append(SaliencyObjectnessDetector().check(observation).drifted)
            assert decisions[-1] == detect_drift_reference(observation)
    assert 0 < sum(decisions) < len(decisions)
