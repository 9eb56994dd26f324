"""Error rates of the significance tests, on sequences sampled from real trackers' scores.

A benchmark's sequences are the population, so a tracker's true value is its value on the whole benchmark.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

import sotlab
from benchmarks.timing import REFERENCE_ROOT, Row
from sotlab.evaluation.published import read_bundle
from sotlab.measures.base import Measure, Scoring, compute_contributions
from sotlab.measures.comparison import RunComparison
from sotlab.measures.rules import get_rules
from sotlab.ranking.rankers import ErrorNormRanker
from sotlab.ranking.result import compute_score_intervals
from sotlab.ranking.significance import SignificanceTest, run_significance_test
from sotlab.ranking.table import ScoreTable
from sotlab.structures.runs import ANCHORS, ONE_PASS, RESET
from sotlab.utils.processes import parallel_map

HEADER = ("Measure", "Population", "False positives", "Values", "Differences", "Ranks", "Robust scores")
TRIALS = {5: 1000, 6: 2000, 8: 2000, 14: 2000, 30: 2000, 100: 1500, 280: 1000}  # by the number of sequences
TRACKER_COUNTS = (2, 8)
CONFIDENCE = 0.95
BUNDLED = (
    ("otb", "ope", "otb", ("auc", "precision", "aor", "fr", "cle")),
    ("lasot", "ope", "lasot", ("auc", "norm_precision", "precision", "aor", "fr")),
    ("lasot", "ope", "got10k", ("ao", "sr50", "sr75")),
    ("vot2018", "reset", "vot", ("eao", "failures", "accuracy", "robustness")),
)
FROM_BOXES = (
    (ONE_PASS, "annotated", ("f_score", "j")),
    (ONE_PASS, "vots", ("quality", "accuracy", "robustness", "dre")),
    (ANCHORS, "boxes", ("eao", "accuracy", "robustness")),
)
EAO_INTERVAL = (100, 356)


class Rates(NamedTuple):
    """The family-wise false positive rate, and the coverage of each kind of interval."""

    false_differences: float
    values: float
    differences: float
    ranks: float
    scores: float


@dataclass(frozen=True)
class Population:
    """`statistics` (trackers, sequences) are those of one measure."""

    name: str
    source: str
    measure: Measure
    scoring: Scoring
    statistics: np.ndarray

    def run_test(
        self, statistics: np.ndarray, confidence: float | None
    ) -> tuple[SignificanceTest | None, ScoreTable]:
        """Return the significance test of `statistics`, or None where a job has none, and their table."""
        measure, rows = self.measure, [self._separate_duplicates(list(row)) for row in statistics]
        values = np.array([measure.compute_sequence_values(row, self.scoring) for row in rows])
        totals = np.array([measure.compute_total(row, self.scoring) for row in rows])
        names = [[f"{index:03}" for index in range(count)] for count in values.shape]
        table = ScoreTable(names[0], names[1], values, measure.higher_is_better, measure.bounded)
        if np.isnan(totals).any() or not measure.is_comparable(rows[0], self.scoring):
            return None, table
        pooled = [
            compute_contributions(measure, row_statistics, self.scoring, row, total)
            for row_statistics, row, total in zip(rows, values, totals, strict=True)
        ]
        contributions, weights = np.stack(pooled, axis=1)
        return run_significance_test(
            table, confidence, values=totals, contributions=contributions, weights=weights
        ), table

    def simulate_rates(self, sequences: int, tracker_count: int, trials: int) -> Rates:
        """Simulate `trials` jobs with `tracker_count` trackers on `sequences` sampled sequences."""
        rng = np.random.default_rng([sequences, tracker_count])
        true_values, population = self.run_test(self.statistics, None)
        assert true_values is not None
        # A total grows with the number of sequences.
        scale = sequences / len(population.sequences) if self.name == "failures" else 1
        outcomes: list[list[Any]] = []
        for _ in range(trials):
            trackers = rng.choice(len(self.statistics), tracker_count, replace=False)
            sample = self.statistics[trackers][:, rng.integers(len(population.sequences), size=sequences)]
            test, table = self.run_test(sample, CONFIDENCE)
            # Permuted within each sequence, the results satisfy the null hypothesis.
            null_test, _ = self.run_test(rng.permuted(sample, axis=0), CONFIDENCE)
            if test and null_test:
                score_coverage = self._compute_score_coverage(table, population.to_quality()[:, trackers])
                outcomes.append(
                    [
                        null_test.is_significantly_better.any(),
                        *_compute_coverage(test, scale * true_values.values[trackers]),
                        score_coverage,
                    ]
                )
        return Rates(*np.mean(outcomes, axis=0).tolist())

    def _compute_score_coverage(self, table: ScoreTable, population: np.ndarray) -> float:
        if not self.measure.is_rankable:
            return np.nan
        ranker = ErrorNormRanker()
        true_values = ranker.sequence_scores(population, table.bounded).mean(axis=0)
        scores = ranker.sequence_scores(table.to_quality(), table.bounded).T
        low, high = compute_score_intervals(scores, table.bounded, CONFIDENCE)
        return float(np.mean((low <= true_values) & (true_values <= high)))

    @staticmethod
    def _separate_duplicates(statistics: list[Any]) -> list[Any]:
        """Renumber `statistics`, so that a video that is sampled twice counts as two."""
        if not hasattr(statistics[0], "video"):
            return statistics
        return [statistic._replace(video=index) for index, statistic in enumerate(statistics)]


def _compute_coverage(test: SignificanceTest, true_values: np.ndarray) -> list[Any]:
    assert test.evidence is not None
    ranks = replace(test, values=true_values).ranks
    differences, first = (true_values - true_values[0])[1:], test.compute_differences(0)
    return [
        np.mean((test.evidence.low <= true_values) & (true_values <= test.evidence.high)),
        # Too few sequences give no interval, which counts as covered.
        1 - np.mean((differences < first.low[1:]) | (differences > first.high[1:])),
        np.all((test.rank_intervals[0] <= ranks) & (ranks <= test.rank_intervals[1])),
    ]


def generate_bundled_populations() -> Iterator[Population]:
    """Yield a population for each measure of the bundled scores."""
    for dataset, protocol, rules, names in BUNDLED:
        bundle, kind = read_bundle(dataset, protocol), RESET if protocol == "reset" else ONE_PASS
        assert bundle is not None
        scoring = Scoring(get_rules(rules, kind), kind, EAO_INTERVAL)
        for name in names:
            measure = sotlab.create("measure", name).resolve_variant(scoring)
            rows = [
                bundle.read_statistics(tracker, measure.key, list(bundle.sequences))
                for tracker in bundle.statistics
            ]
            yield Population(name, f"`{dataset}`, `rules={rules}`", measure, scoring, _to_object_array(rows))


def generate_box_populations() -> Iterator[Population]:
    """Yield the measures that no bundle has, from OTB's result files with synthetic confidences."""
    run_set = sotlab.evaluate(
        "otb", results=REFERENCE_ROOT / "results/otb_txt", data_root=REFERENCE_ROOT / "data"
    ).runs
    assert run_set is not None
    rng = np.random.default_rng(0)
    for kind, rules, names in FROM_BOXES:
        scoring = Scoring(replace(get_rules(rules, kind), overlap="boxes"), kind, EAO_INTERVAL)
        comparisons = []
        for entry in run_set.entries:
            row = []
            for sequence in run_set.sequences:
                (run,) = entry.read_runs(sequence) or []
                overlaps = RunComparison(sequence, [run], scoring.rules).all_overlaps
                run = replace(run, confidences=overlaps + rng.normal(0, 0.2, len(run)))
                row.append(RunComparison(sequence, [run], scoring.rules))
            comparisons.append(row)
        for name in names:
            measure = sotlab.create("measure", name).resolve_variant(scoring)
            rows = [[measure.statistic(comparison) for comparison in row] for row in comparisons]
            source = "as from anchors" if kind == ANCHORS else f"`rules={rules}`"
            yield Population(name, f"OTB's boxes, {source}", measure, scoring, _to_object_array(rows))


def _to_object_array(rows: list[Any]) -> np.ndarray:
    return np.array([np.fromiter(row, dtype=object) for row in rows])


def measure_rows(directory: Path) -> list[Row]:
    """Return the rows of this table."""
    with threadpool_limits(1):
        return parallel_map(
            _compute_worst_rates, [*generate_bundled_populations(), *generate_box_populations()]
        )


def _compute_worst_rates(population: Population) -> Row:
    rates = np.array(
        [
            [population.simulate_rates(size, tracker_count, trials) for tracker_count in TRACKER_COUNTS]
            for size, trials in TRIALS.items()
        ]
    )
    worst = [rates[..., 0].mean(axis=1).max(), *rates[..., 1:].min(axis=(0, 1))]
    return f"`{population.name}`", population.source, *("" if np.isnan(r) else f"{r:.1%}" for r in worst)
