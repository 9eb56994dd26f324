"""Anchor-based scores compared with `vot analysis` on the same files."""

import shutil
import tarfile

import numpy as np
import pytest

import sotlab
from tests import toolkit
from tests.support import BOX_ROW, format_box_rows, write_lines


def evaluate_workspace(directory, **settings):
    dataset = sotlab.create("dataset", "vot", year=2020, root=directory)
    return sotlab.evaluate(dataset, results=directory, **settings)


def get_codes(scores):
    return [diagnostic.code for diagnostic in scores.diagnostics]


def get_mask_box(mask):
    return toolkit.import_region_module().Rectangle(*mask.offset, *mask.mask.shape[::-1])


def get_run_frames(anchors, length):
    return {
        frame: range(frame, length) if direction > 0 else range(frame, -1, -1)
        for frame, direction in anchors.items()
    }


@pytest.fixture(scope="module")
def real_workspace(reference_root, tmp_path_factory):
    directory = tmp_path_factory.mktemp("anchors")
    with tarfile.open(reference_root / "results/vot_anchors.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory / "vot_anchors"


def test_real_anchor_runs_match_the_toolkit(real_workspace, tmp_path):
    directory = shutil.copytree(real_workspace, tmp_path / "workspace")
    (ground_truth,) = directory.glob("sequences/*/groundtruth.txt")
    lengths = {ground_truth.parent.name: len(ground_truth.read_text().split())}
    trackers = [path.name for path in (directory / "results").iterdir()]
    toolkit.write_workspace(directory, toolkit.ANCHOR_STACK, lengths, trackers, (640, 360))
    expected = toolkit.compute_anchor_scores(directory)
    assert len(expected) == 3
    toolkit.assert_scores_match(evaluate_workspace(directory), expected)
    toolkit.assert_scores_match(
        sotlab.evaluate(directory / "sequences", results=directory, protocol="anchors"), expected
    )


def test_unknown_image_size_gives_a_diagnostic(real_workspace):
    scores = evaluate_workspace(real_workspace)
    expected_title = "VOT2020, 1 of 60 sequences, protocol anchors, rules vot_toolkit, pixel overlap"
    assert str(scores.basis) == expected_title
    assert "unknown_frame_size" in get_codes(scores)
    with pytest.raises(sotlab.InputError, match="protocol=anchors"):
        evaluate_workspace(real_workspace, protocol="ope")
    with pytest.raises(sotlab.InputError, match="realtime"):
        evaluate_workspace(real_workspace, protocol="realtime")


def test_real_masks_and_anchors_match_the_toolkit(reference_root, tmp_path):
    """The trackers report the ground-truth mask, or its box, with a delay of three frames."""
    read, lengths = pytest.importorskip("vot.region.io").read_trajectory, {}
    for source in (reference_root / "data/vot_masks").iterdir():
        directory = shutil.copytree(
            source, tmp_path / "sequences" / source.name, ignore=lambda *_: ["sequence"]
        )
        directory.chmod(0o755)
        ground_truth, anchors = read(str(source / "groundtruth.txt")), np.loadtxt(source / "anchor.value")
        lengths[source.name] = len(ground_truth)
        directions = {int(frame): anchors[frame] for frame in np.flatnonzero(anchors)}
        for start, frames in get_run_frames(directions, len(ground_truth)).items():
            delayed = [ground_truth[frames[max(row - 3, 0)]] for row in range(1, len(frames))]
            for name, regions in (("masks", delayed), ("boxes", map(get_mask_box, delayed))):
                path = tmp_path / f"results/{name}/baseline/{source.name}/{source.name}_{start:08d}.bin"
                toolkit.write_regions(path, [toolkit.import_region_module().Special(1), *regions])
    toolkit.write_workspace(tmp_path, toolkit.ANCHOR_STACK, lengths, ["masks", "boxes"], (1024, 720))
    scores = evaluate_workspace(tmp_path)
    toolkit.assert_scores_match(scores, toolkit.compute_anchor_scores(tmp_path))
    assert 0.2 < min(scores.totals["robustness"]) < 0.95 and str(scores.basis).endswith("mask overlap")
    (diagnostic,) = [item for item in scores.diagnostics if item.code == "mixed_region_kinds"]
    assert diagnostic.tracker == "boxes (imported)"


@pytest.mark.parametrize(("seed", "ground_truth_kind"), [(0, "mask"), (1, "box")])
def test_random_runs_match_the_toolkit(tmp_path, seed, ground_truth_kind):
    rng, lengths = np.random.default_rng(seed), {"a": 9, "b": 140, "c": 800}
    kinds = ("box", "polygon", "mask")
    for name, length in lengths.items():
        centres = np.clip(50 + rng.normal(0, 2, (length, 2)).cumsum(axis=0), 0, 90)
        anchors = {0: 1, length // 3: 1, length // 2: -1, length - 1: -1}
        ground_truth = [
            toolkit.make_random_region(rng, ground_truth_kind, centre, (25, 20)) for centre in centres
        ]
        for frame in set(range(length // 4, min(length // 4 + 15, length))) - set(anchors):
            ground_truth[frame] = (
                toolkit.make_empty_mask()
                if ground_truth_kind == "mask"
                else toolkit.import_region_module().Special(0)
            )
        toolkit.write_regions(tmp_path / f"sequences/{name}/groundtruth.txt", ground_truth)
        write_lines(
            tmp_path / f"sequences/{name}/anchor.value", *(anchors.get(frame, 0) for frame in range(length))
        )
        for kind in kinds:
            for start, frames in get_run_frames(anchors, length).items():
                noisy_centres = centres[frames] + rng.normal(0, 0.8, (len(frames), 2)).cumsum(axis=0)
                regions = [
                    toolkit.make_random_region(rng, kind, c)
                    if rng.random() < 0.9
                    else toolkit.make_empty_mask()
                    for c in noisy_centres
                ]
                path = tmp_path / f"results/{kind}/baseline/{name}/{name}_{start:08d}.txt"
                toolkit.write_regions(path, [toolkit.import_region_module().Special(1), *regions[1:]])
    toolkit.write_workspace(tmp_path, toolkit.ANCHOR_STACK, lengths, kinds)
    scores = evaluate_workspace(tmp_path)
    toolkit.assert_scores_match(scores, toolkit.compute_anchor_scores(tmp_path))
    assert all(0.05 < value < 0.95 for value in scores.totals["robustness"])


@pytest.fixture
def evaluate_perfect_runs(tmp_path):
    """Return a function that scores a perfect run from each end of 31 frames, every third annotated."""
    write_lines(
        tmp_path / "d/a/groundtruth.txt", *(BOX_ROW if frame % 3 == 0 else "0,0,0,0" for frame in range(31))
    )
    for start in (0, 30):
        write_lines(tmp_path / f"r/T/baseline/a/a_{start:08d}.txt", 1, *[BOX_ROW] * 30)
    return lambda **settings: sotlab.evaluate(
        tmp_path / "d", results=tmp_path / "r", protocol="anchors", **settings
    )


def test_unannotated_frames_are_interpolated_and_the_interval_is_fitted(evaluate_perfect_runs):
    totals = evaluate_perfect_runs().totals
    assert [totals[name][0] for name in ("accuracy", "robustness", "eao")] == [30 / 31, 1, 1]
    official = evaluate_perfect_runs(eao_interval=[115, 755])
    assert official.totals["eao"] == [0]
    assert "eao_not_comparable" in get_codes(official)


def test_incomplete_or_mismatched_runs_are_rejected(evaluate_perfect_runs, tmp_path):
    write_lines(tmp_path / "r/T/baseline/a/a_00000030.txt", 1, *format_box_rows([[1, 1, 1, 1]] * 20))
    with pytest.raises(sotlab.InputError, match=r"a_00000030\.txt, row 22: 21 rows for the 31 frames"):
        evaluate_perfect_runs()
    (tmp_path / "r/T/baseline/a/a_00000030.txt").unlink()
    with pytest.raises(sotlab.InputError, match="lacks the run from frame 00000030"):
        evaluate_perfect_runs()
    write_lines(tmp_path / "r/T/baseline/a/a_00000012.txt", 1, *[BOX_ROW] * 18)
    with pytest.raises(sotlab.InputError, match="has no anchor at frame 00000012"):
        evaluate_perfect_runs()


def test_anchor_robustness_is_read_back_as_higher_is_better(evaluate_perfect_runs, tmp_path):
    evaluate_perfect_runs(output=tmp_path / "out", report=False)
    assert sotlab.read_scores(tmp_path / "out/per_sequence.csv").table("robustness").higher_is_better
    rates = write_lines(tmp_path / "robustness.csv", "sequence,a,b", "x,0.1,0.2", "y,0.3,0.2")
    assert not sotlab.read_scores(rates).table("robustness").higher_is_better


def test_date_suffix_is_not_an_anchor_index(tmp_path):
    for path in ("d/a/groundtruth.txt", "r/T/a.txt", "r/T/a_20270101.txt"):
        write_lines(tmp_path / path, BOX_ROW, BOX_ROW)
    assert sotlab.evaluate(tmp_path / "d", results=tmp_path / "r").totals["aor"] == [1]
