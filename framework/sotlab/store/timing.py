"""The times of concurrent runs, which shared a batch or a GPU with other runs.

The time recorded for such a frame is a fraction of a batch's time, or includes waiting for other workers.
It is no latency, so reading the run replaces it with the latency that its job measured on a single stream.
"""

from dataclasses import replace
from typing import Any, TypedDict

import numpy as np

from sotlab.structures.runs import CONCURRENT_TIMING, OTHER_RUNS, Run
from sotlab.worker.specs import is_built_in_target

DEEP_TARGET_PREFIXES = ("sotlab.trackers.siamese.", "sotlab.trackers.sam2.")


class ConcurrentTiming(TypedDict):
    """The provenance field `CONCURRENT_TIMING`, which is None for a run that had its device to itself."""

    latency: float | None  # the seconds for each frame of a single stream; None if it was not measured
    seconds: float  # the run's share of its tracker's wall time, which gives the throughput


def apply_latency(run: Run) -> Run:
    """Return `run` with single-stream times, or without times if it was concurrent and has no latency."""
    provenance = run.provenance
    if CONCURRENT_TIMING not in provenance and _is_possibly_concurrent(provenance):
        seconds = float(np.nansum(np.asarray(run.times)))
        provenance = provenance | {CONCURRENT_TIMING: ConcurrentTiming(latency=None, seconds=seconds)}
    if not (timing := provenance.get(CONCURRENT_TIMING)):
        return run
    latency = timing["latency"]
    times = None if latency is None else np.where(np.isnan(np.asarray(run.times)), np.nan, latency)
    return replace(run, times=times, provenance=provenance)


def is_full_precision_cpu(device: dict[str, Any]) -> bool:
    """Return whether `device`, the field of a run's key, is the CPU in full precision."""
    return (device["accelerator"], device["precision"]) == ("cpu", "32-true")


def _is_possibly_concurrent(provenance: dict[str, Any]) -> bool:
    """Return whether a run whose `provenance` predates `CONCURRENT_TIMING` may have been concurrent."""
    if "gpu" in provenance.get("machine", {}) and provenance.get("workers", 1) > 1:
        return True
    if (
        not isinstance(device := provenance.get("device"), dict)
        or provenance["protocol"]["name"] == "realtime"
    ):
        return False
    target = str(provenance["tracker"]["_target_"])
    if is_built_in_target(target):  # ONNX Runtime ran one sample at a time
        return target.startswith(DEEP_TARGET_PREFIXES) and not is_full_precision_cpu(device)
    is_adapter = target.startswith(("sotlab.worker.", "sotlab.trackers."))
    return not is_adapter and bool(provenance.get(OTHER_RUNS))
