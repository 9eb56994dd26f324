import json
import re
from importlib.util import find_spec

import numpy as np
import pytest
from skimage import data

from sotlab.boxes import compute_iou
from sotlab.drift.proposals import detr
from sotlab.drift.proposals.base import propose_in_crop
from sotlab.drift.proposals.detr import Detr
from sotlab.structures.steps import Request, run_torch_batch
from sotlab.utils.errors import InputError

needs_transformers = pytest.mark.skipif(find_spec("transformers") is None, reason="needs the extra detr")


def test_a_missing_package_raises_without_a_fallback(monkeypatch):
    monkeypatch.setattr("sotlab.drift.proposals.detr.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"proposals=detr .*transformers.*\[detr\]"):
        Detr.weight_files()


@needs_transformers
@pytest.mark.parametrize(
    ("name", "target"), [("astronaut", [10, 7, 172, 249]), ("chelsea", [0, 0, 200, 150])]
)
def test_pretrained_weights_propose_the_target_from_a_shifted_box(name, target):
    try:
        Detr.weight_files()
    except InputError as error:
        pytest.skip(str(error))
    photo = getattr(data, name)()[::2, ::2, ::-1]
    image, target = np.pad(photo, ((90, 90), (90, 90), (0, 0))), np.add(target, (90.0, 90, 0, 0))
    boxes = propose_in_crop(Detr(), image, target + np.array([30, 10, 0, 0]), 64)
    assert boxes.shape == (5, 4)
    assert compute_iou(boxes, target).max() > 0.7


@needs_transformers
def test_a_directory_without_a_model_is_rejected(tmp_path):
    with pytest.raises(InputError, match=re.escape(str(tmp_path))):
        Detr.weight_files(model=str(tmp_path))


@needs_transformers
@pytest.mark.parametrize(
    "config",
    [
        {"backbone": "swin"},
        {"backbone": "resnet50", "dilation": True},
        {"backbone_config": {"model_type": "swin"}},
        {"backbone_config": {"model_type": "timm_backbone", "backbone": "resnet50", "output_stride": 16}},
    ],
)
def test_an_unsupported_backbone_is_rejected_before_tracking(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(InputError, match=r"config\.json.*backbone"):
        Detr.weight_files(model=str(tmp_path))


def detect_in_pytorch(model):
    image = np.ascontiguousarray(data.chelsea()[::4, ::4])
    return run_torch_batch([Request(detr._load_stage(str(model)), (image,))], None)[0][1]


@needs_transformers
def test_a_config_saved_by_transformers_5_gives_the_same_boxes(tmp_path):
    from transformers import DetrConfig

    try:
        config, weights = Detr.weight_files()
    except InputError as error:
        pytest.skip(str(error))
    DetrConfig.from_pretrained(config.parent).save_pretrained(tmp_path)
    assert "backbone" not in json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "model.safetensors").symlink_to(weights)
    np.testing.assert_array_equal(detect_in_pytorch(tmp_path), detect_in_pytorch(Detr.model))


@needs_transformers
def test_a_model_with_transformers_resnet_matches_transformers(tmp_path):
    import torch
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    backbone = ResNetConfig(depths=[1, 1, 1, 1], hidden_sizes=[16] * 4, out_features=["stage4"])
    model = DetrForObjectDetection(DetrConfig(backbone_config=backbone, encoder_layers=1, decoder_layers=1))
    model.save_pretrained(tmp_path)
    pixels = (data.chelsea()[::4, ::4] / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    with torch.no_grad():
        expected = model.eval()(torch.tensor(pixels).permute(2, 0, 1).float()[None]).pred_boxes[0]
    np.testing.assert_allclose(detect_in_pytorch(tmp_path), expected, atol=1e-5)
