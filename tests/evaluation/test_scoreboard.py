"""Saving, selecting and joining scoreboards."""

import dataclasses
import doctest
import inspect
import re

import numpy as np
import pytest

import sotlab
from sotlab.config.options import get_settings
from sotlab.evaluation.result import RankingResult
from sotlab.report.pages.job_page import render_job_page
from tests.support import BOX_ROW, read_csv, write_lines


@pytest.fixture
def evaluate(tmp_path):
    for name in "abc":
        write_lines(tmp_path / f"d/{name}/groundtruth.txt", BOX_ROW, BOX_ROW, BOX_ROW)
        for tracker, x in (("good", 11), ("poor", 25), ("lost", 90)):
            write_lines(tmp_path / f"r/{tracker}/{name}.txt", BOX_ROW, BOX_ROW, f"{x},10,20,20")
    return lambda tracker="", **settings: sotlab.evaluate(
        tmp_path / "d", results=tmp_path / "r" / tracker, **settings
    )


def test_saved_scoreboard_round_trip(evaluate, tmp_path):
    scores = evaluate(noise="impulse")
    scores.save(tmp_path / "scores.json")
    loaded = sotlab.load(tmp_path / "scores.json")
    for name in ("basis", "tracker_ids", "noise"):
        assert getattr(loaded, name) == getattr(scores, name)
    assert loaded.runs is None and loaded.diagnostics == scores.diagnostics
    np.testing.assert_equal(loaded.summary(), scores.summary())
    np.testing.assert_equal(loaded.per_sequence(), scores.per_sequence())
    assert sotlab.rank(loaded).records() == sotlab.rank(scores).records()
    with pytest.raises(dataclasses.FrozenInstanceError):
        loaded.sequences = []


def test_report_renders_from_the_saved_result(evaluate, tmp_path):
    evaluate(output=tmp_path / "out", noise="impulse")
    result = RankingResult.load(tmp_path / "out")
    assert len(result.board.timelines) == 3 and read_csv(tmp_path / "out/noise.csv")
    assert "".join(render_job_page(result)) == (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_join_equals_a_single_job(evaluate):
    joined = evaluate("good").join(evaluate("lost"), evaluate("good"), evaluate("poor"))
    np.testing.assert_equal(joined.summary(), evaluate().summary())
    assert list(joined.curves["auc"]) == [row.label for row in joined.tracker_ids]


def test_join_rejects_conflicting_rows_and_different_setups(evaluate, tmp_path):
    good = evaluate("good")
    with pytest.raises(sotlab.InputError, match="two different rows are called good"):
        good.join(evaluate("poor").select({"poor (imported)": "good"}))
    measures_at_5 = {name: sotlab.create("measure", name) for name in good.tables}
    measures_at_5["precision"].threshold = 5
    others = [
        evaluate("poor", rules="otb"),
        evaluate("poor", sequences="a"),
        evaluate("poor", measures=measures_at_5),
    ]
    write_lines(tmp_path / "d/a/groundtruth.txt", BOX_ROW, BOX_ROW, "11,10,20,20")
    for other in [*others, evaluate("poor")]:
        with pytest.raises(sotlab.InputError, match="cannot be joined"):
            good.join(other)


def test_evaluate_accepts_and_validates_every_setting(evaluate, tmp_path, monkeypatch):
    assert {"export", "video", "shards", "scores", "task", "uncertainty", "timeout"} <= set(get_settings())
    monkeypatch.chdir(tmp_path)
    assert (evaluate(export="pysot", report=False).folder / "export/pysot/d/good/a.txt").is_file()
    finding, error = evaluate(task="check").diagnostics
    assert (finding.is_error, error.code) == (False, "check_failed") and "a, b, c" in finding.message
    for settings, pattern in (
        ({"exprot": "vot"}, "did you mean export"),
        ({"repeats": 0}, "repeats .* 1 to 1000, but is 0"),
        ({"timeout": float("inf")}, "timeout .* >= 1, but is inf"),
        ({"report": "no"}, "report must be true or false"),
        ({"eao_interval": [9, 3]}, r"eao_interval .* \[9, 3\]"),
        ({"eao_interval": "fited"}, "or fitted"),
    ):
        with pytest.raises(sotlab.InputError, match=pattern):
            evaluate(**settings)


def test_evaluate_writes_videos(workspace):
    workspace.write_videos(1)
    directories = {"output": workspace.path / "out", "store": workspace.path / "store"}
    scores = sotlab.evaluate(workspace.path / "videos", "mosse", video=True, report=False, **directories)
    assert (scores.folder / "videos/clip0.mp4").stat().st_size > 1000


def test_stub_lists_every_public_name():
    stub = (sotlab.__spec__.loader.get_data(f"{sotlab.__file__}i")).decode()
    assert sorted(line.split()[-1] for line in stub.splitlines() if line.startswith("from")) == dir(sotlab)
    assert all(getattr(sotlab, name) for name in dir(sotlab))


@pytest.mark.parametrize("name", dir(sotlab))
def test_public_docstring_documents_arguments_and_result(name):
    public = getattr(sotlab, name)
    assert public.__doc__
    if inspect.isfunction(public):
        documented = re.findall(
            r"^ {4}\**(\w+): ", inspect.getdoc(public).partition("Raises:")[0], re.MULTILINE
        )
        assert documented == list(inspect.signature(public).parameters) and "Returns:" in public.__doc__


@pytest.mark.parametrize("name", ["compare", "create", "load", "plot", "rank", "save", "spec"])
def test_docstring_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {public: getattr(sotlab, public) for public in dir(sotlab)}
    examples = doctest.DocTestParser().get_examples(getattr(sotlab, name).__doc__)
    assert examples
    for example in examples:
        value = eval(example.source, names)
        assert not example.want or repr(value) == example.want.strip()


def test_join_distinguishes_masks_with_equal_boxes(evaluate, tmp_path):
    scoreboards = []
    for mask in ("m10,10,2,2,0,4", "m10,10,2,2,0,1,2,1"):
        write_lines(tmp_path / "d/a/groundtruth.txt", mask, mask, mask)
        scoreboards.append(evaluate("good", measures=["aor", "fr"]))
    other = evaluate(measures=["fr", "aor"]).select(["poor (imported)"])
    assert len(scoreboards[1].join(other).tracker_ids) == 2
    with pytest.raises(sotlab.InputError, match="cannot be joined"):
        scoreboards[0].join(scoreboards[1])


def test_select_reorders_and_renames_every_dataframe(evaluate, tmp_path):
    write_lines(tmp_path / "d/a/attributes.txt", "rain")
    scores = evaluate(output=tmp_path / "out")
    selected = scores.select({"poor": "second", "good": "first"})
    assert {"totals", "scores", "curves", "attributes", "timelines"} <= set(selected.data) == set(scores.data)
    for frame in selected.data.values():
        assert [key.name for key in frame.index.unique()] == ["second", "first"]
    assert selected.tables["aor"].values.tolist() == scores.tables["aor"].values[[2, 0]].tolist()
    assert selected.timelines["first (imported)"] == scores.timelines["good (imported)"]


@pytest.mark.parametrize("rows", [[], {"good": "same", "poor": "same"}])
def test_select_rejects_no_rows_and_duplicate_names(evaluate, rows):
    with pytest.raises(sotlab.InputError, match=re.escape(f"rows={rows!r}")):
        evaluate().select(rows)


def test_measures_follow_the_selected_and_joined_trackers(synthetic_root, matching_bundle):
    settings = {"results": synthetic_root / "results/otb/ATOM", "data_root": synthetic_root}
    scores = sotlab.evaluate("otb", measures=["aor", "f_score"], sequences="Deer", **settings)
    published = scores.select(["KCF"])
    assert published.ranked_measures == published.compared_measures == published.paper_measures == ["aor"]
    joined = published.join(scores.select(["ATOM"]))
    assert joined.ranked_measures == joined.compared_measures == joined.paper_measures == ["aor", "f_score"]


def test_empty_scoreboard_prints_its_dataset(evaluate, tmp_path):
    scores = evaluate(task="check", output=tmp_path / "out")
    assert repr(scores) == str(scores.basis) == "d, 0 of 0 sequences"
    assert "d, 0 of 0 sequences" in scores._repr_html_()
    assert scores.summary() == scores.per_sequence() == scores.records() == []


def test_measure_may_share_its_name_with_a_summary_column(tmp_path):
    path = write_lines(tmp_path / "scores.csv", "tracker,sequence,aor,sequences", "a,x,0.5,7", "b,x,0.25,7")
    assert [row["aor"] for row in sotlab.read_scores(path).summary()] == [0.5, 0.25]


def test_run_index_out_of_range_is_rejected(evaluate):
    scores = evaluate("good")
    assert scores.overlaps("good", "a", 0) == pytest.approx([1, 1, 19 / 21])
    with pytest.raises(sotlab.InputError, match=r"run=1 .*1 finished runs on a"):
        scores.overlaps("good", "a", 1)
