"""The speed of an OSTrack-family checkout: under its own test script, under sotlab, and its network alone."""

import json
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

import numpy as np

from benchmarks.gpu.context import FULL_PRECISION, MIXED_PRECISION, Context, Job
from benchmarks.gpu.processes import BenchmarkError, Measurement, TrackingLimit
from benchmarks.gpu.sequences import plan_sequences
from sotlab.boxes import FloatArray
from sotlab.utils.processes import get_cpu_count

STANDIN_ROOT, INJECTED_ROOT = (Path(__file__).with_name(name) for name in ("standin", "injected"))
COPIED_DIRECTORIES, LOCAL_PATH = ("lib", "tracking", "experiments"), "lib/test/evaluation/local.py"
DEFAULT_PARAMETERS = {
    "ostrack": "vitb_256_mae_ce_32x4_ep300",
    "sutrack": "sutrack_b224",
    "mcitrack": "mcitrack_b224",
    "odtrack": "baseline",
}
THREAD_COUNTS, MIN_THREAD_GAIN = (2, 4, 8, 16), 1.03
MEAN_LENGTHS = {"cuda": 120, "cpu": 20}  # the former is about that of GOT-10k's test split
BATCH_SIZES = {"cuda": [1, 16, 64], "cpu": [1, 8]}
WARMUP_FRAME_COUNTS = {"cuda": 20, "cpu": 5}  # for each process of the script
CPU_OVERRIDES = ["trainer.batching=shared", "workers=4"]  # on a GPU, sotlab chooses both
LONG_SEQUENCE_LENGTH = 800
TARGETS = {FULL_PRECISION: "2x", MIXED_PRECISION: "5x"}
# Random weights amplify rounding errors, so only the first frames are required to agree.
COMPARED_FRAME_COUNT, MAX_BOX_ERROR, MIN_AGREEMENT = 10, 1, 0.8


@dataclass(frozen=True)
class Checkout:
    """`name` and `parameters` are the two arguments of the test script under `root`."""

    root: Path
    name: str
    parameters: str
    python: str | None = None


def parse_checkout(text: str) -> Checkout:
    """Parse `DIRECTORY[,NAME[,PARAMETERS[,PYTHON]]]`. Raise `ValueError` unless it names a checkout."""
    directory, name, parameters, python = (text.split(",") + [""] * 3)[:4]
    root = Path(directory).expanduser().resolve()
    name = name or root.name.lower()
    parameters = parameters or DEFAULT_PARAMETERS.get(name, "")
    for path in ("tracking/test.py", f"lib/test/tracker/{name}.py"):
        if not (root / path).is_file():
            raise ValueError(f"{root / path} is missing; expected DIRECTORY,NAME,PARAMETERS")
    if not parameters:
        raise ValueError(f"{name} has no default parameter file; expected DIRECTORY,NAME,PARAMETERS")
    return Checkout(root, name, parameters, str(Path(python).expanduser().absolute()) if python else None)


def get_standin(device: str) -> Checkout:
    """Return the stand-in checkout: a ViT-B on a GPU, and on the CPU a small network with a fixed latency."""
    return Checkout(STANDIN_ROOT, "standin", "base" if device == "cuda" else "latency")


def measure_checkout(context: Context, original: Checkout, seconds: float) -> None:
    """Print the ceiling of `original`, its script and sotlab's jobs, which track for about `seconds` each."""
    checkout, table = _copy_checkout(original, context.directory), context.table
    network_rates = _measure_network(context, checkout, _find_output_directory(original.root), seconds / 20)
    mean_length = MEAN_LENGTHS[context.device]
    script, script_rate = None, inf
    expected_boxes: dict[str, FloatArray] = {}
    with table.catch_errors(f"{checkout.name}, its script"):
        script_rate, thread_count = _find_best_threads(context, checkout, seconds / 4)
        sequence_count = max(2 * thread_count, round(script_rate * seconds / 2 / mean_length))
        script, expected_boxes = _measure_script(
            context, checkout, thread_count, plan_sequences(sequence_count, mean_length)
        )
    overrides = ["tracker=pytracking", f"tracker.pytracking.repo={checkout.root}"]
    overrides += [
        f"tracker.pytracking.name={checkout.name}",
        f"tracker.pytracking.parameters={checkout.parameters}",
    ]
    overrides += [f"python={checkout.python}"] if checkout.python else []
    overrides += [] if context.has_gpu else CPU_OVERRIDES
    for precision, network_rate in network_rates.items():
        label = f"{checkout.name} {precision}"
        with table.catch_errors(label):
            count = max(
                len(expected_boxes), round(context.plan_frame_count(network_rate, seconds) / mean_length), 2
            )
            trainer = context.get_trainer_overrides(precision)
            job = context.measure_job(
                f"{label}, sotlab", plan_sequences(count, mean_length), [*overrides, *trainer], seconds
            )
            ceilings = {"decoding": context.decoding_rate, "network": network_rate}
            table.add_ceiling_ratio(label, job.measurement, ceilings, "")
            if script is not None:
                peer_label = f"its script, --threads {thread_count}"
                table.add_peer_ratio(
                    label, job.measurement, peer_label, script, script_rate, TARGETS[precision]
                )
                summary = compare_boxes(job, expected_boxes, is_required=precision == FULL_PRECISION)
                print(f"    {summary}", flush=True)


def compare_boxes(job: Job, expected: dict[str, FloatArray], *, is_required: bool) -> str:
    """Describe how the boxes of `job` agree with the `expected` ones, which the script truncated to integers.

    Raises:
        BenchmarkError: `is_required`, and the first frames do not agree.
    """
    runs = {name: run for name, run in job.read_runs().items() if name in expected}
    if not runs and job.measurement.was_stopped:
        return "No sequence has finished, so no boxes are compared."
    matches = [
        (abs(np.trunc(run.boxes) - expected[name]) <= MAX_BOX_ERROR).all(axis=1)[1:]
        for name, run in runs.items()
    ]
    agreement = np.concatenate([match[:COMPARED_FRAME_COUNT] for match in matches]).mean()
    summary = (
        f"Boxes within {MAX_BOX_ERROR} px of the script's on {len(runs)} sequences: {agreement:.0%} of the "
        f"first {COMPARED_FRAME_COUNT} frames, {np.concatenate(matches).mean():.0%} of all."
    )
    if is_required and agreement < MIN_AGREEMENT:
        raise BenchmarkError(summary)
    return summary


def _copy_checkout(checkout: Checkout, directory: Path) -> Checkout:
    """Copy the code of `checkout` into `directory` with another `local.py`, and link its other entries."""
    root = Path(tempfile.mkdtemp(prefix=f"{checkout.name}-", dir=directory))
    for path in checkout.root.iterdir():
        if path.name in COPIED_DIRECTORIES:
            shutil.copytree(path, root / path.name, ignore=shutil.ignore_patterns("__pycache__"))
        elif path.name not in ("benchmark", ".git"):
            (root / path.name).symlink_to(path)
    shutil.copy(INJECTED_ROOT / "local.py", root / LOCAL_PATH)
    return replace(checkout, root=root)


def _find_output_directory(root: Path) -> Path:
    """Return the `save_dir` of the checkout at `root`, under which its checkpoints are."""
    source = (root / LOCAL_PATH).read_text() if (root / LOCAL_PATH).is_file() else ""
    match = re.search(r"save_dir\s*=\s*['\"](.+?)['\"]", source)
    return root / (match[1] if match else "output")


def _run_python(
    context: Context,
    checkout: Checkout,
    label: str,
    arguments: list[object],
    limit: TrackingLimit | None = None,
) -> Measurement:
    command = [checkout.python or sys.executable, *arguments]
    return context.run_command(label, command, checkout.root, limit, BENCHMARK_DEVICE=context.device)


def _measure_network(
    context: Context, checkout: Checkout, original_output: Path, seconds: float
) -> dict[str, float]:
    """Print and return the network's rate for each precision. This also provides the checkpoint."""
    arguments = {
        "name": checkout.name,
        "parameters": checkout.parameters,
        "original_output": str(original_output),
        "frame": str(context.frames.paths[0]),
        "box": context.frames.boxes[0].tolist(),
        "device": context.device,
        "precisions": context.precisions,
        "batch_sizes": BATCH_SIZES[context.device],
        "seconds": seconds,
    }
    command: list[object] = [INJECTED_ROOT / "probe.py", json.dumps(arguments)]
    result = _run_python(context, checkout, f"{checkout.name} network", command).parse_result()
    for precision, (rate, batch_size) in result["rates"].items():
        note = f"batch size {batch_size}; {checkout.parameters}{' with random weights' * result['is_random']}"
        context.table.print_rate(f"{checkout.name} {precision}, network alone", rate, note)
    return {precision: rate for precision, (rate, _) in result["rates"].items()}


def _run_script(
    context: Context,
    checkout: Checkout,
    label: str,
    thread_count: int,
    dataset: Path,
    limit: TrackingLimit | None = None,
) -> Measurement:
    output = checkout.root / "benchmark"
    shutil.rmtree(output / "results", ignore_errors=True)  # the script skips sequences that have results
    (output / "got10k").unlink(missing_ok=True)
    (output / "got10k").symlink_to(dataset)
    arguments: list[object] = [
        "tracking/test.py",
        checkout.name,
        checkout.parameters,
        "--dataset_name",
        "got10k_val",
    ]
    arguments += ["--threads", thread_count, "--num_gpus", 1]
    script = _run_python(context, checkout, label, arguments, limit)
    if not script.progress:
        raise script.create_error("it read no frame")
    return script


def _find_best_threads(context: Context, checkout: Checkout, seconds: float) -> tuple[float, int]:
    """Return the script's best steady rate and its `--threads`, on sequences that outlast `seconds`."""
    counts = [count for count in THREAD_COUNTS if count <= max(get_cpu_count(), THREAD_COUNTS[0])]
    dataset = context.frames.write_dataset([range(LONG_SEQUENCE_LENGTH)] * counts[-1])
    best = (0.0, 0)
    for count in counts:
        label = f"{checkout.name}, its script, --threads {count}"
        limit = TrackingLimit(seconds, count * WARMUP_FRAME_COUNTS[context.device])
        rate = _run_script(context, checkout, label, count, dataset, limit).steady_rate
        context.table.print_rate(label, rate, "on long sequences")
        has_gained, best = rate >= MIN_THREAD_GAIN * best[0], max(best, (rate, count))
        if not has_gained:
            break
    return best


def _measure_script(
    context: Context, checkout: Checkout, thread_count: int, sequences: list[range]
) -> tuple[Measurement, dict[str, FloatArray]]:
    """Print a whole run of the script on `sequences`, and return it with its boxes by sequence name."""
    label = f"{checkout.name}, its script, whole job"
    script = _run_script(context, checkout, label, thread_count, context.frames.write_dataset(sequences))
    paths = (checkout.root / "benchmark/results").rglob("GOT-10k_Val_??????.txt")
    boxes = {path.stem: np.loadtxt(path, ndmin=2) for path in paths}
    if len(boxes) < len(sequences):  # it prints a sequence's exception, and continues
        raise script.create_error(f"expected results of {len(sequences)} sequences, got {len(boxes)}")
    context.table.print_measurement(label, script, f"{len(sequences)} sequences, --threads {thread_count}")
    return script, boxes
