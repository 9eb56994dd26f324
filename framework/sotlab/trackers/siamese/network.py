"""The networks' base class, shared layers and checkpoint loading. Imported only for a GPU or an export."""

import codecs
import pickle
import zipfile
from collections import OrderedDict
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from sotlab.utils.errors import InputError

# NanoTrack's file also holds its optimiser's state, with NumPy scalars pickled under their old name.
SCALAR_NAME, SCALAR_CONSTRUCTOR = "numpy.core.multiarray.scalar", np.float64().__reduce__()[0]
NUMPY_GLOBALS: list[Any] = [(SCALAR_CONSTRUCTOR, SCALAR_NAME), np.dtype, np.dtypes.Float64DType]
LEGACY_GLOBALS = {
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": codecs.encode,
    SCALAR_NAME: SCALAR_CONSTRUCTOR,
    "numpy.dtype": np.dtype,
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
}


class SiameseNetwork(nn.Module):
    """Each sample of a batch has its own template."""

    def extract_features(self, images: Tensor) -> Any:
        """Return the backbone's feature maps of `images` (B, 3, H, W), which are BGR from 0 to 255."""
        raise NotImplementedError

    def compute_kernels(self, features: Any) -> tuple[Tensor, ...]:
        """Return the correlation kernels of the template's `features`; called once per sequence."""
        raise NotImplementedError

    def predict_maps(self, features: Any, *kernels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the classification and regression maps of the search region's `features` under `kernels`."""
        raise NotImplementedError


def build_conv_norm(inputs: int, outputs: int, kernel: int, bias: bool = False, **options: Any) -> list[Any]:
    """Return a convolution from `inputs` to `outputs` channels with a square `kernel`, and a batch norm."""
    return [nn.Conv2d(inputs, outputs, kernel, bias=bias, **options), nn.BatchNorm2d(outputs)]


def correlate(search: Tensor, kernels: Tensor, padding: int = 0) -> Tensor:
    """Correlate each sample of `search` (B, C, H, W) with its `kernels` (B, N, C or 1 if depthwise, k, k)."""
    groups = len(search) * (search.shape[1] // kernels.shape[2])
    maps = torch.conv2d(search.flatten(0, 1)[None], kernels.flatten(0, 1), padding=padding, groups=groups)
    return maps.reshape(len(search), -1, *maps.shape[2:])


class SiameseStage(nn.Module):
    """Applies the backbone of `network` to uint8 crops (B, H, W, 3), and then `head`."""

    def __init__(self, network: SiameseNetwork, head: Any) -> None:
        super().__init__()
        self.network, self.head = network, head

    def forward(self, crops: Tensor, *kernels: Tensor) -> Any:
        return self.head(self.network.extract_features(crops.permute(0, 3, 1, 2)), *kernels)


def load_modules(network: SiameseNetwork, checkpoint: Path) -> dict[str, nn.Module]:
    """Load `checkpoint` into `network`, and return the module of each field of `SiameseStages`."""
    load_checkpoint(network, checkpoint)
    _fuse_batch_norms(network)
    network.eval().requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    heads = {"features": nn.Identity(), "template": network.compute_kernels, "search": network.predict_maps}
    return {name: SiameseStage(network, head) for name, head in heads.items()}


def _fuse_batch_norms(network: nn.Module) -> None:
    """Fuse each batch norm of `network` into the convolution declared before it."""
    for parent in list(network.modules()):
        for (_, conv), (name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                statistics: Any = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
                conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
                setattr(parent, name, nn.Identity())


def load_checkpoint(network: nn.Module, path: Path) -> None:
    """Load `path` into `network` without executing code from it. Keys and shapes must match exactly."""
    weights = _read_state_dict(path)
    if mismatches := sorted({key for key, _ in _get_shapes(network.state_dict()) ^ _get_shapes(weights)}):
        raise InputError(
            f"{path} is not a checkpoint of this tracker ({len(mismatches)} keys are missing, unexpected or "
            f"of another shape, such as {mismatches[0]}); replace it with the authors' file"
        )
    network.load_state_dict(weights)


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    try:
        content = _unpickle_file(path)
        weights = content.get("state_dict", content)
        return {key.removeprefix("module."): torch.as_tensor(value) for key, value in weights.items()}
    except pickle.UnpicklingError as error:
        problem = "is corrupt, or holds objects that could execute code"
        raise InputError(f"{path} {problem}; replace it with the authors' file") from error
    except Exception as error:  # a corrupt file can raise any exception
        raise InputError(f"{path} is corrupt or not a checkpoint; delete it and download it again") from error


def _unpickle_file(path: Path) -> Any:
    """Unpickle `path`. `weights_only` rejects files from before PyTorch 1.6, such as the authors'."""
    if not zipfile.is_zipfile(path):
        return torch.load(path, map_location="cpu", pickle_module=_LegacyPickle, weights_only=False)
    with torch.serialization.safe_globals(NUMPY_GLOBALS):
        return torch.load(path, map_location="cpu", weights_only=True)


class _LegacyPickle:
    """A `pickle_module` for `torch.load` that resolves only `LEGACY_GLOBALS`."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in LEGACY_GLOBALS:
                raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a checkpoint")
            return LEGACY_GLOBALS[f"{module}.{name}"]

    @classmethod
    def load(cls, file: IO[bytes], **options: Any) -> Any:
        return cls.Unpickler(file, **options).load()


def _get_shapes(weights: dict[str, Tensor]) -> set[tuple[str, torch.Size]]:
    # Only training uses `num_batches_tracked`, and files from before PyTorch 0.4 lack it.
    return {(key, value.shape) for key, value in weights.items() if not key.endswith("num_batches_tracked")}
