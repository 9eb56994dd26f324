"""Importing a store through `results=`."""

import functools
import json
from pathlib import Path

import pytest

import sotlab
from sotlab.store.keys import hash_frames
from sotlab.store.run_file import COLUMNS
from tests.execution.helpers import StaticTracker
from tests.store.test_run_file import write_with_checksum
from tests.support import STATIC_TRACKER_AOR, write_moving_square


@pytest.fixture
def videos(workspace):
    workspace.write_videos(2)
    return workspace.path / "videos"


def write_first_release_run(store, videos, name, step, weights, created):
    """Write a run on the video `name` as sotlab 0.1.0 stored it."""
    provenance = {
        "sequence": name,
        "start": {"frame": 0, "box": [10.0, 20.0, 16.0, 16.0], "label": "", "scale": None},
        "repeat": 0,
        "seed": 0,
        "frames": hash_frames(sotlab.create("dataset", "folder", root=videos).load(name), store),
        "tracker": {"_target_": "sotlab.plugins.mine.Mine"},
        "drift": None,
        "protocol": {"name": "ope"},
        "code": {"sotlab.plugins.mine": "1"},
        "weights": [weights],
        "libraries": {"opencv": "5.1.0", "numpy": "2.4.6"},
        "late_imports": {},
        "created": created,
    }
    header = {
        "format": 1,
        "start": 0,
        "repeat": 0,
        "scale": None,
        "resets": False,
        "events": {},
        "replaced": {},
    }
    rows = [f"{10.0 + step * frame},20.0,16.0,16.0,nan,0,-1,0.5\n" for frame in range(8)]
    text = f"# {json.dumps(header | {'provenance': provenance})}\n# {COLUMNS}\n"
    (store / "mine").mkdir(parents=True, exist_ok=True)
    write_with_checksum(store / f"mine/{name}-{weights * 20}.txt", text + "".join(rows))


def get_aor_by_tracker(scores):
    return {row["tracker"]: row["aor"] for row in scores.summary()}


def test_first_release_runs_are_grouped_by_version(videos, tmp_path, caplog):
    store = tmp_path / "store"
    for name in ("clip0", "clip1"):
        write_first_release_run(store, videos, name, 0, "a", "2026-11-01T10:00:00+00:00")
        write_first_release_run(store, videos, name, 2, "b", "2026-11-02T10:00:00+00:00")
    write_first_release_run(store, videos, "clip0", 1, "c", "2026-11-03T10:00:00+00:00")
    expected = pytest.approx(
        {"mine [2026-11-01 10:00:00]": STATIC_TRACKER_AOR, "mine [2026-11-02 10:00:00]": 1}
    )
    scores = sotlab.evaluate(videos, results=store)
    assert get_aor_by_tracker(scores) == expected
    assert (
        scores.diagnostics[0].code == "incomplete_version" and "2026-11-03" in scores.diagnostics[0].message
    )
    assert sotlab.evaluate(videos, {"mine": StaticTracker}, store=store).runs.tracked_count == 2
    (reason,) = [vars(record)["diagnostic"] for record in caplog.records if record.name.endswith("scheduler")]
    assert reason.code == "missing_manifest" and f"results={store}" in reason.message
    for frame in videos.rglob("*.png"):
        frame.unlink()
    assert len(sotlab.evaluate(videos, results=store / "mine").tracker_ids) == 3


@pytest.mark.parametrize("protocol", ["sre", "reset"])
def test_imported_variants_reproduce_their_scores(videos, tmp_path, protocol):
    expected = {
        f"mine [shift={shift}]": sotlab.evaluate(
            videos,
            {"mine": functools.partial(StaticTracker, shift=shift)},
            store=tmp_path / "store",
            protocol=protocol,
        ).summary()[0]
        for shift in (0, 3)
    }
    for row in sotlab.evaluate(videos, results=tmp_path / "store", protocol=protocol).summary():
        assert row | {"tracker": "mine", "source": "run"} == pytest.approx(
            expected.pop(row["tracker"]), nan_ok=True
        )
    assert not expected
    with pytest.raises(sotlab.InputError, match=r"results=.*store.*protocol=ope"):
        sotlab.evaluate(videos, results=tmp_path / "store")


def test_run_on_different_frames_is_not_imported(videos, tmp_path):
    sotlab.evaluate(videos, StaticTracker, store=tmp_path / "store")
    write_moving_square(Path(videos, "clip0"), seed=9)
    assert sotlab.evaluate(videos, results=tmp_path / "store").sequences == ["clip1"]
