"""The ceiling of a built-in tracker's networks alone. This runs in a process of its own."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.injected.rates import find_best_batch
from sotlab.inference.graphs import CHECKED_CALL_COUNT, EAGER_CALL_COUNT, GraphedFunction
from sotlab.trackers.siamese.variants import NanoTrack

type Step = Callable[[], Any]

MEMORY_COUNT, POINTER_COUNT, POINTER_WIDTH, TOKENS_PER_POINTER = 7, 16, 256, 4


def measure_networks(
    models: dict[str, str],
    size: int,
    device: str,
    precisions: list[str],
    batch_sizes: list[int],
    seconds: float,
) -> dict[str, tuple[float, int]]:
    """Return the best frames per second and its batch size for each of `precisions`.

    Args:
        models: The directories of `nanotrack`, `sam2` or both. A frame calls each once.
        size: The side of SAM 2's input.
        device: On `cuda`, the calls are replayed as one graph.
        precisions: Values of `trainer.precision`.
        batch_sizes: The candidates, in ascending order.
        seconds: The duration of each measurement.
    """
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    loaders = {"nanotrack": _load_nanotrack, "sam2": partial(_load_sam2, size=size)}
    factories = [loaders[name](Path(directory), device) for name, directory in models.items()]  # type: ignore[operator]

    def create_step(batch_size: int) -> Step:
        steps = [factory(batch_size) for factory in factories]

        def run_steps() -> tuple[()]:
            for step in steps:
                step()
            return ()

        graphed = GraphedFunction(run_steps, is_enabled=device == "cuda")
        for _ in range(EAGER_CALL_COUNT + CHECKED_CALL_COUNT if device == "cuda" else 0):
            graphed()
        return graphed

    rates = {}
    for precision in precisions:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16-mixed"):
            rates[precision] = find_best_batch(create_step, batch_sizes, device, seconds)
    return rates


def _generate_crops(batch_size: int, side: int, device: str) -> torch.Tensor:
    return torch.randint(256, (batch_size, side, side, 3), dtype=torch.uint8).to(device)


def _load_nanotrack(weights_root: Path, device: str) -> Callable[[int], Step]:
    stages = NanoTrack.load(weights_root)
    template, search = (stage.get_module().to(device) for stage in (stages.template, stages.search))

    def create_step(batch_size: int) -> Step:
        kernels = template(_generate_crops(batch_size, 127, device))
        return partial(search, _generate_crops(batch_size, 255, device), *kernels)

    return create_step


def _load_sam2(directory: Path, device: str, size: int) -> Callable[[int], Step]:
    from sotlab.trackers.sam2.network import load_modules

    modules = {name: module.to(device) for name, module in load_modules(directory, size).items()}

    def create_step(batch_size: int) -> Step:
        def create_zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(batch_size, *shape, device=device)

        images, masks, flags = (
            _generate_crops(batch_size, size, device),
            create_zeros(size, size),
            create_zeros(),
        )
        memory = modules["memory_encoder"](modules["image_encoder"](images)[-1], masks, flags)
        bias = create_zeros(MEMORY_COUNT * memory[0].shape[1] + POINTER_COUNT * TOKENS_PER_POINTER)
        bank = (
            create_zeros(POINTER_COUNT, POINTER_WIDTH),
            create_zeros(POINTER_COUNT),
            bias,
            *(torch.stack([part] * MEMORY_COUNT, dim=1) for part in memory),
        )
        prompt = create_zeros(1, 2), create_zeros(1).long() - 1, flags

        def step() -> None:
            fine, middle, tokens = modules["image_encoder"](images)
            modules["point_decoder"](fine, middle, modules["memory_attention"](tokens, *bank), *prompt)
            modules["memory_encoder"](tokens, masks, flags)

        return step

    return create_step
