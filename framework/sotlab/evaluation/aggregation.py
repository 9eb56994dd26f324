"""Aggregating a measure's statistics: by sequence, in total, by attribute, by repeat and by drift module."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from sotlab.boxes import BoolArray, FloatArray
from sotlab.evaluation.schema import AttributeScores, IndexedRecords, MeasureMetadata
from sotlab.evaluation.statistics import StatisticsByEntry, TrackerStatistics
from sotlab.measures.auxiliary import DetectionCounts, DriftDetections
from sotlab.measures.base import Curve, Measure, Scoring, compute_contributions, get_statistic_key
from sotlab.measures.one_pass import AverageOverlap, FailureRate
from sotlab.measures.short_term import Failures, ResetAccuracy
from sotlab.ranking.significance import run_significance_test
from sotlab.ranking.table import ScoreTable
from sotlab.store.entries import TrackerId
from sotlab.structures.runs import RESET
from sotlab.utils.diagnostics import Diagnostic
from sotlab.utils.errors import InputError

MAX_ATTRIBUTE_CURVE_POINTS = 150
HARM_THRESHOLD = 0.05  # the loss of accuracy above which a sequence counts as harmed


class MeasureScores:
    """The scores of all trackers in the measure `name`. A tracker that lacks its statistic has NaN.

    `contributions` has only the trackers whose total is not the plain mean over the sequences.
    """

    def __init__(
        self, name: str, measure: Measure, rows: TrackerStatistics, sequences: list[str], scoring: Scoring
    ) -> None:
        self.name, self.measure, self.scoring = name, measure, scoring
        self.key = get_statistic_key(name, measure)
        self.statistics = {tracker_id: row[self.key] for tracker_id, row in rows.items() if self.key in row}
        if not self.statistics:
            raise InputError(f"the bundled scores lack {name}; add results=DIR or tracker=NAME, or omit it")
        self.totals = dict.fromkeys(rows, np.nan)
        self.contributions: dict[TrackerId, FloatArray] = {}
        self.curves: dict[TrackerId, Curve] = {}
        values = np.full((len(rows), len(sequences)), np.nan)
        for tracker_id, row in zip(rows, values, strict=True):
            if tracker_id in self.statistics:
                row[:] = measure.compute_sequence_values(self.statistics[tracker_id], scoring)
                if measure.is_rankable and np.isnan(row).any():
                    location = f"{tracker_id.label} on {sequences[np.isnan(row).argmax()]}"
                    raise InputError(f"the measure {name} gave NaN for {location}; it must return a number")
                self._add_tracker(tracker_id, row)
        labels = [tracker_id.label for tracker_id in rows]
        try:
            self.table = ScoreTable(labels, sequences, values, measure.higher_is_better, measure.bounded)
        except InputError as error:
            raise InputError(f"the measure {name}: {error}") from None

    def _add_tracker(self, tracker_id: TrackerId, values: FloatArray) -> None:
        measure, statistics = self.measure, self.statistics[tracker_id]
        self.totals[tracker_id] = total = measure.compute_total(statistics, self.scoring)
        if not np.isnan(total) and measure.is_comparable(statistics, self.scoring):
            contributions, weights = compute_contributions(measure, statistics, self.scoring, values, total)
            if not np.array_equal(contributions, values) or (weights != 1).any():
                self.contributions[tracker_id] = np.array([contributions, weights])
        if curve := measure.compute_curve(statistics, self.scoring):
            self.curves[tracker_id] = curve

    def get_metadata(self) -> MeasureMetadata:
        """Return the scoreboard's description of the measure."""
        measure, first = self.measure, next(iter(self.statistics.values()))
        is_compared = measure.is_comparable(first, self.scoring)
        return MeasureMetadata(measure.higher_is_better, measure.bounded, measure.is_rankable, is_compared)

    def iter_diagnostics(self) -> Iterator[Diagnostic]:
        """Yield the warnings that a reader of these scores needs."""
        if len(self.statistics) < len(self.totals):
            message = f"The bundled scores lack {self.name}, so published trackers are not ranked in it."
            yield Diagnostic.warning("measure_not_bundled", message)
        yield from self.measure.get_diagnostics(next(iter(self.statistics.values())), self.scoring)

    def compute_subset_totals(self, mask: BoolArray) -> dict[TrackerId, float]:
        """Return each tracker's total over the sequences in `mask`, pooled as over all sequences."""
        totals = dict(zip(self.totals, self.table.values[:, mask].mean(axis=1).tolist(), strict=True))
        if self.contributions or not self.measure.is_rankable:
            for tracker_id, statistics in self.statistics.items():
                totals[tracker_id] = self.measure.compute_total([*compress(statistics, mask)], self.scoring)
        return totals

    def compute_subset_curve(self, tracker_id: TrackerId, mask: BoolArray) -> Curve | None:
        """Return the subsampled curve of `tracker_id` over the sequences in `mask`."""
        statistics = [*compress(self.statistics.get(tracker_id, ()), mask)]
        if not statistics or (curve := self.measure.compute_curve(statistics, self.scoring)) is None:
            return None
        step = len(curve.x) // MAX_ATTRIBUTE_CURVE_POINTS + 1
        return replace(curve, x=curve.x[::step], y=curve.y[::step])

    def compute_seed_spread(self, entries: StatisticsByEntry) -> IndexedRecords:
        """Yield the spread of the total over the repeats, for each of `entries` whose repeats differ."""
        for tracker_id, entry in entries.items():
            if not (count := min((len(repeats) for repeats in entry.repeats if repeats), default=0)):
                continue
            pairs = list(zip(entry.repeats, entry.pooled[self.key], strict=True))
            by_repeat = ([r[i][self.key] if r else pooled for r, pooled in pairs] for i in range(count))
            totals = [self.measure.compute_total(statistics, self.scoring) for statistics in by_repeat]
            with np.errstate(invalid="ignore"):
                moments = {"mean": float(np.mean(totals)), "std": float(np.std(totals, ddof=1))}
            extremes = {"min": float(min(totals)), "max": float(max(totals))}
            yield tracker_id, {"measure": self.name, "repeats": count} | moments | extremes


def get_distinct_curves(scores: list[MeasureScores]) -> dict[str, dict[TrackerId, Curve]]:
    """Return the curves of `scores` by measure. Of measures that share a curve, only the first has it."""
    by_title: dict[str, MeasureScores] = {}
    for item in scores:
        if item.curves:
            by_title.setdefault(next(iter(item.curves.values())).title, item)
    return {item.name: item.curves for item in by_title.values()}


def score_attributes(scores: list[MeasureScores], attributes: dict[str, list[str]]) -> IndexedRecords:
    """Return each tracker's `scores` by attribute, given the `attributes` of each sequence."""
    curve_source = next((item for item in scores if item.curves), None)
    rows: dict[TrackerId, dict[str, Any]] = defaultdict(dict)
    for attribute in sorted({name for names in attributes.values() for name in names}):
        mask = np.array([attribute in names for names in attributes.values()])
        totals = {item.name: item.compute_subset_totals(mask) for item in scores}
        for tracker_id in scores[0].totals:
            curve = curve_source.compute_subset_curve(tracker_id, mask) if curve_source else None
            rows[tracker_id][attribute] = AttributeScores({m: totals[m][tracker_id] for m in totals}, curve)
    return rows.items()


def get_drift_measures(tracker_ids: Iterable[TrackerId], scoring: Scoring) -> tuple[Measure, ...]:
    """Return the failure, accuracy and detection measures for `scoring`, if `tracker_ids` need them."""
    pair = (Failures(), ResetAccuracy()) if scoring.kind == RESET else (FailureRate(), AverageOverlap())
    return (*pair, DriftDetections()) if any(key.drift for key in tracker_ids) else ()


def compare_drift(entries: StatisticsByEntry, sequences: list[str], scoring: Scoring) -> IndexedRecords:
    """Compare `entries` before and after drift handling on `sequences`, as the thesis's Tables 25-27 do.

    Each has a record for all sequences, and one for those whose failure measure the drift module changed.
    """
    names, has_crashes = np.array(sequences), any(any(entry.crashed) for entry in entries.values())
    for tracker_id in (tracker_id for tracker_id in entries if tracker_id.drift):
        before, after = pair = entries[tracker_id.drop_drift()], entries[tracker_id]
        *measures, detections = get_drift_measures(entries, scoring)
        failures, accuracies = (
            np.array([measure.compute_sequence_values(e.pooled[str(measure.key)], scoring) for e in pair])
            for measure in measures
        )
        affected, is_harmed = np.ptp(failures, axis=0) > 1e-12, accuracies[1] < accuracies[0] - HARM_THRESHOLD
        for scope, mask in (("all", np.ones_like(affected)), ("affected", affected)):
            record, harmed = {"over": scope, "sequences": int(mask.sum())}, names[is_harmed & mask]
            for measure, values in zip(measures, (failures, accuracies), strict=True):
                record |= _compute_change(measure, values[:, mask], names[mask].tolist())
            record |= {"harmed": len(harmed), "harmed_sequences": " ".join(harmed)}
            if has_crashes:
                record["crashed_before"] = int((mask & before.crashed).sum())
                record["crashed_after"] = int((mask & after.crashed).sum())
            counts = DetectionCounts(*np.array(after.pooled[str(detections.key)])[mask].sum(axis=0).tolist())
            record |= {"detections": counts.detections, "corrections": counts.corrections}
            record["detector_precision"] = _divide(counts.true_detections, counts.annotated_detections)
            record["detector_recall"] = _divide(counts.true_detections, counts.drifted)
            record["absent_precision"] = _divide(counts.true_absent, counts.reported_absent)
            record["absent_recall"] = _divide(counts.true_absent, counts.absent)
            yield tracker_id, record


def _compute_change(measure: Measure, pair: FloatArray, sequences: list[str]) -> dict[str, float]:
    """Return the columns of `measure`, given `pair`, its values on `sequences` before and after."""
    before = after = p_value = np.nan
    if pair.size:
        before, after = pair.mean(axis=1).tolist()
        test = run_significance_test(ScoreTable(["before", "after"], sequences, pair, bounded=False), None)
        p_value = float(test.compute_p_values(0, [1])[0])
    improvement = _divide(after - before if measure.higher_is_better else before - after, before)
    columns = {"before": before, "after": after, "improvement": improvement, "p": p_value}
    return {f"{measure.key}_{suffix}": value for suffix, value in columns.items()}


def _divide(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else np.nan
