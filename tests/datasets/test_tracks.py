"""Tracks in the annotation formats of MOTChallenge and CVAT."""

import numpy as np
import pytest

import sotlab
from tests.datasets.helpers import create_dataset, get_diagnostic, read_image_indices
from tests.support import write_images, write_lines

NAN = [np.nan] * 4
IMAGES = [f"{number:06d}.png" for number in range(1, 7)]


def load_sequences(root):
    dataset = create_dataset("folder", root)
    return {name: dataset.load(name) for name in dataset.names()}


def write_cvat_file(directory, *tracks, meta=""):
    text = "".join(f'<track id="{number}" label="a">{shapes}</track>' for number, shapes in enumerate(tracks))
    write_lines(
        directory / "annotations.xml",
        '<?xml version="1.0" encoding="utf-8"?>',
        f"<annotations>{meta}{text}</annotations>",
    )


def format_box(frame, attributes='outside="0"'):
    return f'<box frame="{frame}" {attributes} xtl="10" ytl="20" xbr="30" ybr="30"/>'


def test_mot_track_spans_its_first_to_last_frame(tmp_path):
    rows = [
        "5,7,3,4,5,6,1,1,1",
        "2,7,1,2,5,6,1,1,0.5",
        "1,2,9,9,5,5,1,1,1",
        "2,2,9,9,5,5,1,1,1",
        "1,3,1,1,5,5,0,7,1",
    ]
    write_lines(tmp_path / "street/gt/gt.txt", *rows[:2], "", *rows[2:])
    write_images(tmp_path / "street/img1", IMAGES)
    for root in (tmp_path, tmp_path / "street"):
        sequences = load_sequences(root)
        assert list(sequences) == ["street_2", "street_7"]
        np.testing.assert_equal(sequences["street_7"].boxes.tolist(), [[1, 2, 5, 6], NAN, NAN, [3, 4, 5, 6]])
        assert read_image_indices(sequences["street_7"]) == [1, 2, 3, 4]
    assert create_dataset("folder", tmp_path).select_names(["Street"]) == ["street_2", "street_7"]
    assert len(create_dataset("folder", tmp_path).load("street_2")) == 2  # without a prior call to `names`


def test_cvat_tracks_support_absence_rotation_and_frame_step(tmp_path):
    meta = "<meta><task><start_frame>100</start_frame><frame_filter>step=5</frame_filter></task></meta>"
    interrupted = (
        format_box(105) + format_box(110, 'outside="1"') + format_box(120) + format_box(125, 'outside="1"')
    )
    write_cvat_file(
        tmp_path / "v", interrupted, format_box(100, 'rotation="90"') + format_box(105), meta=meta
    )
    write_images(tmp_path / "v/images", IMAGES)
    first, second = load_sequences(tmp_path).values()
    np.testing.assert_equal(first.boxes.tolist(), [[10, 20, 20, 10], NAN, NAN, [10, 20, 20, 10]])
    assert read_image_indices(first) == [1, 2, 3, 4]
    np.testing.assert_allclose(second.regions[0].polygon, [[25, 15], [25, 35], [15, 35], [15, 15]])


@pytest.mark.parametrize(
    ("name", "lines", "pattern"),
    [
        ("gt.txt", ["0,1,1,1,5,5"], "row 1: .*frame from 1"),
        ("gt.txt", ["1,1,1,1,5,5,1", "", "2,1,,1,5,5,1"], r"row 2: .*\b6 numbers.*\b7\b"),
        ("gt.txt", ["1,1,1,1,5,5"] * 2, "row 2: .*track 1 on frame 1"),
        ("gt.txt", ["1,1,1,1,5,5", "9,1,1,1,5,5"], "frame 9 .* 6 frames"),
        ("gt.txt", ["1,1,1,1,5,5", "1e12,1,1,1,5,5"], "1000000000000 frames"),
        ("annotations.xml", ['<annotations><image id="0"/></annotations>'], "xml: no track"),
        ("annotations.xml", ['<annotations><track id="0">'], "xml: .*CVAT.*line 2"),
    ],
)
def test_invalid_track_file_raises(tmp_path, name, lines, pattern):
    write_lines(tmp_path / "v" / name, *lines)
    write_images(tmp_path / "v/images", IMAGES)
    with pytest.raises(sotlab.InputError, match=pattern):
        read_image_indices(load_sequences(tmp_path)["v"])


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ([f"frame_{number:06d}.png" for number in (2, 4, 6, 8)], [1, 2, 3]),
        ([f"frame_{number:06d}.png" for number in (2, 4, 8)], [1, 2]),  # one was deleted in CVAT
        ([f"frame_{number:06d}.png" for number in range(10)], [4, 6, 8]),
        ([f"frame_{number:06d}.png" for number in range(1, 11)], [4, 6, 8]),
        ([f"{number}.png" for number in range(4)], [1, 2, 3]),
        ([f"{number}.png" for number in range(10)], [4, 6, 8]),
    ],
)
def test_cvat_frame_numbers_map_to_images(tmp_path, images, expected):
    task = "<size>4</size><start_frame>2</start_frame><frame_filter>step=2</frame_filter>"
    write_cvat_file(tmp_path / "v", format_box(4) + format_box(8), meta=f"<meta><job>{task}</job></meta>")
    write_images(tmp_path / "v/images/default", images)
    assert read_image_indices(load_sequences(tmp_path)["v"]) == expected


def test_invalid_track_file_affects_only_its_video(tmp_path):
    write_lines(tmp_path / "d/bad/gt.txt", "1,2,3,4")
    for path in ("d/good/groundtruth.txt", "r/T/good.txt"):
        write_lines(tmp_path / path, "1,2,3,4", "1,2,3,4")
    assert sotlab.evaluate(tmp_path / "d", results=tmp_path / "r", sequences="good").totals["aor"] == [1]
    finding = get_diagnostic(sotlab.evaluate(tmp_path / "d", task="check"), "invalid_annotations")
    assert finding.sequence == "bad" and "gt.txt, row 1" in finding.message
