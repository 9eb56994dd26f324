"""SAM 2 for one target: each method is one request for a batched operation."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from sotlab.boxes import Box, FloatArray, Image
from sotlab.inference import weights as hub
from sotlab.inference.crops import MIN_ANTIALIAS_STEP
from sotlab.inference.model import LazyModel, ModelStage
from sotlab.structures.regions import Region
from sotlab.structures.steps import Steps
from sotlab.structures.tracker import Estimate
from sotlab.trackers.base import sigmoid
from sotlab.trackers.sam2.memory import MemoryTable
from sotlab.trackers.sam2.operations import (
    BOTTOM_RIGHT,
    CLICK,
    RETAINED_WINDOW_COUNT,
    TOP_LEFT,
    Sam2Operations,
)
from sotlab.trackers.sam2.window import SearchWindow
from sotlab.utils.errors import InputError
from sotlab.worker.model_cache import load_immutable_once

MODEL_REPOSITORIES = {
    size: f"facebook/sam2.1-hiera-{size}" for size in ("tiny", "small", "base-plus", "large")
}
MIN_STABILITY, STABILITY_DELTA = 0.98, 0.05


def find_model_files(model: str) -> list[Path]:
    """Return the config and weights of `model`, which are downloaded if missing."""
    if find_spec("transformers") is None:
        raise InputError("SAM 2 needs transformers; run pip install '.[sam2]' in sotlab's checkout")
    name, separator, revision = model.partition("@")
    return hub.fetch_model_files(
        MODEL_REPOSITORIES.get(name, name) + separator + revision,
        f"check the connection; model takes {', '.join(MODEL_REPOSITORIES)}, a repository on Hugging Face, "
        "either with @REVISION, or a directory with config.json and model.safetensors",
    )


@load_immutable_once
def _load_operations(
    files: list[Path], input_size: int, int8: bool, entry_count: int, mtimes: list[int]
) -> Sam2Operations:
    """Return the operations on the model in `files`; `mtimes` only extend the cache key."""

    def build_modules() -> dict[str, Any]:
        from sotlab.trackers.sam2.network import load_modules

        return load_modules(files[0].parent, input_size)

    sources = [Path(hub.__file__), Path(__file__).with_name("network.py")]
    model = LazyModel(build_modules, files, sources, (input_size,), ("transformers",))
    quantised = ("image_encoder", "memory_attention", "point_decoder", "memory_encoder")
    stages = {name: ModelStage(model, name, int8) for name in quantised}
    stages["mask_decoder"] = ModelStage(model, "mask_decoder")
    return Sam2Operations(stages, input_size, entry_count)


@dataclass(frozen=True, eq=False)
class PromptPrediction:
    """A first frame's masks in `window`, as `logits` at stride 4: the single-mask output, then three others.

    `log_odds` is the score that the target is present.
    """

    window: SearchWindow
    tokens: Any
    logits: Any
    predicted_ious: Any
    pointers: Any
    log_odds: Any

    def select_multimask(self) -> int:
        """Return the index of the multimask output with the highest predicted IoU."""
        return 1 + int(self.predicted_ious[1:].argmax())

    def select_stable_mask(self) -> int:
        """Return 0 if the single-mask output is stable under the threshold, else the best multimask index."""
        inner_area, outer_area = ((self.logits[0] > sign * STABILITY_DELTA).sum() for sign in (1, -1))
        return 0 if inner_area >= MIN_STABILITY * outer_area else self.select_multimask()

    def upsample_logits(self, index: int) -> Any:
        """Return the logits of mask `index`, resized to the network's input."""
        return cv2.resize(self.logits[index], (self.window.input_size,) * 2)


@dataclass(frozen=True, eq=False)
class WindowMask:
    """The mask that was chosen in `window`, without stray components. Boxes are in frame coordinates.

    `trimmed_box` ignores thin limbs. `log_odds` is the score that the target is present. `candidate_boxes`
    and `max_predicted_iou` cover all masks of the window. `position` identifies its features on the device.
    """

    window: SearchWindow
    position: int
    logits: Any
    box: Box
    trimmed_box: Box
    predicted_iou: float
    log_odds: float
    candidate_boxes: list[Box]
    max_predicted_iou: float

    @property
    def confidence(self) -> float:
        return _compute_confidence(self.predicted_iou, self.log_odds)

    @property
    def region(self) -> Region:
        return self.window.map_mask_to_frame(self.logits)


class Segmenter:
    """One slot of the batched operations, whose memory bank keeps up to `anchor_count` anchor frames.

    `window_count` counts the calls of `search_window`.
    """

    def __init__(self, model: str, input_size: int, int8: bool, anchor_count: int) -> None:
        files = find_model_files(model)
        self.memory, self.input_size, self.window_count = MemoryTable(anchor_count), input_size, 0
        mtimes = [file.stat().st_mtime_ns for file in files]
        self.operations = _load_operations(files, input_size, int8, self.memory.entry_count, mtimes)
        self._slot = self.operations.table.create_slot()

    def predict_from_click(self, image: Image, window: SearchWindow, click: Any) -> Steps[PromptPrediction]:
        """Segment `window` of the first frame `image`, with a positive `click` as the prompt."""
        return self._predict_from_points(image, window, window.map_points_to_input(click)[None], [CLICK])

    def predict_from_box(self, image: Image, window: SearchWindow, box: Box) -> Steps[PromptPrediction]:
        """Segment `window` of the first frame `image`, with `box` as the prompt."""
        corners = window.map_corners_to_input(box)
        return self._predict_from_points(image, window, corners, [TOP_LEFT, BOTTOM_RIGHT])

    def predict_from_mask(self, image: Image, window: SearchWindow, mask: Any) -> Steps[PromptPrediction]:
        """Segment `window` of the first frame `image`, with a `mask` of the input's size as the prompt."""
        outputs = yield self.operations.decode_mask.request(window.box, mask.astype(np.float32), image=image)
        return PromptPrediction(window, *outputs)

    def add_prompt(
        self, prediction: PromptPrediction, index: int, mask: Any, *, absent: bool = False
    ) -> Steps[None]:
        """Store output `index` of `prediction`, with a `mask` of the input's size, as the first memory."""
        inputs = prediction.tokens, mask.astype(np.float32), np.float32(absent), prediction.pointers[index]
        yield self.operations.add_prompt.request(*inputs, slot=self._slot)

    def search_window(
        self, image: Image, window: SearchWindow, frame: int, boxes: list[Box], weights: list[float]
    ) -> Steps[WindowMask | None]:
        """Segment `window` of `image`, which has the index `frame`; return None if all masks are empty.

        A mask's score is its predicted IoU plus its IoUs with `boxes` times `weights`. Its components must
        fit the first two `boxes`.
        """
        position = self.window_count % RETAINED_WINDOW_COUNT
        self.window_count += 1
        inputs = (
            position,
            window.map_boxes_to_input(boxes),
            np.array(weights),
            *self.memory.select_entries(frame),
        )
        outputs = yield self.operations.search_window.request(
            window.box, *inputs, image=image, slot=self._slot
        )
        index, logits, trimmed_box, mask_boxes, predicted_ious, log_odds = outputs
        mask_boxes, predicted_ious = window.map_boxes_to_frame(mask_boxes), predicted_ious.tolist()
        if not (candidate_boxes := [box for box in mask_boxes if box[2] > 0]):
            return None
        return WindowMask(
            window=window,
            position=position,
            logits=logits,
            box=mask_boxes[index],
            trimmed_box=window.map_boxes_to_frame(trimmed_box),
            predicted_iou=predicted_ious[index],
            log_odds=float(log_odds),
            candidate_boxes=candidate_boxes,
            max_predicted_iou=max(predicted_ious),
        )

    def add_memory(self, mask: WindowMask, frame: int) -> Steps[None]:
        """Store `mask`, which is from one of the latest windows, as the memory of `frame`."""
        entries = self.memory.allocate_entries(frame)
        yield self.operations.add_window.request(mask.position, *entries, slot=self._slot)

    def track_frame(self, image: Image, frame: int) -> Steps[Estimate]:
        """Segment all of `image`, which has the index `frame`, and store the mask as its memory."""
        window, selection = SearchWindow.from_frame(image, self.input_size), self.memory.select_entries(frame)
        inputs = window.box, *self.memory.allocate_entries(frame), *selection
        operation = self.operations.track_frame[min(image.shape[:2]) > MIN_ANTIALIAS_STEP * self.input_size]
        logits, predicted_iou, log_odds = yield operation.request(*inputs, image=image, slot=self._slot)
        region = window.map_mask_to_frame(logits) if log_odds > 0 else None
        return Estimate(region, _compute_confidence(predicted_iou, log_odds))

    def _predict_from_points(
        self, image: Image, window: SearchWindow, points: FloatArray, labels: list[int]
    ) -> Steps[PromptPrediction]:
        prompt = points.astype(np.float32), np.array(labels, np.int64), np.float32(1)
        outputs = yield self.operations.decode_points.request(window.box, *prompt, image=image)
        return PromptPrediction(window, *outputs)


def _compute_confidence(predicted_iou: float, log_odds: float) -> float:
    """Return `predicted_iou` times the probability that the target is present."""
    return float(predicted_iou * sigmoid(log_odds))
