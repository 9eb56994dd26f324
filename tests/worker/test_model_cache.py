import copy
import random
import threading
from collections import OrderedDict, deque
from contextlib import suppress

import numpy as np
import pytest
import torch

import sotlab
from sotlab.worker.introspection import compute_fingerprint
from sotlab.worker.model_cache import Snapshot


class Holder:
    def __init__(self, content):
        self.content = content


class Slotted:
    __slots__ = ("content", "later")


def generate_value(generator, depth=0):
    if depth == 4:
        return generator.choice([generator.random(), "text", np.arange(3.0), {1, 2}])
    items = [generate_value(generator, depth + 1) for _ in range(generator.randint(1, 3))]
    container_type = generator.choice([list, tuple, deque, Holder, dict, OrderedDict])
    return (
        container_type(enumerate(items)) if container_type in (dict, OrderedDict) else container_type(items)
    )


def mutate_recursively(value):
    if isinstance(value, Holder):
        mutate_recursively(value.content)
        value.content, value.added = None, 1
    elif isinstance(value, np.ndarray):
        value += 1
    elif isinstance(value, list | tuple | deque | dict | set):
        for item in list(value.values() if isinstance(value, dict) else value):
            mutate_recursively(item)
        if not isinstance(value, tuple):
            value.clear()


@pytest.mark.parametrize("seed", range(20))
def test_restore_matches_a_deep_copy_of_any_structure(seed):
    value = Holder(generate_value(random.Random(seed)))
    expected, snapshot = copy.deepcopy(value), Snapshot(value)
    for _ in range(2):
        mutate_recursively(value)
        assert compute_fingerprint(value) != compute_fingerprint(expected)
        snapshot.restore()
        assert compute_fingerprint(value) == compute_fingerprint(expected)


def test_restore_undoes_online_learning_and_keeps_hooks():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).eval()
    network.hook_calls, network.lock, inputs = [], threading.Lock(), torch.rand(4, 2)
    network.register_forward_hook(lambda *_: network.hook_calls.append(1))
    with torch.no_grad():
        expected = network(inputs)
    snapshot = Snapshot(network)
    network.train()(inputs).pow(3).sum().backward()
    torch.optim.SGD(network.parameters(), lr=1).step()
    network[0].bias.data = torch.ones(2)
    network.template = inputs
    snapshot.restore()
    assert torch.equal(network(inputs), expected)
    assert (network.hook_calls, hasattr(network, "template"), network[0].weight.grad) == ([1, 1], False, None)


def test_restore_covers_slots_generators_and_class_attributes():
    class Counter(Slotted):
        starts = 0

    value = Counter()
    value.content = [np.random.default_rng(0), random.Random(0), np.random.RandomState(0)]
    snapshot = Snapshot(value)
    first = [generator.random() for generator in value.content]
    value.later, value.content, Counter.starts = 1, None, 1
    snapshot.restore()
    assert [generator.random() for generator in value.content] == first
    assert (hasattr(value, "later"), Counter.starts) == (False, 0)


def test_load_once_rejects_an_instance_method():
    with pytest.raises(sotlab.InputError, match=r"Holder\.__init__"):
        sotlab.load_once(Holder.__init__)


class Accumulator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("memory", torch.zeros(1))

    def forward(self, value):
        return self.memory.add_(value).clone()


def test_restore_resets_the_buffers_of_an_exported_module():
    network = torch.export.export(Accumulator(), (torch.ones(1),)).module()
    snapshot = Snapshot(network)
    for _ in range(2):
        assert [network(torch.ones(1)).item() for _ in range(2)] == [1, 2]
        snapshot.restore()


@pytest.mark.parametrize("body", ["pass", "step: int = 2", "step: Undefined = 2"])
def test_reading_annotations_does_not_change_a_fingerprint(body):
    namespace = {"__name__": "__main__"}
    exec(f"class Base:\n    gain: float\nclass Mine(Base):\n    {body}", namespace)
    before = compute_fingerprint(namespace["Mine"])
    for name in ("Mine", "Base"):
        with suppress(NameError):
            assert isinstance(namespace[name].__annotations__, dict)
    assert compute_fingerprint(namespace["Mine"]) == before


def test_annotations_are_part_of_a_fingerprint():
    first, second = (
        type("Mine", (), {"__annotations__": {"step": annotation}}) for annotation in (int, float)
    )
    assert compute_fingerprint(first) != compute_fingerprint(second)
