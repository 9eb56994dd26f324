"""The tables of docs/gsdt.md: `speed`, `accuracy`, `ablations`, `departures`, `steadiness`."""

import argparse
import itertools
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from time import process_time
from typing import Any

import cv2
import numpy as np
from omegaconf import OmegaConf
from threadpoolctl import threadpool_limits

import sotlab
from benchmarks.stress import generate_long_sequence
from benchmarks.timing import (
    REFERENCE_ROOT,
    REPOSITORY_ROOT,
    Row,
    format_markdown_table,
    measure_min_seconds,
    measure_process,
)
from sotlab.boxes import Box, Image, get_centres

DATA = REFERENCE_ROOT / "data"
PAPER_VIDEOS = ("david", "Car4", "Deer")
TIMED_VIDEOS = ("Car4", "Couple", "Deer", "DragonBaby", "Jogging-1", "Walking2")
LONG_VIDEOS, LONG_RUN = ("Man", "Car4", "Dog", "Couple", "Crossing", "Walking2", "Deer", "Bolt2"), 1345
ACCURACY_HEADER = ("Tracker", "Seeds", "OTB AOR", "OTB FR", *PAPER_VIDEOS, "Largest FR of the three")
MEMORY_SCRIPT = """
import itertools, sys, sotlab
video = sotlab.create("dataset", "folder", root=sys.argv[1]).load("david")
order = itertools.cycle([*range(len(video)), *range(len(video) - 1, -1, -1)])
frames = video.frames.read(itertools.islice(order, int(sys.argv[2])))
tracker = sotlab.create("tracker", "gsdt")
tracker.init(next(frames), video.boxes[0])
for frame in frames:
    tracker.update(frame)
"""


def list_otb_sequences_with_frames() -> list[str]:
    """Return the OTB sequences whose frames are in the reference data."""
    otb = sotlab.create("dataset", "otb", data_root=DATA)
    return [name for name in otb.names() if otb.load(name).frames is not None]


def track_frames(name: str, parameters: dict[str, Any], frames: list[Image], box: Box) -> None:
    """Run the tracker `name` with `parameters` on `frames`, from `box`."""
    tracker = sotlab.create("tracker", name, **parameters)
    tracker.init(frames[0], box)
    for frame in frames[1:]:
        tracker.update(frame)


def measure_speed(quick: bool) -> Iterator[str]:
    """Yield the tables of CPU time on decoded frames, in interleaved rounds, and of peak memory."""
    configurations: dict[str, tuple[str, dict[str, Any]]] = {
        "`csrt`": ("csrt", {}),
        "`gsdt`": ("gsdt", {}),
        "`gsdt_r`": ("gsdt_r", {}),
        "`gsdt`, `beta=0`": ("gsdt", {"beta": 0}),
    }
    otb, length = sotlab.create("dataset", "otb", data_root=DATA), 5 if quick else 70
    seconds = np.zeros(len(configurations))
    for name in TIMED_VIDEOS:
        video = otb.load(name)
        frames = list(video.frames.read(range(length)))
        calls = [
            partial(track_frames, *configuration, frames, video.boxes[0])
            for configuration in configurations.values()
        ]
        seconds += measure_min_seconds(*calls, repeats=2, clock=process_time)
    rates = length * len(TIMED_VIDEOS) / seconds
    rows: list[Row] = [
        (label, f"{rate:.0f}", f"{rate / rates[0]:.2f}")
        for label, rate in zip(configurations, rates, strict=True)
    ]
    yield format_markdown_table(("Tracker", "FPS", "Relative to CSRT"), rows)

    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for count in (5, 20) if quick else (100, 2000):
            cost = measure_process(Path(directory), "-c", MEMORY_SCRIPT, DATA / "videos", count)
            rows.append((f"{count:,}", f"{cost.megabytes:.0f}"))
    yield format_markdown_table(("Frames", "Peak memory of the process, MB"), rows)


def evaluate_sequences(tracker: Any, dataset: Any, names: list[str], seed: int) -> dict[str, dict[str, Any]]:
    """Return the one-pass measures of `tracker` on each of the sequences `names`."""
    evaluation = sotlab.evaluate(
        dataset,
        {"tracker": tracker},
        sequences=names,
        protocol="ope",
        measures=["aor", "fr", "cle"],
        published=False,
        store=REPOSITORY_ROOT / "outputs/store",
        seed=seed,
    )
    if evaluation.problems:
        raise RuntimeError("\n".join(evaluation.problems))
    return {record["sequence"]: record for record in evaluation.per_sequence()}


def measure_accuracy_row(label: str, tracker: Any, quick: bool, seeds: int = 1, every: int = 1) -> Row:
    """Return the row `label` for `tracker`, over `seeds` seeds and on every `every`-th frame."""
    names, every = (["Car4", "Deer"], 20) if quick else (list_otb_sequences_with_frames(), every)
    otb = sotlab.create("dataset", "otb", data_root=DATA, every=every)
    videos = sotlab.create("dataset", "folder", root=DATA / "videos", every=every)
    runs = [
        evaluate_sequences(tracker, otb, names, seed) | evaluate_sequences(tracker, videos, ["david"], seed)
        for seed in range(seeds)
    ]
    overlaps = [np.mean([run[name]["aor"] for name in names]) for run in runs]
    range_text = f" ({min(overlaps):.3f} to {max(overlaps):.3f})" if seeds > 1 else ""
    return (
        label,
        str(seeds),
        f"{np.mean(overlaps):.3f}{range_text}",
        f"{np.mean([run[name]['fr'] for run in runs for name in names]):.3f}",
        *(f"{np.mean([run[name]['cle'] for run in runs]):.1f}" for name in PAPER_VIDEOS),
        f"{max(run[name]['fr'] for run in runs for name in PAPER_VIDEOS):.3f}",
    )


def read_variants(experiment: str, quick: bool) -> dict[str, Any]:
    """Return the trackers of `experiment`, or with `quick` only the last."""
    config: Any = OmegaConf.to_container(
        OmegaConf.load(REPOSITORY_ROOT / f"conf/experiment/{experiment}.yaml")
    )
    trackers = {"gsdt": "gsdt", **config["tracker"]}
    return dict([trackers.popitem()]) if quick else trackers


def measure_accuracy(quick: bool) -> Iterator[str]:
    """Yield the accuracy tables on OTB and VOT; `quick` uses a few frames."""
    seeds = {"gsdt_r": 1} if quick else {"gsdt": 5, "gsdt_r": 1, "csrt": 1}
    yield format_markdown_table(
        ACCURACY_HEADER, [measure_accuracy_row(f"`{name}`", name, quick, seeds[name]) for name in seeds]
    )

    vot = sotlab.create("dataset", "vot", data_root=DATA, every=20 if quick else 1)
    rows: list[Row] = []
    for name, count in seeds.items():
        runs = [evaluate_sequences(name, vot, ["bag", "book"], seed) for seed in range(count)]
        rows.append(
            (f"`{name}`", *(f"{np.mean([run[video]['aor'] for run in runs]):.3f}" for video in runs[0]))
        )
    yield format_markdown_table(("Tracker", "bag AOR", "book AOR"), rows)


def measure_ablations(quick: bool) -> Iterator[str]:
    """Yield the tables of the paper's ablations; `quick` uses a few frames."""
    trackers = read_variants("gsdt_ablations", quick)
    yield format_markdown_table(
        ACCURACY_HEADER, [measure_accuracy_row(f"`{name}`", spec, quick) for name, spec in trackers.items()]
    )
    compared_trackers = itertools.islice(trackers.items(), 2)
    rows = [
        measure_accuracy_row(f"`{name}`, every 2nd frame", spec, quick, 1 if quick else 3, 2)
        for name, spec in compared_trackers
    ]
    yield format_markdown_table(ACCURACY_HEADER, rows)


def measure_departures(quick: bool) -> Iterator[str]:
    """Yield the table of the departures from the paper; `quick` uses a few frames."""
    trackers = read_variants("gsdt_departures", quick)
    rows = [measure_accuracy_row(f"`{name}`", spec, quick, every=2) for name, spec in trackers.items()]
    rows.append(measure_accuracy_row("`gsdt_as_printed`, every frame", trackers["gsdt_as_printed"], quick))
    yield format_markdown_table(ACCURACY_HEADER, rows)


def measure_steadiness(quick: bool) -> Iterator[str]:
    """Yield the table of centre errors over long runs, in which the appearance changes slowly."""
    otb = sotlab.create("dataset", "otb", data_root=DATA)

    def measure_centre_error(name: str) -> str:
        frames = generate_long_sequence(otb.load(name), 5 if quick else LONG_RUN)
        tracker = sotlab.create("tracker", "gsdt")
        tracker.init(*next(frames))
        errors = [get_centres(tracker.update(frame).box) - get_centres(box) for frame, box in frames]
        return f"{np.linalg.norm(errors, axis=1).mean():.1f}"

    yield format_markdown_table(
        ("Video", "Centre error, px"), [(name, measure_centre_error(name)) for name in LONG_VIDEOS]
    )


def main() -> None:
    parts = {
        part.__name__.removeprefix("measure_"): part
        for part in (
            measure_speed,
            measure_accuracy,
            measure_ablations,
            measure_departures,
            measure_steadiness,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, default="speed")
    parser.add_argument("--quick", action="store_true", help="a few frames only, to check that it runs")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    # Before the limit is set, so that it also reaches the BLAS that SciPy loads.
    import_module("scipy.linalg")
    with threadpool_limits(1):
        for table in parts[arguments.part](arguments.quick):
            print(table, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
