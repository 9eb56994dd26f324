"""Proposals from NanoTrack's region proposal head, which matches the first frame's template."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from sotlab.boxes import Box, FloatArray, Image, get_centres, make_centred_boxes
from sotlab.drift.proposals.base import TargetAwareSource
from sotlab.inference.backend import Array, Batch
from sotlab.inference.operations import BatchedOperation
from sotlab.inference.slots import SlotTable
from sotlab.structures.steps import Steps
from sotlab.trackers.base import NetworkComponent
from sotlab.trackers.motion import sort_grid_by_distance
from sotlab.trackers.siamese import tracker as siamese
from sotlab.trackers.siamese.tracker import (
    MIN_TARGET_SIDE,
    SEARCH_SIZE,
    TEMPLATE_SIZE,
    SiameseStages,
    compute_context_size,
)
from sotlab.trackers.siamese.variants import NanoTrack
from sotlab.utils.validation import PositiveInt

MAX_MATCHES, NMS_IOU, MIN_LOG_ODDS = 3, 0.2, -2.0
TILE_STRIDE = 1.4  # in context sizes; a search region spans 2


class TemplateMatcher:
    """NanoTrack's network without its tracking loop: no cosine window, and several matches per search."""

    def __init__(self, weights_root: str | Path) -> None:
        self.stages = NanoTrack.load(weights_root)
        self._store, self._search = _create_operations(self.stages)

    def init(self, image: Image, box: Box) -> Steps[None]:
        """Compute the template from `box` in `image`."""
        self._slot, padding = self._store.table.create_slot(), siamese.compute_mean_colour(image)
        inputs = np.asarray(box, np.float64), np.array(padding, np.uint8)
        yield self._store.request(*inputs, image=image, slot=self._slot)

    def find_matches(self, image: Image, window: Box) -> Steps[list[tuple[Box, float]]]:
        """Return the best boxes in `image` with their log-odds, around the expected target box `window`."""
        request = self._search.request(np.asarray(window, np.float64), image=image, slot=self._slot)
        boxes, log_odds = yield request
        matches = zip(boxes.astype(np.float64), log_odds.tolist(), strict=True)
        return [(box, value) for box, value in matches if value >= MIN_LOG_ODDS]


@lru_cache(maxsize=4)
def _create_operations(stages: SiameseStages) -> tuple[BatchedOperation, ...]:
    table = SlotTable()
    functions = partial(_store_templates, stages), partial(_search_windows, stages)
    return tuple(BatchedOperation(function, table) for function in functions)


def _store_templates(stages: SiameseStages, batch: Batch, boxes: Array, padding: Array) -> None:
    stages.store_templates(batch, _crop_contexts(batch, boxes, TEMPLATE_SIZE, padding))
    batch.write("padding", padding)


def _search_windows(stages: SiameseStages, batch: Batch, windows: Array) -> tuple[Array, Array]:
    """Return `MAX_MATCHES` boxes for each of `windows`, and their log-odds, or -inf without a match."""
    xp, crops = batch.xp, _crop_contexts(batch, windows, SEARCH_SIZE, batch.read("padding"))
    candidates = NanoTrack.decode(batch, *stages.match_templates(batch, crops))
    windows = windows[:, :, None]
    scales = compute_context_size(windows[:, 2:3], windows[:, 3:], xp) / TEMPLATE_SIZE
    centres, sizes = (
        windows[:, :2] + windows[:, 2:] / 2 + candidates.offsets * scales,
        candidates.sizes * scales,
    )
    is_inside = ((centres > 0) & (centres < batch.frame_sizes[:, :, None])).all(1)
    # Probabilities saturate at 1 on both target and distractors; log-odds still separate them.
    log_odds = xp.where(is_inside & (candidates.log_odds >= MIN_LOG_ODDS), candidates.log_odds, -math.inf)
    return _suppress_non_maxima(batch, xp.concatenate([centres - sizes / 2, sizes], axis=1), log_odds)


def _suppress_non_maxima(batch: Batch, boxes: Array, scores: Array) -> tuple[Array, Array]:
    """Return the best `MAX_MATCHES` of `boxes` (B, 4, n) that overlap by at most `NMS_IOU`, with `scores`."""
    xp, rows = batch.xp, batch.get_constant(np.arange, len(batch))
    low, high, areas = boxes[:, :2], boxes[:, :2] + boxes[:, 2:], boxes[:, 2] * boxes[:, 3]
    best_boxes: list[Array] = []
    best_scores = []
    for _ in range(MAX_MATCHES):
        if best_boxes:
            last = best_boxes[-1][:, :, None]
            start = xp.maximum(low, last[:, :2])
            sides = xp.maximum(xp.minimum(high, last[:, :2] + last[:, 2:]), start) - start
            overlaps = sides[:, 0] * sides[:, 1]
            is_suppressed = overlaps > NMS_IOU * (areas + last[:, 2] * last[:, 3] - overlaps)
            scores = xp.where(is_suppressed, -math.inf, scores)
        best = scores.argmax(1)
        best_boxes.append(boxes[rows, :, best])
        best_scores.append(scores[rows, best])
    return xp.stack(best_boxes, axis=1), xp.stack(best_scores, axis=1)


def _crop_contexts(batch: Batch, boxes: Array, size: int, padding: Array) -> Array:
    sides = compute_context_size(boxes[:, 2:3], boxes[:, 3:], batch.xp) * size / TEMPLATE_SIZE
    return siamese.crop_squares(batch, boxes[:, :2] + boxes[:, 2:] / 2, sides, size, padding)


def clip_search_window(image: Image, box: Box) -> Box:
    """Return `box` with its centre inside `image`, and sides from `MIN_TARGET_SIDE` to the image's."""
    frame_size = image.shape[1::-1]
    size = np.maximum(np.minimum(box[2:], frame_size), MIN_TARGET_SIDE)
    return make_centred_boxes(np.clip(get_centres(box), 0, frame_size), size)


def tile_frame(image: Image, origin: Box) -> FloatArray:
    """Return windows of the size of `origin` whose search regions cover `image`, nearest first."""
    stride = TILE_STRIDE * compute_context_size(*origin[2:])
    axes = (np.linspace(0, side, 2 * int(np.ceil(side / stride)) + 1)[1::2] for side in image.shape[1::-1])
    return make_centred_boxes(sort_grid_by_distance(axes, origin), origin[2:])


@dataclass(kw_only=True, eq=False)
class SiameseProposals(TargetAwareSource, NetworkComponent):
    """Searches the `max_windows` nearest windows, and keeps the matches that reach `least_log_odds`."""

    least_log_odds: float = 3.0
    max_windows: PositiveInt = 8
    weight_files = NanoTrack.weight_files

    def init(self, image: Image, box: Box) -> Steps[None]:
        self._matcher = TemplateMatcher(self.weights_root)
        yield from self._matcher.init(image, box)

    def propose_near(self, image: Image, box: Box, margin: float) -> Steps[FloatArray]:
        origin = clip_search_window(image, box)
        tiles = tile_frame(image, origin)
        tiles = tiles[(abs(get_centres(tiles) - get_centres(origin)) <= origin[2:] / 2 + margin).all(axis=1)]
        matches: list[tuple[Box, float]] = []
        for window in [origin, *tiles][: self.max_windows]:
            matches += yield from self._matcher.find_matches(image, window)
        matches.sort(key=lambda match: -match[1])
        return np.reshape([match for match, log_odds in matches if log_odds >= self.least_log_odds], (-1, 4))
