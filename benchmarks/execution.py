"""The overhead of remote trackers, of model loading and of cache validation."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import sotlab
from benchmarks import inputs
from benchmarks.timing import REFERENCE_ROOT, Row, measure_command, measure_min_seconds

HEADER = ("Work", "Time")
ROUND_TRIP_COUNT = 200
STATIC_PYSOT_SOURCE = """
class ModelBuilder:
    def cuda(self): return self
    def eval(self): return self
    def merge_from_file(self, path): pass
    def init(self, image, box): self.box = box
    def track(self, image): return {"bbox": self.box}

cfg, load_pretrain, build_tracker = ModelBuilder(), lambda model, path: model, lambda model: model
"""
TRAX_SERVER_SOURCE = """
import trax, trax.server
server = trax.server.Server(["rectangle"], ["memory"])
while (request := server.wait()).type != "quit":
    request.image["color"].array()
    server.status([(trax.Rectangle.create(1, 1, 9, 9), {})])
"""
SLOW_PLUGIN_SOURCE = """
import time, sotlab

@sotlab.load_once
def model():
    time.sleep(3)

@sotlab.register("tracker", "slow")
class Slow:
    def __init__(self): model()
    def init(self, image, box): self.box = box
    def update(self, image): return self.box
"""


def measure_rows(directory: Path) -> list[Row]:
    """Return the rows of this table, with temporary files in `directory`."""
    return [*_measure_ipc(directory), *_measure_model_loading(directory), *_measure_cache_hits(directory)]


def _measure_ipc(directory: Path) -> Iterator[Row]:
    """Measure the round trip of a frame and a box, with trackers that do no work."""
    for module in ("core/config", "models/model_builder", "utils/model_load", "tracker/tracker_builder"):
        (path := directory / f"repo/pysot/{module}.py").parent.mkdir(parents=True)
        path.write_text(STATIC_PYSOT_SOURCE)
    (server := directory / "server.py").write_text(TRAX_SERVER_SOURCE)
    remote_tracker = sotlab.create("tracker", "pysot", repo=directory / "repo", config=path, checkpoint=path)
    trax = sotlab.create("tracker", "trax", command=[sys.executable, str(server)])
    image = np.random.default_rng(0).integers(0, 256, (720, 1280, 3), dtype=np.uint8)

    def measure_latency(tracker: Any, frame_count: int) -> str:
        tracker.init(image, [1, 1, 9, 9])
        (seconds,) = measure_min_seconds(lambda: [tracker.update(image) for _ in range(frame_count)])
        return f"{1000 * seconds / frame_count:.2f} ms"

    yield (
        "A 720p frame to a tracker in another interpreter, and its box back",
        measure_latency(remote_tracker, ROUND_TRIP_COUNT),
    )
    yield "The same by TraX, the VOT toolkit's protocol, with the frame in memory", measure_latency(trax, 3)


def _measure_model_loading(directory: Path) -> Iterator[Row]:
    (directory / "plugins").mkdir()
    (directory / "plugins/slow.py").write_text(SLOW_PLUGIN_SOURCE)
    videos = inputs.write_videos(directory / "videos", count=2, length=10)
    job = [*videos, "tracker=slow", "protocol=sre", "workers=1", "report=false"]
    yield _measure_row(
        "24 runs of a plugin whose model takes 3 s to load, on one worker, with one more load for the check",
        directory,
        job,
    )
    yield _measure_row("The same from the store, with one load for the replay", directory, job)
    yield _measure_row("The same with `rerun=none`", directory, [*job, "rerun=none"])


def _measure_cache_hits(directory: Path) -> Iterator[Row]:
    otb = [
        "dataset=otb",
        f"data_root={REFERENCE_ROOT / 'data'}",
        f"weights_root={REFERENCE_ROOT / 'weights'}",
    ]
    for choices in (["tracker=gsdt"], ["tracker=nanotrack"], ["tracker=nanotrack", "drift=recover"]):
        job = [*otb, *choices, "published=false"]
        measure_command(directory, *job)
        yield _measure_row(
            f"`{' '.join(choices)}` on 14 OTB targets from the store, with the report", directory, job, 3
        )


def _measure_row(description: str, directory: Path, overrides: list[str], repeats: int = 1) -> Row:
    return description, f"{min(measure_command(directory, *overrides).seconds for _ in range(repeats)):.1f} s"
