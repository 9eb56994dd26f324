import re

import pytest

import sotlab
from sotlab.report.table_formats import write_csv
from tests.support import BOX_ROW, read_csv, write_lines

NAMES = ["<script>alert(1)<", "=1+1", "-x & y_1 $5%", "@home{~}", "_é日本"]


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """The files of 40 trackers, with special characters in the names of trackers and sequences."""
    root = tmp_path_factory.mktemp("report")
    sequences = ["<i>a", "=b"]
    for name in sequences:
        write_lines(root / "data" / name / "groundtruth.txt", BOX_ROW, BOX_ROW)
        write_lines(root / "data" / name / "attributes.txt", "<b>")
        for shift, tracker in enumerate([*NAMES, *(f"t{index}" for index in range(35))]):
            write_lines(root / "results" / tracker / f"{name}.txt", BOX_ROW, f"{10 + shift / 2},10,20,20")
    scoreboard = sotlab.evaluate(
        sotlab.create("dataset", "folder", root=root / "data"), results=root / "results"
    )
    return sotlab.save(scoreboard, root / "out", rounds=20).parent


def test_no_cell_is_a_formula_and_names_round_trip(output_directory):
    for path in output_directory.glob("*.csv"):
        cells = [cell for row in read_csv(path) for cell in row.values()]
        assert not [cell for cell in cells if re.match(r"[=+@]|-[^\d]", cell)], path.name
    assert set(NAMES) <= {
        row.name for row in sotlab.read_scores(output_directory / "per_sequence.csv").tracker_ids
    }


def test_latex_escapes_names(output_directory):
    text = (output_directory / "ranking.tex").read_text(encoding="utf-8")
    assert r"-x \& y\_1 \$5\% (imported)" in text
    assert r"@home\{\textasciitilde{}\}" in text
    assert (
        len({len(re.findall(r"(?<!\\)&", line)) for line in text.splitlines() if line.endswith(r"\\")}) == 1
    )


def test_figures_are_pdf_without_type_3_fonts(output_directory):
    for name in ("success", "precision"):
        content = (output_directory / "figures" / f"{name}.pdf").read_bytes()
        assert content.startswith(b"%PDF")
        assert b"/Type3" not in content


def test_csv_has_columns_that_only_later_batches_have(tmp_path, monkeypatch):
    monkeypatch.setattr("sotlab.report.table_formats.CSV_BATCH_SIZE", 1)
    write_csv(tmp_path / "sweep.csv", [{"job": 0}, {"job": 1, "rank": 2}], basis="demo")
    expected = [{"job": "0", "rank": "", "basis": "demo"}, {"job": "1", "rank": "2", "basis": "demo"}]
    assert read_csv(tmp_path / "sweep.csv") == expected
