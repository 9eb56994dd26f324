from pathlib import Path

from sotlab.execution.tracker_config import build_tracker_configs


def test_portable_config_has_absolute_weights_roots_and_leaves_the_original(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tracker = {"_target_": "mine.Tracker", "weights_root": "weights"}
    drift = {"_target_": "mine.Drift", "parts": [{"_target_": "mine.Part", "weights_root": Path("other")}]}
    _, config = build_tracker_configs({"mine": tracker}, "drift", drift)
    portable = config.to_portable()
    assert portable.tracker["weights_root"] == str(Path.cwd() / "weights")
    assert portable.drift["parts"][0]["weights_root"] == Path.cwd() / "other"
    assert (tracker["weights_root"], drift["parts"][0]["weights_root"]) == ("weights", Path("other"))
