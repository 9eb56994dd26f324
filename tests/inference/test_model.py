import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

from sotlab.inference.model import LazyModel, ModelStage
from sotlab.structures.steps import Request, run_requests, run_torch_batch
from sotlab.utils.files import CHECKSUM_BYTES
from tests.support import write_lines

SAMPLE = np.random.default_rng(0).normal(size=(5, 32)).astype(np.float32)


@pytest.fixture
def create_stage(tmp_path, monkeypatch):
    """Return a factory of uncached stages, whose `build_count` counts the PyTorch builds."""
    monkeypatch.setenv("SOTLAB_CACHE", str(tmp_path / "cache"))
    weights, code = write_lines(tmp_path / "weights", "1"), write_lines(tmp_path / "code.py", "")

    def build():
        create.build_count += 1
        torch.manual_seed(int(weights.read_text()))
        network = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 32))
        network.kept_in_float = create.float_modules
        return {"network": network}

    def create(**options):
        return ModelStage(LazyModel(build, [weights], [code], create.float_modules), "network", **options)

    create.build_count, create.float_modules = 0, ()
    return create


def compute_max_error(stage):
    request = Request(stage, (SAMPLE,))
    return np.abs(run_requests([request])[0] - run_torch_batch([request], None)[0]).max()


def test_graph_is_exported_again_only_if_weights_or_code_change_or_it_is_corrupt(create_stage, tmp_path):
    first = create_stage().run_on_cpu((SAMPLE,))
    assert (create_stage().run_on_cpu((SAMPLE,)) == first).all() and create_stage.build_count == 1
    (graph,) = (tmp_path / "cache").rglob("*.onnx")
    content = graph.read_bytes()
    weight = next(
        tensor.raw_data for tensor in onnx.load_from_string(content[:-CHECKSUM_BYTES]).graph.initializer
    )
    graph.write_bytes(content.replace(weight, bytes(len(weight))))  # ONNX Runtime would still load it
    assert (create_stage().run_on_cpu((SAMPLE,)) == first).all() and create_stage.build_count == 2
    write_lines(tmp_path / "code.py", "edited = True")
    assert (create_stage().run_on_cpu((SAMPLE,)) == first).all() and create_stage.build_count == 3
    write_lines(tmp_path / "weights", "2")
    assert (create_stage().run_on_cpu((SAMPLE,)) != first).any()


def test_unwritable_cache_is_skipped(create_stage, tmp_path):
    write_lines(tmp_path / "cache", "a file, not a directory")
    assert compute_max_error(create_stage()) < 1e-6


def test_int8_skips_the_modules_kept_in_float(create_stage):
    assert 1e-4 < compute_max_error(create_stage(int8=True)) < 0.02
    create_stage.float_modules = ("0", "2")
    assert compute_max_error(create_stage(int8=True)) < 1e-6


def test_telemetry_is_disabled_before_onnxruntime_is_imported():
    code = """
import os, sys
from sotlab.inference.sessions import import_onnxruntime
def report_import(event, details):
    if event == "import" and details[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.addaudithook(report_import)
import_onnxruntime()
"""
    variables = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], text=True, env=variables).split() == ["1"]
