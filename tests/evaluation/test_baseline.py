import cv2
import numpy as np
import pytest

import sotlab
from sotlab.evaluation.baseline import find_largest_gap
from tests.evaluation.support import get_diagnostic
from tests.support import format_box_rows, read_csv, write_lines, write_moving_square

FAILURE_FRAMES = {"early": 4, "late": 15, "never": 20}


@pytest.fixture
def job(tmp_path):
    """Settings under which B has a small error on frame 2, and then fails for the rest of a sequence."""
    for name, failure_frame in FAILURE_FRAMES.items():
        write_moving_square(tmp_path / "d" / name, 20)
        boxes = np.loadtxt(tmp_path / "d" / name / "groundtruth.txt", delimiter=",")
        write_lines(tmp_path / "r/A" / f"{name}.txt", *format_box_rows(boxes))
        boxes[failure_frame:] = 70, 44, 12, 12
        boxes[1, 1] += 6 * (name != "never")
        write_lines(tmp_path / "r/B" / f"{name}.txt", *format_box_rows(boxes))
    return {"dataset": tmp_path / "d", "results": tmp_path / "r", "output": tmp_path / "out", "report": False}


def test_worst_sequences_come_first_with_their_divergence_frames(job):
    scores = sotlab.evaluate(**job, baseline="a")
    rows = read_csv(job["output"] / "baseline_sequences.csv")
    assert [(row["sequence"], row["frame"]) for row in rows] == [
        ("early", "5"),
        ("late", "16"),
        ("never", ""),
    ]
    assert (rows[0]["box"], rows[0]["baseline_box"]) == ("[70, 44, 12, 12]", "[18, 20, 16, 16]")
    (aor,) = (row for row in read_csv(job["output"] / "baseline.csv") if row["measure"] == "aor")
    assert float(aor["difference"]) == pytest.approx(scores.totals["aor"][1] - 1)
    assert sum(float(row["effect"]) for row in rows) == pytest.approx(float(aor["difference"]))
    assert (aor["wins"], aor["losses"]) == ("0", "2")


def test_divergence_image_has_both_boxes(job):
    sotlab.evaluate(**job, baseline="A")
    assert {path.name for path in (job["output"] / "baseline/B").iterdir()} == {"early.jpg", "late.jpg"}
    image = cv2.imread(str(job["output"] / "baseline/B/early.jpg")).astype(int)
    zoom = image.shape[1] / 104
    for x, y in ((76, 56), (26, 36)):  # the middle of each box's lower edge
        edge = image[round(y * zoom) - 2 : round(y * zoom) + 3, round(x * zoom)]
        assert np.ptp(edge, axis=1).max() > 60


def test_unknown_baseline_keeps_the_results(job):
    scores = sotlab.evaluate(**job, baseline="C")
    assert "'C'" in get_diagnostic(scores, "unknown_baseline").message
    assert len(read_csv(job["output"] / "summary.csv")) == 2


def test_effects_on_a_pooled_measure_sum_to_its_difference(tmp_path):
    scores = sotlab.evaluate(
        "vot", published=["LADCF", "SiamFC"], baseline="LADCF", output=tmp_path, report=False
    )
    effects = [float(row["effect"]) for row in read_csv(tmp_path / "baseline_sequences.csv")]
    assert effects == sorted(effects)
    assert sum(effects) == pytest.approx(scores.totals["eao"][1] - scores.totals["eao"][0])


def test_no_gap_if_the_tracker_is_never_behind():
    assert find_largest_gap(np.array([0, -0.2, 0.0]))[1] == 0


def test_sweep_variants_keep_curves_previews_diagnostics_and_crashes(workspace):
    body = """
        def __init__(self, step=2):
            self.step = step

        def update(self, image):
            if self.step < 0:
                raise ValueError("backward")
            return super().update(image) if self.step < 9 else [float("nan")] * 4
    """
    workspace.write_stepping_plugin("mine", body)
    sweep = "tracker=mine", "tracker.mine.step=2,9,-1,-2", "baseline=mine", "uncertainty.rounds=0"
    result = workspace.run_unchecked("-m", *workspace.write_videos(2), *sweep)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    scores = sotlab.load(result.directory / "variants")
    assert set(scores.curves["auc"]) == {f"mine [step={step}]" for step in (2, 9, -1, -2)}
    warning = get_diagnostic(scores, "invalid_boxes")
    assert warning.message.startswith("With tracker.mine.step=9: mine gave 14 ")
    page = (result.directory / "variants/report.html").read_text(encoding="utf-8")
    assert (
        "With tracker.mine.step=-1 and with tracker.mine.step=-2: mine failed on clip0, clip1" in page
        and '"jpeg":"/9j/' in page
    )
    assert len(list((result.directory / "variants/baseline").glob("*/*.jpg"))) == 2
    assert list((result.directory / "paper").glob("*/qualitative.pdf"))
    ablation = [row for row in result.read_table("paper/ablation") if row["measure"] == "aor"]
    assert [(row["tracker.mine.step"], row["difference"]) for row in ablation] == [
        ("2", ""),
        ("9", "-0.875"),
        ("'-1", "-1.0"),
        ("'-2", "-1.0"),
    ]
