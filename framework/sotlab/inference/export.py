"""Export of a PyTorch module to an ONNX graph with a batch size of 1."""

import ast
import logging
import tempfile
import warnings
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from sotlab.inference.sessions import import_onnxruntime

OPSET_VERSION = 20
EXAMPLE_IMAGE_SHAPE = (1, 200, 260, 3)

logger = logging.getLogger(__name__)


def export_onnx(module: torch.nn.Module, examples: list[Any], *, int8: bool, any_size: bool) -> bytes:
    """Return the graph of `module` for inputs like `examples`, or with `any_size` for an image of any size.

    `int8` quantises the linear layers, except in the submodules that `module.kept_in_float` names.
    """
    logger.warning("Preparing the network %s for the CPU, once", type(module).__name__)
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        inputs, free_axes = tuple(torch.tensor(example) for example in examples), None
        if any_size:  # an example of a few pixels would specialise some feature maps to size 1
            inputs = (torch.zeros(EXAMPLE_IMAGE_SHAPE, dtype=inputs[0].dtype),)
            free_axes = [dict.fromkeys((1, 2), torch.export.Dim.DYNAMIC)]
        program: Any = torch.onnx.export(
            module, inputs, dynamo=True, dynamic_shapes=free_axes, opset_version=OPSET_VERSION, verbose=False
        )
        graph = program.model_proto
        return _quantize(graph, getattr(module, "kept_in_float", ())) if int8 else graph.SerializeToString()


def _quantize(graph: Any, excluded_modules: Collection[str]) -> bytes:
    import_onnxruntime()
    from onnxruntime.quantization import quantize_dynamic

    excluded = [node.name for node in graph.graph.node if not _get_scopes(node).isdisjoint(excluded_modules)]
    del graph.graph.value_info[:]  # the quantiser transposes some weights, and infers all shapes again
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "graph.onnx")
        quantize_dynamic(graph, path, ["MatMul"], per_channel=True, nodes_to_exclude=excluded)
        return path.read_bytes()


def _get_scopes(node: Any) -> set[str]:
    """Return the names of the submodules that produced `node`."""
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    return set(ast.literal_eval(metadata.get("pkg.torch.onnx.name_scopes", "[]")))
