"""What all cases share: the device, the frames, the models, the time limit and the output."""

import csv
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path
from threading import Lock
from time import monotonic
from typing import Any

from benchmarks.gpu.processes import Measurement, TrackingLimit, build_call_command, run_process
from benchmarks.gpu.sequences import FrameLoop
from benchmarks.gpu.table import Table
from benchmarks.gpu.weights import get_siamese_class
from benchmarks.timing import REPOSITORY_ROOT
from sotlab.inference.weights import fetch_model_files
from sotlab.store.run_file import read_run
from sotlab.structures.runs import Run
from sotlab.utils.errors import InputError

FULL_PRECISION, MIXED_PRECISION = "32-true", "bf16-mixed"
HUB_MODELS = {"sam2": "facebook/sam2.1-hiera-tiny", "detr": "facebook/detr-resnet-50"}
# A job is sized for this fraction of its lower ceiling, and stopped after this multiple of its planned time.
PLANNED_CEILING_FRACTION, OVERRUN_FACTOR, WARMUP_FRACTION = 0.6, 2.0, 0.02
NOTE_PATTERN = re.compile(r"frames in [\d.,]+ s|[Bb]atch|[Ss]har(e|ing)|graph")
MAX_NOTE_LENGTH = 300


@dataclass(frozen=True)
class Job:
    """A run of sotlab's command line, with its store in `directory`."""

    measurement: Measurement
    directory: Path

    def read_runs(self) -> dict[str, Run]:
        """Return the stored runs by sequence name: with a drift module, those of TRACKER+MODULE."""
        directories = sorted(self.directory.glob("store/[!.]*/"), key=lambda path: "+" in path.name)
        runs = map(read_run, directories[-1].glob("*.txt") if directories else ())
        return {run.provenance["sequence"]: run for run in runs}


@dataclass
class Context:
    """`model_sources` has the user's directory for `weights`, `sam2` and `detr`. `deadline` is the case's."""

    directory: Path
    log_directory: Path
    device: str
    frames: FrameLoop
    model_sources: dict[str, Path | None]
    overrides: list[str]
    deadline: float
    table: Table = field(default_factory=Table)
    decoding_rate: float = inf
    _models: dict[str, Path] = field(default_factory=dict)
    _locks: dict[str, Lock] = field(default_factory=dict)

    @property
    def has_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def precisions(self) -> tuple[str, ...]:
        return (FULL_PRECISION, MIXED_PRECISION) if self.has_gpu else (FULL_PRECISION,)

    @property
    def remaining_seconds(self) -> float:
        return self.deadline - monotonic()

    @property
    def weights_root(self) -> Path:
        return self.directory / "weights"

    def run_command(
        self,
        label: str,
        command: Sequence[object],
        directory: Path | None = None,
        limit: TrackingLimit | None = None,
        **variables: str,
    ) -> Measurement:
        """Run `command` in `directory` with the environment `variables`, and log it under `label`."""
        return run_process(
            command,
            directory=directory or self.directory,
            environment=variables,
            log_path=self.log_directory / (re.sub(r"\W+", "-", label) + ".log"),
            deadline=self.deadline,
            limit=limit,
        )

    def call_function(self, label: str, function_name: str, **arguments: Any) -> Measurement:
        """Call `function_name` (`module:function`, in this package) with `arguments` in a new process."""
        command = build_call_command(f"{__package__}.{function_name}", **arguments)
        paths = filter(None, [str(REPOSITORY_ROOT), os.environ.get("PYTHONPATH")])
        return self.run_command(label, command, PYTHONPATH=os.pathsep.join(paths))

    def run_job(
        self, label: str, dataset: Path, overrides: list[str], limit: TrackingLimit | None = None
    ) -> Job:
        """Run sotlab's command line on `dataset` with `overrides` and an empty store."""
        directory = Path(tempfile.mkdtemp(prefix="job-", dir=self.directory))
        command = [sys.executable, REPOSITORY_ROOT / "run.py", "dataset=got10k", f"dataset.root={dataset}"]
        command += [f"weights_root={self.weights_root}", "store=store", "hydra.run.dir=job", "report=false"]
        return Job(self.run_command(label, [*command, *overrides], directory, limit), directory)

    def get_trainer_overrides(self, precision: str) -> list[str]:
        """Return the overrides that select the measured device at `precision`."""
        return [
            f"trainer={'gpu' if self.has_gpu else 'cpu'}",
            f"trainer.precision={precision}",
            *self.overrides,
        ]

    def plan_frame_count(self, network_rate: float, seconds: float) -> float:
        """Return the frame count for a job with the ceiling `network_rate` that should last `seconds`."""
        return PLANNED_CEILING_FRACTION * min(network_rate, self.decoding_rate) * seconds

    def measure_job(self, label: str, sequences: list[range], overrides: list[str], seconds: float) -> Job:
        """Run and print a job on `sequences` with `overrides`, which is planned to track for `seconds`."""
        dataset, frame_count = self.frames.write_dataset(sequences), sum(map(len, sequences))
        limit = TrackingLimit(OVERRUN_FACTOR * seconds, WARMUP_FRACTION * frame_count)
        job = self.run_job(label, dataset, overrides, limit if self.has_gpu else None)
        measurement = job.measurement
        if not measurement.progress:  # it was too short for a progress bar
            measurement = replace(measurement, progress=[(measurement.seconds, frame_count)])
        notes = [
            line[:MAX_NOTE_LENGTH] for line in dict.fromkeys(measurement.lines) if NOTE_PATTERN.search(line)
        ]
        if measurement.was_stopped:
            notes.insert(0, f"Stopped at its time limit, of {frame_count:,} frames.")
        elif measurement.frame_count < frame_count:  # the bar closes without a last update
            last_time, last_count = measurement.progress[-1]
            end_time = min(
                last_time + (frame_count - last_count) / measurement.steady_rate, measurement.seconds
            )
            measurement = replace(measurement, progress=[*measurement.progress, (end_time, frame_count)])
        summary = f"{len(sequences)} sequences"
        for path in job.directory.glob("job/summary.csv"):
            summary += f", AO {float(next(csv.DictReader(path.read_text().splitlines()))['ao']):.2f}"
        self.table.print_measurement(label, measurement, "\n    ".join([summary, *notes[:4]]))
        return replace(job, measurement=measurement)

    def prepare_model(self, name: str) -> Path:
        """Return the directory of the model `name`, with random weights if real ones are absent."""
        with self._locks.setdefault(name, Lock()):
            if name not in self._models:
                directory = self._find_model(name)
                if directory is None:
                    print(f"{name} has random weights.", flush=True)
                    directory = self.directory / name if name in HUB_MODELS else self.weights_root
                    self.call_function(
                        f"weights {name}", "weights:write_random_model", name=name, directory=directory
                    )
                self._models[name] = directory
            return self._models[name]

    def _find_model(self, name: str) -> Path | None:
        if name in HUB_MODELS:
            with suppress(InputError):
                return self.model_sources[name] or fetch_model_files(HUB_MODELS[name], "")[0].parent
            return None
        file_name, root = get_siamese_class(name).weight_file.name, self.model_sources["weights"]
        if root is None or not (root / file_name).is_file():
            return None
        (link := self.weights_root / file_name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(root / file_name)
        return self.weights_root
