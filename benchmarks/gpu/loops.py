"""The peers of the deep trackers: PyTorch loops over single frames, as their authors run them.

Each loader returns a function that initialises on a BGR image and a box, and returns the step function.
"""

from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import cv2
import numpy as np
import torch
from torch.nn import functional

from benchmarks.gpu.processes import FRAME_MARKER
from sotlab.boxes import Box, Image, compute_iou
from sotlab.inference.weights import IMAGENET_MEAN, IMAGENET_STD

type Step = Callable[[Image], Box]
type Initialiser = Callable[[Image, Box], Step]

NANOTRACK_PENALTY, NANOTRACK_WINDOW_WEIGHT, NANOTRACK_SIZE_RATE = 0.138, 0.455, 0.348
TEMPLATE_SIZE, SEARCH_SIZE, GRID_SIDE, GRID_STRIDE = 127, 255, 15, 16
MIN_FRAME_COUNT = 4


def load_nanotrack_loop(weights_root: Path, device: str) -> Initialiser:
    """Load NanoTrack, which crops with OpenCV, runs its network on `device`, and decodes with NumPy."""
    from sotlab.trackers.siamese.network import load_checkpoint
    from sotlab.trackers.siamese.variants import NanoTrack

    network = NanoTrack.build_network()
    load_checkpoint(network, weights_root / NanoTrack.weight_file.name)
    network.eval().requires_grad_(False).to(device)
    coordinates = (np.arange(GRID_SIDE) - GRID_SIDE // 2) * GRID_STRIDE
    points = np.reshape(np.meshgrid(coordinates, coordinates), (2, -1))
    window = np.outer(np.hanning(GRID_SIDE), np.hanning(GRID_SIDE)).ravel()

    def initialise(first_image: Image, box: Box) -> Step:
        centre, size, fill = (
            box[:2] + (box[2:] - 1) / 2,
            box[2:],
            np.floor(cv2.mean(first_image)[:3]).tolist(),
        )

        def embed_crop(image: Image, input_size: int) -> Any:
            side = round(_compute_context_size(size) * input_size / TEMPLATE_SIZE)
            corner = np.floor(centre - side / 2)
            shift = np.column_stack([np.eye(2), -corner])
            patch = cv2.warpAffine(image, shift, (side, side), flags=cv2.INTER_NEAREST, borderValue=fill)
            pixels = torch.from_numpy(cv2.resize(patch, (input_size, input_size))).to(device)
            return network.extract_features(pixels.permute(2, 0, 1)[None].contiguous())

        kernels = network.compute_kernels(embed_crop(first_image, TEMPLATE_SIZE))

        def step(image: Image) -> Box:
            nonlocal centre, size
            scale = TEMPLATE_SIZE / _compute_context_size(size)
            logits, distances = network.predict_maps(embed_crop(image, SEARCH_SIZE), *kernels)
            scores = logits.reshape(2, -1).softmax(0)[1].cpu().numpy()
            near, far = distances.reshape(2, 2, -1).cpu().numpy()
            sizes = near + far
            changes = _compute_context_size(sizes) / TEMPLATE_SIZE, size[0] / size[1] * sizes[1] / sizes[0]
            scores = scores * np.exp(NANOTRACK_PENALTY * (1 - np.exp(np.abs(np.log(changes)).sum(axis=0))))
            best = np.argmax(scores + NANOTRACK_WINDOW_WEIGHT * (window - scores))
            centre = np.clip(centre + (points + (far - near) / 2)[:, best] / scale, 0, image.shape[1::-1])
            size = size + NANOTRACK_SIZE_RATE * scores[best] * (sizes[:, best] / scale - size)
            size = np.clip(size, 10, image.shape[1::-1])
            return np.concatenate([centre - size / 2, size])

        return step

    return initialise


def load_sam2_loop(
    directory: Path, device: str, size: int, dtype: torch.dtype = torch.float32
) -> Initialiser:
    """Load transformers' video model from `directory` in `dtype`, for frames that are resized to `size`."""
    from transformers import Sam2VideoConfig, Sam2VideoInferenceSession, Sam2VideoModel

    config: Any = Sam2VideoConfig.from_pretrained(directory)
    config.image_size = config.prompt_encoder_config.image_size = size
    config.vision_config.backbone_feature_sizes = [[size // stride] * 2 for stride in (4, 8, 16)]
    config.memory_attention_rope_feat_sizes = [size // 16] * 2
    model: Any = Sam2VideoModel.from_pretrained(directory, config=config, dtype=dtype)
    model.to(device)
    mean, std = (
        torch.tensor(values, device=device)[:, None, None] for values in (IMAGENET_MEAN, IMAGENET_STD)
    )

    def initialise(first_image: Image, box: Box) -> Step:
        height, width = first_image.shape[:2]
        devices = dict.fromkeys(
            ("inference_device", "inference_state_device", "video_storage_device"), device
        )
        session = Sam2VideoInferenceSession(video_height=height, video_width=width, dtype=dtype, **devices)  # type: ignore[arg-type]
        corners = np.array([box[:2], box[:2] + box[2:]]) * size / (width, height)
        prompt = {
            "point_coords": torch.tensor(corners)[None, None].float(),
            "point_labels": torch.tensor([[[2, 3]]]),
        }
        session.add_point_inputs(session.obj_id_to_idx(1), 0, prompt)
        session.obj_with_new_inputs = [1]

        def step(image: Image) -> Box:
            rgb = torch.from_numpy(image).to(device).permute(2, 0, 1).flip(0)[None] / 255
            pixels = (functional.interpolate(rgb, size, mode="bilinear")[0] - mean) / std
            logits = model(session, frame=pixels.to(dtype).contiguous()).pred_masks
            mask = functional.interpolate(logits, (height, width), mode="bilinear")[0, 0] > 0
            return np.array(cv2.boundingRect(mask.cpu().numpy().view(np.uint8)), float)

        step(first_image)
        return step

    return initialise


def track_dataset(
    name: str, directory: str, dataset: str, device: str, precision: str, size: int, seconds: float
) -> float:
    """Run the loop `name` with the model in `directory` on `dataset` for `seconds`, and return the AO."""
    torch.backends.cudnn.allow_tf32 = False  # as under trainer.precision=32-true
    if name == "nanotrack":
        initialise = load_nanotrack_loop(Path(directory), device)
    else:
        dtype = torch.bfloat16 if precision == "bf16-mixed" else torch.float32
        initialise = load_sam2_loop(Path(directory), device, size, dtype)
    ious: list[float] = []
    deadline = np.inf
    with torch.inference_mode():
        for annotation in sorted(Path(dataset).glob("val/*/groundtruth.txt")):
            images: Any = (cv2.imread(str(path)) for path in sorted(annotation.parent.glob("*.jpg")))
            first_box, *boxes = np.loadtxt(annotation, delimiter=",")
            step = initialise(next(images), first_box)
            print(FRAME_MARKER, flush=True)
            for image, box in zip(images, boxes, strict=True):
                ious.append(float(np.nan_to_num(compute_iou(step(image), box))))
                print(FRAME_MARKER, flush=True)
                deadline = min(deadline, perf_counter() + seconds)
                if perf_counter() > deadline and len(ious) >= MIN_FRAME_COUNT:
                    return float(np.mean(ious))
    return float(np.mean(ious))


def _compute_context_size(size: Any) -> Any:
    return np.sqrt(np.prod(size + size.sum(axis=0) / 2, axis=0))
