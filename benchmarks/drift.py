"""Drift modules on the stress set, and the time that they add beside SAM 2's own."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import chain, islice
from pathlib import Path
from time import process_time
from typing import Any

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

import sotlab
from benchmarks.stress import SCENARIOS, Clip, generate_stress_clips
from benchmarks.timing import Row, format_markdown_table
from sotlab.boxes import Image, compute_iou, is_valid_box
from sotlab.datasets.otb import OTB
from sotlab.datasets.sequence import Sequence
from sotlab.evaluation.aggregation import HARM_THRESHOLD
from sotlab.inference.sessions import set_thread_count
from sotlab.structures.tracker import to_estimate

SOURCES = ("Bolt2", "Couple", "Crossing", "Dog", "DragonBaby", "Human8", "Jogging-2", "Skiing")
TIMED_FRAMES, QUICK_FRAMES = 300, 12

ComponentFactory = Callable[[str, str], Any]


class TimedTracker:
    """Accumulates the CPU time of `update`. Reinitialization counts towards the drift module."""

    def __init__(self, tracker: Any) -> None:
        self.tracker, self.seconds = tracker, 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tracker, name)

    def update(self, image: Image) -> Any:
        start_time = process_time()
        estimate = self.tracker.update(image)
        self.seconds += process_time() - start_time
        return estimate


@dataclass(frozen=True)
class ClipResult:
    """`seconds` are those of the module, or without one those of the tracker."""

    aor: float
    fr: float
    seconds: float


def track_clip(create: ComponentFactory, tracker: str, module: str | None, clip: Clip) -> ClipResult:
    """Run `tracker` on `clip`, under the drift module `module` unless that is None."""
    inner = TimedTracker(create("tracker", tracker))
    outer = TimedTracker(inner if module is None else create("drift", module).wrap(inner))
    boxes = [clip.boxes[0]]
    outer.init(clip.frames[0], clip.boxes[0])
    for frame in clip.frames[1:]:
        box = to_estimate(outer.update(frame), frame).box
        boxes.append(boxes[-1] if box is None else box)
    overlaps = compute_iou(boxes, clip.boxes)[is_valid_box(clip.boxes)]
    return ClipResult(
        overlaps.mean(), (overlaps == 0).mean(), outer.seconds - (inner.seconds if module else 0)
    )


def print_stress_table(
    create: ComponentFactory, videos: list[Sequence], tracker: str, modules: list[str]
) -> None:
    """Print the AOR and FR of `tracker`, alone and under each of `modules`, on clips from `videos`."""
    results: dict[str, list[list[ClipResult]]] = {scenario: [] for scenario in SCENARIOS}
    for video in videos:
        for scenario, clip in zip(SCENARIOS, generate_stress_clips(video), strict=True):
            results[scenario].append(
                [track_clip(create, tracker, module, clip) for module in (None, *modules)]
            )
    results["all"] = list(chain(*results.values()))
    rows: list[Row] = [
        (scenario, *(_format_cell(item, clips) for item in zip(*clips, strict=True)))
        for scenario, clips in results.items()
    ]
    print(format_markdown_table(("AOR / FR (harmed clips)", tracker, *modules), rows))


def _format_cell(results: tuple[ClipResult, ...], clips: list[list[ClipResult]]) -> str:
    harmed = sum(
        item.aor < baseline.aor - HARM_THRESHOLD for item, (baseline, *_) in zip(results, clips, strict=True)
    )
    aor, fr = np.mean([(item.aor, item.fr) for item in results], axis=0)
    return f"{aor:.2f} / {fr:.2f}" + (f" ({harmed})" if harmed else "")


def print_speed_table(
    create: ComponentFactory, videos: list[Sequence], tracker: str, modules: list[str]
) -> None:
    """Print the cost of `modules`. The worst case has the first target on one frame only."""
    full_clips = [
        Clip(video.name, list(video.require_frames().read(range(len(video)))), video.boxes)
        for video in videos
    ]
    first, others = full_clips[0], chain(*(clip.frames for clip in full_clips[1:]))
    later_frames = [cv2.resize(frame, first.frames[0].shape[1::-1]) for frame in islice(others, TIMED_FRAMES)]
    absent_clip = Clip(
        "gone", [first.frames[0], *later_frames], np.tile(first.boxes[0], (len(later_frames) + 1, 1))
    )
    configurations: list[tuple[str, str | None]] = [(tracker, module) for module in modules]
    if "segment" in modules:
        configurations.append(("sam2", None))

    def measure_milliseconds(name: str, module: str | None, clips: list[Clip]) -> str:
        seconds = sum(track_clip(create, name, module, clip).seconds for clip in clips)
        return f"{1000 * seconds / sum(len(clip.frames) - 1 for clip in clips):.1f}"

    rows: list[Row] = [
        (
            item[1] or item[0],
            measure_milliseconds(*item, full_clips),
            measure_milliseconds(*item, [absent_clip]),
        )
        for item in configurations
    ]
    print(format_markdown_table(("CPU ms a frame", "Whole videos", "The target never returns"), rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("speed", "stress"), default="speed")
    parser.add_argument("--tracker", default="nanotrack")
    parser.add_argument("--modules", nargs="+", default=["rpn", "recover", "segment"])
    parser.add_argument("--data-root", type=Path, default=Path("../shared/data"))
    parser.add_argument("--weights-root", default="../shared/weights")
    parser.add_argument("--quick", action="store_true", help="the start of two videos, without segment")
    options = parser.parse_args()
    otb = OTB(root=options.data_root / "otb")
    videos = [otb.load(name) for name in SOURCES]
    if options.quick:
        videos = [video.select_frames(range(QUICK_FRAMES)) for video in videos[:2]]
        options.modules = [module for module in options.modules if module != "segment"]
    import_module("scipy.linalg")  # so that the limit also reaches the BLAS that it loads
    cv2.setNumThreads(1)
    set_thread_count(1)
    create = partial(sotlab.create, weights_root=options.weights_root)
    with threadpool_limits(1):
        for module in options.modules:  # loads and compiles
            track_clip(
                create,
                options.tracker,
                module,
                next(generate_stress_clips(videos[0].select_frames(range(QUICK_FRAMES)))),
            )
        (print_speed_table if options.part == "speed" else print_stress_table)(
            create, videos, options.tracker, options.modules
        )


if __name__ == "__main__":
    main()
