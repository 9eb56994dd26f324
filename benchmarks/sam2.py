"""SAM 2 on a window, beside transformers' own loop over whole frames, on the same frames."""

from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import cv2
import psutil
import torch

from benchmarks.gpu.loops import load_sam2_loop
from benchmarks.timing import REFERENCE_ROOT, Row
from sotlab.boxes import Image
from sotlab.datasets.otb import OTB
from sotlab.inference.sessions import set_thread_count
from sotlab.trackers.sam2.segmenter import find_model_files
from sotlab.trackers.sam2.tracker import Sam2, Sam2Full

HEADER = ("Run", "Milliseconds a frame", "Against transformers", "Growth in memory")
FULL_RESOLUTION = 1024
WARMUP_FRAMES = 7  # frames until the memory is full, which are not timed
FULL_RESOLUTION_FRAMES = 3


def measure_step(step: Callable[[Image], Any], images: list[Image]) -> tuple[float, float]:
    """Return the milliseconds per frame of `step` on `images`, and the growth of the process in MB."""
    for image in images[1:WARMUP_FRAMES]:
        step(image)
    initial_rss, start_time = psutil.Process().memory_info().rss, perf_counter()
    for image in images[WARMUP_FRAMES:]:
        step(image)
    seconds = (perf_counter() - start_time) / len(images[WARMUP_FRAMES:])
    return 1000 * seconds, (psutil.Process().memory_info().rss - initial_rss) / 1e6


def measure_rows(_: Path) -> list[Row]:
    """Return the rows of this table."""
    sequence = OTB(root=REFERENCE_ROOT / "data/otb").load("Car4")
    images, box = list(sequence.require_frames().read(range(len(sequence)))), sequence.boxes[0]
    short_clip, weights = images[: WARMUP_FRAMES + FULL_RESOLUTION_FRAMES], REFERENCE_ROOT / "weights"
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    initialise_loop = load_sam2_loop(find_model_files("tiny")[0].parent, "cpu", FULL_RESOLUTION)
    reference, _growth = measure_step(initialise_loop(images[0], box), short_clip)
    rows: list[Row] = [("transformers' loop, one thread", f"{reference:,.0f}", "1x", "")]
    for name, tracker, threads, frames in (
        ("`sam2_full`, one thread", Sam2Full(), 1, short_clip),
        ("`sam2` with `int8=false`, one thread", Sam2(weights_root=weights, int8=False), 1, images),
        ("`sam2`, one thread", Sam2(weights_root=weights), 1, images),
        ("`sam2`, two threads", Sam2(weights_root=weights), 2, images),
    ):
        set_thread_count(threads)
        tracker.init(frames[0], box)
        elapsed, growth = measure_step(tracker.update, frames)
        ratio = f"{reference / elapsed:.{int(elapsed > reference / 10)}f}x"
        rows.append((name, f"{elapsed:,.0f}", ratio, "" if frames is short_clip else f"{growth:.0f} MB"))
    return rows
