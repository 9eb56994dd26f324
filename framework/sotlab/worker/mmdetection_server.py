"""The process that runs an mmdetection model, in mmdetection's environment."""

from __future__ import annotations

import sys
import warnings
from pathlib import Path
from typing import Any

from sotlab.utils.errors import InputError
from sotlab.worker.ipc import ignore_job_signals, open_connection, serve_calls


def main(handle: str) -> None:
    """Serve an `MMDetectionServer` on the connection `handle` until the client closes it."""
    ignore_job_signals()
    serve_calls(open_connection(handle), MMDetectionServer(), ("load",))


class MMDetectionServer:
    def load(self, config: str, checkpoint: str, size: int | None, device: str, is_trusted: bool) -> None:
        """Build the model of `config` on `device`. Only a checkpoint that `is_trusted` may run code."""
        try:
            import mmdet
            import torch
            from mmcv.ops import MaskedConv2d
            from mmdet.registry import MODELS
            from mmdet.utils import get_test_pipeline_cfg, register_all_modules
            from mmengine import Config
        except (AssertionError, ImportError) as error:  # it asserts the versions of mmcv and mmengine
            message = f"cannot import mmdetection under {sys.executable} ({str(error).splitlines()[0]})"
            remedy = "set proposals.python to the environment that docs/drift-thesis.md describes"
            raise InputError(f"proposals=mmdet {message}: {remedy}") from error
        try:
            torch.empty(0, device=device)
        except (AssertionError, ImportError, RuntimeError, TypeError) as error:
            message = f"torch under {sys.executable} cannot use the device {device!r}"
            raise InputError(f"{message}: set proposals.device=cpu") from error

        register_all_modules()
        bundled = Path(mmdet.__file__).parent / ".mim" / "configs"
        if not (paths := [path for path in (Path(config).expanduser(), bundled / config) if path.is_file()]):
            remedy = f"set proposals.config to a file, or a path in {bundled}"
            raise InputError(f"there is no config {config}: {remedy}")
        settings = Config.fromfile(str(paths[0]))
        for step in get_test_pipeline_cfg(settings):
            if size is not None and "scale" in step:
                step["scale"] = (size, size)
        model = MODELS.build(settings.model)
        model.cfg = settings
        _load_weights(model, checkpoint, Path(config).name, is_trusted=is_trusted)
        if torch.device(device).type == "cpu":
            for layer in model.modules():
                if isinstance(layer, MaskedConv2d):
                    # It has no CPU kernel. Without its mask it gives the same values wherever they are read.
                    layer.register_forward_pre_hook(lambda _, inputs: inputs[:1])
        self._model = model.to(device).eval()

    def detect(self, pixels: bytes, shape: tuple[int, ...], max_count: int) -> list[list[float]]:
        """Return the corners of the `max_count` best boxes in the BGR image of `pixels` and `shape`."""
        import numpy as np
        from mmdet.apis import inference_detector

        image = np.frombuffer(pixels, np.uint8).reshape(shape).copy()
        try:
            instances = inference_detector(self._model, image).pred_instances
        except (RuntimeError, ValueError) as error:
            if "non-empty list" not in str(error):
                raise
            return []  # guided anchoring fails in torch.cat when no location passes its threshold
        return instances.bboxes[instances.scores.argsort(descending=True)[:max_count]].tolist()


def _load_weights(model: Any, checkpoint: str, config_name: str, *, is_trusted: bool) -> None:
    """Load `checkpoint` strictly: mmdetection would only log a mismatch, and keep random weights."""
    import torch

    try:
        with warnings.catch_warnings():  # PyTorch 2.1 warns of its own call
            warnings.filterwarnings("ignore", "TypedStorage is deprecated")
            content = torch.load(checkpoint, map_location="cpu", weights_only=not is_trusted)
    except Exception as error:  # unpickling a damaged file can raise nearly anything
        raise InputError(
            f"{checkpoint} is not a checkpoint that torch can read: download it again"
        ) from error
    remedy = f"use the checkpoint that goes with {config_name}"
    try:
        missing, _ = model.load_state_dict(content.get("state_dict", content), strict=False)
    except RuntimeError as error:
        raise InputError(f"{checkpoint} has weights of other shapes: {remedy}") from error
    if missing:
        raise InputError(f"{checkpoint} has no {missing[0]}: {remedy}")
