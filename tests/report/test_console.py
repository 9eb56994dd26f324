import re

import numpy as np
import pytest
from rich.cells import cell_len

import sotlab
from sotlab.evaluation.result import RankingResult
from sotlab.report.console import format_details, format_footer, format_table
from tests.support import FAST_OVERRIDES, read_csv, write_lines

MAX_WIDTH = 100


def evaluate_and_load(directory, **settings):
    sotlab.evaluate(output=directory / "out", report=False, uncertainty={"rounds": 10}, **settings)
    return RankingResult.load(directory / "out")


def write_scores(directory, trackers, measures, sequence_count=8):
    """Write a `per_sequence.csv` in which each of `trackers` is worse than the previous in all `measures`."""
    random = np.random.default_rng(0)
    rows = (
        ",".join(
            [tracker, f"s{sequence}", *[f"{0.8 - 0.1 * index + 0.01 * random.random()}"] * len(measures)]
        )
        for index, tracker in enumerate(trackers)
        for sequence in range(sequence_count)
    )
    return write_lines(directory / "scores.csv", ",".join(["tracker", "sequence", *measures]), *rows)


def split_cells(line):
    return re.split(r" {2,}", line.strip())


def get_max_width(*texts):
    return max(cell_len(line) for text in texts for line in text.splitlines())


@pytest.mark.parametrize(
    ("dataset", "measures"),
    [
        ("otb", ["AUC", "95% CI", "P", "AOR", "FR", "CLE", "FPS"]),
        ("vot", ["EAO", "95% CI", "Failures", "A", "R"]),
        ("lasot", ["AUC", "95% CI", "Pnorm", "P", "AOR", "FR"]),
    ],
)
def test_a_benchmark_prints_one_table_whose_only_rank_is_the_robust_one(tmp_path, dataset, measures):
    result = evaluate_and_load(tmp_path, dataset=dataset)
    table, footer = format_table(result), format_footer(result)
    _, header, *rows = map(split_cells, table.splitlines())
    assert header == ["tracker", *measures, "robust rank"]
    expected_ranks = {
        row["tracker"]: row["rank"]
        for row in read_csv(tmp_path / "out/ranking.csv")
        if row["measure"] == result.robust_measure
    }
    assert {row[0].partition(" (")[0]: row[-1] for row in rows} == expected_ranks
    assert len(footer) == 2 and get_max_width(table, *footer, format_details(result)) <= MAX_WIDTH


def test_long_names_wrap_and_markup_stays_text(tmp_path):
    names = ["checkpoint_" * 12 + "end", "[bold red]x[/] :smile:", "日本語" * 25, "tab\there\x1b[2J"]
    result = evaluate_and_load(tmp_path, scores=write_scores(tmp_path, names, ["aor", "auc"]))
    table, footer = format_table(result), format_footer(result)
    assert len(footer) == 2 and get_max_width(table, *footer, format_details(result)) <= MAX_WIDTH
    _, header, *lines = table.splitlines()
    assert split_cells(header) == ["tracker", "AOR", "95% CI", "AUC", "robust rank"]
    name_column = "".join(split_cells(line)[0] for line in lines)
    assert name_column == "".join([*names[:3], "tab here [2J"])
    assert len(re.findall(r"0\.\d{3} to \d\.\d{3}", table)) == len(names)


def test_measures_that_do_not_fit_move_to_the_details(tmp_path):
    measures = [f"custom_measure_{index}" for index in range(12)]
    result = evaluate_and_load(tmp_path, scores=write_scores(tmp_path, ["a", "b"], measures))
    table, details = format_table(result), format_details(result)
    assert get_max_width(table, details) <= MAX_WIDTH
    assert measures[0] in table and measures[-1] not in table and "summary.csv" in table
    assert set(measures) <= set(details.split()) and "robust rank" in table


def test_a_custom_measure_never_replaces_a_column(tmp_path):
    result = evaluate_and_load(tmp_path, scores=write_scores(tmp_path, ["a", "b"], ["aor", "group"]))
    assert "group (measure)" in split_cells(format_table(result).splitlines()[1])


def test_a_job_prints_three_lines_below_its_table_and_logs_the_rest(workspace):
    command = *workspace.write_videos(1, 12), "tracker=mosse", "drift=grabcut", *FAST_OVERRIDES
    quiet, verbose = workspace.run(*command), workspace.run(*command, "verbose=true")
    lines = quiet.stdout.splitlines()
    assert {split_cells(line)[0] for line in lines[2:4]} == {"mosse", "mosse+grabcut"}
    assert len(lines[4:]) <= 3 and get_max_width(*lines[:-1]) <= MAX_WIDTH
    assert "FR change" in verbose.stderr and "FR change" not in quiet.stdout + quiet.stderr


def test_a_sweep_fits_and_does_not_repeat_explanations(workspace):
    sweep = "-m", "ranker=lorentz,mad", "dataset=otb,vot", "uncertainty.rounds=10", "report=false"
    stdout = workspace.run(*sweep, "paper=false").stdout
    tables = [line for line in stdout.splitlines() if not line.startswith("Files:")]
    assert get_max_width(*tables) <= MAX_WIDTH
    assert "\nJob 2: ranker=mad dataset=otb\n" in stdout
    assert stdout.count("significantly") <= 1 and stdout.count("verbose=true") <= 1
    summary = stdout.partition("Sweep over ranker, dataset\n")[2].splitlines()
    assert [split_cells(line)[:2] for line in summary[1:5]] == [
        ["0", "lorentz, otb"],
        ["1", "lorentz, vot"],
        ["2", "mad, otb"],
        ["3", "mad, vot"],
    ]


def test_a_sweep_with_long_variant_names_fits(workspace):
    workspace.write_stepping_plugin("mine", "def __init__(self, step=2, tag=''): self.step = step")
    sweep = (
        "-m",
        "tracker=mine",
        f"tracker.mine.tag={'a' * 70},{'b' * 70}",
        "tracker.mine.step=0,2",
        "workers=1",
    )
    stdout = workspace.run(*sweep, *workspace.write_videos(1), *FAST_OVERRIDES, "paper=false").stdout
    summary = stdout[stdout.index("Sweep over") : stdout.rindex("Files:")]
    assert "All variants" in summary and "step=2]" in summary and get_max_width(summary) <= MAX_WIDTH
