"""Checks the deep trackers against the CPU, and measures whole jobs beside their peers and two ceilings."""

import argparse
import os
import signal
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from benchmarks.gpu import built_in, checkouts, checks
from benchmarks.gpu.context import Context
from benchmarks.gpu.processes import Measurement, interrupted
from benchmarks.gpu.sequences import FrameLoop
from sotlab.inference.devices import get_processor_name, list_nvidia_gpus
from sotlab.utils.processes import get_cpu_count

CASE_NAMES = ("checks", "checkout", "nanotrack", "sam2", "sam2_full")
CPU_CASE_NAMES, CPU_CHECK_NAMES = ("checks", "checkout", "nanotrack"), ("nanotrack",)
DEFAULT_SECONDS, CLEANUP_SECONDS = 480, 10
CASE_OVERRUN_FACTOR = 1.5  # a case may exceed its share by this factor, at the expense of later cases
MAX_TRACKING_SECONDS = {"cuda": 60, "cpu": 1}


class Case(NamedTuple):
    """`run` takes the seconds for which one job should track: `tracking_fraction` of the case's share."""

    name: str
    weight: float
    tracking_fraction: float
    run: Callable[[float], None]


def main(arguments: list[str]) -> int:
    """Run the benchmark with the command-line `arguments`, and return the exit status."""
    start_time, options = monotonic(), _parse_arguments(arguments)
    deadline = start_time + options.seconds - CLEANUP_SECONDS
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _handle_signal)
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")  # nothing is downloaded
    if options.device == "cpu":  # spinning threads would slow a peer whose processes share the cores
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    processor = f"{get_cpu_count()} cores of {get_processor_name()}"
    print(f"{list_nvidia_gpus()[0] if options.device == 'cuda' else 'No GPU'}, {processor}", flush=True)
    with tempfile.TemporaryDirectory(prefix="sotlab-benchmark-", ignore_cleanup_errors=True) as name:
        directory = Path(name).resolve()
        (log_directory := options.logs or directory / "logs").mkdir(parents=True, exist_ok=True)
        sources = {"weights": options.weights_root, "sam2": options.sam2, "detr": options.detr}
        frames = FrameLoop(directory / "frames")
        context = Context(
            directory, log_directory, options.device, frames, sources, options.override, deadline
        )
        cases = _list_cases(context, options)
        for index, case in enumerate(cases):
            share = (deadline - monotonic()) * case.weight / sum(other.weight for other in cases[index:])
            context.deadline = min(monotonic() + CASE_OVERRUN_FACTOR * share, deadline)
            with context.table.catch_errors(case.name):
                case.run(min(case.tracking_fraction * share, MAX_TRACKING_SECONDS[options.device]))
        context.table.print_ratios()
    print(f"{context.table.error_count} failed, in {monotonic() - start_time:.0f} s.")
    return int(context.table.error_count > 0)


def _handle_signal(number: int, _: object) -> None:
    """Exit with the child processes, which have their own sessions and so do not get the signal."""
    interrupted.set()
    raise SystemExit(128 + number)


def _list_cases(context: Context, options: argparse.Namespace) -> list[Case]:
    """Return the selected cases. Their weights are about their seconds in a full run on a GPU."""
    peers: dict[tuple[str, str], Measurement] = {}
    cases = []
    if "checks" in options.cases:
        cases.append(Case("checks", 100, 0, lambda _: checks.run_checks(context, options.checks)))
    if set(options.cases) != {"checks"}:
        cases.append(
            Case("decoding", 12, 0.1, lambda seconds: built_in.measure_decoding(context, min(seconds, 1)))
        )
    if "checkout" in options.cases:
        for checkout in options.checkout or [checkouts.get_standin(context.device)]:
            cases.append(
                Case(checkout.name, 170, 0.08, partial(checkouts.measure_checkout, context, checkout))
            )
    for subject, weight, fraction in (
        (built_in.NANOTRACK, 50, 0.2),
        (built_in.SAM2, 65, 0.13),
        (built_in.SAM2_FULL, 95, 0.1),
    ):
        if subject.name in options.cases:
            run = partial(built_in.measure_tracker, context, subject, peers=peers)
            cases.append(Case(subject.name, weight, fraction, run))
    return cases


def _parse_arguments(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks gpu", description=__doc__)
    add = parser.add_argument

    def parse_path(text: str) -> Path:
        return Path(text).expanduser().resolve()

    add("cases", nargs="*", choices=CASE_NAMES, help="by default all, or on the CPU the first three")
    add("--seconds", type=float, default=DEFAULT_SECONDS, help="the time limit of the whole benchmark")
    add("--device", choices=("cuda", "cpu"), help="by default cuda, if there is a GPU")
    add("--checks", nargs="+", choices=checks.CHECKS, metavar="NAME", help=f"of {', '.join(checks.CHECKS)}")
    add(
        "--checkout",
        action="append",
        default=[],
        metavar="DIRECTORY[,NAME,PARAMETERS[,PYTHON]]",
        help="an OSTrack-family checkout, which replaces the stand-in; may be repeated",
    )
    add("--weights-root", type=parse_path, default="weights", help="the Siamese trackers' checkpoints")
    for model in ("sam2", "detr"):
        add(f"--{model}", type=parse_path, help="its directory; by default from Hugging Face's cache")
    add("--override", action="append", default=[], metavar="KEY=VALUE", help="a setting of the measured jobs")
    add("--logs", type=parse_path, help="a directory for the output of each process")
    options = parser.parse_args(arguments)
    has_gpu = bool(list_nvidia_gpus())
    if options.device == "cuda" and not has_gpu:
        parser.error("--device cuda: nvidia-smi lists no GPU")
    if options.seconds <= CLEANUP_SECONDS:
        parser.error(f"--seconds must exceed {CLEANUP_SECONDS}, got {options.seconds:g}")
    try:
        options.checkout = list(map(checkouts.parse_checkout, options.checkout))
    except ValueError as error:
        parser.error(f"--checkout: {error}")
    options.device = options.device or ("cuda" if has_gpu else "cpu")
    is_small = options.device == "cpu"
    options.cases = options.cases or (CPU_CASE_NAMES if is_small else CASE_NAMES)
    options.checks = options.checks or list(CPU_CHECK_NAMES if is_small else checks.CHECKS)
    return options
