import shutil

import pytest

from tests.support import FAST_OVERRIDES, ROOT, Workspace, write_lines

ALL_KINDS_SOURCE = """
    import numpy as np
    from sotlab.datasets.demo import Demo
    from sotlab.drift.base import Correction, Corrector, Detector, Verdict

    @sotlab.register("dataset", "short")
    class Short(Demo):
        title = "short"

        def __init__(self, length=4):
            super().__init__(length=length)

    @sotlab.register("tracker", "still")
    class Still:
        def init(self, image, box):
            self.box = box

        def update(self, image):
            return self.box

    @sotlab.register("drift", "idle")
    class Idle:
        def wrap(self, tracker):
            return tracker

    @sotlab.register("detector", "always")
    class Always(Detector):
        def check(self, observation):
            return Verdict(True)

    @sotlab.register("corrector", "away")
    class Away(Corrector):
        def __init__(self, offset=0):
            self.offset = offset

        def correct(self, observation):
            return Correction(observation.box + [self.offset, 0, 0, 0])

    @sotlab.register("measure", "worst")
    class Worst(sotlab.Measure):
        def statistic(self, comparison):
            return comparison.overlaps.min()

    @sotlab.register("score", "flat")
    def flat(errors, sigma, level=0.5):
        return np.full_like(errors, level)

    @sotlab.register("ranker", "contrary")
    class Contrary(sotlab.Ranker):
        def sequence_scores(self, quality, bounded):
            return -quality
"""


@pytest.fixture
def plugins(workspace):
    workspace.write_plugin("several", ALL_KINDS_SOURCE)
    return workspace


def test_the_example_plugin_takes_overrides_in_parallel_workers(workspace):
    shutil.copytree(ROOT / "plugins", workspace.path / "plugins")
    command = (*workspace.write_videos(), "tracker=template", "workers=2", *FAST_OVERRIDES)
    aor = [
        workspace.run(*command, *reach).read_rows_by_tracker()["template"]["aor"]
        for reach in ([], ["tracker.template.reach=0"])
    ]
    assert float(aor[0]) == 1 > float(aor[1])


def test_dataset_tracker_drift_and_measure_plugins(plugins):
    result = plugins.run(
        "dataset=short", "dataset.length=3", "tracker=still", "drift=idle", "measures=worst", *FAST_OVERRIDES
    )
    rows = result.read_rows_by_tracker()
    assert 0 < float(rows["still"]["worst"]) == float(rows["still+idle"]["worst"]) < 1


def test_score_function_and_ranker_plugins(plugins):
    command = ("dataset=otb", "measures=aor", "report=false", "uncertainty.rounds=20")
    assert {
        row["score"][:4]
        for row in plugins.run(*command, "score=flat", "score.level=0.125").read_table("ranking")
    } == {"0.12"}
    assert plugins.run(*command, "ranker=contrary").read_table("ranking")[0]["tracker"] == "KCF"


def test_detector_and_corrector_plugins(plugins):
    overrides = ("drift=grabcut", "detector=always", "corrector=away", "corrector.offset=2")
    result = plugins.run(*plugins.write_videos(2, 13), "tracker=still", *overrides, "uncertainty.rounds=0")
    all_sequences, affected = result.read_table("drift")
    assert [
        float(all_sequences[column]) for column in ("fr_before", "fr_after", "fr_improvement", "aor_after")
    ] == pytest.approx([5 / 13, 0, 1, 1])
    assert (
        all_sequences["detections"],
        all_sequences["corrections"],
        all_sequences["harmed"],
        affected["sequences"],
    ) == ("24", "24", "0", "2")
    (note,) = (diagnostic for diagnostic in result.diagnostics if diagnostic.code == "drift_parts")
    assert all(choice in note.message for choice in overrides[:3])
    assert '"corrected":[' in (result.directory / "report.html").read_text(encoding="utf-8")


def test_the_detector_is_evaluated_on_the_uncorrected_box(plugins):
    source = """
        @sotlab.register("tracker", "jumpy")
        class Jumpy:
            def init(self, image, box):
                self.box, self.frame = box, 0

            def move(self, box):
                pass

            def update(self, image):
                self.frame += 1
                return self.box + [2 * self.frame - 30 * (self.frame == 3), 0, 0, 0]
    """
    plugins.write_plugin("jumpy", source)
    overrides = ("drift=grabcut", "detector=always", "corrector=away", "corrector.offset=30")
    row = plugins.run(*plugins.write_videos(1, 5), "tracker=jumpy", *overrides, *FAST_OVERRIDES).read_table(
        "drift"
    )[0]
    assert (row["detector_precision"], row["detector_recall"], row["harmed_sequences"]) == (
        "0.25",
        "1.0",
        "clip0",
    )


def test_an_installed_package_provides_plugins_through_an_entry_point(workspace):
    site = workspace.path / "site"
    write_lines(site / "provider.py", "import sotlab", "if True:", ALL_KINDS_SOURCE)
    write_lines(site / "provider-1.dist-info/METADATA", "Name: provider", "Version: 1")
    write_lines(
        site / "provider-1.dist-info/entry_points.txt",
        "[sotlab.plugins]",
        "broken = absent",
        "provider = provider",
    )
    result = workspace.run(
        *workspace.write_videos(), "tracker=still", *FAST_OVERRIDES, env={"PYTHONPATH": str(site)}
    )
    assert list(result.read_rows_by_tracker()) == ["still"]


def test_a_plugin_with_a_built_in_name_is_refused(workspace):
    workspace.write_plugin("mine", '@sotlab.register("tracker", "kcf")\nclass Mine: ...')
    assert "mine.py: tracker=kcf is built in" in workspace.run_unchecked("tracker=kcf").error


def test_each_call_of_main_uses_the_plugins_of_its_working_directory(tmp_path):
    results = []
    for name, level in (("first", 0.25), ("second", 0.5)):
        workspace = Workspace(tmp_path / name)
        write_lines(workspace.path / "plugins/levels.py", f"LEVEL = {level}")
        workspace.write_plugin(
            "flat",
            'from levels import LEVEL\n@sotlab.register("score", "flat")\n'
            "def flat(e, sigma): return 0 * e + LEVEL",
        )
        ranking = workspace.run("dataset=otb", "measures=aor", "score=flat", *FAST_OVERRIDES).read_table(
            "ranking"
        )
        results.append(float(ranking[0]["score"]))
    assert results == pytest.approx([0.25, 0.5])
    assert "unknown score 'flat'" in Workspace(tmp_path).run_unchecked("score=flat").error
