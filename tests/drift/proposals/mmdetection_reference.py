"""Run in the mmdetection environment: write random weights, and the boxes of mmdetection's loader."""

import sys
from pathlib import Path

import mmdet
import numpy as np
import torch
from mmcv.ops import MaskedConv2d
from mmdet.apis import inference_detector, init_detector
from mmdet.registry import MODELS
from mmdet.utils import register_all_modules
from mmengine import Config

CONFIGS = Path(mmdet.__file__).parent / ".mim/configs"


def save_random_weights(config, path, head="bbox_head."):
    torch.manual_seed(0)
    weights = MODELS.build(Config.fromfile(CONFIGS / config).model).state_dict()
    weights = {key.replace("bbox_head.", head): value for key, value in weights.items()}
    torch.save({"meta": {}, "state_dict": weights}, path)


ga_rpn_config, ga_rpn_name, other_config = sys.argv[1:]
register_all_modules()
save_random_weights(other_config, "other.pth")
save_random_weights(ga_rpn_config, ga_rpn_name, "rpn_head.")  # the head's name in the published file
torch.save({"state_dict": {}}, "empty.pth")
Path("strict.py").write_text(
    f"_base_ = {str(CONFIGS / ga_rpn_config)!r}\nmodel = dict(rpn_head=dict(loc_filter_thr=2))\n"
)

detector = init_detector(CONFIGS / ga_rpn_config, ga_rpn_name, palette="rng", device="cpu")
detector.cfg.test_dataloader.dataset.pipeline[1].scale = (256, 256)
assert type(detector.bbox_head).__name__ == "GARPNHead"
for layer in detector.modules():
    if isinstance(layer, MaskedConv2d):
        layer.forward = lambda features, mask, layer=layer: torch.nn.Conv2d.forward(layer, features)
np.save("expected.npy", inference_detector(detector, np.load("image.npy")).pred_instances.bboxes[:20].numpy())
