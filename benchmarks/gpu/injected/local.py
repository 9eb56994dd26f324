"""The `local.py` of a checkout's temporary copy. All its paths are inside the copy."""

import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

ROOT = Path(__file__).parents[3]


def local_env_settings() -> SimpleNamespace:
    """Return the paths that the test script and the parameter files read."""
    output = ROOT / "benchmark"
    return SimpleNamespace(
        prj_dir=str(ROOT),
        save_dir=str(output),
        results_path=str(output / "results"),
        got10k_path=str(output / "got10k"),
    )


def _instrument_script(device: str) -> None:
    """Print a marker for each frame that is read, and redirect `.cuda()` unless `device` is a GPU."""
    import cv2
    import torch

    read_image = cv2.imread

    def read_and_report(*arguments: Any) -> Any:
        os.write(1, b"+frame\n")
        return read_image(*arguments)

    cv2.imread = read_and_report  # type: ignore[assignment]
    if device == "cpu":
        torch.Tensor.cuda = torch.nn.Module.cuda = lambda value, *_, **__: value  # type: ignore[assignment,method-assign]


if "BENCHMARK_DEVICE" in os.environ:  # it is not set for sotlab's jobs
    _instrument_script(os.environ["BENCHMARK_DEVICE"])
