"""Every feature at its usual size and at ten times that, through the command line and through Python."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import sotlab
from benchmarks import inputs
from benchmarks.timing import REFERENCE_ROOT, Row, create_empty_store, measure_command, measure_min_seconds

HEADER = ("Work", "Command line", "Peak memory", "Python, after imports")
RANKINGS = ((25, 100, 1000), (250, 100, 1000), (25, 1000, 1000), (1000, 100, 1000), (10, 3000, 100_000))
DATA = f"data_root={REFERENCE_ROOT / 'data'}"


def measure_rows(directory: Path) -> list[Row]:
    """Return the rows of this table, with temporary files in `directory`."""
    return [
        row
        for measure in (
            _measure_published,
            _measure_ranking,
            _measure_scoring,
            _measure_many_trackers,
            _measure_tracking,
        )
        for row in measure(directory)
    ]


def _measure_row(
    description: str, directory: Path, overrides: list[str], python_call: object = None, repeats: int = 1
) -> Row:
    costs = [measure_command(directory, *overrides) for _ in range(repeats)]
    python_time = (
        f"{measure_min_seconds(python_call, repeats=repeats)[0]:.2f} s" if callable(python_call) else ""
    )
    return (
        description,
        f"{min(cost.seconds for cost in costs):.1f} s",
        f"{costs[-1].megabytes:.0f} MB",
        python_time,
    )


def _measure_published(directory: Path) -> Iterator[Row]:
    with patch.dict(os.environ, NUMBA_CACHE_DIR=str(directory / "compiled")):
        yield _measure_row(
            "The demo's first run, which compiles GSDT", directory, [f"store={create_empty_store(directory)}"]
        )
    measure_command(directory, "dataset.length=3")
    yield _measure_row("The demo, on an empty store", directory, [])
    yield _measure_row("The demo again", directory, [])
    for dataset in ("otb", "vot"):
        for ranker in ("lorentz", "mad"):

            def run_in_python(dataset: str = dataset, ranker: str = ranker) -> None:
                sotlab.save(sotlab.evaluate(dataset), directory / "python", ranker)

            overrides = [f"dataset={dataset}", f"ranker={ranker}"]
            yield _measure_row(
                f"`{' '.join(overrides)}`, with uncertainty and report",
                directory,
                overrides,
                run_in_python,
                3,
            )
    yield _measure_row(
        "Those four as one sweep", directory, ["-m", "ranker=lorentz,mad", "dataset=otb,vot"], repeats=2
    )
    sweep = ["-m", "dataset=lasot,uav123,otb,vot"]
    yield _measure_row(
        f"`{' '.join(sweep)}`, with the paper's tables and figures", directory, sweep, repeats=3
    )
    mat = ["dataset=otb", DATA, f"results={REFERENCE_ROOT / 'results/otb_mat'}", "published=false"]
    yield _measure_row("Read and rank 16 trackers' `.mat` files", directory, mat)
    yield _measure_row(
        "The same, with the noise study's 16 levels and 50 runs", directory, [*mat, "noise=thesis"]
    )


def _measure_ranking(directory: Path) -> Iterator[Row]:
    for trackers, sequences, rounds in RANKINGS:
        table = inputs.generate_score_table(trackers=trackers, sequences=sequences)
        path = inputs.write_table(directory / "scores.csv", table)
        yield _measure_row(
            f"Rank {trackers:,} trackers by {sequences:,} sequences, {rounds:,} rounds",
            directory,
            [f"scores={path}", f"uncertainty.rounds={rounds}"],
            partial(sotlab.rank, table, rounds=rounds),
            2 if trackers * sequences * rounds < 10**8 else 1,
        )


def _measure_scoring(directory: Path) -> Iterator[Row]:
    for trackers in (5, 50):
        root = directory / f"lasot{trackers}"
        overrides = inputs.write_benchmark(root, trackers=trackers, sequences=280, frames=685_000)

        def run_in_python(root: Path = root) -> None:
            sotlab.evaluate("lasot", results=root / "results", data_root=root, store=create_empty_store(root))

        yield _measure_row(
            f"Score {trackers} trackers at LaSOT's size (685,000 frames each)",
            directory,
            overrides,
            run_in_python,
        )
    overrides.append(f"store={create_empty_store(directory)}")
    yield _measure_row("The same 50, on one sequence", directory, [*overrides, "sequences=thing-7"])
    overrides = [override.replace("lasot50", "lasot5") for override in overrides]
    yield _measure_row(
        "Export those 5 in got10k's layout, and score them", directory, [*overrides, "export=got10k"]
    )


def _measure_many_trackers(directory: Path) -> Iterator[Row]:
    overrides = inputs.write_benchmark(directory / "many", trackers=1000, sequences=100, frames=10_000)
    yield _measure_row(
        "Score 1,000 trackers on 100 sequences, and test all pairs in five measures", directory, overrides
    )


def _measure_tracking(directory: Path) -> Iterator[Row]:
    for count, length in ((1, 3000), (1, 30_000), (1000, 30)):
        overrides = [
            *inputs.write_videos(directory / f"videos{count}-{length}", count=count, length=length),
            "tracker=mosse",
        ]
        yield _measure_row(f"MOSSE on {count} MP4 of {length:,} frames", directory, overrides)
        yield _measure_row("The same, from the store", directory, overrides)
