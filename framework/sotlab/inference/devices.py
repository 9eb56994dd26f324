"""Validation of the `trainer` settings, and their resolution to this machine's devices."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from sotlab.utils.errors import InputError
from sotlab.utils.validation import NonNegativeInt, PositiveInt, is_valid_value, validate_value
from sotlab.worker.tracker_host import NetworkSettings

REQUIRED_SETTINGS = ("accelerator", "devices", "precision", "batch_size")
Batching = Literal["auto", "shared", "none"]
Accelerator = Literal["cpu", "gpu", "cuda", "mps", "auto"]
# Weights stay in float32 under all of these, since all runs of a process share one loaded network.
Precision = Literal["32", "32-true", "bf16-mixed", "16-mixed"]
ALL_DEVICES = ("auto", -1)
CGROUP_FILE, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, for cgroups 2 and 1: the limit's file, and the field of the usage without the page cache.
CGROUP_MEMORY_NAMES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
NO_GPU_MESSAGE = "PyTorch finds no {}: use trainer=cpu, or install a build of torch for your GPU"


@dataclass(frozen=True)
class DeviceConfig:
    """`kind` is cpu, cuda or mps, and `gpus` are the selected values for `CUDA_VISIBLE_DEVICES`.

    `server_address` is set for a worker whose checkout calls a shared network.
    `error` is the reason why the settings cannot be met, and applies only to a tracker that needs a device.
    """

    kind: str = "cpu"
    gpus: tuple[str, ...] = ()
    precision: str = "32-true"
    batch_size: int = 1
    batching: str = "auto"
    server_address: str | None = None
    error: str | None = None

    @property
    def name(self) -> str:
        """The `device` argument of a tracker. Only one GPU is visible to each worker."""
        return "cuda:0" if self.kind == "cuda" else self.kind

    @property
    def network_settings(self) -> NetworkSettings:
        return NetworkSettings(self.name, self.precision, self.server_address)

    def get_metadata(self) -> dict[str, str]:
        """Return the settings that are part of a run's key."""
        metadata = {"accelerator": self.kind, "precision": self.precision}
        if (self.kind, self.precision) == ("cpu", "32-true") and self.batching != "shared":
            return metadata  # the built-in networks then run one sample at a time
        return metadata | {"batching": self.batching if self.batch_size > 1 else "none"}


def resolve_devices(trainer: Mapping[str, Any], *, has_external_torch: bool = False) -> DeviceConfig:
    """Resolve `trainer`. With `has_external_torch`, also count GPUs that sotlab's PyTorch cannot use."""
    _validate_trainer(trainer)
    accelerator, selection = trainer["accelerator"], trainer["devices"]
    precision = "32-true" if str(trainer["precision"]) == "32" else trainer["precision"]
    batching = trainer.get("batching", "auto")
    batch_size = 1 if batching == "none" else trainer["batch_size"]
    devices, gpu_count = DeviceConfig(precision=precision, batch_size=batch_size, batching=batching), 0
    if accelerator in ("gpu", "cuda", "auto"):
        driver_count = len(list_nvidia_gpus()) if has_external_torch else 0
        gpu_count = driver_count or import_module("torch").cuda.device_count()
    if not gpu_count:
        if accelerator in ("gpu", "mps", "auto") and import_module("torch").backends.mps.is_available():
            devices = replace(devices, kind="mps", gpus=("mps",))
        return replace(devices, error=_find_error_without_cuda(trainer, devices.kind))
    count = gpu_count if selection in ALL_DEVICES else selection
    indices = range(count) if isinstance(count, int) else selection
    if max(indices) >= gpu_count:
        raise InputError(f"trainer.devices={selection} is out of range; select from {list(range(gpu_count))}")
    names = _get_visible_gpus() or list(map(str, range(gpu_count)))
    return replace(devices, kind="cuda", gpus=tuple(names[index] for index in indices))


def list_nvidia_gpus() -> list[str]:
    """Return the model names of the visible GPUs from the driver, which is faster than importing PyTorch."""
    if shutil.which("nvidia-smi") is None:
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    models = re.findall(r"^GPU \d+: (.*?)(?: \(UUID.*)?$", listing, re.MULTILINE)
    if (visible := _get_visible_gpus()) is None or not models:
        return models
    return [models[int(name) if name.isdigit() and int(name) < len(models) else 0] for name in visible]


def read_free_gpu_bytes(devices: DeviceConfig) -> int | None:
    """Return the free memory of the fullest GPU that a tracker may use, or None if it is unknown."""
    if devices.kind == "mps":
        return read_free_host_bytes()
    names = devices.gpus or (_get_visible_gpus() or ["0"])[:1]
    query = [
        "nvidia-smi",
        f"--id={','.join(names)}",
        "--query-gpu=memory.free",
        "--format=csv,noheader,nounits",
    ]
    with suppress(OSError, ValueError):
        return min(map(int, subprocess.run(query, capture_output=True, check=False).stdout.split())) * 2**20
    return None


def read_free_host_bytes() -> int:
    """Return the available main memory, within the limits of this process's cgroups, as under Slurm."""
    import psutil

    amounts = [psutil.virtual_memory().available]
    with suppress(OSError):
        for controller, path in re.findall(r"^\d+:(|memory):/(.*)$", CGROUP_FILE.read_text(), re.MULTILINE):
            limit_name, usage_field = CGROUP_MEMORY_NAMES[controller]
            for group in (Path(path), *Path(path).parents):
                directory = CGROUP_ROOT / controller / group
                with suppress(OSError, ValueError):  # the group has no limit
                    usage = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                    amounts.append(int((directory / limit_name).read_text()) - int(usage.get(usage_field, 0)))
    return min(amounts)


def get_processor_name() -> str:
    """Return the model name of the CPU."""
    with suppress(OSError):
        if model := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return model[1].strip()
    return platform.processor() or platform.machine()


def _get_visible_gpus() -> list[str] | None:
    """Return the GPUs to which Slurm or the user restricts the job, or None without a restriction."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return None
    names = map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    return [name for name in names if name not in ("", "-1", "NoDevFiles")]


def _validate_trainer(trainer: Mapping[str, Any]) -> None:
    if set(trainer) - {"batching"} != set(REQUIRED_SETTINGS):
        raise InputError(
            f"trainer takes {', '.join(REQUIRED_SETTINGS)} and batching, not {', '.join(trainer)}"
        )
    validate_value("trainer.batching", trainer.get("batching", "auto"), Batching)
    validate_value("trainer.accelerator", trainer["accelerator"], Accelerator)
    validate_value("trainer.precision", str(trainer["precision"]), Precision)
    validate_value("trainer.batch_size", trainer["batch_size"], Annotated[int, Meta(ge=1, le=1024)])
    devices = trainer["devices"]
    is_index_list = is_valid_value(devices, list[NonNegativeInt]) and 0 < len(set(devices)) == len(devices)
    if not (devices in ALL_DEVICES or is_valid_value(devices, PositiveInt) or is_index_list):
        raise InputError(f"trainer.devices must be auto, a count or a list such as [0,2], not {devices!r}")


def _find_error_without_cuda(trainer: Mapping[str, Any], kind: str) -> str | None:
    if kind == "cpu" and trainer["accelerator"] not in ("cpu", "auto"):
        return NO_GPU_MESSAGE.format("Apple GPU" if trainer["accelerator"] == "mps" else "CUDA GPU")
    if (selection := trainer["devices"]) not in (*ALL_DEVICES, 1):
        return f"trainer.devices={selection} selects CUDA GPUs, but the device is {kind}: use workers=N"
    if kind == "cpu" and trainer["precision"] == "16-mixed":
        return "trainer.precision=16-mixed needs a GPU: on the CPU use 32-true or bf16-mixed"
    return None
