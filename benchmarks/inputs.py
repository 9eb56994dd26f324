"""Seeded synthetic inputs of any size."""

import os
from pathlib import Path

import cv2
import numpy as np

import sotlab


def write_boxes(path: Path, boxes: np.ndarray, number_format: str) -> None:
    """Write `boxes` to `path` as CSV rows in `number_format`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text((",".join([number_format] * 4) + "\n") * len(boxes) % tuple(boxes.ravel()))


def write_benchmark(directory: Path, *, trackers: int, sequences: int, frames: int) -> list[str]:
    """Write a LaSOT-like dataset with results, five trackers distinct, and return their overrides."""
    rng = np.random.default_rng(0)
    names = [f"thing-{index}" for index in range(sequences)]
    for name, length in zip(names, rng.multinomial(frames, rng.dirichlet([4] * sequences)), strict=True):
        ground_truth = (
            np.abs(np.array([400, 300, 90, 120]) + rng.normal(0, 1, (length, 4)).cumsum(axis=0)).round() + 1
        )
        write_boxes(directory / "lasot" / name / "groundtruth.txt", ground_truth, "%d")
        for flags in ("full_occlusion.txt", "out_of_view.txt"):
            (directory / "lasot" / name / flags).write_text(
                ",".join(map(str, (rng.random(length) < 0.01) * 1))
            )
        for tracker in range(trackers):
            path = directory / "results" / f"tracker{tracker}" / f"{name}.txt"
            if tracker < 5:
                write_boxes(
                    path, np.abs(ground_truth + rng.normal(0, rng.uniform(2, 30), ground_truth.shape)), "%.3f"
                )
            else:
                path.parent.mkdir(exist_ok=True)
                os.link(directory / "results" / f"tracker{rng.integers(5)}" / path.name, path)
    (directory / "lasot/att").mkdir()
    for name in names:
        (directory / "lasot/att" / f"{name}.txt").write_text(",".join(map(str, rng.integers(0, 2, 14))))
    (directory / "lasot/testing_set.txt").write_text("\n".join(names))
    return ["dataset=lasot", f"data_root={directory}", f"results={directory / 'results'}"]


def generate_score_table(*, trackers: int, sequences: int) -> sotlab.ScoreTable:
    """Return a seeded table of `trackers` by `sequences` overlaps with heavy-tailed noise."""
    rng = np.random.default_rng(1)
    level = rng.normal(0.55, 0.06, (trackers, 1)) + rng.normal(0, 0.12, sequences)
    values = np.clip(level + 0.08 * rng.standard_t(3, level.shape), 0, 1)
    return sotlab.ScoreTable([f"t{n}" for n in range(trackers)], [f"s{n}" for n in range(sequences)], values)


def write_table(path: Path, table: sotlab.ScoreTable) -> Path:
    """Write `table` to `path` as CSV, with a column for each tracker."""
    rows = (
        ",".join([name, *map(str, row)]) for name, row in zip(table.sequences, table.values.T, strict=True)
    )
    path.write_text("\n".join([",".join(["sequence", *table.trackers]), *rows]))
    return path


def write_videos(directory: Path, *, count: int, length: int) -> list[str]:
    """Write the demo's plain scene as `count` MP4 files, and return their overrides."""
    sequence = sotlab.create("dataset", "demo", length=length).load("plain")
    write_boxes(directory / "0/groundtruth.txt", sequence.boxes, "%d")
    writer = cv2.VideoWriter(
        str(directory / "0/video.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 30, sequence.frame_size
    )
    for image in sequence.frames.read(range(length)):
        writer.write(image)
    writer.release()
    for index in range(1, count):
        (directory / str(index)).symlink_to(directory / "0")
    return ["dataset=folder", f"dataset.root={directory}"]
