"""DETR's PyTorch module, imported only for a GPU or an ONNX export."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sotlab.inference.weights import IMAGENET_MEAN, IMAGENET_STD, load_pretrained, silence_transformers

# Maps the checkpoints' keys to those of transformers' ResNet.
BACKBONE_KEYS = {
    r"\.model\.conv1\.": ".model.embedder.embedder.convolution.",
    r"\.model\.bn1\.": ".model.embedder.embedder.normalization.",
    r"\.downsample\.0\.": ".shortcut.convolution.",
    r"\.downsample\.1\.": ".shortcut.normalization.",
    **{rf"\.conv{n + 1}\.": f".layer.{n}.convolution." for n in range(3)},
    **{rf"\.bn{n + 1}\.": f".layer.{n}.normalization." for n in range(3)},
    **{rf"\.layer{n + 1}\.": f".encoder.stages.{n}.layers." for n in range(4)},
}


class DetrNetwork(nn.Module):
    """Maps uint8 RGB images (B, H, W, 3) to each query's no-object log-probability and box."""

    def __init__(self, directory: Path, config: dict[str, Any]) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(IMAGENET_MEAN))
        self.std = nn.Buffer(torch.tensor(IMAGENET_STD))
        with silence_transformers() as transformers:
            model_class = transformers.DetrForObjectDetection
            options = {"config": transformers.DetrConfig.from_dict(config), "key_mapping": BACKBONE_KEYS}
            self.network = load_pretrained(model_class, directory, "set another proposals.model", **options)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        output = self.network(((images.float() / 255 - self.mean) / self.std).permute(0, 3, 1, 2))
        return output.logits.log_softmax(dim=-1)[..., -1], output.pred_boxes
