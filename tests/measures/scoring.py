"""Helpers that score arrays directly, without files."""

import numpy as np

from sotlab.datasets.sequence import Sequence
from sotlab.measures.base import Scoring
from sotlab.measures.comparison import RunComparison
from sotlab.measures.rules import get_rules
from sotlab.structures.regions import Regions
from sotlab.structures.runs import Run


def make_run(boxes, **fields):
    return Run(Regions(np.array(boxes, dtype=float)), **fields)


def compute_measure(measure, pairs, rules="annotated", interval=None):
    """Return the total of `measure` over `pairs` of a sequence or boxes, and a run, boxes or runs."""
    kind = measure.run_kinds[0]
    scoring, statistics = Scoring(get_rules(rules, kind), kind, interval), []
    for ground_truth, runs in pairs:
        is_sequence = isinstance(ground_truth, Sequence)
        sequence = ground_truth if is_sequence else Sequence("s", np.array(ground_truth, dtype=float))
        if isinstance(runs, Run):
            runs = [runs]
        elif not isinstance(runs[0], Run):
            runs = [make_run(runs)]
        statistics.append(measure.statistic(RunComparison(sequence, runs, scoring.rules)))
    return measure.compute_total(statistics, scoring)


def make_noisy_track(rng, length, spread=8):
    """Return `length` ground-truth boxes, and boxes with Gaussian errors of standard deviation `spread`."""
    ground_truth = np.hstack([rng.uniform(20, 200, (length, 2)), rng.uniform(15, 60, (length, 2))])
    boxes = ground_truth + rng.normal(0, spread, ground_truth.shape) * [1, 1, 0.3, 0.3]
    boxes[0] = ground_truth[0]
    return ground_truth, boxes
