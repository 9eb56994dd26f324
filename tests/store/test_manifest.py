"""The stored forms of a dependency manifest, and which of sotlab's modules it lists."""

import json
from pathlib import Path

import numpy as np
import pytest

from sotlab.store.keys import hash_json
from sotlab.store.manifest import (
    HASHED_PATHS,
    UNHASHED_PATHS,
    Dependency,
    DependencyKind,
    DependencyManifest,
    ModuleRecord,
)
from sotlab.store.migration import migrate_manifest
from sotlab.store.tracker_store import TrackerStore
from sotlab.structures.regions import Regions
from sotlab.structures.runs import Run
from sotlab.worker.introspection import PACKAGE_DIRECTORY
from tests.support import FAST_OVERRIDES

LIBRARY_KEY = f"library gains#{hash_json(['gains/a.py'])[:8]}"
# In the format of commit 3efcfde.
RELEASED_MANIFEST = {
    "facts": {
        "file my model#1.pth": "1",
        "file missing.txt": None,
        "environment ": "2",
        "listing run#2#.pth .txt": "3",
        "listing saved#": "4",
        LIBRARY_KEY: "5",
    },
    "members": {
        "listing run#2#.pth .txt": [".pth", ".txt"],
        "listing saved#": [],
        LIBRARY_KEY: ["gains/a.py"],
    },
    "modules": {"config": ["config.py", None, "6"]},
}
DIGESTS = {
    Dependency(DependencyKind.FILE, "my model#1.pth"): "1",
    Dependency(DependencyKind.FILE, "missing.txt"): None,
    Dependency(DependencyKind.ENVIRONMENT): "2",
    Dependency(DependencyKind.LISTING, "run#2", (".pth", ".txt")): "3",
    Dependency(DependencyKind.LISTING, "saved"): "4",
    Dependency(DependencyKind.LIBRARY, "gains", ("gains/a.py",)): "5",
}
MODULES = {"config": ModuleRecord("config.py", None, "6")}


def save_run(directory, digests):
    metadata = {"sequence": "clip", "start": {}, "protocol": {}, "tracker": {}}
    run = Run(Regions(np.ones((2, 4))))
    return TrackerStore(directory).save_run(run, metadata, DependencyManifest(digests, MODULES))


def load_manifest(directory):
    (run,) = TrackerStore(directory).list_runs()
    return run.manifest


def test_released_manifest_is_migrated():
    manifest = DependencyManifest.from_json(migrate_manifest(RELEASED_MANIFEST))
    assert (manifest.digests, manifest.modules) == (DIGESTS, MODULES)


def test_manifest_round_trip(tmp_path):
    save_run(tmp_path, DIGESTS)
    manifest = load_manifest(tmp_path)
    assert (manifest.digests, manifest.modules) == (DIGESTS, MODULES)


def test_file_names_do_not_depend_on_order_of_use(tmp_path):
    assert save_run(tmp_path, DIGESTS) == save_run(tmp_path, dict(reversed(DIGESTS.items())))
    assert len(list(tmp_path.glob(".uses/*.json"))) == 1


def test_edited_or_missing_manifest_is_not_loaded_and_is_rewritten(tmp_path):
    save_run(tmp_path, DIGESTS)
    (path,) = tmp_path.glob(".uses/*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"modules": {}}))
    assert load_manifest(tmp_path) is None
    save_run(tmp_path, DIGESTS)
    assert load_manifest(tmp_path).modules == MODULES
    path.unlink()
    assert load_manifest(tmp_path) is None


@pytest.mark.parametrize("path", [*HASHED_PATHS, *UNHASHED_PATHS])
def test_listed_path_exists(path):
    assert any(Path(PACKAGE_DIRECTORY, path + suffix).exists() for suffix in ("", ".py"))


def test_manifest_lists_the_modules_that_can_change_a_box(workspace):
    workspace.run(*workspace.write_videos(1), "tracker=gsdt", *FAST_OVERRIDES)
    manifest = load_manifest(workspace.path / "outputs/store/gsdt")
    modules = {dependency.name for dependency in manifest.select_kinds(DependencyKind.SOTLAB)}
    expected = {"trackers/gsdt/tracker.py", "protocols/__init__.py", "boxes.py", "worker/determinism.py"}
    assert modules >= expected | {"worker/specs.py", "worker/model_cache.py", "utils/jit.py"}
    assert any(module.startswith("worker/adapters") for module in modules)
    assert not modules & {"worker/isolation.py", "execution/task_runner.py", "store/keys.py"}
