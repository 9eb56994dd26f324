"""The parts of `python -m benchmarks gpu`. `.ci/run` runs the whole command."""

import sys
from time import monotonic

import cv2
import numpy as np
import psutil
import pytest

from benchmarks.gpu import checkouts, main
from benchmarks.gpu.checks import compare_runs
from benchmarks.gpu.context import Job
from benchmarks.gpu.loops import load_nanotrack_loop
from benchmarks.gpu.processes import BenchmarkError, Measurement, TrackingLimit, run_process
from benchmarks.gpu.sequences import FrameLoop, plan_sequences
from benchmarks.gpu.weights import write_random_model
from sotlab.datasets.got10k import GOT10k
from sotlab.store.run_file import write_run
from sotlab.structures.regions import Regions
from sotlab.structures.runs import Run
from sotlab.trackers.siamese.variants import NanoTrack
from tests.inference.support import run_on_tensors

BOXES = np.tile([100.5, 50.5, 40, 40], (21, 1))
PROGRESS_BAR_SOURCE = """
from sotlab.execution import progress
progress.BAR_INTERVAL_SECONDS = 0
for activity, frame_count in (("Tracking", 1200), ("Replaying", 2000)):
    with progress.Progress(activity, {"task": 2400}) as bar:
        bar.update_task("task", frame_count)
print("done")
"""
ENDLESS_SOURCE = """
import subprocess, sys
print(subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"]).pid)
while True:
    print("+frame", flush=True)
"""


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    return FrameLoop(tmp_path_factory.mktemp("benchmark") / "frames")


def run_source(directory, source, timeout=300, limit=None):
    options = {"environment": {}, "log_path": directory / "log", "deadline": monotonic() + timeout}
    return run_process([sys.executable, "-c", source], directory=directory, limit=limit, **options)


def create_run(boxes=BOXES, confidence=0.5):
    return Run(Regions(boxes), confidences=np.full(len(boxes), confidence), provenance={"sequence": "a"})


def shift_last_boxes(count, pixels):
    return BOXES + np.outer(np.arange(len(BOXES)) >= len(BOXES) - count, [pixels, 0, 0, 0])


def test_sequences_are_720p_with_unequal_lengths_and_an_annotated_target(frames):
    plan = plan_sequences(3, 60)
    dataset = GOT10k(root=frames.write_dataset(plan))
    sequences = [dataset.load(name) for name in dataset.names()]
    assert len({len(sequence) for sequence in sequences}) == 3
    assert plan == plan_sequences(5, 60)[:3]
    for sequence in sequences:
        (image,), (x, y, width, height) = (
            sequence.frames.read([len(sequence) - 1]),
            sequence.boxes[-1].astype(int),
        )
        assert image.shape == (720, 1280, 3)
        assert image[y : y + height, x : x + width, 2].mean() > image[..., 2].mean() + 80


def test_the_nanotrack_loop_gives_the_boxes_of_the_built_in_tracker(frames, tmp_path):
    write_random_model("nanotrack", tmp_path)
    first_image, *images = (cv2.imread(path) for path in frames.paths[:5])
    box, expected = frames.boxes[0].astype(float), []

    def track_images():
        tracker = NanoTrack(weights_root=tmp_path)
        yield from tracker.init_steps(first_image, box)
        for image in images:
            expected.append((yield from tracker.update_steps(image)).box)

    run_on_tensors([track_images()])
    step = load_nanotrack_loop(tmp_path, "cpu")(first_image, box)
    np.testing.assert_allclose(list(map(step, images)), expected, atol=0.01)
    assert abs(expected[-1] - box).max() > 5


def test_the_steady_rate_omits_the_start_up_and_the_last_sequences():
    measurement = Measurement(40, [(10, 1), (15, 100), (23, 900), (35, 1000)], [])
    assert (measurement.frame_rate, measurement.startup_seconds) == (25, 10)
    assert measurement.steady_rate == pytest.approx(100)
    assert measurement.estimate_seconds(3000) == pytest.approx(60)


def test_only_the_tracking_bar_counts_as_progress(tmp_path):
    measurement = run_source(tmp_path, PROGRESS_BAR_SOURCE)
    assert (measurement.frame_count, measurement.lines, measurement.was_stopped) == (1200, ["done"], False)


def test_a_limit_kills_the_process_group_after_the_warm_up(tmp_path):
    measurement = run_source(tmp_path, ENDLESS_SOURCE, limit=TrackingLimit(0, 20_000))
    assert measurement.was_stopped
    assert measurement.frame_count >= 20_000
    children = [process for process in psutil.process_iter() if process.pid == int(measurement.lines[0])]
    _, remaining = psutil.wait_procs(children, timeout=1)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in remaining)


@pytest.mark.parametrize(
    ("source", "timeout", "message"),
    [
        ("raise ValueError('no weights')", 300, "(?s)exit status 1.*no weights"),
        ("import signal; signal.pause()", 0.3, "timed out|not started"),
        ("", 0, "not started"),
    ],
)
def test_a_failed_process_raises_its_reason(tmp_path, source, timeout, message):
    with pytest.raises(BenchmarkError, match=message):
        run_source(tmp_path, source, timeout)


@pytest.mark.parametrize(
    ("actual", "percentage"),
    [
        (create_run(BOXES + 0.3, 0.52), 100),
        (create_run(shift_last_boxes(4, 5)), 80),
        (create_run(shift_last_boxes(5, 5)), 75),
        (create_run(BOXES * np.nan), 0),
        (create_run(confidence=0.6), 0),
        (create_run(confidence=np.nan), 0),
    ],
)
def test_a_check_needs_most_frames_to_agree(actual, percentage):
    if percentage >= 80:
        assert compare_runs({"a": actual}, {"a": create_run()}).startswith(f"{percentage}% of 20 frames")
    else:
        with pytest.raises(BenchmarkError, match=f"^{percentage}% of 20 frames"):
            compare_runs({"a": actual}, {"a": create_run()})


def test_a_drift_modules_runs_are_compared_with_the_truncated_boxes_of_the_script(tmp_path):
    write_run(tmp_path / "store/tracker+drift/a.txt", create_run())
    write_run(tmp_path / "store/tracker/a.txt", create_run(BOXES + 9))
    job = Job(Measurement(1, [], []), tmp_path)
    summary = checkouts.compare_boxes(job, {"a": np.trunc(shift_last_boxes(10, 2))}, is_required=True)
    assert "100% of the first 10 frames, 50% of all" in summary
    with pytest.raises(BenchmarkError, match="70% of the first 10"):
        checkouts.compare_boxes(job, {"a": np.trunc(shift_last_boxes(13, 2))}, is_required=True)


def test_a_failing_case_is_printed_and_the_others_run(frames, monkeypatch, capsys):
    names = []
    monkeypatch.setattr(main.os, "environ", dict(main.os.environ))
    monkeypatch.setattr(main.signal, "signal", lambda *_: None)
    monkeypatch.setattr(main, "FrameLoop", lambda _: frames)
    monkeypatch.setattr(main.built_in, "measure_decoding", lambda *_: 1 / 0)
    monkeypatch.setattr(
        main.built_in, "measure_tracker", lambda _, subject, *__, **___: names.append(subject.name)
    )
    assert main.main(["sam2", "nanotrack", "--device", "cpu"]) == 1
    assert names == ["nanotrack", "sam2"]
    assert "FAILED decoding" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("suffix", "message"), [("/lib", "test.py is missing"), (",other,a", "other.py"), ("", "default")]
)
def test_an_incomplete_checkout_is_rejected(suffix, message):
    with pytest.raises(ValueError, match=message):
        checkouts.parse_checkout(f"{checkouts.STANDIN_ROOT}{suffix}")
