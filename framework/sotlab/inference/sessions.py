"""ONNX Runtime sessions on the CPU cores that are assigned to this process."""

import os
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from sotlab.utils.processes import get_default_worker_count

ERROR_LOG_LEVEL = 3
INT8_PRODUCT_GRAPH = """
    <ir_version: 9, opset_import: ["": 20]>
    product (uint8[16, 16] a, int8[16, 16] b) => (int32[16, 16] c) { c = MatMulInteger(a, b) }
"""

_settings = SimpleNamespace(thread_count=None)


def set_thread_count(count: int | None) -> None:
    """Run each network on `count` threads from now on, or on all cores if it is None."""
    _settings.thread_count = count


def import_onnxruntime() -> Any:
    """Import and return ONNX Runtime, with its telemetry disabled."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # for Windows' event tracing
    return onnxruntime


@cache
def _has_int8_overflow() -> bool:
    """Return whether the fastest 8-bit matrix product overflows, as on x86 processors without VNNI."""
    from onnx.parser import parse_model

    session = OnnxSession(parse_model(INT8_PRODUCT_GRAPH).SerializeToString())
    (product,) = session.run([np.full((16, 16), 255, np.uint8), np.full((16, 16), 127, np.int8)])
    return bool((product != 16 * 255 * 127).any())


class OnnxSession:
    """A CPU session for the serialized `graph`. `int8` states that it is quantised."""

    def __init__(self, graph: bytes, *, int8: bool = False) -> None:
        runtime = import_onnxruntime()
        self._thread_count = _settings.thread_count
        options = runtime.SessionOptions()
        options.intra_op_num_threads = self._thread_count or get_default_worker_count()
        options.log_severity_level = ERROR_LOG_LEVEL
        # Sessions alternate, so the threads of one must not spin while the next is running.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if int8 and _has_int8_overflow():
            options.add_session_config_entry("session.x64quantprecision", "1")  # slower, but exact
        self._session = runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._input_names = [node.name for node in self._session.get_inputs()]

    def has_current_thread_count(self) -> bool:
        """Return whether the session was created with the current value of `set_thread_count`."""
        return self._thread_count == _settings.thread_count

    def run(self, arrays: list[Any]) -> list[Any]:
        """Return the graph's outputs for the input `arrays`."""
        return self._session.run(None, dict(zip(self._input_names, arrays, strict=True)))
