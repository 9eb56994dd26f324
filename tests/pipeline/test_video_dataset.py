"""`dataset=video`, from the target to the files."""

import av
import cv2
import numpy as np
import pytest

import sotlab
from tests.support import read_csv, write_clip, write_images

TIMESTAMPS = np.arange(20) / 25


class ThresholdTracker:
    """Returns the mask of the white pixels, and an empty one on every fourth frame."""

    def init(self, image, box):
        self.frame_count = 0

    def update(self, image):
        self.frame_count += 1
        return (image.min(axis=2) > 180) & bool(self.frame_count % 4), 0.5


def track_video(tmp_path, trackers="kcf", path="clip.mp4", **parameters):
    video = sotlab.create("dataset", "video", path=tmp_path / path, **{"box": [10, 20, 16, 16]} | parameters)
    return sotlab.evaluate(
        video, trackers, output=tmp_path / "out", store=tmp_path / "store", workers=1, video=True
    )


def read_timestamps(path):
    with av.open(str(path)) as file:
        decoder = file.streams.video[0].codec_context
        assert (decoder.name, decoder.pix_fmt) == ("h264", "yuv420p")
        return [frame.time for frame in file.decode(video=0)]


def test_tracks_use_source_frame_numbers_and_times(workspace):
    write_clip(workspace.path / "clip.mp4", TIMESTAMPS)
    workspace.write_stepping_plugin("bright", "def update(self, image):\n    return image.min(axis=2) > 180")
    overrides = "dataset.path=clip.mp4", "dataset.box=[18,20,16,16]", "dataset.start=5", "dataset.end=11"
    result = workspace.run("dataset=video", *overrides, "dataset.every=2", "tracker=[bright,csrt]")
    names = {path.name for path in result.directory.glob("clip*")}
    assert names == {"clip_bright_boxes.csv", "clip_bright_masks", "clip_csrt_boxes.csv"}
    assert all(name in result.stdout for name in names)
    rows = np.genfromtxt(result.directory / "clip_bright_boxes.csv", delimiter=",", skip_header=1)
    expected = [[frame, (frame - 1) / 25, 8 + 2 * frame, 20, 16, 16] for frame in (5, 7, 9, 11)]
    np.testing.assert_allclose(rows[:, :6], expected)
    mask = cv2.imread(str(result.directory / "clip_bright_masks/000009.png"), cv2.IMREAD_UNCHANGED)
    assert (mask.shape, cv2.boundingRect(mask), mask.max()) == ((120, 160), (26, 20, 16, 16), 255)
    assert read_timestamps(result.directory / "videos/clip.mp4") == pytest.approx([0, 0.08, 0.16, 0.24])


def test_absent_target_has_no_box_and_empty_mask(tmp_path):
    write_clip(tmp_path / "clip.mp4", TIMESTAMPS)
    for end in (9, 6):
        track_video(tmp_path, ThresholdTracker, end=end)
    rows = read_csv(tmp_path / "out/clip_ThresholdTracker_boxes.csv")
    assert [(row["x"], row["confidence"], row["absent"]) for row in rows[3:5]] == [
        ("16.0", "0.5", "0"),
        ("", "0.5", "1"),
    ]
    masks = sorted((tmp_path / "out/clip_ThresholdTracker_masks").iterdir())
    assert [bool(cv2.imread(str(path)).any()) for path in masks] == [True] * 4 + [False, True]


@pytest.mark.parametrize(
    "timestamps",
    [np.arange(12) * 1001 / 24000, np.arange(12) / 240, np.cumsum([0, 0.04, 0.5, 0.01, 0.04, 0.2])],
)
def test_video_preserves_timestamps_and_colours(tmp_path, timestamps):
    write_clip(tmp_path / "clip.mp4", timestamps)
    track_video(tmp_path)
    assert read_timestamps(tmp_path / "out/videos/clip.mp4") == pytest.approx(timestamps, abs=1e-5)
    _, image = cv2.VideoCapture(str(tmp_path / "out/videos/clip.mp4")).read()
    assert image[-5, -5] == pytest.approx((40, 120, 60), abs=6)


@pytest.mark.parametrize(("fps", "interval"), [(None, 1 / 30), (8, 0.125)])
def test_image_directory_uses_fps(tmp_path, fps, interval):
    write_images(tmp_path / "frames", ["1.png", "2.png"], (75, 51))
    track_video(tmp_path, path="frames", fps=fps)
    assert read_timestamps(tmp_path / "out/videos/frames.mp4") == pytest.approx([0, interval])


def test_missing_display_writes_ruler_image(workspace):
    write_clip(workspace.path / "clip.mp4", TIMESTAMPS)
    result = workspace.run_unchecked("dataset=video", "dataset.path=clip.mp4", "dataset.start=11")
    assert all(text in result.error for text in ("clip_frame_11.png", "11 of 20", "dataset.box="))
    image = cv2.imread(str(result.directory / "clip_frame_11.png"))
    x, y, width, height = cv2.boundingRect(cv2.inRange(image, (30, 110, 50), (50, 130, 70)))
    square = cv2.inRange(image[y : y + height, x : x + width], (240,) * 3, (255,) * 3)
    box = np.array(cv2.boundingRect(cv2.medianBlur(square, 9))) * 160 / width
    assert box == pytest.approx((30, 20, 16, 16), abs=1)


def test_sweep_requires_target(workspace):
    write_clip(workspace.path / "clip.mp4", TIMESTAMPS)
    result = workspace.run_unchecked("-m", "dataset=video", "dataset.path=clip.mp4", "tracker=kcf,mosse")
    assert result.returncode == 1 and result.codes == ["invalid_input"] * 2
    assert all("dataset.box or dataset.click" in error.message for error in result.diagnostics)
    assert not list(result.directory.rglob("*.png"))


@pytest.mark.parametrize(
    ("parameters", "pattern"),
    [
        ({"start": 0}, r"dataset\.start .*\b1\b.* 0$"),
        ({"start": 21}, r"dataset\.start .* 20\b.* 21$"),
        ({"end": 21}, r"dataset\.end .* 20\b.* 21$"),
        ({"start": 5, "end": 5}, r"dataset\.end.*dataset\.start"),
        ({"start": "0:05"}, r"dataset\.start .*'0:05'"),
        ({"fps": 10}, r"dataset\.fps"),
        ({"click": [5, 5]}, r"dataset\.box.*dataset\.click"),
        ({"box": [500, 5, 9, 9]}, "160x120"),
        ({"pick": "mouse"}, r"dataset\.pick .*'mouse'"),
    ],
)
def test_invalid_parameter_is_rejected(tmp_path, parameters, pattern):
    write_clip(tmp_path / "clip.mp4", TIMESTAMPS)
    with pytest.raises(sotlab.InputError, match=pattern):
        track_video(tmp_path, **parameters)
