"""Invalid or partial results exclude only their own tracker."""

import pytest

import sotlab
from tests.evaluation.support import get_diagnostic, list_names
from tests.support import BOX_ROW, FAST_OVERRIDES, write_lines, write_moving_square

HALF_BOX_ROW = "10,10,20,10"


@pytest.fixture
def evaluate(tmp_path):
    """A function that scores the sequences a, b and c, on all of which `whole` has results."""
    for name in "abc":
        write_lines(tmp_path / f"d/{name}/groundtruth.txt", BOX_ROW, BOX_ROW)
        write_lines(tmp_path / f"r/whole/{name}.txt", BOX_ROW, HALF_BOX_ROW)
    return lambda **options: sotlab.evaluate(
        tmp_path / "d", results=tmp_path / "r", measures="aor", **options
    )


def test_partial_tracker_is_excluded_by_default(tmp_path, evaluate):
    write_lines(tmp_path / "r/partial/b.txt", BOX_ROW, BOX_ROW)
    scoreboard = evaluate()
    assert (list_names(scoreboard), scoreboard.sequences, scoreboard.problems) == (
        ["whole"],
        ["a", "b", "c"],
        [],
    )
    message = get_diagnostic(scoreboard, "partial_coverage").message
    assert all(value in message for value in ("1 of 3", "partial (imported)", "a, c"))
    for settings in ({"common_sequences": True}, {"sequences": "b"}):
        assert (list_names(evaluate(**settings)), evaluate(**settings).sequences) == (
            ["partial", "whole"],
            ["b"],
        )


@pytest.mark.parametrize("rows", [[BOX_ROW], [BOX_ROW, "oops"], [], ["10,10,30,30"] * 2])
def test_invalid_file_excludes_only_its_tracker(tmp_path, evaluate, rows):
    for name in "abc":
        write_lines(tmp_path / f"r/bad/{name}.txt", *(rows if name == "b" else [BOX_ROW, BOX_ROW]))
    for options in ({}, {"export": "pysot", "output": tmp_path / "out", "report": False}):
        scoreboard = evaluate(**options)
        assert (list_names(scoreboard), scoreboard.totals["aor"], len(scoreboard.sequences)) == (
            ["whole"],
            [0.75],
            3,
        )
        (error,) = (item for item in scoreboard.diagnostics if item.is_error)
        assert (error.code, error.tracker) == (
            "invalid_results",
            "bad (imported)",
        ) and "b.txt" in error.message
    assert [path.name for path in tmp_path.glob("out/export/pysot/*/*")] == ["whole"]


def test_command_ranks_the_valid_trackers_and_exits_with_1(workspace, evaluate):
    for name in "abc":
        write_lines(workspace.path / f"r/bad/{name}.txt", BOX_ROW)
    result = workspace.run_unchecked("dataset=folder", "dataset.root=d", "results=r", *FAST_OVERRIDES)
    assert result.codes == ["invalid_results"] and "2 more sequences" in result.error
    assert result.read_aor() == {"whole": 0.75}


def test_invalid_tracker_does_not_exclude_a_partial_one(tmp_path, evaluate):
    write_lines(tmp_path / "r/partial/b.txt", BOX_ROW, BOX_ROW)
    write_lines(tmp_path / "r/whole/c.txt", BOX_ROW)
    scoreboard = evaluate()
    assert (list_names(scoreboard), scoreboard.sequences, len(scoreboard.problems)) == (["partial"], ["b"], 1)


def test_tracked_runs_narrow_the_comparison(tmp_path, evaluate):
    write_moving_square(tmp_path / "d/a", length=2)
    for tracker, sequence in (("whole", "a"), ("elsewhere", "b")):
        write_lines(tmp_path / f"r/{tracker}/{sequence}.txt", "10,20,16,16", "12,20,16,16")
    scoreboard = evaluate(trackers="mosse", store=tmp_path / "store", workers=1)
    assert (list_names(scoreboard), scoreboard.sequences) == (["mosse", "whole"], ["a"])


def test_duplicates_need_identical_boxes_not_only_equal_scores(tmp_path, evaluate):
    for name in "abc":
        write_lines(tmp_path / f"r/copy/{name}.txt", "10\t10\t20\t20", "10.0\t10\t20\t10")
        write_lines(tmp_path / f"r/other/{name}.txt", BOX_ROW, "10,10,10,20")
    (warning,) = evaluate().diagnostics
    assert warning.code == "duplicate_results" and warning.message.startswith("copy and whole ")
