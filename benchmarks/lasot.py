"""Scoring 12 real result sets on LaSOT. Set PYTRACKING to a checkout of it, to measure that side by side."""

import os
import runpy
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

import sotlab
from benchmarks.timing import REFERENCE_ROOT, Row, create_empty_store, measure_command, measure_min_seconds

HEADER = ("Work", "sotlab", "Comparison")
ANNOTATIONS, ARCHIVES = REFERENCE_ROOT / "data/lasot", REFERENCE_ROOT / "results/lasot"


def measure_rows(directory: Path) -> list[Row]:
    """Return the rows of this table, with temporary files in `directory`."""
    results = directory / "results"
    for archive in ARCHIVES.iterdir():
        shutil.unpack_archive(archive, results, filter="data")
    dataset = sotlab.create("dataset", "lasot", root=ANNOTATIONS)
    measures = {
        name: sotlab.create("measure", name) for name in ("auc", "precision", "norm_precision", "aor")
    }
    options = {"protocol": sotlab.create("protocol", "ope"), "measures": measures, "published": False}

    def prepare_scoring(source: Path, store: Path | None = None) -> Callable[[], object]:
        return lambda: sotlab.evaluate(
            dataset, results=source, workers=1, store=store or create_empty_store(directory), **options
        )

    peer = (
        _prepare_pytracking(Path(os.environ["PYTRACKING"]), results, directory)
        if "PYTRACKING" in os.environ
        else None
    )
    warm_store = directory / "store"
    unpacked, packed, packed_again, peer_seconds = measure_min_seconds(
        prepare_scoring(results),
        prepare_scoring(ARCHIVES),
        prepare_scoring(ARCHIVES, warm_store),
        peer or list,
    )
    comparison = (
        f"pytracking's `extract_results`: {peer_seconds:.2f} s ({peer_seconds / unpacked:.2f}x)"
        if peer
        else ""
    )
    bundled = min(measure_command(directory, "dataset=lasot").seconds for _ in range(3))
    return [
        ("Read and score 12 trackers on LaSOT, on one core", f"{unpacked:.2f} s", comparison),
        ("The same from their 12 `.tar.xz` archives", f"{packed:.2f} s", f"again: {packed_again:.2f} s"),
        ("The command `dataset=lasot`, with no data, and with the report", f"{bundled:.1f} s", ""),
    ]


def _prepare_pytracking(checkout: Path, results: Path, directory: Path) -> Callable[[], object]:
    """Return a call of the reader and analysis in `checkout`, with its other imports stubbed."""
    import torch

    def create_module(**names: Any) -> ModuleType:
        module = ModuleType("stub")
        vars(module).update(names)
        return module

    torch.set_num_threads(1)
    with patch.dict(sys.modules, {"pandas": create_module()}):  # only an unused reader needs it
        load_text = runpy.run_path(str(checkout / "pytracking/utils/load_text.py"))["load_text"]
    stub_modules = {
        "pytracking.utils.load_text": create_module(load_text=load_text),
        "pytracking.evaluation.environment": create_module(
            env_settings=lambda: SimpleNamespace(result_plot_path=directory)
        ),
        "tqdm": create_module(tqdm=iter),
    }
    with patch.dict(sys.modules, stub_modules):
        extract = runpy.run_path(str(checkout / "pytracking/analysis/extract_results.py"))["extract_results"]
    trackers = [
        SimpleNamespace(results_dir=path, name=path.name, parameter_name="", run_id=None, display_name=None)
        for path in results.iterdir()
    ]

    def analyse() -> object:
        sequences = [
            SimpleNamespace(
                name=name,
                dataset="lasot",
                ground_truth_rect=load_text(ANNOTATIONS / f"{name}.txt", ",", np.float64),
                target_visible=load_text(ANNOTATIONS / f"absent/{name}.txt", ",", np.float64) == 0,
            )
            for name in (ANNOTATIONS / "testing_set.txt").read_text().split()
        ]
        return extract(trackers, sequences, "report", verbose=False)

    return analyse
