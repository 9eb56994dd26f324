"""Video decoding returns every frame, with OpenCV's pixels, in any order."""

import json
import struct

import av
import cv2
import numpy as np
import pytest

import sotlab
from sotlab.datasets import video_file
from sotlab.datasets.demo import Scene
from sotlab.datasets.video_file import VideoFile
from sotlab.report.encoding import write_mp4
from tests.datasets.helpers import get_diagnostic, list_errors, write_video
from tests.support import BOX_ROW, write_clip, write_lines, zero_packet

FRAME_COUNT = 60
SHAPE = (48, 64, 3)


@pytest.fixture
def ten_frame_buffer(monkeypatch):
    monkeypatch.setattr(video_file, "MAX_BUFFER_BYTES", 10 * np.prod(SHAPE))


def generate_noise(frame_count):
    return np.random.default_rng(0).integers(0, 256, (frame_count, *SHAPE), dtype=np.uint8)


def find_square_x(image):
    return int((image[28].min(axis=1) > 200).argmax())


def record_decoding(monkeypatch, video, seek_offset=0):
    """Return a list that receives the timestamp of each decoded frame. Seeks overshoot by `seek_offset`."""
    timestamps, decode_packets = [], video._decode_packets

    def decode_and_record(*, threaded, timestamp=None):
        for frame in decode_packets(threaded=threaded, timestamp=timestamp and timestamp + seek_offset):
            timestamps.append(frame.pts)
            yield frame

    monkeypatch.setattr(video, "_decode_packets", decode_and_record)
    return timestamps


def test_read_accepts_any_order(tmp_path):
    images = (np.full(SHAPE, 40 * index, dtype=np.uint8) for index in range(6))
    video = VideoFile(write_video(tmp_path / "clip.mp4", images))
    assert len(video) == 6
    assert [round(image.mean() / 40) for image in video.read([4, 1, 5])] == [4, 1, 5]


def test_timestamp_gap_with_audio_stream_loses_no_frame(tmp_path):
    seconds = np.arange(FRAME_COUNT) / 25 + 100 * (np.arange(FRAME_COUNT) >= 30)
    silent = write_clip(tmp_path / "silent.mp4", seconds)
    with av.open(silent) as source, av.open(tmp_path / "clip.mp4", "w") as file:
        video, audio = file.add_stream_from_template(source.streams.video[0]), file.add_stream("aac", 48_000)
        audio_frame = av.AudioFrame.from_ndarray(np.zeros((2, 1024), np.float32), "fltp", "stereo")
        audio_frame.sample_rate = 48_000
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = video
            file.mux(packet)
        for index in range(4800):
            audio_frame.pts = 1024 * index
            file.mux(audio.encode(audio_frame))
    frames = VideoFile(tmp_path / "clip.mp4")
    assert list(map(find_square_x, frames.read(range(len(frames))))) == list(range(10, 130, 2))
    np.testing.assert_allclose(frames.get_timestamps(30), seconds)


def test_damaged_packet_drops_one_frame_and_is_reported(tmp_path):
    write_lines(tmp_path / "d/a/groundtruth.txt", *[BOX_ROW] * FRAME_COUNT)
    path = write_clip(tmp_path / "d/a/a.mp4", np.arange(FRAME_COUNT) / 25)
    zero_packet(path, 29)
    frames = VideoFile(path)
    assert len(list(frames.read(range(len(frames))))) == FRAME_COUNT - 1
    assert frames.get_timestamps(30)[-1] == pytest.approx((FRAME_COUNT - 1) / 25)
    with pytest.raises(sotlab.InputError, match=r"59 frames .* 60 rows.*a\.mp4 is damaged"):
        sotlab.evaluate(tmp_path / "d", "mosse", store=tmp_path / "store")
    (warning,) = sotlab.create("dataset", "video", path=path, box=[10, 20, 16, 16]).load("a").diagnostics
    assert (warning.code, warning.sequence, warning.is_error) == ("damaged_video", "a", False)


@pytest.mark.parametrize("matrix", [(1, 0, 0, 1), (0, 1, -1, 0), (-1, 0, 0, -1), (0, -1, 1, 0)])
def test_rotation_matrix_is_applied_as_in_opencv(tmp_path, matrix):
    path = write_clip(tmp_path / "clip.mp4", [0, 0.04])
    content = bytearray(path.read_bytes())
    offset = content.index(b"tkhd") + 44
    a, b, c, d = (value << 16 for value in matrix)
    content[offset : offset + 20] = struct.pack(">5i", a, b, 0, c, d)
    path.write_bytes(content)
    image = next(VideoFile(path).read([0]))
    assert image.shape[:2] == ((120, 160) if matrix[0] else (160, 120))
    np.testing.assert_array_equal(image, cv2.VideoCapture(str(path)).read()[1])
    assert VideoFile(path).read_size() == image.shape[1::-1]


@pytest.mark.parametrize("content", [b"", b"no video"])
def test_invalid_file_raises(tmp_path, content):
    (tmp_path / "clip.mp4").write_bytes(content)
    with pytest.raises(sotlab.InputError, match=r"clip\.mp4: not a readable video"):
        len(VideoFile(tmp_path / "clip.mp4"))


@pytest.mark.parametrize(
    ("suffix", "codec"), [("mp4", "mp4v"), ("mov", "mp4v"), ("avi", "MJPG"), ("mkv", "mp4v")]
)
def test_truncated_file_raises_but_trailing_data_does_not(tmp_path, suffix, codec):
    path = write_video(tmp_path / f"clip.{suffix}", generate_noise(40), codec)
    content = path.read_bytes()
    path.write_bytes(content + b"trailer from a camera")
    assert len(VideoFile(path)) == 40
    path.write_bytes(content[: len(content) // 2])
    video = sotlab.create("dataset", "video", path=path, box=[10, 10, 20, 20])
    with pytest.raises(sotlab.InputError, match=rf"clip\.{suffix}: .*truncated") as raised:
        sotlab.evaluate(video, "mosse", store=tmp_path / "store")
    findings = sotlab.evaluate(video, task="check", store=tmp_path / "store")
    assert get_diagnostic(findings, "invalid_annotations").message == str(raised.value)


def test_index_is_cached_until_the_file_changes(tmp_path, monkeypatch, no_mtime_delay):
    frame_counts, build_index = [], VideoFile._build_index

    def build_and_record(video):
        encoded = build_index(video)
        frame_counts.append(json.loads(encoded)["frame_count"])
        return encoded

    monkeypatch.setattr(VideoFile, "_build_index", build_and_record)
    write_lines(tmp_path / "d/a/groundtruth.txt", BOX_ROW)
    for length in (5, 7):
        write_video(tmp_path / "d/a/clip.mp4", generate_noise(length))
        for _ in range(2):
            assert list_errors(sotlab.evaluate(tmp_path / "d", task="check", store=tmp_path / "store")) == []
    assert frame_counts == [5, 7]


@pytest.mark.parametrize("overshoot", [0, 20])
def test_previews_are_exact_even_if_a_seek_overshoots(tmp_path, monkeypatch, overshoot):
    colours = np.random.default_rng(0).integers(0, 256, (600, 1, 1, 3), dtype=np.uint8)
    video = VideoFile(write_video(tmp_path / "v.mp4", np.tile(colours, (1, 48, 64, 1))))
    indices = [0, 1, 200, 201, 207, 450, 599]
    expected = list(video.read(indices))
    decoded = record_decoding(monkeypatch, video, overshoot * video._index.timestamps[1])
    np.testing.assert_array_equal(list(video.read_previews(indices)), expected)
    assert (len(decoded) < 50) == (overshoot == 0)


@pytest.mark.parametrize("step", [1, 7])
def test_backward_read_is_exact_and_takes_linear_time(tmp_path, monkeypatch, ten_frame_buffer, step):
    panorama = cv2.blur(np.random.default_rng(0).integers(0, 256, (48, 64 + 1200, 3), np.uint8), (5, 5))
    images = (panorama[:, max(index, 5) :][:, :64].copy() for index in range(1200))  # the first 6 are equal
    video = VideoFile(write_video(tmp_path / "a.mp4", images))
    forward, indices = list(video.read(range(1200))), range(1150, -1, -step)
    decoded = record_decoding(monkeypatch, video)
    assert np.array_equal(list(video.read(indices)), [forward[index] for index in indices])
    assert 1150 < len(decoded) < 7 * 1200


@pytest.mark.parametrize("seek_error", [-9, 5, 10_000])
def test_backward_read_tolerates_an_inexact_seek(ten_frame_buffer, seek_error):
    images, descending = [np.full(SHAPE, index, np.uint8) for index in range(90)], list(range(89, -1, -1))

    def read_frames(indices):
        return (images[index] for index in indices)

    def seek_frame(index):
        return iter(images[max(index + seek_error, 0) :])

    actual = video_file.read_backward(descending, read_frames, seek_frame)
    assert [image[0, 0, 0] for image in actual] == descending


def test_backward_read_handles_b_frames(tmp_path, monkeypatch):
    monkeypatch.setattr(video_file, "MAX_BUFFER_BYTES", 2**22)
    scene = Scene((0, 0), 101, ())
    write_mp4(tmp_path / "a.mp4", scene.read(range(101)), scene.get_timestamps(30))  # as H.264
    video = VideoFile(tmp_path / "a.mp4")
    sums = [[int(image.sum()) for image in video.read(order)] for order in (range(101), range(100, -1, -1))]
    assert sums[0] == sums[1][::-1]


@pytest.mark.parametrize("settings", [{"start": 3}, {"every": 5}])
def test_single_unannotated_frame_is_tracked_but_not_scored(tmp_path, settings):
    path = write_clip(tmp_path / "clip.mp4", [0, 0.04, 0.08])
    video = sotlab.create("dataset", "video", path=path, box=[10, 20, 16, 16], **settings)
    scoreboard = sotlab.evaluate(video, "mosse", store=tmp_path / "store", output=tmp_path / "out")
    assert scoreboard.tracker_ids == []
    assert len((tmp_path / "out/clip_mosse_boxes.csv").read_text().splitlines()) == 2
