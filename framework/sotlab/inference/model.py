"""Built-in models, which load PyTorch only for a GPU or to export a graph that is not cached."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from sotlab.inference.sessions import OnnxSession
from sotlab.inference.weights import get_cache_directory, hash_model_file
from sotlab.structures.steps import PortableNetwork
from sotlab.utils.clock import pause_timer
from sotlab.utils.errors import InputError, TrackerLoadError
from sotlab.utils.files import hash_file, hash_values, read_cache_entry, write_cache_entry
from sotlab.worker.determinism import isolate_random_state
from sotlab.worker.tracing import journal
from sotlab.worker.tracing.files import record_import

EXPORTER_PATH = Path(__file__).with_name("export.py")
EXPORTER_LIBRARIES = ("torch", "onnxscript", "onnxruntime")


@dataclass(frozen=True, eq=False)
class LazyModel:
    """`build` returns the PyTorch modules by name. The other fields determine their cache `key`."""

    build: Callable[[], Mapping[str, Any]]
    weights: list[Path]
    code: list[Path]
    settings: tuple[Any, ...]
    libraries: tuple[str, ...] = ()

    @cached_property
    def modules(self) -> Mapping[str, Any]:
        with pause_timer(), isolate_random_state(), _use_float32():
            try:
                return {name: module.eval().requires_grad_(False) for name, module in self.build().items()}
            except InputError as error:
                raise TrackerLoadError(error) from error

    @cached_property
    def key(self) -> str:
        sources = [EXPORTER_PATH, *sorted(self.code)]
        for source in sources:  # a run depends on them, even if a cache hit avoids their import
            record_import(str(source))
        weights = [hash_model_file(path) for path in self.weights]
        versions = [version(name) for name in (*EXPORTER_LIBRARIES, *self.libraries)]
        return hash_values(weights, [hash_file(source) for source in sources], versions, self.settings)


@dataclass(eq=False)
class ModelStage(PortableNetwork):
    """The module `name` of `model`, which returns a tensor or a tuple of tensors.

    With `int8`, its linear layers are quantised on the CPU. Each input shape is exported separately, unless
    `any_size` declares a single input image (H, W, 3) of variable size.
    """

    model: LazyModel
    name: str
    int8: bool = False
    any_size: bool = False
    _sessions: dict[Any, OnnxSession] = field(default_factory=dict, repr=False)

    def get_module(self) -> Any:
        return self.model.modules[self.name]

    def run_on_cpu(self, inputs: tuple[Any, ...]) -> Any:
        arrays = [np.asarray(value, order="C")[None] for value in inputs]
        layout = () if self.any_size else tuple([(array.shape, array.dtype.char) for array in arrays])
        if layout not in self._sessions or not self._sessions[layout].has_current_thread_count():
            with pause_timer(), journal.suspend_tracing():
                self._sessions[layout] = OnnxSession(self._load_or_export(layout, arrays), int8=self.int8)
        outputs = tuple([output[0] for output in self._sessions[layout].run(arrays)])
        return outputs if len(outputs) > 1 else outputs[0]

    def _load_or_export(self, layout: Any, arrays: list[Any]) -> bytes:
        key = hash_values(self.model.key, self.int8, layout)[:24]
        path = get_cache_directory() / f"{self.name}-{key}.onnx"
        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):
                if not path.exists():  # only one process exports it, since each would need gigabytes
                    from filelock import FileLock

                    stack.enter_context(FileLock(path.with_suffix(".lock")))
            if (graph := read_cache_entry(path)) is None:
                from sotlab.inference.export import export_onnx

                with isolate_random_state(), _use_float32():
                    graph = export_onnx(self.get_module(), arrays, int8=self.int8, any_size=self.any_size)
                write_cache_entry(path, graph)
        return graph


@contextmanager
def _use_float32() -> Iterator[None]:
    """Make float32 the default dtype in the block, since a plugin or its script may have set another."""
    import torch

    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(dtype)
