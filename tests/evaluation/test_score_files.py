import zipfile

import pytest

import sotlab
from tests.evaluation.support import list_names
from tests.support import write_lines

TABLE = ["sequence,A,B", "walk,0.5,0.25", "run,0.75,1", "jump,0,0.125"]


@pytest.mark.parametrize(
    "lines",
    [
        TABLE,
        ["\ufeffsequence;A;B\r", "walk;0,5;0,25\r", "run;0,75;1\r", "jump;0;0,125\r", ";;\r"],
        ["Table 3: overlap, by sequence", "", *TABLE],
        ["Results,,", ",,", *TABLE, "Mean,0.4,0.5"],
        ["Results,2026,", *TABLE],
        [",A,sequence,B,Remarks", "0,0.5,walk,0.25,fine", "1,0.75,run,1,", "2,0,jump,0.125,fine"],
        ["Video,A,B,Grand Total", *(f"{line},1" for line in TABLE[1:]), "Grand Total,1,1,1"],
        [
            ",tracker,sequence,auc",
            *[
                "0,A,walk,.5",
                "1,A,run,.75",
                "2,A,jump,0",
                "3,B,walk,.25",
                "4,B,run,1",
                "5,B,jump,.125",
                "6,A,mean,1",
            ],
        ],
        ["tracker,walk,run,jump,FPS", "A,0.5,0.75,0,5", "B,0.25,1,0.125,90"],
        [*TABLE, "FPS,5,90"],
        ["sep=;", *(line.replace(",", ";") for line in TABLE)],
        ["tracker\twalk\trun\tjump", "A\t0.5\t0.75\t0", "B\t0.25\t1\t0.125"],
        ["Sequence name, A, B,", " walk, 50%, 25%,", "run, 75%, 100%,", "jump, 0%, 12.5%,"],
        ["sequence,A,B", 'walk,"0,5","0,25"', 'run,"0,75",1', 'jump,0,"0,125"'],
        [
            "tracker,sequence,aor",
            "A,walk,0.5",
            "A,run,0.75",
            "A,jump,0",
            "B,walk,0.25",
            "B,run,1",
            "B,jump,0.125",
        ],
    ],
)
def test_every_layout_parses_to_the_same_table(tmp_path, lines):
    scoreboard = sotlab.read_scores(write_lines(tmp_path / "scores.csv", *lines))
    assert (list_names(scoreboard), scoreboard.sequences) == (["A", "B"], ["walk", "run", "jump"])
    assert scoreboard.table().values.tolist() == [[0.5, 0.75, 0], [0.25, 1, 0.125]]


def test_numeric_tracker_names(tmp_path):
    scoreboard = sotlab.read_scores(
        write_lines(tmp_path / "t.csv", "A title,,", "sequence,10,20", "walk,0.1,0.2", "run,0.3,0.4")
    )
    assert list_names(scoreboard) == ["10", "20"]


@pytest.mark.parametrize(
    ("lines", "pattern"),
    [
        ([*TABLE, "hop,0.5,"], "row 5: '' under B is not a number"),
        ([*TABLE, "hop,0.5,n/a"], "row 5: 'n/a' under B"),
        (["sequence,A,B", "walk,n/a,n/a", "run,0.75,1"], "row 2: 'n/a' under A"),
        ([*TABLE, "hop,0,5,0,25"], "row 5: column 4 has no name"),
        ([*TABLE, TABLE[1]], "'walk' appears twice"),
        (["sequence,A,A", "walk,1,0"], "'A' appears twice"),
        ([",walk,run,jump", "A,1,0,1"], "write sequence or tracker in the top left cell"),
        ([",A,B", *TABLE[1:]], "write sequence or tracker in the top left cell"),
        (TABLE[1:], "no header"),
        (["A,B", "0.5,0.25", "0.75,1"], "first column"),
        ([*TABLE[:2], "Source: ours"], "row 3: '' under A"),
        (["sequence,A,B"], "no header with rows of scores"),
        (["tracker,sequence,aor", "A,walk,1", "B,run,1"], "A has no row for run"),
    ],
)
def test_ambiguous_table_is_rejected_with_its_cause(tmp_path, lines, pattern):
    with pytest.raises(sotlab.InputError, match=pattern):
        sotlab.read_scores(write_lines(tmp_path / "scores.csv", *lines))


def test_direction_comes_from_the_measure_or_the_user(tmp_path):
    path = write_lines(tmp_path / "scores.csv", *TABLE)
    scoreboards = [
        sotlab.read_scores(path, **options) for options in ({}, {"measure": "fr"}, {"lower_is_better": True})
    ]
    assert [scoreboard.table().higher_is_better for scoreboard in scoreboards] == [True, False, False]
    assert [[item.code for item in s.diagnostics] for s in scoreboards] == [["assumed_direction"], [], []]
    assert "lower_is_better=true" in scoreboards[0].notes[0]


def test_per_sequence_csv_reproduces_the_ranking(tmp_path):
    scoreboard = sotlab.evaluate("vot")
    sotlab.save(scoreboard, tmp_path, rounds=0)
    loaded = sotlab.read_scores(tmp_path / "per_sequence.csv")
    assert loaded.ranked_measures == scoreboard.ranked_measures
    assert sotlab.rank(loaded, rounds=50).records() == sotlab.rank(scoreboard, rounds=50).records()


def test_workbook_is_rejected_by_its_type(tmp_path):
    with zipfile.ZipFile(tmp_path / "scores.xlsx", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "<workbook/>")
    with pytest.raises(sotlab.InputError, match=r"a workbook.* save the sheet as CSV"):
        sotlab.read_scores(tmp_path / "scores.xlsx")


@pytest.mark.parametrize(
    ("column", "cell", "higher_is_better"),
    [
        ("run_kind", "anchor", True),
        ("basis", '"VOT2020, 60 of 60 sequences, protocol anchors, rules vot2020"', True),
        ("basis", '"VOT2018, 60 of 60 sequences, protocol reset, rules vot"', False),
    ],
)
def test_run_kind_sets_the_direction_of_robustness(tmp_path, column, cell, higher_is_better):
    path = write_lines(tmp_path / "a.csv", f"tracker,sequence,robustness,{column}", f"A,walk,0.5,{cell}")
    scoreboard = sotlab.read_scores(path)
    assert scoreboard.table().higher_is_better == higher_is_better
    assert scoreboard.per_sequence()[0].get("run_kind") == ("anchor" if higher_is_better else None)
