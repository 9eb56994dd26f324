"""A reused output directory holds only the last job's outputs and the user's files."""

import sotlab
from sotlab.evaluation.result import RankingResult
from tests.support import FAST_OVERRIDES, call_main, write_clip, write_lines


def run_in_directory(workspace, *overrides):
    arguments = [*workspace.write_videos(2), *overrides, "hydra.run.dir=out", "hydra.sweep.dir=out"]
    return call_main(arguments, workspace.path)[0]


def list_files(directory):
    return {
        path.relative_to(directory).as_posix()
        for path in directory.rglob("*")
        if path.is_file() and ".cache" not in path.parts
    }


def test_stale_outputs_are_removed_and_user_files_kept(workspace):
    workspace.write_stepping_plugin("failing", "def update(self, image): raise RuntimeError")
    directory = workspace.path / "out"
    assert run_in_directory(workspace, "tracker=mosse", "store=out/store", *FAST_OVERRIDES) == 0
    expected = list_files(directory)
    extras = ("paper=true", "export=got10k", "video=true")
    assert (
        run_in_directory(workspace, "tracker=[mosse,failing]", "store=out/store", *extras, *FAST_OVERRIDES)
        == 1
    )
    write_lines(directory / "paper/draft.tex", "mine")
    write_lines(directory / "paper/main.tex", "edited")
    before = list_files(directory)
    assert {"failures.log", "videos/clip0.mp4"} <= before
    assert (
        run_in_directory(workspace, "tracker=nonsense") == run_in_directory(workspace, "results=nowhere") == 1
    )
    assert list_files(directory) == before
    assert run_in_directory(workspace, "tracker=mosse", "store=out/store", *FAST_OVERRIDES) == 0
    assert list_files(directory) == expected | {"paper/draft.tex", "paper/main.tex"}


def test_export_is_kept_while_read_or_extended(workspace):
    for overrides in (
        ["tracker=mosse", "export=got10k"],
        ["tracker=kcf", "export=got10k"],
        ["results=out/export"],
    ):
        assert run_in_directory(workspace, *overrides, *FAST_OVERRIDES) == 0
    scored = {row.name.rpartition("/")[2] for row in sotlab.load(workspace.path / "out").tracker_ids}
    exported = {path.parent.name for path in workspace.path.glob("out/export/*/*/*/clip0.txt")}
    assert scored == exported == {"kcf", "mosse"}


def test_smaller_sweep_removes_stale_jobs(workspace):
    assert run_in_directory(workspace, "-m", "tracker=mosse", "seed=0,1,2", *FAST_OVERRIDES) == 0
    assert run_in_directory(workspace, "-m", "tracker=mosse", "seed=5", "paper=false", *FAST_OVERRIDES) == 0
    assert {path.name for path in (workspace.path / "out").iterdir() if path.is_dir()} == {"0"}
    assert [job.overrides["seed"] for job in sotlab.load(workspace.path / "out").jobs] == ["5"]
    before = list_files(workspace.path / "out")
    assert run_in_directory(workspace, "-m", "tracker=mosse", "sequences=nonsense", *FAST_OVERRIDES) == 1
    assert list_files(workspace.path / "out") == before
    assert (
        run_in_directory(workspace, "-m", "tracker=mosse", "sequences=nonsense,clip0", *FAST_OVERRIDES) == 1
    )
    assert not list(workspace.path.glob("out/0/*.csv")) and list(workspace.path.glob("out/1/*.csv"))


def test_tracks_of_other_videos_are_kept(tmp_path):
    for name in "ab":
        video = sotlab.create(
            "dataset", "video", path=write_clip(tmp_path / f"{name}.mp4", [0, 1]), box=[10, 20, 16, 16]
        )
        sotlab.evaluate(video, "mosse", output=tmp_path / "out", store=tmp_path / "store")
    assert {"a_mosse_boxes.csv", "b_mosse_boxes.csv"} <= list_files(tmp_path / "out")


def test_result_is_saved_once_and_complete(workspace, monkeypatch):
    saved_results, save = [], RankingResult.save

    def record_save(result, directory):
        saved_results.append(result)
        save(result, directory)

    monkeypatch.setattr(RankingResult, "save", record_save)
    workspace.run(*workspace.write_videos(1), "tracker=mosse", "paper=true", "uncertainty.rounds=0")
    (result,) = saved_results
    assert list(result.frame_previews) == ["clip0"] and list(result.board.timelines) == ["mosse"]


def test_save_removes_stale_outputs(tmp_path):
    scores = sotlab.evaluate("vot", published=["LADCF", "SiamFC"], output=tmp_path, paper=True, report=False)
    sotlab.save(scores, tmp_path, rounds=0)
    assert (tmp_path / "report.html").is_file() and not (tmp_path / "paper").exists()
