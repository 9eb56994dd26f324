"""NanoTrack through the command line, beside a plain OpenCV DNN loop over the same model and frames."""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any

import cv2
import numpy as np

from sotlab.boxes import Image, compute_iou
from sotlab.datasets.otb import OTB
from sotlab.datasets.sequence import Sequence
from sotlab.structures.steps import PortableNetwork, run_steps
from sotlab.trackers.siamese.tracker import SiameseStages
from sotlab.trackers.siamese.variants import NanoTrack

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
TARGETS = [
    *("Deer", "Skiing", "DragonBaby", "Crossing", "Dog", "Human8", "Man", "Couple", "MotorRolling", "Bolt2"),
    *("Jogging-1", "Jogging-2", "Walking2", "Car4"),
]


@dataclass(frozen=True)
class Measurement:
    seconds: float
    cpu_seconds: float
    aor: float


@dataclass
class FunctionNetwork(PortableNetwork):
    function: Any

    def run_on_cpu(self, inputs: tuple[Any, ...]) -> Any:
        return self.function(*inputs)


class OpenCVNanoTrack(NanoTrack):
    """The same crops and box arithmetic, with OpenCV DNN answering each request."""

    @classmethod
    @cache
    def load(cls, weights_root: str | Path) -> Any:
        # One backbone for each size of input, so that OpenCV never has to plan its buffers again.
        template_backbone, search_backbone, head = (
            cv2.dnn.readNet(f"{weights_root}/nanotrackv3_{part}.onnx")
            for part in ("backbone", "backbone", "head")
        )

        def embed(backbone: Any, patch: Image) -> Any:
            backbone.setInput(cv2.dnn.blobFromImage(patch))
            return backbone.forward()

        def search(patch: Image, template: Any) -> list[Any]:
            head.setInput(template, "input1")
            head.setInput(embed(search_backbone, patch), "input2")
            return [maps[0] for maps in head.forward(["output1", "output2"])]

        template = FunctionNetwork(lambda patch: [embed(template_backbone, patch)])
        return SiameseStages(None, template, FunctionNetwork(search))


def read_clocks() -> Any:
    """Return the wall time, and the CPU time of this process and its children."""
    return np.array([perf_counter(), sum(os.times()[:4])])


def measure_opencv_loop(sequences: list[Sequence], weights: Path, threads: int) -> Measurement:
    """Measure NanoTrack on `sequences` in an OpenCV DNN loop with `threads` threads."""
    cv2.setNumThreads(threads)
    OpenCVNanoTrack.load(weights)
    start_time, scores = read_clocks(), []
    for sequence in sequences:
        images = sequence.require_frames().read(range(len(sequence)))
        tracker = OpenCVNanoTrack(weights_root=weights)
        run_steps(tracker.init_steps(next(images), sequence.boxes[0]))
        boxes = [
            sequence.boxes[0],
            *(run_steps(tracker.update_steps(image)).box for image in images),
        ]
        scores.append(compute_iou(boxes, sequence.boxes)[sequence.annotated].mean())
    seconds, cpu_seconds = read_clocks() - start_time
    return Measurement(seconds, cpu_seconds, float(np.mean(scores)))


def measure_command_line(reference_root: Path, names: list[str], *overrides: str) -> Measurement:
    """Measure the whole command on the sequences `names` with `overrides`, on an empty store."""
    with tempfile.TemporaryDirectory() as directory:
        command = [
            sys.executable,
            f"{REPOSITORY_ROOT}/run.py",
            "dataset=otb",
            "tracker=nanotrack",
            "workers=2",
        ]
        command += [
            f"data_root={reference_root}/data",
            f"weights_root={reference_root}/weights",
            f"sequences=[{','.join(names)}]",
        ]
        start_time = read_clocks()
        subprocess.run(
            [*command, "published=false", "report=false", "hydra.run.dir=job", *overrides],
            cwd=directory,
            check=True,
            capture_output=True,
        )
        seconds, cpu_seconds = read_clocks() - start_time
        (row,) = csv.DictReader(Path(directory, "job/summary.csv").read_text().splitlines())
    return Measurement(seconds, cpu_seconds, float(row["aor"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shared", type=Path, default=REPOSITORY_ROOT.parent / "shared", help="holds data/ and weights/"
    )
    parser.add_argument("--quick", action="store_true", help="two short sequences")
    options = parser.parse_args()
    reference_root, names = options.shared.resolve(), TARGETS[: 2 if options.quick else None]
    sequences = [OTB(root=reference_root / "data/otb").load(name) for name in names]
    frames = sum(map(len, sequences))
    # Twice, since the first run ever also exports the network.
    *_, start_up = (measure_command_line(reference_root, TARGETS[:2], "dataset.every=50") for _ in range(2))
    peer = measure_opencv_loop(sequences, reference_root / "weights", threads=1)
    rows = {
        "OpenCV DNN loop, one thread": peer,
        "OpenCV DNN loop, two threads": measure_opencv_loop(sequences, reference_root / "weights", threads=2),
        "sotlab, two workers, the whole command": (
            full_command := measure_command_line(reference_root, names)
        ),
    }
    if not options.quick:  # too few frames to tell from the start-up's own spread
        elapsed = (full_command.seconds - start_up.seconds, full_command.cpu_seconds - start_up.cpu_seconds)
        rows["The same, less its start-up"] = Measurement(*elapsed, full_command.aor)
    print(f"NanoTrack v3 on {len(names)} OTB targets, {frames} frames, decoding included\n")
    print("| Run | Seconds | FPS | Against one thread | CPU ms a frame | AOR |\n|" + "---|" * 6)
    for name, row in rows.items():
        speed = f"{row.seconds:.1f} | {frames / row.seconds:.0f} | {peer.seconds / row.seconds:.2f}x"
        print(f"| {name} | {speed} | {1000 * row.cpu_seconds / frames:.1f} | {row.aor:.3f} |")
    print(f"\nStart-up, as the whole command on four frames: {start_up.seconds:.1f} s")


if __name__ == "__main__":
    main()
