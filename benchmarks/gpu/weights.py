"""Random weights for the built-in networks, scaled so that their outputs depend on their inputs."""

import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.sequences import BACKGROUND_COLOUR, TARGET_COLOUR, generate_texture
from sotlab.inference.weights import IMAGENET_MEAN, IMAGENET_STD

GAINS = {
    "featureExtract.0.weight": 1 / 64,
    "backbone.conv1.weight": 1 / 64,
    "conv_cls1.weight": 0.02,
    "conv_r1.weight": 0.01,
    "regress_adjust.weight": 0.1,
    "cls.head.3.weight": 0.8,
    "loc.head.3.weight": 0.05,
}
LEVEL_WEIGHTS = ("rpn_head.cls_weight", "rpn_head.loc_weight")
PRESENCE_BIAS, IOU_BIAS = 5.0, 2.0
PROBE_SIZE, PROBE_LOGIT, PROBE_RIDGE, RANDOM_MASK_GAIN = 224, 8.0, 0.01, 0.02


def generate_random_weight(key: str, shape: tuple[int, ...]) -> Any:
    """Return the weight `key` of a Siamese network. The tests' reference outputs depend on these values."""
    import torch

    if key.endswith("num_batches_tracked"):
        return torch.tensor(0)
    values = np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, shape)
    if len(shape) == 4:
        gain = next((gain for suffix, gain in GAINS.items() if key.endswith(suffix)), 1)
        values -= values.mean((1, 2, 3), keepdims=True)
        values *= gain * math.sqrt(6 / values[0].size)
    elif key.endswith((".weight", "running_var")):
        values = (1 + 0.2 * values) * (0.3 if key.endswith("bn3.weight") else 1)
    elif key not in LEVEL_WEIGHTS:
        values *= 0.002 if key in ("conv_cls1.bias", "conv_r1.bias") else 0.1
    return torch.from_numpy(values.astype(np.float32))


def write_random_weights(tracker: Any, root: Path) -> Path:
    """Write a checkpoint for the Siamese `tracker` under `root` unless it has one, and return `root`."""
    import torch

    path = root / tracker.weight_file.name
    if not path.exists():
        shapes = {key: value.shape for key, value in tracker.build_network().state_dict().items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({key: generate_random_weight(key, shape) for key, shape in shapes.items()}, path)
    return root


def write_random_model(name: str, directory: str) -> None:
    """Write the model `name` (sam2, detr or a Siamese tracker) with random weights to `directory`."""
    import torch

    torch.manual_seed(0)
    if name == "sam2":
        _build_sam2().save_pretrained(directory)
    elif name == "detr":
        _build_detr().save_pretrained(directory)
    else:
        tracker = get_siamese_class(name)
        path = write_random_weights(tracker, Path(directory)) / tracker.weight_file.name
        if name == "nanotrack":
            torch.save(_condition_nanotrack(torch.load(path)), path)


def get_siamese_class(name: str) -> Any:
    """Return the class of the Siamese tracker `name`."""
    from sotlab.trackers.siamese import variants

    return next(value for key, value in vars(variants).items() if key.lower() == name.replace("_", ""))


def _condition_nanotrack(weights: dict[str, Any]) -> dict[str, Any]:
    """Scale `weights` so that boxes keep about their size, and do not amplify rounding errors."""
    weights["backbone.features.0.0.weight"] /= 64
    weights["ban_head.cls_logits.0.weight"] *= 10
    weights["ban_head.bbox_pred.0.bias"] += math.log(32)  # half the target's side, in the crop
    return weights


def _build_sam2() -> Any:
    """Return SAM 2.1 tiny, which reports every target as present so that each frame enters its memory."""
    from transformers import Sam2VideoConfig, Sam2VideoModel

    model: Any = Sam2VideoModel(Sam2VideoConfig()).requires_grad_(False)
    _scale_by_fan_in(model)
    model.mask_decoder.pred_obj_score_head.proj_out.bias += PRESENCE_BIAS
    model.mask_decoder.iou_prediction_head.proj_out.bias += IOU_BIAS
    backbone = model.vision_encoder.backbone
    kernels = backbone.patch_embed.projection.weight
    kernels.copy_(kernels.mean((2, 3), keepdim=True) * kernels.shape[2])  # they respond to colour alone
    for layer in (backbone.blocks[0].attn.proj, backbone.blocks[0].mlp.proj_out):
        layer.weight *= RANDOM_MASK_GAIN
    _fit_mask_filters(model.eval())
    return model


def _fit_mask_filters(model: Any) -> None:
    """Fit the last layer of SAM 2 to the target's colour, since the box of a random mask is arbitrary."""
    import torch

    rng, decoder = np.random.default_rng(1), model.mask_decoder
    background, target = (
        generate_texture(rng, PROBE_SIZE, PROBE_SIZE, colour) for colour in (BACKGROUND_COLOUR, TARGET_COLOUR)
    )
    is_target = rng.random((4, 7, 7)) < 0.3  # tiles, so that features at the target's border are fitted
    masks = is_target.repeat(PROBE_SIZE // 7, axis=1).repeat(PROBE_SIZE // 7, axis=2)
    images = np.where(masks[..., None], target, background)
    pixels = torch.tensor((images[..., ::-1] / 255 - IMAGENET_MEAN) / IMAGENET_STD).permute(0, 3, 1, 2)
    maps = decoder.activation(decoder.conv_s0(model.vision_encoder(pixels.float()).fpn_hidden_states[0]))
    features = maps.transpose(0, 1).flatten(1)
    logits = torch.tensor(np.where(masks[:, ::4, ::4], PROBE_LOGIT, -PROBE_LOGIT)).flatten().float()
    ridge = PROBE_RIDGE * len(logits) * torch.eye(len(features))
    filters = torch.linalg.solve(features @ features.T + ridge, features @ logits)
    decoder.upscale_conv2.weight *= RANDOM_MASK_GAIN
    for head in decoder.output_hypernetworks_mlps:
        head.proj_out.weight *= RANDOM_MASK_GAIN
        head.proj_out.bias.copy_(filters)


def _build_detr() -> Any:
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]))  # type: ignore[call-arg]
    return _scale_by_fan_in(DetrForObjectDetection(config).requires_grad_(False))


def _scale_by_fan_in(model: Any) -> Any:
    """Reinitialise the layers of `model` to preserve variance; transformers' 0.02 gives constant outputs."""
    from torch import nn

    for module in model.modules():
        if isinstance(module, (nn.Linear, nn.Conv2d, nn.ConvTranspose2d, nn.Embedding)):
            fan_in = 1 if isinstance(module, nn.Embedding) else module.weight[0].numel()
            module.weight.normal_(std=fan_in**-0.5)
    return model
