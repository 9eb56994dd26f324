"""Crashes, timeouts, signals and I/O errors lose no finished run and corrupt no score."""

import errno
import os
import random
import re
import signal
import time

import cv2
import numpy as np
import pytest

import sotlab
from tests.execution.helpers import FAULTY_TRACKER_SOURCE, get_message, has_exited, wait_until
from tests.support import FAST_OVERRIDES, write_lines, write_moving_square

resource = pytest.importorskip("resource", reason="these faults need POSIX signals and limits")

SLOW_RANDOM_TRACKER_SOURCE = """
    import ctypes, random, time

    @sotlab.register("tracker", "slow")
    class Slow:
        def init(self, image, box):
            self.box = box

        def update(self, image):
            time.sleep(0.01)
            # The file blocks sequences of under 5 frames. The store does not see the C call.
            while image.shape[1] < 74 and ctypes.CDLL(None).access(b"blocked", 0) == 0:
                time.sleep(0.01)
            return self.box + random.random()
"""


@pytest.fixture
def command(workspace):
    workspace.write_plugin("faulty", FAULTY_TRACKER_SOURCE)
    write_moving_square(workspace.path / "videos/long", 16)
    return *workspace.write_videos(2), "tracker=faulty", *FAST_OVERRIDES


def read_stored_boxes(workspace, store):
    return {
        path.parts[-2:]: sotlab.read_run(path).boxes.tolist() for path in workspace.list_stored_runs(store)
    }


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("raises", "KeyError: 'oh no' ("),
        ("exits", "SystemExit"),
        ("crashes", "signal 9"),
        ("hangs", "timeout=4"),
        ("wrong_type", "left a bit"),
    ],
)
@pytest.mark.usefixtures("stall_clock")
def test_tracker_failure_gives_worst_score_on_one_sequence(workspace, command, fault, reason):
    result = workspace.run_unchecked(*command, f"tracker.faulty.fault={fault}", "timeout=4", "workers=1")
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    (error,) = [diagnostic for diagnostic in result.diagnostics if diagnostic.is_error]
    assert (error.code, error.tracker) == ("tracker_failed", "faulty")
    assert result.stderr.splitlines()[-1] == f"Error: {error}"
    assert "long" in error.message and reason in error.message
    assert reason in (result.directory / "failures.log").read_text()
    values = {
        row["sequence"]: [float(row[m]) for m in ("aor", "fr", "auc", "cle")]
        for row in result.read_table("per_sequence")
    }
    assert values == {"long": [0, 1, 0, np.inf], "clip0": [1, 0, 20 / 21, 0], "clip1": [1, 0, 20 / 21, 0]}
    assert len(workspace.list_stored_runs()) == 2


@pytest.mark.parametrize(
    "scoring", [["protocol=reset"], ["measures=[f_score,lt_precision,lt_recall,ao,lsm]"]]
)
def test_crash_never_scores_above_missing_boxes(workspace, command, scoring):
    crashed, missed = (
        workspace.run_unchecked(*command, *scoring, f"tracker.faulty.fault={fault}").read_rows_by_tracker()[
            "faulty"
        ]
        for fault in ("raises", "not_a_number")
    )
    for measure in set(crashed) - {"tracker", "source", "sequences", "fps", "crashed", "basis"}:
        sign = -1 if measure in ("failures", "robustness") else 1
        assert sign * float(crashed[measure]) <= sign * float(missed[measure]), measure


@pytest.mark.parametrize("fault", ["not_a_number", "negative"])
def test_invalid_box_counts_as_missing_and_is_reported(workspace, command, fault):
    result = workspace.run(*command, f"tracker.faulty.fault={fault}")
    assert (
        float(next(row for row in result.read_table("per_sequence") if row["sequence"] == "long")["aor"])
        == 1 / 16
    )
    assert re.search(r"faulty.*\b15\b", get_message(result, "invalid_boxes"))


def test_mutating_frames_does_not_affect_other_trackers(workspace):
    class FrameMutator:
        def init(self, image, box):
            self.box, image[:] = box, 0

        def update(self, image):
            image[:] = 0
            return self.box

    demo = sotlab.create("dataset", "demo", length=6)
    alone, after = (
        sotlab.evaluate(demo, trackers, sequences="plain", store=workspace.path / name, workers=0).totals[
            "aor"
        ]
        for name, trackers in (("a", ["mosse"]), ("b", [FrameMutator, "mosse"]))
    )
    assert alone[-1] == after[-1] > 0.7


def test_broken_plugin_fails_only_jobs_that_use_it(workspace, command):
    workspace.write_plugin(
        "broken", 'import no_such_module\n@sotlab.register("tracker", "broken")\nclass Broken: ...'
    )
    workspace.write_plugin(
        "fatal", 'import os; os._exit(3)\n@sotlab.register("tracker", "fatal")\nclass Fatal: ...'
    )
    workspace.run(*command)
    error = workspace.run_unchecked("tracker=broken").error
    assert re.search(r"broken.py, line 2\b.*ModuleNotFoundError.*no_such_module", error)


@pytest.mark.parametrize("damage", ["unreadable", "size"])
def test_invalid_frame_skips_sequence_without_tracker_failure(workspace, command, damage):
    path = workspace.path / "videos/clip0/3.png"
    write_lines(path, "no image") if damage == "unreadable" else cv2.imwrite(
        str(path), np.zeros((9, 9), np.uint8)
    )
    result = workspace.run_unchecked(*command)
    assert result.returncode == 1
    assert "videos/clip0/3.png" in get_message(result, "invalid_frames")
    assert "tracker_failed" not in result.codes
    assert {row["sequence"] for row in result.read_table("per_sequence")} == {"clip1", "long"}
    assert float(result.read_rows_by_tracker()["faulty"]["aor"]) == 1


def test_job_resumes_after_repeated_sigkill(workspace, other_python):
    workspace.write_plugin("slow", SLOW_RANDOM_TRACKER_SOURCE)
    write_lines(workspace.path / "plugins/remote.yaml", "tracker: slow", f"python: {other_python}")
    command = (
        *workspace.write_videos(15, 5),
        "tracker=[remote,slow]",
        "repeats=3",
        "workers=2",
        *FAST_OVERRIDES,
    )
    write_moving_square(workspace.path / "videos/shortest", 4)
    expected = workspace.run(*command, "store=uninterrupted")
    blocker, delays = write_lines(workspace.path / "blocked"), random.Random(0)
    exit_codes, stored_counts = [], [0]
    for attempt in range(20):
        job = workspace.start(*command, "store=interrupted", start_new_session=True)
        if attempt % 4:  # mostly while runs are being written, and otherwise during start-up
            wait_until(lambda: len(workspace.list_stored_runs("interrupted")) > stored_counts[-1])
        time.sleep(delays.uniform(0, 0.03 if attempt % 4 else 0.6))
        (os.killpg if attempt % 2 else os.kill)(job.pid, signal.SIGKILL)
        job.communicate(timeout=60)
        exit_codes.append(job.returncode)
        stored_counts.append(len(workspace.list_stored_runs("interrupted")))
    assert exit_codes == [-signal.SIGKILL] * 20
    assert len(set(stored_counts)) > 15
    blocker.unlink()
    resumed = workspace.run(*command, "store=interrupted")
    assert resumed.tracked_count == 96 - stored_counts[-1] > 0
    assert len(read_stored_boxes(workspace, "uninterrupted")) == 96
    assert read_stored_boxes(workspace, "interrupted") == read_stored_boxes(workspace, "uninterrupted")
    assert resumed.read_table("per_sequence") == expected.read_table("per_sequence")


def test_concurrent_jobs_share_a_store(workspace):
    workspace.write_plugin("slow", SLOW_RANDOM_TRACKER_SOURCE)
    command = (*workspace.write_videos(6), "tracker=slow", "repeats=3", "workers=1", *FAST_OVERRIDES)
    jobs = [workspace.start(*command) for _ in range(2)]
    assert [(job.communicate(), job.returncode)[1] for job in jobs] == [0, 0]
    workspace.run(*command, "store=alone")
    assert read_stored_boxes(workspace, "outputs/store") == read_stored_boxes(workspace, "alone")


def test_full_disk_leaves_no_partial_file(workspace, command):
    write_moving_square(workspace.path / "videos/long", 200)

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))

    full = workspace.run_unchecked(*command, preexec_fn=limit_file_size, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert os.strerror(errno.EFBIG) in full.error
    assert not list(workspace.path.rglob("*.tmp"))
    assert float(workspace.run(*command).read_rows_by_tracker()["faulty"]["aor"]) == 1


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_its_job(workspace, command, signal_number):
    job = workspace.start(
        *command,
        "tracker.faulty.fault=hangs",
        "timeout=900",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    (marker,) = wait_until(lambda: list(workspace.path.glob("stall-*")))
    job.send_signal(signal_number)
    _, stderr = job.communicate(timeout=30)
    wait_until(lambda: has_exited(int(marker.name.split("-")[1])))
    if signal_number == signal.SIGINT:
        assert (job.returncode, stderr.strip()[:12], len(stderr.strip().splitlines())) == (
            130,
            "Interrupted.",
            1,
        )


def test_crash_is_marked_in_all_outputs(workspace, command):
    overrides = ("tracker=[faulty,mosse]", "report=true", "uncertainty.rounds=20", "export=pysot")
    sweep = workspace.run_unchecked("-m", *command, *overrides, "tracker.faulty.fault=none,raises")
    job, variants = sweep.directory / "1", sweep.directory / "variants"
    for path in [*job.glob("*.csv"), *variants.glob("*.csv"), job / "ranking.tex", job / "report.html"]:
        assert re.search(r"faulty.* crashed on 1", path.read_text(encoding="utf-8")), path
    assert "faulty (crashed)" in sweep.stdout and "(crashed)" in (sweep.directory / "sweep.html").read_text()
    assert "faulty failed on long" in (job / "export/failures.log").read_text()
    crashed = [
        (row["tracker"], row["sequence"])
        for row in sweep.read_table("1/per_sequence")
        if row["crashed"] == "1"
    ]
    assert crashed == [("faulty", "long")]
    assert "crashed" not in sweep.read_table("0/summary")[0]
    second = sotlab.read_scores(job / "per_sequence.csv")
    assert second.basis.crashes == {"faulty": ["long"]} and "crashed" not in second.tables
