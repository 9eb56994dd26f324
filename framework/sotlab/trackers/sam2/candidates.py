"""The choice of the first frame's mask from a box, a mask or a click. It runs once, on the host."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sotlab.boxes import Box, FloatArray, Image, compute_iou, is_valid_box, make_centred_boxes
from sotlab.inference.crops import crop_image
from sotlab.structures.regions import EMPTY_REGION, Region
from sotlab.structures.steps import Steps
from sotlab.trackers.base import resize_boxes
from sotlab.trackers.sam2.array_operators import BACKGROUND_LOGIT, erase_components
from sotlab.trackers.sam2.masks import select_components
from sotlab.trackers.sam2.segmenter import PromptPrediction, Segmenter
from sotlab.trackers.sam2.window import SearchWindow
from sotlab.utils.errors import InputError

ALL_MASKS, MULTIMASKS = range(4), range(1, 4)
MIN_WINDOW_SIDE = 80
CLICK_AREA_WEIGHT, TRUNCATION_PENALTY = 0.2, 0.3
PROMPT_BOX_SCALE, MIN_PROMPT_IOU = 1.05, 0.3


@dataclass(frozen=True, eq=False)
class MaskCandidate:
    """Mask `index` of `prediction`. `logits` have the input's size, and `box` is in frame coordinates."""

    prediction: PromptPrediction
    index: int
    logits: Any
    box: Box

    @property
    def predicted_iou(self) -> float:
        return float(self.prediction.predicted_ious[self.index])

    @property
    def region(self) -> Region:
        return self.prediction.window.map_mask_to_frame(self.logits)


def extract_candidate(
    prediction: PromptPrediction, index: int, expected_box: Box, clip_box: Box | None = None
) -> MaskCandidate | None:
    """Return the components of mask `index` inside `clip_box` that fit `expected_box`; None if empty."""
    window, logits = prediction.window, prediction.upsample_logits(index)[None]
    if clip_box is not None:
        logits = np.where(window.rasterise_box(clip_box), logits, BACKGROUND_LOGIT)
    expected_boxes = window.map_boxes_to_input(expected_box)[None, None]
    labels, is_selected, (box,) = select_components(np, logits, expected_boxes)
    if not is_selected.any():
        return None
    (logits,) = erase_components(logits, labels, is_selected)
    return MaskCandidate(prediction, index, logits, window.map_boxes_to_frame(box))


def extract_candidates(prediction: PromptPrediction, indices: range, box: Box) -> list[MaskCandidate]:
    """Return the non-empty candidates among the masks `indices` of `prediction`, given the expected `box`."""
    return [candidate for index in indices if (candidate := extract_candidate(prediction, index, box))]


def compute_coverage(image: Image, window: SearchWindow, region: Region) -> Any:
    """Return the fraction of each input pixel that `region` covers in `window` of `image`."""
    pixels = region.pixels(image.shape).astype(np.float32)
    return crop_image(pixels, window.box.tolist(), window.input_size, antialias=True)


def segment_prompt(
    segmenter: Segmenter, image: Image, window: SearchWindow, start: Region
) -> Steps[MaskCandidate]:
    """Return the first frame's mask within `window` of `image`, from the mask or else the box of `start`."""
    box = start.box
    if start.mask is not None:
        coverage = compute_coverage(image, window, start)
        mask = coverage >= coverage.max() / 2  # a relative threshold preserves a thin mask
        prediction = yield from segmenter.predict_from_mask(image, window, mask)
        logits = np.where(mask, -BACKGROUND_LOGIT, BACKGROUND_LOGIT)
        return MaskCandidate(prediction, prediction.select_multimask(), logits, box)
    prediction = yield from segmenter.predict_from_box(image, window, box)
    candidates = extract_candidates(prediction, ALL_MASKS, box)
    best = max(candidates, key=lambda mask: mask.predicted_iou + compute_iou(mask.box, box), default=None)
    # The mask is clipped to the box, since the target may be only a part of an object.
    clip_box = resize_boxes(box, PROMPT_BOX_SCALE * box[2:])
    clipped = best and extract_candidate(prediction, best.index, box, clip_box)
    if clipped is None or compute_iou(clipped.box, box) < MIN_PROMPT_IOU:
        logits = np.where(window.rasterise_box(box), -BACKGROUND_LOGIT, BACKGROUND_LOGIT)
        return MaskCandidate(prediction, 0, logits, box)
    return clipped


def segment_click(segmenter: Segmenter, image: Image, click: FloatArray) -> Steps[Region]:
    """Return the mask of the object at `click` in `image`. Its size is unknown, so each scale is tried."""
    candidates: list[MaskCandidate] = []
    long_side = max(image.shape[:2])
    for level in range(max(int(np.log2(long_side / MIN_WINDOW_SIDE)), 0) + 1):
        window = SearchWindow.from_centre(image, click, long_side / 2**level, segmenter.input_size)
        prediction = yield from segmenter.predict_from_click(image, window, click)
        candidates += extract_candidates(prediction, MULTIMASKS, make_centred_boxes(click, 1))
    region = max(candidates, key=_score_click_candidate).region if candidates else EMPTY_REGION
    if not is_valid_box(region.box):
        raise InputError(f"SAM 2 found no object at click={click.tolist()}; click elsewhere or give a box")
    return region


def _score_click_candidate(candidate: MaskCandidate) -> float:
    """Score `candidate` with an area bonus: predicted IoU favours parts, but a click means an object."""
    mask = candidate.logits > 0
    truncated_sides = sum(bool(side.any()) for side in (mask[0], mask[-1], mask[:, 0], mask[:, -1]))
    area_bonus = CLICK_AREA_WEIGHT * np.log(candidate.box[2:].prod())
    return candidate.predicted_iou + area_bonus - TRUNCATION_PENALTY * truncated_sides
