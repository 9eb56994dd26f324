import numpy as np
import pytest

from sotlab.datasets.sequence import Sequence
from sotlab.measures.auxiliary import TIMELINE_DIGITS, OverlapTimeline, Speed
from sotlab.measures.comparison import RunComparison
from sotlab.measures.rules import get_rules
from sotlab.structures.regions import Regions
from sotlab.structures.runs import Run
from tests.measures.scoring import compute_measure, make_run

BOX = [10.0, 10, 20, 20]


def test_timeline_has_the_mean_and_events_of_each_bin():
    ground_truth = np.tile(BOX, (600, 1))
    boxes = ground_truth.copy()
    boxes[302:] += 100
    ground_truth[500:504] = np.nan
    run = Run(Regions(boxes[100:]), start=100, events={"corrected": [0, 1, 300]})
    digits, event_bins = OverlapTimeline().statistic(
        RunComparison(Sequence("s", ground_truth), [run], get_rules("boxes", "one-pass"))
    )
    assert digits == "-" * 25 + TIMELINE_DIGITS[50] * 50 + TIMELINE_DIGITS[25] + "0" * 49 + "-" + "0" * 24
    assert event_bins == {"corrected": [25, 100]}


def test_speed_is_frames_over_total_time():
    run = make_run([BOX, BOX], times=np.array([0.001, 0.1]))
    assert compute_measure(Speed(), [([BOX, BOX], run)]) == pytest.approx(19.8, abs=0.01)
