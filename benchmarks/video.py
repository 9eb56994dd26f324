"""`dataset=video` at two lengths, through the command line and through Python, beside FFmpeg's transcode.

`python -m benchmarks.video` measures only MOSSE on 1,000 frames against FFmpeg. Both need `ffmpeg` on PATH.
"""

import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import sotlab
from benchmarks.timing import REFERENCE_ROOT, Row, create_empty_store, measure_command, measure_min_seconds
from sotlab.report.encoding import ENCODER, ENCODER_OPTIONS, MAX_VIDEO_WIDTH, write_mp4

HEADER = ("Work", "Frames", "Command line", "Relative to FFmpeg", "Peak memory", "Python, after imports")
LENGTHS = (100, 1000)
SIZE = (1920, 1080)
REPEATS = 3
WEIGHTS_ROOT = REFERENCE_ROOT / "weights"
CHOICES = [
    {"tracker": "mosse"},
    {"tracker": "gsdt"},
    {"tracker": "nanotrack"},
    {"tracker": "nanotrack", "drift": "rpn"},
    {"tracker": "nanotrack", "drift": "recover"},
    {"tracker": "nanotrack", "drift": "segment"},
    {"tracker": "sam2"},
]


def measure_rows(directory: Path) -> list[Row]:
    """Return the rows of this table, with temporary files in `directory`."""
    boxes = [_write_video(directory / f"{length}.mp4", length) for length in LENGTHS]
    transcodes = (partial(_run_ffmpeg, directory / f"{length}.mp4") for length in LENGTHS)
    baselines = dict(zip(LENGTHS, measure_min_seconds(*transcodes, repeats=REPEATS), strict=True))
    rows: list[Row] = [
        ("FFmpeg: decode, scale and encode", f"{length:,}", f"{seconds:.1f} s", "1.00", "", "")
        for length, seconds in baselines.items()
    ]
    return rows + [
        row for choice in CHOICES for row in _measure_choice(directory, choice, boxes[0], baselines)
    ]


def compare_with_ffmpeg(directory: Path) -> str:
    """Return the best interleaved times of a MOSSE job and of FFmpeg, with temporary files in `directory`."""
    path = directory / "video.mp4"
    overrides = _list_overrides(path, _write_video(path, LENGTHS[-1]), CHOICES[0])
    job, ffmpeg = measure_min_seconds(
        lambda: measure_command(directory, *overrides, f"store={create_empty_store(directory)}"),
        partial(_run_ffmpeg, path),
        repeats=REPEATS,
    )
    return f"sotlab {job:.1f} s, FFmpeg {ffmpeg:.1f} s, ratio {job / ffmpeg:.2f}"


def _run_ffmpeg(path: Path) -> None:
    """Convert the video at `path` with the width, interpolation and encoder settings of sotlab's videos."""
    command = ["ffmpeg", "-nostdin", "-v", "error", "-y", "-i", path, "-c:v", ENCODER]
    command += [word for name, value in ENCODER_OPTIONS.items() for word in (f"-{name}", value)]
    command += ["-vf", f"scale={MAX_VIDEO_WIDTH}:-2:flags=bilinear", path.with_name("ffmpeg.mp4")]
    subprocess.run(list(map(str, command)), check=True)


def _list_overrides(path: Path, box: list[int], choice: dict[str, str]) -> list[str]:
    settings = {"dataset": "video", "dataset.path": path, "dataset.box": box, "weights_root": WEIGHTS_ROOT}
    return [f"{key}={value}" for key, value in (settings | choice).items()]


def _write_video(path: Path, length: int) -> list[int]:
    """Write VOT's monkey, looped back and forth in full HD, and return the initial box."""
    sequence = sotlab.create("dataset", "folder", root=REFERENCE_ROOT / "data/vot_masks").load("monkey")
    frames = list(sequence.frames.read(range(len(sequence))))
    last = len(frames) - 1
    images = (cv2.resize(frames[last - abs(time % (2 * last) - last)], SIZE) for time in range(length))
    write_mp4(path, images, np.arange(length) / 30)
    return np.rint(sequence.boxes[0] * SIZE[0] / frames[0].shape[1]).astype(int).tolist()


def _measure_choice(
    directory: Path, choice: dict[str, str], box: list[int], baselines: dict[int, float]
) -> Iterator[Row]:
    for length, baseline_seconds in baselines.items():
        path = directory / f"{length}.mp4"
        overrides = _list_overrides(path, box, choice)
        if length == LENGTHS[0]:  # which compiles and exports, once for a machine
            measure_command(directory, *overrides, "dataset.end=10", f"store={create_empty_store(directory)}")
        cost = measure_command(directory, *overrides, f"store={create_empty_store(directory)}")
        video = sotlab.create("dataset", "video", path=path, box=box)
        settings: dict[str, Any] = {"drift": choice.get("drift"), "weights_root": WEIGHTS_ROOT, "video": True}

        def run_in_python(video: Any = video, settings: dict[str, Any] = settings) -> None:
            sotlab.evaluate(
                video,
                choice["tracker"],
                store=create_empty_store(directory),
                output=directory / "python",
                **settings,
            )

        (seconds,) = measure_min_seconds(run_in_python, repeats=1)
        yield (
            f"`{' '.join(map('='.join, choice.items()))}`",
            f"{length:,}",
            f"{cost.seconds:.1f} s",
            f"{cost.seconds / baseline_seconds:.2f}",
            f"{cost.megabytes:.0f} MB",
            f"{seconds:.1f} s",
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(compare_with_ffmpeg(Path(scratch)))
