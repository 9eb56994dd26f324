"""Process-wide state that affects results: random seeds, library settings and kernel dispatch."""

from __future__ import annotations

import ctypes
import os
import platform
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sotlab.utils.errors import TrackerLoadError

# Native code reads these to select its kernels, which tracing cannot observe.
DISPATCH_PATTERN = re.compile(
    r"OPENCV_(?!LOG|FFMPEG|VIDEOIO|TRACE|TEMP|DIR|DUMP)\w+|NPY_\w+_CPU_FEATURES|OPENBLAS_CORETYPE"
    r"|MKL_(CBWR|ENABLE_INSTRUCTIONS|DEBUG_CPU_TYPE)|(ONEDNN|DNNL)_\w*(ISA|FPMATH)\w*|ATEN_CPU_CAPABILITY"
    r"|NUMBA_(CPU_\w+|DISABLE_(JIT|INTEL_SVML)|ENABLE_AVX|OPT)|CUBLAS_WORKSPACE_CONFIG|TORCH_ALLOW_TF32\w+"
)
CPU_FEATURE_PATTERN = re.compile(r"\b(?:s?sse\w*|avx\w*|amx\w*|fma|f16c|asimd\w*|sve\w*|GenuineIntel)\b")

_seeds = {"cv2": 0, "torch": 0}  # kept for a library that is first imported during a run


def seed_everything(seed: int) -> None:
    """Seed the global generators of Python, NumPy, C, OpenCV and PyTorch with `seed`."""
    random.seed(seed)
    np.random.seed(seed)
    ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).srand(seed)  # OpenCV's MIL calls rand()
    for library in _seeds:
        seed_library(library, seed)


def seed_library(name: str, seed: int | None = None) -> None:
    """Seed the library `name`, if it is imported, with `seed` or else with its last one."""
    _seeds[name] = _seeds[name] if seed is None else seed
    if library := sys.modules.get(name):
        (library.manual_seed if name == "torch" else library.setRNGSeed)(_seeds[name])


@contextmanager
def isolate_random_state() -> Iterator[None]:
    """Use seed 0 in the block, then restore the generators. Those of C and OpenCV cannot be saved."""
    seed, python_state, numpy_state = _seeds["torch"], random.getstate(), np.random.get_state()
    torch = sys.modules.get("torch")
    cpu_state = None if torch is None else torch.get_rng_state()
    gpu_states = torch.cuda.get_rng_state_all() if torch and torch.cuda.is_initialized() else []
    random.seed(0)
    np.random.seed(0)
    seed_library("torch", 0)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        seed_library("torch", seed)
        if torch is not None:
            torch.set_rng_state(cpu_state)
            torch.cuda.set_rng_state_all(gpu_states)


class SettingAccessor(NamedTuple):
    """`get` and `set` take the library's module. Values have built-in types, for any interpreter."""

    default: Any
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], Any]


def _define_cudnn_setting(name: str, *, default: bool) -> SettingAccessor:
    getter = attrgetter(f"backends.cudnn.{name}")
    return SettingAccessor(default, getter, lambda torch, value: setattr(torch.backends.cudnn, name, value))


SETTING_ACCESSORS = {
    "torch.default_dtype": SettingAccessor(
        "float32",
        lambda torch: str(torch.get_default_dtype()).partition(".")[2],
        lambda torch, value: torch.set_default_dtype(getattr(torch, value)),
    ),
    "torch.default_device": SettingAccessor(
        "cpu",
        lambda torch: torch.get_default_device().type,  # only one GPU is visible to a worker
        lambda torch, value: torch.set_default_device(value),
    ),
    "torch.deterministic_algorithms": SettingAccessor(
        False,
        lambda torch: torch.are_deterministic_algorithms_enabled(),
        lambda torch, value: torch.use_deterministic_algorithms(value),
    ),
    "torch.cudnn.enabled": _define_cudnn_setting("enabled", default=True),
    "torch.cudnn.benchmark": _define_cudnn_setting("benchmark", default=False),
    "torch.cudnn.deterministic": _define_cudnn_setting("deterministic", default=False),
    "cv2.useOptimized": SettingAccessor(
        True, lambda cv2: cv2.useOptimized(), lambda cv2, value: cv2.setUseOptimized(value)
    ),
    "cv2.ipp.useIPP": SettingAccessor(
        True, lambda cv2: cv2.ipp.useIPP(), lambda cv2, value: cv2.ipp.setUseIPP(value)
    ),
}


def get_library_settings(libraries: tuple[str, ...]) -> dict[str, Any]:
    """Return the settings of `libraries` that differ from their defaults in this process."""
    return {
        name: value
        for name, setting in SETTING_ACCESSORS.items()
        if (library := name.partition(".")[0]) in libraries and library in sys.modules
        if (value := setting.get(sys.modules[library])) != setting.default
    }


def apply_library_setting(name: str, value: Any) -> None:
    """Set the setting `name` of an imported library to the calling script's `value`."""
    try:
        SETTING_ACCESSORS[name].set(sys.modules[name.partition(".")[0]], value)
    except (AttributeError, RuntimeError, TypeError) as error:
        message = f"the script's {name}={value} cannot be set in the tracker's process ({error}); unset it"
        raise TrackerLoadError(message) from error


def get_dispatch_variables() -> dict[str, str]:
    """Return the environment variables that select a library's kernels."""
    return {name: value for name, value in os.environ.items() if DISPATCH_PATTERN.fullmatch(name)}


def get_processor_features() -> list[str]:
    """Return the instruction sets by which libraries select their kernels."""
    with suppress(OSError):
        return sorted({*CPU_FEATURE_PATTERN.findall(Path("/proc/cpuinfo").read_text().partition("\n\n")[0])})
    return [platform.machine()]
