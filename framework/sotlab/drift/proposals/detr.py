"""DETR (Carion et al. 2020) as a class-agnostic proposal source, through Hugging Face transformers."""

import json
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import cv2
import numpy as np
from msgspec import Meta

from sotlab.boxes import FloatArray, Image, make_centred_boxes
from sotlab.inference import weights as hub
from sotlab.inference.model import LazyModel, ModelStage
from sotlab.structures.steps import Request, run_requests
from sotlab.trackers.base import Component
from sotlab.utils.errors import InputError
from sotlab.utils.validation import PositiveInt
from sotlab.worker.model_cache import load_immutable_once

RESNET_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}


@dataclass(kw_only=True)
class Detr(Component):
    """`model` is `REPOSITORY[@REVISION]` on the hub, or a directory. `size` is the input's longer side."""

    model: str = "facebook/detr-resnet-50"
    size: Annotated[int, Meta(ge=32)] = 256
    max_proposals: PositiveInt = 5
    device: str = "cpu"

    @classmethod
    def weight_files(cls, **params: Any) -> list[Path]:
        source = cls(**params)
        files = _fetch_model_files(source.model)
        _read_config(files[0])
        if source.device != "cpu":
            _validate_device(source.device)
        return files

    def propose(self, image: Image) -> FloatArray:
        image_size = np.array(image.shape[1::-1])
        resized = cv2.resize(image, np.ceil(image_size * self.size / image_size.max()).astype(int).tolist())
        request = Request(_load_stage(self.model), (cv2.cvtColor(resized, cv2.COLOR_BGR2RGB),))
        ((no_object_scores, boxes),) = run_requests([request], self.device)
        best = boxes[no_object_scores.argsort()[: self.max_proposals]]
        return make_centred_boxes(best[:, :2] * image_size, best[:, 2:] * image_size)


def _validate_device(device: str) -> None:
    import torch

    try:
        torch.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise InputError(f"torch cannot use proposals.device={device!r}; set proposals.device=cpu") from error


def _fetch_model_files(model: str) -> list[Path]:
    if find_spec("transformers") is None:
        remedy = "run pip install '.[detr]' in sotlab's checkout, or set proposals=edgeboxes"
        raise InputError(f"proposals=detr needs the package transformers; {remedy}")
    local = "set proposals.model to a directory with DETR's config.json and model.safetensors"
    return hub.fetch_model_files(model, f"check the name and connection, {local}, or set proposals=edgeboxes")


def _read_config(path: Path) -> dict[str, Any]:
    """Return the DETR config in `path`, with the backbone declared as transformers' ResNet.

    The published checkpoints name timm's identical ResNet, which needs timm and a matching torchvision.
    """
    config = json.loads(path.read_bytes())
    backbone = config.get("backbone_config") or config  # transformers 5 saves the former
    if backbone.get("model_type") == "resnet":
        return config
    is_dilated = config.get("dilation") or backbone.get("output_stride") not in (None, 32)
    if (depths := RESNET_DEPTHS.get(backbone.get("backbone"))) is None or is_dilated:
        raise InputError(f"{path}: unsupported backbone; set proposals.model=facebook/detr-resnet-50 or -101")
    resnet = {"model_type": "resnet", "depths": depths, "out_features": ["stage4"]}
    return config | {"backbone": None, "backbone_config": resnet}


@load_immutable_once
def _load_stage(model: str) -> ModelStage:
    files = _fetch_model_files(model)

    def build_modules() -> dict[str, Any]:
        from sotlab.drift.proposals.detr_network import DetrNetwork

        return {"detect": DetrNetwork(files[0].parent, _read_config(files[0]))}

    sources = [Path(hub.__file__), Path(__file__), Path(__file__).with_name("detr_network.py")]
    lazy_model = LazyModel(build_modules, files, sources, (), ("transformers",))
    return ModelStage(lazy_model, "detect", any_size=True)
