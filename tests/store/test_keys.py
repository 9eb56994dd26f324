"""The fields of a run's key: which changes cause tracking, and which reuse stored runs."""

import functools
import inspect
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

import sotlab
from sotlab.datasets.frames import DECODER
from sotlab.protocols.base import Start
from sotlab.store.cache_lookup import CacheLookup
from sotlab.store.keys import TrackingTask, compute_config_key, hash_contents
from sotlab.store.manifest import DependencyManifest
from sotlab.store.tracker_store import TrackerStore
from sotlab.structures.runs import Run, SequenceContext
from tests.execution.helpers import StaticTracker, get_message
from tests.support import FAST_OVERRIDES, ROOT, write_lines, write_moving_square

SHIFTING_TRACKER_SOURCE = """
    import helper

    @sotlab.register("tracker", "mine")
    class Mine:
        def __init__(self, step=1.0, checkpoint="model.pth"):
            self.step = step

        def init(self, image, box):
            self.box = box

        def update(self, image):
            self.box[0] += self.step * helper.GAIN
            return self.box
"""


@pytest.fixture
def evaluate(workspace):
    workspace.write_videos()
    dataset = sotlab.create("dataset", "folder", root=workspace.path / "videos")
    return functools.partial(sotlab.evaluate, dataset, store=workspace.path / "outputs/store", workers=0)


def test_code_parameters_and_weights_invalidate_but_ranker_does_not(workspace):
    command = (*workspace.write_videos(1), "tracker=mine", *FAST_OVERRIDES)
    plugin = workspace.write_plugin("mine", SHIFTING_TRACKER_SOURCE)
    helper = write_lines(workspace.path / "plugins/helper.py", "GAIN = 1")
    weights = write_lines(workspace.path / "model.pth", "first")

    def is_tracked(*overrides):
        return workspace.run(*command, *overrides).tracked_count == 1

    assert is_tracked()
    assert not is_tracked("ranker=mad", "measures=[fr]", "workers=1")
    assert float(workspace.run(*command, "tracker.mine.step=2").read_rows_by_tracker()["mine"]["aor"]) == 1
    write_lines(helper, "GAIN = 2.0")
    assert float(workspace.run(*command).read_rows_by_tracker()["mine"]["aor"]) == 1
    write_lines(weights, "other")
    assert is_tracked()
    write_lines(plugin, plugin.read_text(), "# edited")
    assert is_tracked()


def test_input_protocol_and_seed_are_in_the_key(workspace, evaluate):
    def count_tracked(**options):
        return evaluate(StaticTracker, **options).runs.tracked_count

    assert [
        count_tracked(),
        count_tracked(),
        count_tracked(seed=1),
        count_tracked(protocol="reset"),
        count_tracked(repeats=2),
    ] == [3, 0, 3, 3, 3]
    write_moving_square(workspace.path / "videos/clip0", seed=9)
    ground_truth = workspace.path / "videos/clip1/groundtruth.txt"
    ground_truth.write_text(ground_truth.read_text().replace("24,20", "25,20"))
    assert [count_tracked(), count_tracked(protocol="reset")] == [1, 2]


@pytest.mark.usefixtures("no_mtime_delay")
def test_edit_invalidates_cached_digest(tmp_path):
    path = write_lines(tmp_path / "frame", "aa")
    before, status = hash_contents([path], tmp_path / "cache"), path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        write_lines(path, "bb")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert hash_contents([path], tmp_path / "cache") != before


def test_truncated_run_is_tracked_again(workspace, evaluate):
    before = evaluate(StaticTracker).per_sequence()
    path = workspace.list_stored_runs()[0]
    path.write_bytes(path.read_bytes()[:-100])
    second = evaluate(StaticTracker)
    assert (second.runs.tracked_count, second.per_sequence()) == (1, before)
    assert sotlab.read_run(path).provenance["tracker"]["_target_"].endswith("StaticTracker")


def test_boxes_do_not_depend_on_worker_count(workspace):
    source = """
        import random
        import numpy as np

        @sotlab.register("tracker", "random_walk")
        class RandomTracker:
            def __init__(self, seed=None):
                self.random = np.random.default_rng(seed)

            def init(self, image, box):
                self.box = box

            def update(self, image):
                return self.box + [random.random(), np.random.random(), self.random.random(), 0]
    """
    workspace.write_plugin("random_walk", source)
    command = (*workspace.write_videos(3, 4), "tracker=[mil,random_walk,csrt]", "repeats=2", *FAST_OVERRIDES)
    result = [workspace.run(*command, f"workers={count}", f"store=store{count}") for count in (1, 2)]
    one, two = (
        {path.name: sotlab.read_run(path).boxes for path in workspace.list_stored_runs(f"store{n}")}
        for n in (1, 2)
    )
    assert len(one) == 3 * (2 + 2 + 1)
    np.testing.assert_equal(one, two)
    assert (
        float(next(row for row in result[0].read_table("seeds") if row["tracker"] == "random_walk")["std"])
        > 0
    )


def test_classes_from_a_notebook_run_in_workers(evaluate):
    def run_cell(shift):
        namespace = {"__name__": "notebook", "StaticTracker": StaticTracker}
        exec(
            f"class Mine(StaticTracker):\n    def update(self, image):\n        return self.box + {shift}",
            namespace,
        )
        return namespace["Mine"]

    aor = [evaluate(run_cell(shift), workers=1).totals["aor"] for shift in (0, 3)]
    assert aor == [evaluate(functools.partial(StaticTracker, shift=shift)).totals["aor"] for shift in (0, 3)]
    with pytest.raises(sotlab.InputError, match="StaticTracker"):
        evaluate(StaticTracker())


def test_a_got10k_tracker_gets_pil_images_in_rgb(tmp_path):
    base = pytest.importorskip("got10k.trackers").Tracker
    import cv2

    class Got10kTracker(base):
        def __init__(self):
            super().__init__("external")

        def init(self, image, box):
            pass

        def update(self, image):
            return [*image.getpixel((0, 0)), 1]

    write_lines(tmp_path / "red/groundtruth.txt", *["200,20,2,1"] * 2)
    for name in ("1.png", "2.png"):
        cv2.imwrite(str(tmp_path / "red" / name), np.full((30, 300, 3), (2, 20, 200), dtype=np.uint8))
    dataset = sotlab.create("dataset", "folder", root=tmp_path / "red")
    assert sotlab.evaluate(dataset, Got10kTracker, store=tmp_path / "store", workers=0).totals["aor"] == [1]


def test_closures_and_default_files_are_in_the_key(evaluate, tmp_path):
    def create_tracker(settings=str(tmp_path / "shift.json")):
        return StaticTracker(int(Path(settings).read_text()))

    aor = [evaluate({"mine": lambda: StaticTracker(shift)}).totals["aor"] for shift in (0, 3)]  # noqa: B023
    for shift, expected in zip((0, 3), aor, strict=True):
        write_lines(tmp_path / "shift.json", shift)
        assert evaluate(create_tracker).totals["aor"] == expected
    assert aor[0] != aor[1]


def test_late_import_is_traced(workspace):
    late = "import sys; sys.path.append('repo'); helper = __import__('core')"
    source = SHIFTING_TRACKER_SOURCE.replace("    import helper\n", "").replace(
        "self.box[0] +=", f"{late}\n            self.box[0] +="
    )
    workspace.write_plugin("mine", source)
    command = (*workspace.write_videos(2), "tracker=mine", "workers=1", *FAST_OVERRIDES)
    write_lines(workspace.path / "repo/core.py", "GAIN = 1")
    workspace.run(*command)
    assert workspace.run(*command).tracked_count == 0
    write_lines(workspace.path / "repo/core.py", "GAIN = 2.0")
    assert float(workspace.run(*command).read_rows_by_tracker()["mine"]["aor"]) == 1


def test_script_class_has_stable_key(workspace):
    workspace.write_videos(1)
    call = "print(sotlab.evaluate(pathlib.Path('videos'), StaticTracker).runs.tracked_count)"
    script = write_lines(
        workspace.path / "script.py", "import pathlib, sotlab", inspect.getsource(StaticTracker), call
    )
    outputs = [subprocess.check_output([sys.executable, script], cwd=workspace.path) for _ in range(2)]
    assert [output.strip() for output in outputs] == [b"1", b"0"]


def test_decoder_precision_and_batching_are_in_the_key(workspace, monkeypatch):
    workspace.write_stepping_plugin("mine", "def __init__(self, device): pass")
    command = *workspace.write_videos(1), "tracker=mine", *FAST_OVERRIDES
    workspace.run(*command)
    result = workspace.run(*command, "trainer.precision=bf16-mixed")
    assert get_message(result, "key_changed") == "Tracking again: mine (the precision changed)."
    unbatched = *command, "trainer.precision=bf16-mixed", "trainer.batching=none"
    message = get_message(workspace.run(*unbatched), "key_changed")
    assert message == "Tracking again: mine (the batching mode changed)."
    speeds = [
        run.read_table("summary")[0]["fps"] for run in (result, workspace.run(*unbatched[:-1], "rerun=none"))
    ]
    assert speeds[0] == speeds[1]
    monkeypatch.setattr("sotlab.execution.scheduler.DECODER", "other")
    assert workspace.run(*command, "rerun=none").read_aor() == {"mine": 1}
    result = workspace.run(*command)
    assert get_message(result, "key_changed") == "Tracking again: mine (the decoder changed)."
    assert len(workspace.list_stored_runs()) == 4


def test_runs_without_a_decoder_keep_their_key():
    paths = list((ROOT / "tests/store/released").glob("**/*-*.txt"))
    for path in paths:
        provenance = sotlab.read_run(path).provenance
        assert (
            "decoder" not in provenance and compute_config_key(provenance | {"decoder": DECODER}) in path.name
        )
    assert paths


@pytest.mark.parametrize(
    ("accelerator", "is_batched", "provenance", "is_reused"),
    [
        ("cuda", True, {}, True),
        ("cpu", True, {}, False),
        ("cuda", False, {"shared_batch": 8}, False),
        ("cuda", False, {"shared_batch": 8, "rounds_by_row": True}, True),
    ],
)
def test_replay_of_a_batched_gpu_run_tolerates_rounding(
    tmp_path, accelerator, is_batched, provenance, is_reused
):
    device = {"accelerator": accelerator, "precision": "32-true"}
    metadata = {
        "sequence": "clip",
        "start": {},
        "protocol": {},
        "tracker": {"_target_": "m:M"},
        "device": device,
    }
    task = TrackingTask(
        MagicMock(context=SequenceContext(), __len__=lambda _: 4),
        None,
        Start(0, (0, 0, 40, 40)),
        metadata | {"concurrent_timing": None},
    )
    boxes, hasher = np.full((4, 4), 40.0), SimpleNamespace(find_changes=lambda _: [])
    TrackerStore(tmp_path).save_run(
        Run(sotlab.Regions(boxes), provenance=provenance), task.metadata, DependencyManifest()
    )
    lookup = CacheLookup(TrackerStore(tmp_path), hasher)
    lookup.add_tasks([task], reuse=True)
    (replay,) = lookup.plan_replays(is_batched=is_batched)
    while replay.matches is None:
        replay.record_attempt(Run(sotlab.Regions(boxes + 0.1), provenance={"other_runs": 0}), replay.manifest)
    assert replay.matches == is_reused
