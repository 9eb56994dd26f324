"""The order of image files, and the handling of frames that cannot be used."""

import shutil

import numpy as np
import pytest

import sotlab
from sotlab.datasets.frames import sort_frame_names
from tests.datasets.helpers import create_dataset, get_diagnostic, list_errors, read_image_indices
from tests.support import BOX_ROW, write_images, write_lines, write_moving_square


@pytest.mark.parametrize(
    "stems",
    [
        "0 0.05 0.1 0.15 0.2 1 1.5 10.25",
        "t_0.05s t_0.1s t_0.2s t_2.0s",
        "1305031102.175304 1305031102.2 1305031103.243211",
        "frame.0.05 frame.0.1 frame.0.2",
        "0,05 0,1 0,2",
        "0.25 0.5 0.75",
        "12.30.05.05 12.30.05.1 12.30.06.0",
        "0.90 0.95 1.00",
        "take1.1 take1.2 take1.9 take1.10 take1.11",
        "frame.1 frame.2 frame.10",
        "2024.1.5.9 2024.1.5.10 2024.1.10.1",
        "1 2 10",
    ],
)
def test_frame_names_sort_numerically(tmp_path, stems):
    expected = [f"{stem}.jpg" for stem in stems.split()]
    assert sort_frame_names(tmp_path, np.random.default_rng(0).permutation(expected).tolist()) == expected


def test_ambiguous_frame_order_raises(tmp_path):
    with pytest.raises(sotlab.InputError, match=r"cam1\.11\.jpg or cam1\.6\.jpg"):
        sort_frame_names(tmp_path, ["cam1.1.jpg", "cam1.6.jpg", "cam1.11.jpg"])


def test_images_are_read_in_numeric_order_and_other_files_are_ignored(tmp_path):
    write_images(tmp_path / "walk/img", [f"{number}.jpg" for number in range(1, 11)])
    for name in ("notes.txt", "._1.jpg", "Thumbs.db"):
        write_lines(tmp_path / "walk/img" / name, "no image")
    write_lines(tmp_path / "walk/groundtruth.txt", *[BOX_ROW] * 10)
    assert read_image_indices(create_dataset("folder", tmp_path).load("walk")) == list(range(10))
    assert read_image_indices(create_dataset("folder", tmp_path, every=4).load("walk")) == [0, 4, 8]


@pytest.fixture
def broken_link_root(tmp_path):
    """A dataset with the sequences a and b, in which frame 4 of a is a dangling symbolic link."""
    for name in "ab":
        write_moving_square(tmp_path / "d" / name)
    (tmp_path / "d/a/4.png").unlink()
    (tmp_path / "d/a/4.png").symlink_to("gone.png")
    return tmp_path / "d"


@pytest.mark.parametrize("every", [1, 3])
def test_broken_link_excludes_only_its_sequence(tmp_path, broken_link_root, every):
    dataset = create_dataset("folder", broken_link_root, every=every)
    scoreboard = sotlab.evaluate(dataset, "mosse", store=tmp_path / "store", workers=1)
    (error,) = list_errors(scoreboard)
    assert (scoreboard.sequences, error.code, error.sequence) == (["b"], "invalid_frames", "a")
    assert "4.png" in error.message


def test_broken_link_skips_only_its_output_video(tmp_path, broken_link_root):
    for name in "ab":
        shutil.copy(broken_link_root / name / "groundtruth.txt", write_lines(tmp_path / f"r/T/{name}.txt"))
    scoreboard = sotlab.evaluate(
        broken_link_root, results=tmp_path / "r", video=True, report=False, output=tmp_path / "out"
    )
    assert scoreboard.totals["aor"] == [1]
    assert [path.name for path in tmp_path.glob("out/videos/*")] == ["b.mp4"]
    (error,) = list_errors(scoreboard)
    assert "a/4.png" in error.message


def test_check_reports_a_broken_link(broken_link_root):
    finding = get_diagnostic(sotlab.evaluate(broken_link_root, task="check"), "invalid_frames")
    assert finding.sequence == "a" and "a/4.png" in finding.message


def test_ambiguous_frame_source_prevents_tracking_but_not_scoring(tmp_path):
    for path in ("d/a/groundtruth.txt", "r/T/a.txt"):
        write_lines(tmp_path / path, BOX_ROW, BOX_ROW)
    for camera in ("left", "right"):
        write_images(tmp_path / "d/a" / camera, ["1.png", "2.png"])
    assert sotlab.evaluate(tmp_path / "d", results=tmp_path / "r").totals["aor"] == [1]
    with pytest.raises(sotlab.InputError, match="left/, right/"):
        sotlab.evaluate(tmp_path / "d", "mosse", store=tmp_path / "store")
