import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from sotlab.inference import lightning
from sotlab.inference.devices import DeviceConfig
from sotlab.structures.steps import Request, run_requests, run_steps, run_torch_batch, time_steps


def run_batched(items, batch_size=4, **settings):
    lightning.run_batched_in_lightning(items, DeviceConfig(batch_size=batch_size, **settings))


class Scale(nn.Module):
    def __init__(self, factor=2):
        super().__init__()
        self.factor, self.batch_sizes = factor, []

    def forward(self, values):
        if (values < 0).any():
            raise ArithmeticError("negative")
        self.batch_sizes.append(len(values))
        return {"scaled": values * self.factor}


def request_once(network, value, results):
    try:
        results.append((yield Request(network, (value,))))
    except Exception as error:
        results.append(error)


@pytest.mark.parametrize("seed", range(5))
def test_items_get_their_own_outputs_and_concurrency_is_bounded(seed):
    rng, networks = np.random.default_rng(seed), [Scale(2), Scale(3)]
    size, active, finished = int(rng.integers(1, 7)), set(), []

    def create_item(index):
        for _ in range(rng.integers(0, 9)):
            network = networks[rng.integers(2)]
            values = rng.uniform(0, 99, rng.integers(1, 3)).astype(rng.choice(["f4", "u1"]))
            request = Request(network, (values,))
            np.testing.assert_array_equal((yield request)["scaled"], values * network.factor, strict=True)
            assert request.seconds > 0
        active.remove(index)
        finished.append(index)

    def generate_items():
        for index in range(25):
            active.add(index)
            assert len(active) <= size
            yield create_item(index)

    run_batched(generate_items(), batch_size=size)
    assert sorted(finished) == list(range(25))


def test_finished_item_frees_its_slot():
    network = Scale()

    def create_item(length):
        for _ in range(length):
            yield Request(network, (np.ones(2),))

    run_batched(map(create_item, [5, 1, 0, 2, 1]), batch_size=2)
    assert network.batch_sizes == [2, 2, 2, 2, 1]


def test_no_items():
    assert run_batched([]) is None


def test_error_reaches_only_the_item_that_caused_it():
    network, results = Scale(), []
    run_batched(request_once(network, np.array([value]), results) for value in (1, 2, -3, 4))
    assert isinstance(results.pop(2), ArithmeticError)
    assert [result["scaled"] for result in results] == [2, 4, 8]


def test_malformed_request_or_output_fails_alone():
    def yield_number(results):
        with pytest.raises(AttributeError):
            yield 5
        results.append("rejected")

    results = []
    ones = np.ones(3)
    run_batched(
        [
            yield_number(results),
            request_once(torch.sum, ones, results),
            request_once(torch.neg, ones, results),
        ]
    )
    assert results[0] == "rejected" and "first axis" in str(results[1]) and list(results[2]) == [-1] * 3


def test_network_in_training_mode_matches_unbatched_output():
    network, values, batched, unbatched = nn.BatchNorm1d(2), np.eye(2, dtype=np.float32), [], []
    run_batched(request_once(network, row, batched) for row in values)
    for row in values:
        run_steps(request_once(network, row, unbatched))
    np.testing.assert_allclose([batched, unbatched], [values, values], atol=1e-4)


def test_precision_applies_only_to_the_network():
    layer, observed = nn.Linear(2, 2), []

    def create_item():
        output = yield Request(
            lambda values: observed.append(layer(values).dtype) or layer(values), (np.ones(2, "f4"),)
        )
        output = layer(torch.from_numpy(output))
        output.sum().backward()
        observed.append(output.dtype)

    run_batched([create_item()], precision="bf16-mixed")
    assert observed == [torch.bfloat16, torch.float32] and layer.weight.grad is not None


def test_weights_and_inputs_move_to_the_device():
    class DeviceProbe(nn.Linear):
        def forward(self, values):
            return torch.tensor([self.weight.is_meta and values.is_meta])

    request = Request(DeviceProbe(1, 1), (np.ones(1),))
    assert run_requests([request]) == [False]
    assert run_torch_batch([request], torch.device("meta")) == run_requests([request]) == [True]


def test_network_with_a_shared_first_layer_is_moved():
    class DeviceProbe(nn.Sequential):
        def forward(self, values):
            return torch.tensor([all(weight.is_meta for weight in self.parameters())])

    common = nn.Linear(1, 1)
    for network in (DeviceProbe(common), DeviceProbe(common, nn.Linear(1, 1))):
        assert run_torch_batch([Request(network, (np.ones(1),))], torch.device("meta")) == [True]


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_lightning_uses_the_one_visible_gpu(monkeypatch, kind):
    calls, trainer_class = [], lightning.Trainer

    def create_cpu_trainer(*, accelerator, devices, **settings):
        calls.append((accelerator, devices))
        return trainer_class(accelerator="cpu", **settings)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: not calls)
    monkeypatch.setattr(lightning, "Trainer", create_cpu_trainer)
    run_batched([], kind=kind)
    assert calls == [(kind, 1)]


def test_output_can_stay_on_the_device_as_an_input():
    meta, observed = torch.device("meta"), []
    first = [Request(torch.neg, (np.ones(3),), stays_on_device=True) for _ in range(2)]
    templates = run_torch_batch(first, meta)
    assert [(template.device, template.shape) for template in templates] == [(meta, (3,))] * 2

    def match_templates(crops, templates):
        observed.append((crops.device, templates.device, templates.shape))
        return torch.zeros(len(crops))

    run_torch_batch([Request(match_templates, (np.ones(3), template)) for template in templates], meta)
    assert observed == [(meta, meta, (2, 3))]


def test_network_exception_passes_through_time_steps():
    def retry_request():
        try:
            yield Request(Scale(), (np.array([-1]),))
        except ArithmeticError:
            return (yield Request(Scale(), (np.array([4]),)))["scaled"]

    output, seconds = run_steps(time_steps(retry_request()))
    assert output == 8 and seconds > 0


def test_signal_handlers_are_preserved():
    def get_handlers():
        return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

    before, during, closed = get_handlers(), [], []

    def create_item(is_interrupted):
        try:
            yield Request(torch.neg, (np.ones(1),))
            during.append(get_handlers())
            if is_interrupted:
                raise KeyboardInterrupt
            yield Request(torch.neg, (np.ones(1),))
        finally:
            closed.append(is_interrupted)

    with pytest.raises(KeyboardInterrupt):
        run_batched([create_item(False), create_item(True)])
    assert during == [before, before] and get_handlers() == before and closed == [True, False]


def test_no_output_or_files_under_slurm(tmp_path):
    code = """
import warnings, numpy, torch
from sotlab.inference.devices import DeviceConfig
from sotlab.inference.lightning import run_batched_in_lightning
from sotlab.structures.steps import Request
def create_item():
    print(*(yield Request(torch.neg, (numpy.ones(1),))))
    warnings.warn("tracker warning")
run_batched_in_lightning([create_item()], DeviceConfig())
"""
    slurm = {"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "sweep", "SLURM_PROCID": "2", "SLURM_LOCALID": "2"}
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=os.environ | slurm, capture_output=True, text=True
    )
    assert process.stdout == "-1.0\n"
    assert process.stderr.splitlines()[0].endswith("tracker warning") and process.stderr.count("Warning") == 1
    assert list(tmp_path.iterdir()) == []
