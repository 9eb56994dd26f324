"""The throughput of a function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

MAX_STEP_SECONDS, MIN_BATCH_GAIN = 0.25, 1.03


def measure_rate(step: Callable[[], Any], frame_count: int, seconds: float) -> float:
    """Return the frames per second of `step`, which processes `frame_count` frames, after a warm-up."""
    step()
    start_time, step_count = perf_counter(), 0
    while not step_count or perf_counter() - start_time < seconds:
        step()
        step_count += 1
    return step_count * frame_count / (perf_counter() - start_time)


def find_best_batch(
    create_step: Callable[[int], Callable[[], Any]], batch_sizes: Sequence[int], device: str, seconds: float
) -> tuple[float, int]:
    """Return the best frames per second of `create_step(batch_size)` on `device`, and its batch size.

    The ascending `batch_sizes` are tried for `seconds` each, until one fails, gains little or is slow.
    """
    import torch

    results: list[tuple[float, int]] = []
    for batch_size in batch_sizes:
        try:
            step = create_step(batch_size)
            synchronise = torch.cuda.synchronize if device == "cuda" else lambda: None
            rate = measure_rate(lambda: (step(), synchronise()), batch_size, seconds)  # noqa: B023
        except Exception as error:  # out of memory, or a network that cannot batch
            if not results:
                raise
            print(f"batch size {batch_size} failed: {error}")
            break
        results.append((rate, batch_size))
        if batch_size / rate > MAX_STEP_SECONDS or any(
            rate < MIN_BATCH_GAIN * other for other, _ in results[:-1]
        ):
            break
    return max(results)
