import numpy as np
import pytest

import sotlab
from sotlab.evaluation.published import read_bundle
from sotlab.measures.base import Scoring, compute_contributions
from sotlab.measures.long_term import ConfidenceStatistic
from sotlab.measures.rules import get_rules
from sotlab.structures.runs import ANCHORS, ONE_PASS, RESET


def read_bundled_statistics(dataset, protocol, measure):
    bundle = read_bundle(dataset, protocol)
    return bundle.read_statistics(next(iter(bundle.statistics)), measure.key, list(bundle.sequences)[:20])


def make_statistics(name, rng):
    lengths = rng.integers(40, 90, 12)
    if name == "eao":
        return [np.array([[0.6], [0.1], [1]]) * rng.uniform(1, 2, (3, length)) for length in lengths]
    confidences = [np.sort(rng.integers(0, 4, length)) for length in lengths]
    overlaps = [
        np.append((values * rng.uniform(0, 0.3, len(values)))[::-1].cumsum()[::-1], 0)
        for values in confidences
    ]
    return [
        ConfidenceStatistic(values, sums, len(values))
        for values, sums in zip(confidences, overlaps, strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "kind", "rules", "source"),
    [
        ("ao", ONE_PASS, "got10k", ("lasot", "ope")),
        ("sr75", ONE_PASS, "got10k", ("lasot", "ope")),
        ("auc", ONE_PASS, "otb", ("otb", "ope")),
        ("eao", RESET, "vot", ("vot2018", "reset")),
        ("eao", RESET, "vot_toolkit", ("vot2018", "reset")),
        ("accuracy", RESET, "vot", ("vot2018", "reset")),
        ("robustness", RESET, "vot", ("vot2018", "reset")),
        ("eao", ANCHORS, "vot_toolkit", None),
        ("f_score", ONE_PASS, "annotated", None),
    ],
)
def test_contributions_are_jackknife_pseudo_values(name, kind, rules, source):
    scoring = Scoring(get_rules(rules, kind), kind, (100, 356) if source else (10, 30))
    measure = sotlab.create("measure", name).resolve_variant(scoring)
    statistics = (
        read_bundled_statistics(*source, measure)
        if source
        else make_statistics(name, np.random.default_rng(0))
    )
    count, total = len(statistics), measure.compute_total(statistics, scoring)
    jackknife = np.array(
        [measure.compute_total(statistics[:i] + statistics[i + 1 :], scoring) for i in range(count)]
    )
    actual, _ = compute_contributions(
        measure, statistics, scoring, measure.compute_sequence_values(statistics, scoring), total
    )
    assert actual == pytest.approx(total + (count - 1) * (jackknife.mean() - jackknife))
