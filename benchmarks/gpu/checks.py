"""Checks of the deep trackers and drift modules: batches on the device against single runs on the CPU."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.gpu.context import FULL_PRECISION, Context, Job
from benchmarks.gpu.processes import BenchmarkError
from benchmarks.gpu.sequences import LOOP_LENGTH, plan_sequences
from sotlab.boxes import compute_iou
from sotlab.structures.runs import Run
from sotlab.utils.processes import get_cpu_count

# Rounding can change an argmax, above all with random weights, and that run then diverges.
MIN_IOU, MAX_CONFIDENCE_ERROR, MIN_AGREEMENT = 0.9, 0.05, 0.8
SEQUENCE_COUNT, MEAN_LENGTH, JUMP_INDEX = 6, 8, 4


class Check(NamedTuple):
    """`overrides` may name the directory of one of `models` in braces."""

    models: tuple[str, ...]
    overrides: str


SAM2_OVERRIDES = "tracker={0} tracker.{0}.model={{sam2}} tracker.{0}.size=224 tracker.{0}.int8=false"
# SAM 2 is quantised on the CPU, and a random NanoTrack would amplify that, so every box is the mask's.
SEGMENT_OVERRIDES = (
    "tracker=nanotrack drift=segment detector.model={sam2} detector.gap=1 detector.looks=4 "
    "detector.tracker_weight=0"
)
DETR_OVERRIDES = "tracker=nanotrack drift=rpn_literal detector=saliency proposals.model={detr}"
CHECKS = {
    "sam2": Check(("sam2", "nanotrack"), SAM2_OVERRIDES.format("sam2")),
    "sam2_full": Check(("sam2",), SAM2_OVERRIDES.format("sam2_full")),
    "segment": Check(("sam2", "nanotrack"), SEGMENT_OVERRIDES),
    "detr": Check(("detr", "nanotrack"), DETR_OVERRIDES),
    **{name: Check((name,), f"tracker={name}") for name in ("siamrpnpp", "dasiamrpn", "nanotrack")},
    **{name: Check(("nanotrack",), f"tracker=nanotrack drift={name}") for name in ("recover", "rpn")},
}


def run_checks(context: Context, names: list[str]) -> None:
    """Run the checks `names` in parallel, and print their results."""
    # The target jumps in every other sequence, so that the drift modules have to search for it.
    sequences = [
        [
            index + LOOP_LENGTH // 4 * (number % 2 and offset >= JUMP_INDEX)
            for offset, index in enumerate(indices)
        ]
        for number, indices in enumerate(plan_sequences(SEQUENCE_COUNT, MEAN_LENGTH))
    ]
    dataset = context.frames.write_dataset(sequences)
    print(
        f"Checks against the CPU: {MIN_AGREEMENT:.0%} of the frames must agree, with an IoU of at least "
        f"{MIN_IOU} and confidences within {MAX_CONFIDENCE_ERROR}.",
        flush=True,
    )
    with ThreadPoolExecutor(max(get_cpu_count() * 2 // 3, 1)) as executor:
        list(executor.map(lambda name: _run_check(context, name, dataset), names))


def compare_runs(actual: dict[str, Run], expected: dict[str, Run]) -> str:
    """Describe how well `actual` agrees with `expected`. Raise `BenchmarkError` below `MIN_AGREEMENT`."""
    if not expected or actual.keys() != expected.keys():
        raise BenchmarkError(f"expected runs of {sorted(expected)}, got {sorted(actual)}")
    rows, expected_rows = (
        np.concatenate([_stack_outputs(runs[name]) for name in expected]) for runs in (actual, expected)
    )
    is_equal = np.isclose(rows, expected_rows, rtol=0, atol=0, equal_nan=True)
    ious = np.where(
        is_equal[:, :4].all(axis=1), 1, np.nan_to_num(compute_iou(rows[:, :4], expected_rows[:, :4]))
    )
    errors = np.where(is_equal[:, 4], 0, np.nan_to_num(abs(rows - expected_rows)[:, 4], nan=np.inf))
    agreement = np.mean((ious >= MIN_IOU) & (errors <= MAX_CONFIDENCE_ERROR))
    summary = (
        f"{agreement:.0%} of {len(rows)} frames agree; IoU median {np.median(ious):.3f}, "
        f"min {ious.min():.3f}; confidence error median {np.median(errors):.0e}"
    )
    if agreement < MIN_AGREEMENT:
        raise BenchmarkError(summary)
    return summary


def _stack_outputs(run: Run) -> np.ndarray:
    """Return the box and confidence of each frame of `run` after the first, which is given."""
    confidences = np.full(len(run), np.nan) if run.confidences is None else run.confidences
    return np.column_stack([run.boxes, confidences])[1:]


def _run_check(context: Context, name: str, dataset: Path) -> None:
    with context.table.catch_errors(f"check {name}"):
        directories = {model: context.prepare_model(model) for model in CHECKS[name].models}
        overrides = [override.format(**directories) for override in CHECKS[name].overrides.split()]

        def run_job(role: str, trainer: list[str]) -> Job:
            job = context.run_job(f"check {name} {role}", dataset, [*overrides, "workers=1", *trainer])
            if job.measurement.was_stopped:
                raise job.measurement.create_error(f"the {role} job timed out")
            return job

        with ThreadPoolExecutor(1) as executor:
            reference = executor.submit(run_job, "reference", ["trainer.batch_size=1"])
            jobs = run_job("device", context.get_trainer_overrides(FULL_PRECISION)), reference.result()
        summary = compare_runs(*(job.read_runs() for job in jobs))
        durations = " and ".join(f"{job.measurement.seconds:.0f}" for job in jobs)
        print(f"ok {name}: {summary} ({durations} s)", flush=True)
