"""`Sam2Full` against transformers' video loop. SOTLAB_ALL_FRAMES=1 also compares at 1024 pixels."""

import os
from functools import partial

import cv2
import numpy as np
import pytest
import torch
from skimage import data

from sotlab.boxes import make_centred_boxes
from sotlab.inference.devices import DeviceConfig
from sotlab.inference.lightning import run_batched_in_lightning
from sotlab.structures.tracker import init_tracker, update_tracker
from sotlab.trackers.sam2.tracker import Sam2Full
from tests.inference.support import run_on_tensors

CASES = [(224, "box", 18), (224, "click", 3), (224, "mask", 3)]  # 18 frames overflow the memory bank
if os.environ.get("SOTLAB_ALL_FRAMES"):
    CASES.append((1024, "box", 9))
FACE = np.array([160, 60, 130, 130]) / 512


def generate_frames(size, count):
    """Return `count` frames of a moving photograph, of which the fifth is blank."""
    photo = cv2.resize(data.astronaut()[..., ::-1], (size, size))
    images = [np.roll(photo, (frame * size // 200, frame * size // 70), (0, 1)) for frame in range(count)]
    return [np.full_like(image, 90) if frame == 4 else image for frame, image in enumerate(images)]


def create_prompt(kind, size):
    box = FACE * size
    centre = box[:2] + box[2:] / 2
    disc = np.hypot(*(np.indices((size, size)) - centre[::-1, None, None])) < box[2] / 2
    return {"box": box, "click": centre, "mask": disc}[kind]


def segment_with_transformers(directory, images, kind, start):
    from transformers import Sam2VideoConfig, Sam2VideoInferenceSession, Sam2VideoModel

    size, config = len(images[0]), Sam2VideoConfig.from_pretrained(directory)
    config.image_size = config.prompt_encoder_config.image_size = size
    config.vision_config.backbone_feature_sizes = [[size // stride] * 2 for stride in (4, 8, 16)]
    config.memory_attention_rope_feat_sizes = [size // 16] * 2
    model = Sam2VideoModel.from_pretrained(directory, config=config)
    session = Sam2VideoInferenceSession(video_height=size, video_width=size, dtype=torch.float32)
    target, session.obj_with_new_inputs = session.obj_id_to_idx(1), [1]
    if kind == "mask":
        session.add_mask_inputs(target, 0, torch.tensor(start)[None, None].float())
    else:
        points, labels = ([start], [1]) if kind == "click" else ([start[:2], start[:2] + start[2:]], [2, 3])
        prompt = torch.tensor(np.array([[points]])).float(), torch.tensor([[labels]])
        session.add_point_inputs(target, 0, dict(zip(("point_coords", "point_labels"), prompt, strict=True)))
    for image in images:
        pixels = (image[..., ::-1] / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        logits = model(session, frame=torch.tensor(pixels).permute(2, 0, 1).float()).pred_masks
        yield torch.nn.functional.interpolate(logits, size, mode="bilinear")[0, 0].numpy() > 0


def compute_mask_iou(estimate, expected):
    actual = estimate.whole_region().pixels(expected.shape)
    return (actual & expected).sum() / (actual | expected).sum() if (actual | expected).any() else 1.0


def track_frames(images, start, estimates):
    tracker = Sam2Full(size=len(images[0]))
    yield from init_tracker(tracker, images[0], start)
    for image in images[1:]:
        estimates.append((yield from update_tracker(tracker, image)))


@pytest.mark.parametrize(("size", "kind", "count"), CASES)
def test_masks_agree_with_transformers(sam2_directory, size, kind, count):
    images, start, tracker = generate_frames(size, count), create_prompt(kind, size), Sam2Full(size=size)
    _, *expected = segment_with_transformers(sam2_directory, images, kind, start)
    tracker.init(images[0], start)
    estimates = [tracker.update(image) for image in images[1:]]
    assert [estimate.absent for estimate in estimates] == [frame == 4 for frame in range(1, count)]
    assert min(map(compute_mask_iou, estimates, expected)) > 0.998
    tensor_estimates = []
    start = make_centred_boxes(start, 1) if kind == "click" else start
    run_on_tensors([track_frames(images[:9], start, tensor_estimates)])
    assert min(map(compute_mask_iou, tensor_estimates, expected)) > 0.998


def test_batched_sequences_give_the_masks_of_unbatched_ones(sam2_directory):
    images, estimates, batch_sizes = generate_frames(224, 4), [[], []], []
    starts = [FACE * 224, np.array([120.0, 150, 90, 70])]
    operations = Sam2Full(size=224).create_segmenter().operations
    attention = operations.stages["memory_attention"].get_module()
    with attention.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0]))):
        items = map(partial(track_frames, images), starts, estimates)
        run_batched_in_lightning(items, DeviceConfig(batch_size=2))
    assert batch_sizes == [2, 2, 2]
    assert operations.table.arrays and all(map(torch.is_tensor, operations.table.arrays.values()))
    for start, results in zip(starts, estimates, strict=True):
        unbatched = Sam2Full(size=224)
        unbatched.init(images[0], start)
        for image, estimate in zip(images[1:], results, strict=True):
            assert compute_mask_iou(estimate, unbatched.update(image).region.pixels(image.shape)) > 0.998
