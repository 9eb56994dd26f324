"""A one-stream transformer tracker with the interface of the OSTrack family."""

import fcntl
import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

TEMPLATE_SIZE, SEARCH_SIZE, HEAD_WIDTH = 128, 256, 64


class Network(nn.Module):
    """A call takes at least `latency` seconds for any batch, and blocks other processes' calls."""

    def __init__(self, width: int, depth: int, patch_size: int, latency: float) -> None:
        super().__init__()
        self.latency, self.side = latency, SEARCH_SIZE // patch_size
        self.embedding = nn.Conv2d(3, width, patch_size, patch_size)
        self.positions = nn.Parameter(
            0.02 * torch.randn(self.side**2 + (TEMPLATE_SIZE // patch_size) ** 2, width)
        )
        options: Any = {"activation": "gelu", "batch_first": True, "norm_first": True}
        head_count = max(width // HEAD_WIDTH, 1)
        blocks = (nn.TransformerEncoderLayer(width, head_count, 4 * width, **options) for _ in range(depth))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))
        self.head = nn.Linear(width, 3)

    def forward(self, template: Tensor, search: Tensor) -> dict[str, Tensor]:
        if self.latency:
            with Path(__file__).open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                time.sleep(self.latency)
        tokens = torch.cat([self.embedding(crop).flatten(2) for crop in (search, template)], dim=2)
        outputs = self.head(self.blocks(tokens.transpose(1, 2) + self.positions)[:, : self.side**2])
        return {"score_map": outputs[..., 0].sigmoid(), "offset_map": outputs[..., 1:].tanh()}


class StandIn:
    """Moves a box of constant size by the scores' weighted mean offset."""

    def __init__(self, params: Any) -> None:
        network = Network(**params.network)
        network.load_state_dict(torch.load(params.checkpoint, map_location="cpu")["net"])
        self.network, self.search_factor = network.cuda().eval(), params.search_factor

    def initialize(self, image: np.ndarray, info: dict[str, Any]) -> None:
        box = np.array(info["init_bbox"], float)
        self.centre, self.size = box[:2] + box[2:] / 2, box[2:]
        self.template = self._crop_target(image, TEMPLATE_SIZE)

    def track(self, image: np.ndarray, info: dict[str, Any]) -> dict[str, Any]:
        with torch.no_grad():
            outputs = self.network.forward(
                template=self.template, search=self._crop_target(image, SEARCH_SIZE)
            )
        offset = (outputs["score_map"][..., None] * outputs["offset_map"]).mean(dim=(0, 1)).tolist()
        self.centre = np.clip(self.centre + self.size * offset / 2, 0, image.shape[1::-1])
        return {"target_bbox": [*(self.centre - self.size / 2), *self.size]}

    def _crop_target(self, image: np.ndarray, input_size: int) -> Tensor:
        side = round(np.sqrt(self.size.prod()) * self.search_factor * input_size / SEARCH_SIZE)
        crop = cv2.resize(
            cv2.getRectSubPix(image, (side, side), self.centre.tolist()), (input_size, input_size)
        )
        return torch.tensor(crop).cuda().permute(2, 0, 1)[None].float() / 64 - 2


def get_tracker_class() -> type[StandIn]:
    """Return the tracker, under the name that the family's loaders call."""
    return StandIn
