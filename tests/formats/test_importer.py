"""Reading result files, and aligning their runs with the sequence and the protocol."""

import shutil

import numpy as np
import pytest
from scipy.io import savemat

import sotlab
from sotlab.formats.trajectories import convert_mat_rows
from sotlab.store.entries import IMPORTED, TrackerId
from tests.datasets.helpers import create_dataset, get_diagnostic
from tests.support import BOX_ROW, write_lines

HALF_ROW = "10,10,20,10"


@pytest.fixture
def evaluate_results(tmp_path):
    """A function that scores `tmp_path/results` on two sequences of four frames."""
    for name in ("Walk-1", "run"):
        write_lines(tmp_path / "data" / name / "groundtruth.txt", *[BOX_ROW] * 4)
    dataset = create_dataset("folder", tmp_path / "data")
    return lambda subdirectory="", **options: sotlab.evaluate(
        dataset, results=tmp_path / "results" / subdirectory, **options
    )


def write_mat_file(path, *runs):
    cells = np.empty(len(runs), dtype=object)
    cells[:] = runs
    path.parent.mkdir(parents=True, exist_ok=True)
    savemat(path, {"results": cells})


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("mine/{}.txt", "mine"),
        ("baseline/{}.txt", "baseline"),
        ("OTB2015/mine/{}.txt", "mine"),
        ("GOT-10k/mine/{0}/{0}_001.txt", "mine"),
        ("mine/unsupervised/{0}/{0}_001.txt", "mine"),
        ("results/mine/longterm/{0}/{0}_001.txt", "mine"),
        ("dimp/dimp50_000/{}.txt", "dimp/dimp50"),
        ("otb_results/mine/{}.csv", "mine"),
        ("epoch_100/{}.txt", "epoch_100"),
    ],
)
def test_layouts_and_spellings_are_recognised(tmp_path, evaluate_results, template, name):
    for spelling in ("walk_1", "Run"):
        write_lines(tmp_path / "results" / template.format(spelling), BOX_ROW, BOX_ROW, HALF_ROW, HALF_ROW)
    scoreboard = evaluate_results()
    assert scoreboard.tracker_ids == [TrackerId(name, IMPORTED)]
    assert (scoreboard.totals["aor"], len(scoreboard.sequences)) == ([0.75], 2)


def test_root_may_be_a_tracker_directory(tmp_path, evaluate_results):
    write_lines(tmp_path / "results/mine/unsupervised/run/run_001.txt", 1, BOX_ROW, BOX_ROW, BOX_ROW)
    for root in ("mine", "mine/unsupervised"):
        assert evaluate_results(root).tracker_ids == [TrackerId("mine", IMPORTED)]


def test_repeats_are_pooled_with_their_range(tmp_path, evaluate_results):
    write_lines(tmp_path / "results/dimp/dimp50_000/run.txt", BOX_ROW, BOX_ROW, BOX_ROW, BOX_ROW)
    write_lines(tmp_path / "results/dimp/dimp50_001/run.txt", BOX_ROW, BOX_ROW, HALF_ROW, HALF_ROW)
    scoreboard = evaluate_results(measures="aor")
    assert scoreboard.totals["aor"] == [0.875]
    assert (scoreboard.seeds[0]["min"], scoreboard.seeds[0]["max"]) == (0.75, 1)


def test_sequence_without_results_gives_a_warning(tmp_path, evaluate_results):
    write_lines(tmp_path / "results/b/run.txt", *[BOX_ROW] * 4)
    scoreboard = evaluate_results()
    assert (scoreboard.sequences, scoreboard.basis.total) == (["run"], 2)
    (warning,) = scoreboard.diagnostics
    assert warning.code == "missing_results"
    assert "b (imported)" in warning.message and "Walk-1" in warning.message


@pytest.mark.parametrize(
    ("rows", "protocol", "pattern"),
    [
        ([BOX_ROW, BOX_ROW, BOX_ROW], "ope", "row 4: 3 rows for the 4 frames"),
        ([BOX_ROW] * 5, "ope", "row 5: 5 rows for the 4 frames"),
        ([BOX_ROW, BOX_ROW, BOX_ROW, "10,10,2"], "ope", "row 4: found 3 numbers"),
        ([BOX_ROW, BOX_ROW, BOX_ROW, "10"], "ope", "row 4: found 1 number"),
        ([BOX_ROW, BOX_ROW, BOX_ROW, "1"], "ope", "row 4: found 1 number"),
        ([BOX_ROW, "", BOX_ROW, BOX_ROW], "ope", "row 2: .*blank"),
        ([1, BOX_ROW, 2, 0], "ope", "row 3: .* use protocol=reset"),
        ([BOX_ROW] * 4, "reset", "one-pass.* protocol=ope"),
        ([1, BOX_ROW, 0, BOX_ROW], "reset", "row 3: out of order"),
        ([BOX_ROW] * 4, "sre", " 1 runs .* 12 .*protocol=sre"),
    ],
)
def test_invalid_trajectory_raises(tmp_path, evaluate_results, rows, protocol, pattern):
    write_lines(tmp_path / "results/mine/run.txt", *rows)
    with pytest.raises(sotlab.InputError, match=rf"run\.txt.*{pattern}"):
        evaluate_results(protocol=protocol)


def test_conflicting_files_for_one_sequence_raise(tmp_path, evaluate_results):
    write_lines(tmp_path / "results/mine/walk1.txt", *[BOX_ROW] * 4)
    write_lines(tmp_path / "results/mine/Walk_1.txt", *[HALF_ROW] * 4)
    with pytest.raises(sotlab.InputError, match=r"Walk_1\.txt and .*walk1\.txt .* mine on Walk-1"):
        evaluate_results()


def test_tiger1_is_accepted_with_or_without_trimmed_rows(synthetic_root, tmp_path):
    ground_truth = (synthetic_root / "otb/Tiger1/groundtruth_rect.txt").read_text().split()
    assert len(ground_truth) == 354
    write_lines(tmp_path / "untrimmed/tiger1.txt", *ground_truth)
    write_lines(tmp_path / "trimmed/Tiger1.txt", *ground_truth[5:])
    scoreboard = sotlab.evaluate("otb", results=tmp_path, data_root=synthetic_root, published=False)
    assert scoreboard.totals["aor"] == [1, 1]


def test_other_benchmark_directories_and_prefixes_are_skipped(tmp_path):
    ground_truth = ["50,50,30,30"] * 3
    write_lines(tmp_path / "d/Bolt/Bolt_gt.txt", *ground_truth)
    tc128 = create_dataset("tc128", tmp_path / "d")
    write_lines(tmp_path / "r/atom/default/tpl_Bolt.txt", *ground_truth)
    write_lines(tmp_path / "r/atom/default/Bolt.txt", BOX_ROW)
    write_lines(tmp_path / "r/OTB2015/other/Bolt.txt", BOX_ROW)
    assert sotlab.evaluate(tc128, results=tmp_path / "r", published=False).totals["aor"] == [1]


def test_time_and_confidence_files_are_read(tmp_path, evaluate_results):
    write_lines(tmp_path / "results/a/run.txt", *[BOX_ROW] * 4)
    write_lines(tmp_path / "results/a/times/run_time.txt", 0.001, 0.1, "nan", "nan")
    write_lines(tmp_path / "results/b/longterm/run/run_001.txt", 1, BOX_ROW, BOX_ROW, "90,90,5,5")
    confidences = write_lines(tmp_path / "results/b/longterm/run/run_001_confidence.value", "", 0.9, 0.8, 0.1)
    scoreboard = evaluate_results(measures=["f_score"])
    assert scoreboard.totals["fps"][0] == pytest.approx(19.8, abs=0.01)
    assert scoreboard.totals["f_score"] == pytest.approx([1, 0.8])
    write_lines(confidences, "", 0.9, 0.8)
    error = get_diagnostic(evaluate_results(), "invalid_results")
    assert error.tracker == "b (imported)" and "3 confidences for the 4 boxes" in error.message


def test_binary_trajectory_of_the_vot_toolkit_is_read(tmp_path, evaluate_results):
    region, io = pytest.importorskip("vot.region"), pytest.importorskip("vot.region.io")
    path = write_lines(tmp_path / "results/results/mine/baseline/run/run_001.bin")
    write_lines(tmp_path / "results/config.yaml", "stack: vot2018")
    polygon = region.Polygon([(10, 10), (30, 10), (30, 30), (10, 30)])
    with path.open("wb") as file:
        io.write_trajectory_binary(
            file, [region.Special(1), region.Rectangle(10, 10, 20, 20), polygon, region.Special(2)]
        )
    scoreboard = evaluate_results(protocol="reset")
    assert (scoreboard.tracker_ids[0].name, scoreboard.totals["failures"]) == ("mine", [1])
    (run,) = scoreboard.runs.entries[0].read_runs(scoreboard.runs.sequences[0])
    assert run.regions[1].points().tolist() == run.regions[2].polygon.tolist()
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(sotlab.InputError, match=r"row 3: .*truncated"):
        evaluate_results(protocol="reset")


def test_mat_files_with_repeats_warps_and_corruption(tmp_path, evaluate_results):
    boxes = np.array([[10.0, 10, 20, 20]] * 4)
    write_mat_file(
        tmp_path / "results/walk_1_my_net.mat",
        {"res": np.array([boxes, boxes * [1, 1, 1, 0.5]]), "type": "rect"},
    )
    write_mat_file(
        tmp_path / "results/walk-1_IVT.mat",
        {"res": [[20, 20, 2, 0, 0, 2]] * 4, "type": "ivtAff", "tmplsize": [10, 10]},
    )
    scoreboard = evaluate_results()
    assert ([tracker_id.name for tracker_id in scoreboard.tracker_ids], scoreboard.totals["aor"]) == (
        ["IVT", "my_net"],
        [1, 13 / 16],
    )
    write_lines(tmp_path / "results/walk-1_IVT.mat", "MATLAB 5.0")
    error = get_diagnostic(evaluate_results(), "invalid_results")
    assert (
        error.tracker == "IVT (imported)"
        and "walk-1_IVT.mat" in error.message
        and "MatReadError" in error.message
    )


def test_sre_scale_is_inverted(tmp_path, evaluate_results):
    shifts = ("left", "right", "up", "down", "topLeft", "topRight", "bottomLeft", "bottomRight")
    sides = dict.fromkeys(shifts, 20) | {"scale_8": 16, "scale_9": 18, "scale_11": 22, "scale_12": 24}
    runs = [{"res": [[20 - side / 2] * 2 + [side] * 2] * 4, "shiftType": key} for key, side in sides.items()]
    write_mat_file(tmp_path / "results/run_mine.mat", *runs)
    assert evaluate_results(protocol="sre").totals["aor"] == [1]
    with pytest.raises(sotlab.InputError, match="use protocol=sre"):
        evaluate_results()


@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        ("ivtAff", [[20, 40, 2, 0, 0, 2]]),
        ("L1Aff", [[39 / 9, 0, 0, 1, 20 - 39 / 9, 9]]),
        ("LK_Aff", [[0, 0, 9], [0, 30 / 9, 20 - 39 / 9]]),
        ("4corner", [[10, 10, 29, 29], [20, 59, 59, 20]]),
    ],
)
def test_warp_types_are_converted_to_boxes(tmp_path, kind, rows):
    boxes = convert_mat_rows(tmp_path, np.array(rows, dtype=float), kind, np.array([10, 20]))
    assert boxes.tolist() == [[10, 20, 20, 40]]


def test_ope_excludes_trackers_without_one_pass_runs(synthetic_root, tmp_path):
    shutil.copytree(synthetic_root / "results/vot2018/LADCF", tmp_path / "LADCF")
    shutil.copytree(synthetic_root / "results/vot2018/LADCF/baseline", tmp_path / "UPDT/baseline")
    scoreboard = sotlab.evaluate(
        "vot", results=tmp_path, protocol="ope", published=False, data_root=synthetic_root
    )
    assert [tracker_id.label for tracker_id in scoreboard.tracker_ids] == ["LADCF (imported)"]
    assert get_diagnostic(scoreboard, "no_runs_for_protocol").message.endswith(": UPDT.")


def test_sequence_with_only_a_starting_box_is_not_scored(tmp_path):
    rows_by_name = {
        "absent": [BOX_ROW, "nan,nan,nan,nan"],
        "single": [BOX_ROW],
        "unannotated": [BOX_ROW, "0,0,0,0"],
    }
    for name, ground_truth in rows_by_name.items():
        write_lines(tmp_path / f"data/{name}/groundtruth.txt", *ground_truth)
        write_lines(tmp_path / f"mine/{name}.txt", *[BOX_ROW] * len(ground_truth))
    scoreboard = sotlab.evaluate(tmp_path / "data", results=tmp_path / "mine")
    assert (scoreboard.sequences, scoreboard.totals["aor"]) == (["absent"], [1])
    assert ": single, unannotated" in get_diagnostic(scoreboard, "no_ground_truth").message


def test_single_row_ground_truth_is_a_test_split(tmp_path):
    write_lines(tmp_path / "data/run/groundtruth.txt", BOX_ROW)
    write_lines(tmp_path / "mine/run.txt", BOX_ROW, BOX_ROW)
    with pytest.raises(sotlab.InputError, match="submission"):
        sotlab.evaluate(tmp_path / "data", results=tmp_path / "mine")


def test_pooled_and_skipped_directories_are_reported(tmp_path, evaluate_results):
    for stem in ("a/run_a", "epoch_000/run", "epoch_010/run", "b/p_000/run", "b/p_001/run"):
        write_lines(tmp_path / f"results/{stem}.txt", *[BOX_ROW] * 4)
    scoreboard = evaluate_results(sequences="run")
    assert [tracker_id.name for tracker_id in scoreboard.tracker_ids] == ["b/p", "epoch_000", "epoch_010"]
    assert get_diagnostic(scoreboard, "pooled_repeats").message.endswith(": b/p.")
    assert get_diagnostic(scoreboard, "skipped_results").message.endswith(": a.")


def test_directory_of_another_vot_year_raises(synthetic_root, tmp_path):
    (tmp_path / "VOT2019").symlink_to(synthetic_root / "results/vot2018")
    with pytest.raises(sotlab.InputError, match=r": VOT2019 .* VOT2018"):
        sotlab.evaluate("vot", results=tmp_path / "VOT2019/LADCF", data_root=synthetic_root)


@pytest.mark.parametrize(
    ("rows", "pattern"), [([4.0], "1 times for the 4 boxes"), (["0,25"] * 4, "several numbers")]
)
def test_invalid_time_file_raises(tmp_path, evaluate_results, rows, pattern):
    write_lines(tmp_path / "results/a/run.txt", *[BOX_ROW] * 4)
    write_lines(tmp_path / "results/a/run_time.txt", *rows)
    with pytest.raises(sotlab.InputError, match=pattern):
        evaluate_results()


def test_equal_tracker_names_are_prefixed_by_their_checkouts(synthetic_root, tmp_path):
    roots = [tmp_path / checkout / "output/test/tracking_results" for checkout in ("OSTrack", "Fork")]
    for root, source in zip(roots, ("ATOM", "Ocean"), strict=True):
        shutil.copytree(synthetic_root / "results/otb" / source, root / "ostrack/vitb")
    scoreboard = sotlab.evaluate(
        "otb", results=roots, data_root=synthetic_root, sequences="Deer", published=False
    )
    assert [tracker_id.name for tracker_id in scoreboard.tracker_ids] == [
        "OSTrack/ostrack/vitb",
        "Fork/ostrack/vitb",
    ]
    assert scoreboard.get_label("fork") == "Fork/ostrack/vitb (imported)"
