"""A box format is detected once for each tracker or dataset, and `box_format` converts it."""

import numpy as np
import pytest

import sotlab
from tests.support import FAST_OVERRIDES, format_box_rows, write_lines

# By format, an expression in x, y, w, h and the frame's W, H.
EXPRESSIONS = {
    "corners": "x, y, x + w, y + h",
    "centre": "x + w / 2, y + h / 2, w, h",
    "yxhw": "y, x, h, w",
    "yx_corners": "y, x, y + h, x + w",
    "fractions": "x / W, y / H, w / W, h / H",
    "corner_fractions": "x / W, y / H, (x + w) / W, (y + h) / H",
    "centre_fractions": "(x + w / 2) / W, (y + h / 2) / H, w / W, h / H",
}
GROUND_TRUTH = np.array([[30 + index, 70, 20, 20] for index in range(20)], dtype=float)


def write_plugin(workspace, box_format):
    body = f"""
        def update(self, image):
            (x, y, w, h), (H, W) = super().update(image), image.shape[:2]
            return [{EXPRESSIONS[box_format]}]
    """
    workspace.write_stepping_plugin("mine", body)


@pytest.mark.parametrize("box_format", EXPRESSIONS)
def test_plugin_is_rejected_until_box_format_is_set(workspace, box_format):
    write_plugin(workspace, box_format)
    command = *workspace.write_videos(1), "tracker=mine", "measures=aor", *FAST_OVERRIDES
    assert f"box_format={{mine:{box_format}}}" in workspace.run_unchecked(*command).stderr
    assert workspace.run(*command, f"box_format={{mine:{box_format}}}").read_aor() == pytest.approx(
        {"mine": 1}
    )


@pytest.mark.parametrize("override", ["protocol=reset", "protocol=sre", "drift=grabcut", "export=got10k"])
def test_wrong_format_is_rejected_before_any_output(workspace, override):
    write_plugin(workspace, "corners")
    result = workspace.run_unchecked(*workspace.write_videos(1), "tracker=mine", override, *FAST_OVERRIDES)
    assert result.returncode == 1 and "x1,y1,x2,y2" in result.stderr
    assert not list(result.directory.glob("*.csv")) and not (result.directory / "export").exists()


def test_stored_run_is_validated_and_converted(workspace):
    write_plugin(workspace, "corners")
    command = *workspace.write_videos(1), "measures=aor", *FAST_OVERRIDES
    workspace.run_unchecked(*command, "tracker=mine")
    assert "x1,y1,x2,y2" in workspace.run_unchecked(*command, "results=outputs/store").error
    assert workspace.run(*command, "results=outputs/store", "box_format=corners").read_aor() == {"mine": 1}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["box_format=xyxy"], "'xyxy'"),
        (["box_format={mien:corners}"], "'mien': did you mean mine"),
        (["box_format=corners", "tracker=[mine,other]"], "box_format={mine:corners}"),
    ],
)
def test_invalid_box_format_is_rejected(workspace, overrides, expected):
    for name in ("mine", "other"):
        workspace.write_stepping_plugin(name, "pass")
    assert expected in workspace.run_unchecked(*workspace.write_videos(1), "tracker=mine", *overrides).error


@pytest.mark.parametrize(("actual", "declared"), [("corners", "centre"), ("centre", "corners")])
def test_box_format_that_contradicts_plugin_is_rejected(workspace, actual, declared):
    write_plugin(workspace, actual)
    result = workspace.run_unchecked(
        *workspace.write_videos(1), "tracker=mine", f"box_format={declared}", *FAST_OVERRIDES
    )
    assert result.returncode == 1 and f"box_format={{mine:{actual}}}" in result.stderr


def evaluate_files(
    directory, results, ground_truths=None, dataset="folder", annotation_format=None, **settings
):
    for index, boxes in enumerate(results):
        write_lines(
            directory / f"d/s{index}.txt",
            *format_box_rows(GROUND_TRUTH if ground_truths is None else ground_truths[index]),
        )
        write_lines(directory / f"r/T/s{index}.txt", *format_box_rows(boxes))
    source = sotlab.create("dataset", dataset, root=directory / "d", box_format=annotation_format)
    return sotlab.evaluate(source, results=directory / "r", measures="aor", published=False, **settings)


def convert_to_corners(boxes):
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def test_minority_of_swapped_sequences_is_scored(tmp_path):
    swapped = np.vstack([GROUND_TRUTH[0], GROUND_TRUTH[1:, [1, 0, 3, 2]]])
    assert evaluate_files(tmp_path, [*[GROUND_TRUTH] * 4, swapped]).totals["aor"] == pytest.approx(
        [(4 + 1 / 20) / 5]
    )
    with pytest.raises(sotlab.InputError, match="y,x,height,width"):
        evaluate_files(tmp_path, [GROUND_TRUTH, *[swapped] * 4])
    assert evaluate_files(tmp_path, [swapped] * 5, box_format="yxhw").totals["aor"] == [1]
    assert evaluate_files(tmp_path, [swapped] * 5, box_format="xywh").totals["aor"] == pytest.approx([1 / 20])


def test_single_file_in_other_format_is_rejected(tmp_path):
    with pytest.raises(sotlab.InputError, match=r"s4\.txt: row 1 is the starting box as x1,y1,x2,y2"):
        evaluate_files(tmp_path, [*[GROUND_TRUTH] * 4, convert_to_corners(GROUND_TRUTH)])


def test_box_format_that_contradicts_files_is_rejected(tmp_path):
    with pytest.raises(sotlab.InputError, match=r"box_format=\{T:xywh\}"):
        evaluate_files(tmp_path, [GROUND_TRUTH], box_format="corners")
    with pytest.raises(sotlab.InputError, match=r"box_format=.*'U'"):
        evaluate_files(tmp_path, [GROUND_TRUTH], box_format={"U": "corners"})


def test_benchmark_format_is_detected_across_sequences(tmp_path):
    corners = [convert_to_corners(GROUND_TRUTH)] * 3
    with pytest.raises(sotlab.InputError, match=r"dataset\.box_format=corners"):
        evaluate_files(tmp_path, corners, corners, "dtb70")
    scores = evaluate_files(tmp_path, corners, corners, "dtb70", "corners", box_format="corners")
    assert scores.totals["aor"] == [1]
    with pytest.raises(sotlab.InputError, match="the starting box as centre and size"):
        evaluate_files(tmp_path, corners, corners, "dtb70", "centre")
    growing = [convert_to_corners(GROUND_TRUTH), GROUND_TRUTH, GROUND_TRUTH]
    assert evaluate_files(tmp_path, growing, growing, "dtb70", sequences="s0").totals["aor"] == [1]
    with pytest.raises(sotlab.InputError, match="s0: the rows"):  # a user's files may come from several tools
        evaluate_files(tmp_path, growing, growing)


@pytest.mark.parametrize(
    ("last_row", "is_complete"), [("49,70,20,20", True), ("49,70,20,2\n", True), ("49,70,20,2", False)]
)
def test_check_detects_truncated_last_number(tmp_path, last_row, is_complete):
    write_lines(tmp_path / "d/a.txt", *format_box_rows(GROUND_TRUTH))
    path = write_lines(tmp_path / "r/T/a.txt", *format_box_rows(GROUND_TRUTH[:-1]))
    path.write_text(path.read_text() + last_row)
    findings = sotlab.evaluate(tmp_path / "d", results=tmp_path / "r", task="check").diagnostics
    messages = [finding.message for finding in findings if finding.code == "invalid_results"]
    assert [f"{path}, row 20" in message for message in messages] == ([] if is_complete else [True])
