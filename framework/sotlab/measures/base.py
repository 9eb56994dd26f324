"""The measure interface, and the per-sequence contributions by which any measure is tested as a mean."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sotlab.boxes import FloatArray
from sotlab.measures.comparison import AnnotatedSequence, RunComparison
from sotlab.structures.runs import ANCHORS, ONE_PASS, RESET
from sotlab.utils.diagnostics import Diagnostic

type Statistic = Any  # a number or an array: all that a measure retains of one sequence
type StatisticList = Sequence[Statistic]  # one per sequence

# The attributes that a subclass may override without changing the statistic.
AGGREGATION_ATTRIBUTES = {
    *("compute_sequence_values", "compute_total", "compute_jackknife_totals", "compute_weights"),
    *("compute_curve", "reduce_curves", "labels", "is_comparable", "is_rankable", "get_diagnostics", "field"),
}
PROTOCOL_BY_RUN_KIND = {ONE_PASS: "ope", RESET: "reset", ANCHORS: "anchors"}
FALLBACK_WEIGHT = 1e-9  # of every sequence, if a tracker has no scored frame at all


@dataclass(frozen=True)
class Scoring:
    """The scoring settings shared by all sequences of an evaluation. `kind` is the kind of run."""

    rules: Any
    kind: str = ONE_PASS
    eao_interval: tuple[int, int] | None = None


@dataclass(frozen=True)
class Curve:
    """One tracker's curve in a plot. `span` is a range of x to highlight."""

    title: str
    x_label: str
    y_label: str
    x: FloatArray = field(repr=False)
    y: FloatArray = field(repr=False)
    span: tuple[int, int] | None = None


class Measure:
    """A performance measure. If it is the mean of one value per sequence, implement only `statistic`."""

    higher_is_better = True
    bounded = True  # whether values lie in [0, 1]
    run_kinds: tuple[str, ...] = (ONE_PASS, ANCHORS)
    is_rankable = True  # whether per-sequence values are meaningful enough to rank by
    key: str | None = None  # measures with the same key share a statistic, also in the bundled scores

    def resolve_variant(self, scoring: Scoring) -> "Measure | None":
        """Return the variant of this measure that applies under `scoring`, or None."""
        return self if scoring.kind in self.run_kinds else None

    def get_variant(self, kind: str) -> "Measure":
        """Return the measure that this name denotes for runs of `kind`."""
        return self

    def format_protocols(self) -> str:
        """List the protocols that support this measure."""
        return " or ".join(PROTOCOL_BY_RUN_KIND[kind] for kind in self.run_kinds)

    def statistic(self, comparison: RunComparison) -> Statistic:
        """Reduce `comparison`, one tracker's runs on one sequence, to a statistic: usually its value."""
        raise NotImplementedError

    def get_crash_statistic(self, sequence: AnnotatedSequence, scoring: Scoring) -> Statistic:
        """Return the worst statistic for `sequence` under `scoring`, which a crashed tracker receives."""
        if self.bounded:
            return 0.0 if self.higher_is_better else 1.0
        return -np.inf if self.higher_is_better else np.inf

    def compute_sequence_values(self, statistics: StatisticList, scoring: Scoring) -> FloatArray:
        """Return each sequence's value from `statistics`."""
        return np.array(statistics, dtype=np.float64)

    def compute_total(self, statistics: StatisticList, scoring: Scoring) -> float:
        """Return the value over all `statistics`; by default the mean of the sequences' values."""
        return float(self.compute_sequence_values(statistics, scoring).mean())

    def compute_jackknife_totals(self, statistics: StatisticList, scoring: Scoring) -> FloatArray:
        """Return the total with each of `statistics` left out in turn, for a pooled measure's test."""
        items = list(statistics)
        return np.array([self.compute_total(items[:i] + items[i + 1 :], scoring) for i in range(len(items))])

    def compute_weights(self, statistics: StatisticList, scoring: Scoring) -> FloatArray:
        """Return the weight of each of `statistics` in the total, in a unit common to all trackers."""
        return np.ones(len(statistics))

    def is_comparable(self, statistics: StatisticList, scoring: Scoring) -> bool:
        """Return whether a better total of `statistics` implies a better tracker."""
        return True

    def compute_curve(self, statistics: StatisticList, scoring: Scoring) -> Curve | None:
        """Return the curve to plot for `statistics`, if the measure has one."""
        return None

    def get_diagnostics(self, statistics: StatisticList, scoring: Scoring) -> list[Diagnostic]:
        """Return what a reader needs in order to interpret the values of `statistics`."""
        return []


def get_statistic_key(name: str, measure: Measure) -> str:
    """Return the key of `measure`'s statistic, or one made from `name` if a user's subclass may change it."""
    classes = [cls for cls in type(measure).__mro__ if not cls.__module__.startswith("sotlab.measures.")]
    overridden = {attribute for cls in classes for attribute in vars(cls) if not attribute.startswith("__")}
    return measure.key if measure.key and overridden <= AGGREGATION_ATTRIBUTES else f"custom {name}"


def divide_or_zero(numerator: FloatArray, denominator: np.ndarray | np.floating) -> FloatArray:
    """Return `numerator / denominator`, where the numerator is 0 wherever the denominator is."""
    return numerator / np.where(denominator > 0, denominator, 1)


def compute_contributions(
    measure: Measure, statistics: StatisticList, scoring: Scoring, values: FloatArray, total: float
) -> FloatArray:
    """Return two rows for `statistics`: contributions whose mean is `total`, and the sequences' weights.

    The contributions are the sequences' `values`, or jackknife pseudo-values if `measure` pools sequences.
    """
    count, weights = len(values), measure.compute_weights(statistics, scoring)
    weights = weights if weights.any() else np.full(count, FALLBACK_WEIGHT)
    is_uniform = not np.ptp(weights)
    if count == 1 or (is_uniform and math.isclose(values.mean(), total, abs_tol=1e-12)):
        return np.array([values if count > 1 else [total], weights])
    if is_uniform and math.isclose(values.sum(), total):
        return np.array([count * values, weights])
    weighted = np.where(weights > 0, values, 0) * weights
    if math.isclose(weighted.sum() / weights.sum(), total):  # a weighted mean has a closed-form jackknife
        remaining = weights.sum() - weights
        jackknife = np.where(remaining > 0, divide_or_zero(weighted.sum() - weighted, remaining), total)
    else:
        jackknife = measure.compute_jackknife_totals(statistics, scoring)
    jackknife = np.where(np.isnan(jackknife), total, jackknife)
    return np.array([total + (count - 1) * (jackknife.mean() - jackknife), weights])
