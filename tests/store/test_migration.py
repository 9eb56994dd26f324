"""Stores and a `result.json` that commit 3efcfde wrote under Python 3.11, on `Workspace.write_videos`."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest

import sotlab
from sotlab.evaluation.result import RankingResult
from sotlab.store.migration import migrate_provenance
from sotlab.worker.specs import serialize_spec
from tests.execution.helpers import get_message
from tests.support import FAST_OVERRIDES, ROOT, read_csv, write_lines

RELEASED = Path(__file__).parent / "released"
SAMPLE = RELEASED / "format2"
MEASURES = ("aor", "fr", "auc", "precision", "cle")
# The protocol and the other overrides of each store in `jobs.tar.xz`. `fork` is a pytracking checkout, `siam`
# one of pysot, and `native` a TraX command. Only the store `versions` includes its manifests.
JOBS = {
    **{
        protocol: (protocol, "tracker=[mosse,mine,fork]")
        for protocol in ("ope", "tre", "sre", "reset", "anchors", "realtime")
    },
    "adapters": (
        "ope",
        "tracker=[siam,native,got10k]",
        "tracker.got10k.tracker._target_=sotlab.plugins.theirs.Theirs",
    ),
    "secret": ("ope", "tracker=mine", "tracker.mine.api_key=swordfish12345"),
    "builtin": ("ope", "tracker=[kcf,csrt,mil,gsdt,gsdt_r,nanotrack]"),
    "grabcut": ("reset", "tracker=[mosse,fork]", "drift=grabcut"),
    "recover": ("ope", "tracker=kcf", "drift=recover"),
    "rpn": ("ope", "tracker=kcf", "drift=rpn"),
    "parameters": (
        "tre protocol.segments=2 protocol.shortest=3",
        "tracker=[gsdt,nanotrack,mil,mine] seed=3 repeats=2",
        "tracker.gsdt.particles=50 tracker.nanotrack.penalty=0.2 tracker.mine.step=3",
    ),
    "drift_parameters": (
        "anchors protocol.spacing=4",
        "tracker=[nanotrack,mine] tracker.nanotrack.penalty=0.2",
        "drift=recover detector.margin=0.2 corrector.windows=1",
    ),
    "proposals": ("reset", "tracker=kcf drift=rpn_literal proposals=edgeboxes proposals.max_proposals=5"),
    "segment": (
        "ope",
        "tracker=sam2 tracker.sam2.context=3.0 tracker.sam2.model=sam2-tiny",
        "drift=segment detector.gap=2 detector.model=sam2-tiny corrector.model=sam2-tiny",
    ),
}


def get_scores(rows):
    return {(row["tracker"], row["sequence"], name): float(row[name]) for row in rows for name in MEASURES}


@pytest.mark.parametrize(
    "overrides",
    [["results=store"], ["rerun=none", "store=store", "tracker=[masking,mosse]", "drift=grabcut"]],
)
def test_released_store_reproduces_its_scores(workspace, overrides):
    shutil.copytree(SAMPLE / "store", workspace.path / "store")
    workspace.write_stepping_plugin("masking", "pass")
    result = workspace.run(*workspace.write_videos(2), *overrides, *FAST_OVERRIDES)
    assert get_scores(result.read_table("per_sequence")) == get_scores(read_csv(SAMPLE / "per_sequence.csv"))


def test_released_masks_and_corrections_are_read():
    masked, corrected = (
        sotlab.read_run(min(SAMPLE.glob(f"store/{name}/*.txt"))) for name in ("masking", "mosse+grabcut")
    )
    assert masked.regions[3].pixels((64, 80))[20:36, 16:32].sum() == 256
    assert list(corrected.replaced) == corrected.events["corrected"] != []


def collect_values(content):
    """Return the set of scalars in the JSON `content`."""
    items = content.values() if isinstance(content, dict) else content
    return set().union(*map(collect_values, items)) if isinstance(content, dict | list) else {content}


def test_released_result_is_converted_without_loss(tmp_path):
    RankingResult.load(SAMPLE).save(tmp_path)
    for directory in (SAMPLE, tmp_path):
        assert get_scores(sotlab.load(directory).per_sequence()) == get_scores(
            read_csv(SAMPLE / "per_sequence.csv")
        )
    released, converted = (json.loads((path / "result.json").read_bytes()) for path in (SAMPLE, tmp_path))
    assert (released.pop("format"), converted.pop("format")) == (2, 3)
    scoreboard = sotlab.load(tmp_path)  # format 3 has these two lists as flags of each measure
    assert released["board"].pop("ranked") == scoreboard.ranked_measures == list(MEASURES)
    assert released["board"].pop("compared") == scoreboard.compared_measures == list(MEASURES)
    assert collect_values(released) <= collect_values(converted)
    for key in ("verdicts", "rankings", "ranker", "settings"):
        assert converted[key] == released[key]


@pytest.fixture
def base_command(workspace):
    """Extract `jobs.tar.xz` into the workspace, and return the overrides that all its jobs share."""
    with tarfile.open(RELEASED / "jobs.tar.xz") as archive:
        archive.extractall(workspace.path, filter="data")
    workspace.write_stepping_plugin("mine", "def __init__(self, step=2, api_key='none'): pass")
    return *workspace.write_videos(1), *FAST_OVERRIDES


def assert_same_scores(result, expected_path):
    """Assert that `result` has every value of the table at `expected_path`, other than its `source`."""
    expected = {row["tracker"]: row for row in read_csv(expected_path)}
    assert result.read_rows_by_tracker("per_sequence").keys() == expected.keys()
    for row in result.read_table("per_sequence"):
        assert row.items() >= (expected[row["tracker"]] | {"source": row["source"]}).items()


@pytest.mark.parametrize("job", JOBS)
def test_released_job_reproduces_its_scores(workspace, base_command, job):
    protocol, *settings = JOBS[job]
    command, overrides = (*base_command, *f"protocol={protocol}".split()), " ".join(settings).split()
    expected_path = workspace.path / f"expected/{job}.csv"
    assert_same_scores(
        workspace.run(*command, "rerun=none", f"store=stores/{job}", *overrides), expected_path
    )
    if job == "parameters":  # an import sums repeats of several starts in another order, as it did then
        expected_path = expected_path.with_stem("parameters_imported")
    assert_same_scores(workspace.run(*command, f"results=stores/{job}"), expected_path)


@pytest.mark.parametrize("override", ["tracker.gsdt.particles=51", "seed=4"])
def test_released_run_with_other_settings_is_not_selected(workspace, base_command, override):
    command = *base_command, "protocol=tre", "protocol.segments=2", "protocol.shortest=3", "tracker=gsdt"
    command += "rerun=none", "store=stores/parameters", "tracker.gsdt.particles=50", "seed=3"
    workspace.run(*command)
    error = workspace.run_unchecked(*command, override).error
    assert "rerun=none" in error and "gsdt" in error


@pytest.mark.parametrize("step", [1, 2])
def test_released_manifests_select_the_version_with_the_same_files(workspace, base_command, step):
    write_lines(workspace.path / "step.txt", step)
    result = workspace.run(*base_command, "tracker=reader", "rerun=none", "store=stores/versions")
    assert_same_scores(result, workspace.path / f"expected/versions{step}.csv")
    assert "step.txt" not in get_message(result, "stale_runs")


def test_released_versions_are_imported_separately(workspace, base_command):
    expected = [float(read_csv(workspace.path / f"expected/versions{step}.csv")[0]["aor"]) for step in (1, 2)]
    assert sorted(workspace.run(*base_command, "results=stores/versions").read_aor().values()) == expected


def test_released_runs_are_tracked_again_by_default(workspace, base_command):
    write_lines(workspace.path / "step.txt", 2)
    result = workspace.run(*base_command, "tracker=reader", "store=stores/versions")
    assert result.tracked_count == 1 and "key_changed" in result.codes
    assert len(workspace.list_stored_runs("stores/versions")) == 3


@pytest.mark.parametrize(("choice", "released"), json.loads((RELEASED / "specs.json").read_bytes()).items())
def test_released_spec_migrates_to_the_current_one(choice, released):
    """Otherwise `rerun=none` would not find the stored runs of this built-in component."""
    migrated = migrate_provenance({"tracker": released, "behaviour": 1})["tracker"]
    assert migrated == serialize_spec(sotlab.spec(*choice.split("=")))


def test_every_released_target_migrates_to_a_configured_one():
    configs = "\n".join(path.read_text() for path in (ROOT / "conf").rglob("*.yaml"))
    configured = set(re.findall(r"_target_: ([\w.]+)", configs))
    for target in (RELEASED / "targets.txt").read_text().split():
        migrated = migrate_provenance({"drift": {"parts": [{"_target_": target}]}})["drift"]["parts"][0]
        assert migrated["_target_"] in configured
        assert migrated["_target_"] == target or not target.startswith("sotlab.protocols.")


def test_secret_is_masked_once():
    migrated = migrate_provenance({"tracker": {"_target_": "a.B", "api_key": "swordfish"}, "behaviour": 1})
    assert "swordfish" not in str(migrated)
    assert migrate_provenance(migrated | {"behaviour": 2})["tracker"] == migrated["tracker"]
