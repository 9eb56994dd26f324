import numpy as np
import pytest

import sotlab
from sotlab.measures.one_pass import AverageOverlap
from sotlab.utils import processes
from tests.evaluation.support import get_diagnostic
from tests.support import BOX_ROW, format_box_rows, write_lines


def test_parallel_scoring_equals_serial_scoring(synthetic_root, monkeypatch):
    settings = {
        "results": synthetic_root / "results/otb",
        "data_root": synthetic_root,
        "sequences": ["Deer", "Board"],
    }
    serial = sotlab.evaluate("otb", **settings)
    monkeypatch.setattr(processes, "MIN_PARALLEL_FRAMES", 0)
    assert sotlab.evaluate("otb", workers=2, **settings).per_sequence() == serial.per_sequence()


def test_published_trackers_are_excluded_under_other_rules(synthetic_root, matching_bundle):
    settings = {
        "results": synthetic_root / "results/otb/ATOM",
        "data_root": synthetic_root,
        "sequences": "Deer",
    }
    assert len(sotlab.evaluate("otb", **settings).tracker_ids) == 25
    scoreboard = sotlab.evaluate("otb", rules="pytracking", **settings)
    assert (len(scoreboard.tracker_ids), scoreboard.basis.rules) == (1, "pytracking")
    assert "rules=otb" in get_diagnostic(scoreboard, "published_other_rules").message


def test_unbundled_measure_ranks_only_trackers_with_runs(synthetic_root, matching_bundle):
    settings = {
        "results": synthetic_root / "results/otb/ATOM",
        "data_root": synthetic_root,
        "sequences": "Deer",
    }
    scoreboard = sotlab.evaluate("otb", measures=["aor", "f_score"], **settings)
    assert [len(scoreboard.table(measure).trackers) for measure in scoreboard.ranked_measures] == [25, 1]
    assert "f_score" in get_diagnostic(scoreboard, "measure_not_bundled").message
    with pytest.raises(sotlab.InputError, match="the bundled scores lack f_score"):
        sotlab.evaluate("otb", measures="f_score")


class Median(AverageOverlap):
    def statistic(self, comparison):
        return np.median(comparison.overlaps)


class Worst(sotlab.Measure):
    def statistic(self, comparison):
        return comparison.overlaps.min()


class MedianOverSequences(AverageOverlap):
    def compute_total(self, statistics, scoring):
        return np.median(statistics)


def test_custom_measure_has_a_separate_statistic(tmp_path):
    ground_truth = [[0, 0, 10, 10]] * 4
    write_lines(tmp_path / "d/a/groundtruth.txt", *format_box_rows(ground_truth))
    write_lines(tmp_path / "r/T/a.txt", *format_box_rows([*ground_truth[:3], [50, 50, 10, 10]]))
    built_in = {name: sotlab.create("measure", name) for name in ("aor", "auc")}
    measures = built_in | {"median": Median(), "success": Worst()}
    totals = sotlab.evaluate(tmp_path / "d", results=tmp_path / "r", measures=measures).totals
    assert [totals[name][0] for name in measures] == pytest.approx([0.75, 0.75 * 20 / 21, 1, 0])
    with pytest.raises(sotlab.InputError, match="cannot be called fps"):
        sotlab.evaluate(tmp_path / "d", results=tmp_path / "r", measures={"fps": Worst()})


def test_bundle_serves_only_measures_with_the_same_statistic():
    scores = sotlab.evaluate("otb", measures={"middle": MedianOverSequences()})
    assert scores.totals["middle"] == np.median(scores.tables["middle"].values, axis=1).tolist()
    with pytest.raises(sotlab.InputError, match="bundled scores lack aor"):
        sotlab.evaluate("otb", measures={"aor": Median()})


def test_batched_reduction_equals_unbatched_reduction(tmp_path, monkeypatch):
    for name in "abc":
        write_lines(tmp_path / f"d/{name}/groundtruth.txt", BOX_ROW, BOX_ROW)
        for shift in range(5):
            write_lines(
                tmp_path / f"r/t{shift}/{name}.txt", BOX_ROW, f"{10 + shift + ord(name) % 7},10,20,20"
            )
    unbatched = sotlab.evaluate(tmp_path / "d", results=tmp_path / "r", store=tmp_path / "one")
    monkeypatch.setattr("sotlab.evaluation.statistics.MAX_PAIRS_PER_BATCH", 6)
    batched = sotlab.evaluate(tmp_path / "d", results=tmp_path / "r", store=tmp_path / "two")
    assert batched.per_sequence() == unbatched.per_sequence() and len(batched.tracker_ids) == 5
