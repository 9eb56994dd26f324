"""Scoring masks beside the VOT toolkit, the memory that it takes, and playing a video backward."""

import shutil
from collections import deque
from pathlib import Path
from time import process_time

import numpy as np

import sotlab
from benchmarks.timing import REFERENCE_ROOT, Row, create_empty_store, measure_command, measure_min_seconds
from sotlab.datasets.video_file import VideoFile
from sotlab.formats.trajectories import encode_binary, encode_text
from sotlab.utils.files import write_text

HEADER = ("Work", "sotlab", "Comparison")
SIZE = (1280, 720)
LAGS = (1, 2, 4)  # each synthetic tracker reports the ground-truth mask with this delay, in frames


def measure_rows(directory: Path) -> list[Row]:
    """Return the rows of this table, with temporary files in `directory`."""
    return [
        *(_measure_scoring(directory / kind, kind) for kind in ("txt", "bin")),
        *_measure_memory(directory),
        *_measure_backward_decoding(),
    ]


def _measure_scoring(directory: Path, suffix: str) -> Row:
    from vot.region import calculate_overlaps
    from vot.region.io import read_trajectory

    for source in (REFERENCE_ROOT / "data/vot_masks").iterdir():
        write_text(directory / "sequences" / source.name / "sequence", f"width={SIZE[0]}\nheight={SIZE[1]}\n")
        for name in ("groundtruth.txt", "anchor.value"):
            shutil.copyfile(source / name, directory / "sequences" / source.name / name)
    dataset, files = sotlab.create("dataset", "vot", year=2020, root=directory), {}
    for sequence in map(dataset.load, dataset.names()):
        ground_truth, frame_indices = list(sequence.regions), {}
        for start in sotlab.create("protocol", "anchors").starts(sequence):
            frames = start.get_frame_indices(sequence)
            for lag in LAGS:
                regions = [1, *(ground_truth[frames[max(row - lag, 0)]] for row in range(1, len(frames)))]
                path = (
                    directory
                    / f"results/lag{lag}/baseline/{sequence.name}/{sequence.name}_{start.frame:08d}.{suffix}"
                )
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(encode_binary(regions) if suffix == "bin" else encode_text(regions).encode())
                frame_indices[path] = frames
        files[directory / "sequences" / sequence.name / "groundtruth.txt"] = frame_indices

    def run_toolkit() -> None:
        for annotation_file, frame_indices in files.items():
            ground_truth = read_trajectory(str(annotation_file))
            for path, frames in frame_indices.items():
                calculate_overlaps(
                    read_trajectory(str(path)), [ground_truth[frame] for frame in frames], SIZE
                )

    protocol = sotlab.create("protocol", "anchors")
    measures = {name: sotlab.create("measure", name) for name in ("accuracy", "robustness", "eao")}
    options = {"protocol": protocol, "measures": measures, "results": directory, "workers": 1}
    seconds, peer_seconds = measure_min_seconds(
        lambda: sotlab.evaluate(dataset, store=create_empty_store(directory), **options),
        run_toolkit,
        clock=process_time,
    )
    count = sum(len(frames) for frame_indices in files.values() for frames in frame_indices.values())
    return (
        f"Read and score {count:,} masks from anchors, in .{suffix} files (CPU time)",
        f"{seconds:.2f} s",
        f"vot-toolkit, reading and overlaps alone: {peer_seconds:.2f} s ({peer_seconds / seconds:.1f}x)",
    )


def _measure_memory(directory: Path) -> list[Row]:
    masks = (REFERENCE_ROOT / "data/vot_masks/fernando/groundtruth.txt").read_text().split()
    rows: list[Row] = []
    for length in (1_000, 100_000):
        root = directory / str(length)
        ground_truth = [masks[frame] for frame in np.arange(length) % len(masks)]
        write_text(root / "d/a/groundtruth.txt", "\n".join(ground_truth))
        write_text(root / "r/T/a.txt", "\n".join(["1", *ground_truth[:-1]]))
        cost = measure_command(
            root, "dataset=folder", "dataset.root=d", "results=r", "measures=aor", "report=false"
        )
        megabytes = sum(path.stat().st_size for path in root.glob("[dr]/**/*.txt")) / 2**20
        description = f"The command line, on one pass over {length:,} masks"
        rows.append(
            (description, f"{cost.seconds:.1f} s, {cost.megabytes:.0f} MB", f"its files: {megabytes:.0f} MB")
        )
    return rows


def _measure_backward_decoding() -> list[Row]:
    video = VideoFile(next((REFERENCE_ROOT / "data/videos/yamaha").glob("*.mp4")))
    rows: list[Row] = []
    for length in (1_000, 3_000):
        orders = range(length - 1, -1, -1), range(length)
        readers = (lambda order=order: deque(video.read(order), 0) for order in orders)
        backward, forward = measure_min_seconds(*readers, repeats=2)
        rows.append(
            (f"Play {length:,} frames of an MP4 backward", f"{backward:.1f} s", f"forward: {forward:.1f} s")
        )
    return rows
