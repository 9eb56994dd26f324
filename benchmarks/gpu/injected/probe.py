"""Measures a checkout's network alone, after writing a random checkpoint if it has none.

It runs in the root of the checkout's copy. Its argument is the keyword arguments of `main`, as JSON.
"""

from __future__ import annotations

import inspect
import json
import math
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cv2
import torch
from rates import find_best_batch
from torch.utils._pytree import tree_map

DATASET_NAME = "got10k_val"
WARMUP_FRAME_COUNT = 4  # some trackers add templates during their first frames


def main(
    name: str,
    parameters: str,
    original_output: str,
    frame: str,
    box: list[int],
    device: str,
    precisions: list[str],
    batch_sizes: list[int],
    seconds: float,
) -> dict[str, Any]:
    """Return whether the weights are random, and the best rate and batch size for each of `precisions`."""
    params = import_module(f"lib.test.parameter.{name}").parameters(parameters)
    params.debug, checkpoint = 0, Path(params.checkpoint)
    original = Path(original_output) / checkpoint.relative_to(Path.cwd() / "benchmark")
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    tracker_class = import_module(f"lib.test.tracker.{name}").get_tracker_class()
    arguments = [params, DATASET_NAME][: len(inspect.signature(tracker_class).parameters)]
    if original.is_file():
        checkpoint.symlink_to(original)
        tracker = tracker_class(*arguments)
    else:
        torch.manual_seed(0)
        torch.save({"net": {}}, checkpoint)
        with patch("torch.nn.Module.load_state_dict", return_value=([], [])):
            tracker = tracker_class(*arguments)
        _fix_box_size(tracker.network, params.search_factor)
        torch.save(
            {"net": {key: value.cpu() for key, value in tracker.network.state_dict().items()}}, checkpoint
        )
    image = cv2.imread(frame)
    tracker.initialize(image, {"init_bbox": box})
    for _ in range(WARMUP_FRAME_COUNT):
        tracker.track(image, {})
    calls = _record_calls(tracker.network, lambda: tracker.track(image, {}))
    rates = {}
    for precision in precisions:
        is_mixed = precision == "bf16-mixed"
        with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled=is_mixed):
            rates[precision] = find_best_batch(partial(_create_step, calls), batch_sizes, device, seconds)
    return {"is_random": not original.is_file(), "rates": rates}


def _fix_box_size(network: Any, search_factor: float) -> None:
    """Make the random head of `network` keep the box's size, or its crops would soon exceed the frame."""
    for name, layer in network.named_modules():
        if name.endswith("conv5_size"):
            layer.weight.data.zero_()
            layer.bias.data.fill_(-math.log(search_factor - 1) - 1e-4)  # crop sizes are rounded up
        elif name.endswith("conv5_offset"):
            layer.weight.data.zero_()
            layer.bias.data.fill_(0.5)


def _record_calls(network: Any, track: Callable[[], Any]) -> list[tuple[Any, ...]]:
    """Return the outermost calls that `track` makes to the `forward*` methods of `network`."""
    calls: list[tuple[Any, ...]] = []
    depth = 0

    def record_call(method: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if not depth:
            calls.append((method, tree_map(lambda value: value, (args, kwargs))))
        depth += 1
        try:
            return method(*args, **kwargs)
        finally:
            depth -= 1

    names = [name for name in dir(type(network)) if name.startswith("forward")]
    recorders: Any = {name: partial(record_call, getattr(network, name)) for name in names}
    with patch.multiple(network, **recorders):
        track()
    return calls


def _create_step(calls: list[tuple[Any, ...]], batch_size: int) -> Callable[[], Any]:
    def repeat_sample(value: Any) -> Any:
        return (
            torch.cat([value] * batch_size) if torch.is_tensor(value) and value.shape[:1] == (1,) else value
        )

    batched = [(method, tree_map(repeat_sample, arguments)) for method, arguments in calls]
    return lambda: [method(*args, **kwargs) for method, (args, kwargs) in batched]


if __name__ == "__main__":
    sys.path.insert(0, str(Path.cwd()))
    print("result: " + json.dumps(main(**json.loads(sys.argv[1]))))
