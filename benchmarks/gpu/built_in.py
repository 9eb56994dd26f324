"""The speed of the built-in trackers, their peers and their ceilings."""

from typing import NamedTuple

import numpy as np

from benchmarks.gpu.context import FULL_PRECISION, Context
from benchmarks.gpu.processes import Measurement
from benchmarks.gpu.sequences import plan_sequences

WINDOW_SIZE, FULL_SIZE = 224, 1024  # the defaults of sam2 and sam2_full; the CPU measures both at the former
CPU_BATCH_SIZES = [1, 4]
PEER_SEQUENCE_COUNT, PEER_MEAN_LENGTH = 8, 400
# Twice the default batch, unless the sequences would be too short to fill SAM 2's memory.
MAX_SEQUENCE_COUNT, MIN_SEQUENCE_COUNT, MIN_MEAN_LENGTH = 128, 4, 40
CEILING_TARGET = "70%"


class Subject(NamedTuple):
    """A tracker, the `models` that it calls on each frame, and its `target` against the loop of the first."""

    name: str
    models: tuple[str, ...]
    batch_sizes: list[int]
    target: str


NANOTRACK = Subject("nanotrack", ("nanotrack",), [64, 256], "10x")
SAM2 = Subject("sam2", ("sam2", "nanotrack"), [32, 128], "10x")
SAM2_FULL = Subject("sam2_full", ("sam2",), [2, 8], "2x")
PEER_LABELS = {"nanotrack": "per-frame loop", "sam2": "transformers' loop"}


def measure_decoding(context: Context, seconds: float) -> None:
    """Print the ceiling of each decoder over `seconds`, and keep the best in `context`."""
    arguments = {"directory": context.frames.directory, "device": context.device, "seconds": seconds}
    rates = context.call_function("decoding", "decoding:measure_decoders", **arguments).parse_result()
    kilobytes = np.mean([path.stat().st_size for path in context.frames.paths]) / 1000
    for name, rate in rates.items():
        context.table.print_rate(f"decoding alone, {name}", rate, f"{kilobytes:.0f} kB a frame")
    context.decoding_rate = max(rates.values())


def measure_tracker(
    context: Context, subject: Subject, seconds: float, peers: dict[tuple[str, str], Measurement]
) -> None:
    """Print the ceiling of `subject`, a job that tracks for about `seconds`, and its peer.

    `peers` caches the peers' measurements by model and precision.
    """
    table, name, model = context.table, subject.name, subject.models[0]
    precisions = context.precisions if subject is SAM2_FULL else (FULL_PRECISION,)
    full_size = FULL_SIZE if context.has_gpu else WINDOW_SIZE
    size = full_size if subject is SAM2_FULL else WINDOW_SIZE
    directories = {model: context.prepare_model(model) for model in subject.models}
    overrides = [f"tracker={name}"]
    if model == "sam2":
        overrides += [f"tracker.{name}.model={directories[model]}", f"tracker.{name}.size={size}"]
    network_rates = context.call_function(
        f"{name} network",
        "networks:measure_networks",
        models=directories,
        size=size,
        device=context.device,
        precisions=precisions,
        batch_sizes=subject.batch_sizes if context.has_gpu else CPU_BATCH_SIZES,
        seconds=seconds / 20,
    ).parse_result()
    for precision, (network_rate, batch_size) in network_rates.items():
        label = f"{name} {precision}"
        table.print_rate(f"{label}, network alone", network_rate, f"batch size {batch_size}")
        with table.catch_errors(label):
            frame_count = context.plan_frame_count(network_rate, seconds)
            count = int(np.clip(frame_count / MIN_MEAN_LENGTH, MIN_SEQUENCE_COUNT, MAX_SEQUENCE_COUNT))
            sequences, trainer = (
                plan_sequences(count, frame_count / count),
                context.get_trainer_overrides(precision),
            )
            job = context.measure_job(f"{label}, sotlab", sequences, [*overrides, *trainer], seconds)
            ceilings = {"decoding": context.decoding_rate, "network": network_rate}
            if context.has_gpu:  # on the CPU, sotlab uses ONNX Runtime, which PyTorch's rate does not bound
                table.add_ceiling_ratio(label, job.measurement, ceilings, CEILING_TARGET)
            if (model, precision) not in peers:
                peers[model, precision] = _measure_peer(context, model, precision, full_size, seconds / 3)
            peer = peers[model, precision]
            table.add_peer_ratio(
                label, job.measurement, PEER_LABELS[model], peer, peer.steady_rate, subject.target
            )


def _measure_peer(context: Context, model: str, precision: str, size: int, seconds: float) -> Measurement:
    label = f"{model} {precision}, {PEER_LABELS[model]}"
    peer = context.call_function(
        label,
        "loops:track_dataset",
        name=model,
        directory=context.prepare_model(model),
        dataset=context.frames.write_dataset(plan_sequences(PEER_SEQUENCE_COUNT, PEER_MEAN_LENGTH)),
        device=context.device,
        precision=precision,
        size=size,
        seconds=seconds,
    )
    context.table.print_measurement(label, peer, "" if peer.was_stopped else f"AO {peer.parse_result():.2f}")
    return peer
