"""The search for the target on one frame: local windows first, then re-detection."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from math import sqrt
from pathlib import Path

import numpy as np

from sotlab.boxes import Box, FloatArray, Image, compute_iou, get_centres, make_centred_boxes
from sotlab.structures.steps import Steps
from sotlab.trackers.base import resize_boxes
from sotlab.trackers.motion import MotionModel, sort_grid_by_distance
from sotlab.trackers.sam2.candidates import MIN_WINDOW_SIDE
from sotlab.trackers.sam2.segmenter import Segmenter, WindowMask
from sotlab.trackers.sam2.window import SearchWindow
from sotlab.trackers.siamese.variants import NanoTrack

LONG_SIDE_FRACTION = 0.45  # a thin target is treated as a square with this fraction of its long side
SCAN_SCALES, SCAN_STRIDE = (2, 4, 1), 0.7  # multiples of the window's side
WINDOW_GROWTH, MAX_GROWTH_FRAMES = 1.15, 5  # per frame on which the target is absent
DISJOINT_IOU = 0.15
# A candidate's score is its predicted IoU plus its weighted IoUs with these three boxes.
EXPECTED_WEIGHT, AUXILIARY_WEIGHT, HINT_WEIGHT = 0.25, 0.75, 0.5
# In log-odds. The bonuses rank the local windows, and a re-detection must win by the margin.
EXPECTED_IOU_BONUS, STATIONARY_BONUS, REDETECTION_MARGIN = 3.0, 1.0, 2.0
# The scale of the log-odds depends on the target, so these thresholds are relative to their running mean.
UNCERTAIN_THRESHOLD, REDETECTION_THRESHOLD, JUMP_THRESHOLD = 0.3, 0.5, 0.65
INITIAL_MEAN_LOG_ODDS, MEAN_RATE, MEAN_DECAY = 5.0, 0.05, 0.02
AUXILIARY_RESET_IOU, AUXILIARY_SIZE_RATE, RESIZE_PREDICTED_IOU = 0.3, 0.05, 0.7


@dataclass(frozen=True)
class WindowSampler:
    """Creates windows whose side is `context` times the target's."""

    context: float
    input_size: int

    def create_window(self, image: Image, box: Box, scale: float = 1.0) -> SearchWindow:
        """Return the window in `image` around the target `box`, enlarged by `scale`."""
        side = scale * self._compute_side(box)
        return SearchWindow.from_centre(image, get_centres(box), side, self.input_size)

    def scan_frame(self, image: Image, origin: Box) -> Iterator[SearchWindow]:
        """Yield windows that cover `image` at each scale in turn, indefinitely, nearest to `origin` first."""
        frame_size = np.array(image.shape[1::-1])
        for scale in cycle(SCAN_SCALES):
            extent = np.minimum(scale * self._compute_side(origin), frame_size)
            counts = np.ceil((frame_size - extent) / (SCAN_STRIDE * extent)).astype(int) + 1
            axes = map(np.linspace, extent / 2, frame_size - extent / 2, counts)
            for centre in sort_grid_by_distance(axes, origin):
                yield self.create_window(image, make_centred_boxes(centre, origin[2:]), scale)

    def _compute_side(self, box: Box) -> float:
        width, height = box[2:].tolist()
        target_side = max(sqrt(width * height), LONG_SIDE_FRACTION * max(width, height))
        return max(self.context * target_side, MIN_WINDOW_SIDE)


class AuxiliaryTracker:
    """NanoTrack beside SAM 2. Its template is fixed, so its `box` does not leak from a part to the whole."""

    box: Box

    def __init__(self, weights_root: str | Path) -> None:
        self.tracker = NanoTrack(weights_root=weights_root)

    def track(self, image: Image, shift: FloatArray) -> Steps[Box]:
        """Return the target's box in `image`, from a search region offset by `shift` from `box`."""
        self.tracker.move(self.box + np.append(shift, (0, 0)))
        return (yield from self.tracker.update_steps(image)).box

    def update(self, box: Box, target_box: Box, predicted_iou: float) -> None:
        """Continue from the tracked `box`, recentred on `target_box` if the two have diverged."""
        iou = compute_iou(box, target_box)
        is_enclosed = iou > box[2:].prod() / target_box[2:].prod() / 2
        has_diverged = iou < AUXILIARY_RESET_IOU and not is_enclosed
        rate = AUXILIARY_SIZE_RATE * (predicted_iou > RESIZE_PREDICTED_IOU)
        size = box[2:] + rate * (target_box[2:] - box[2:])
        self.box = resize_boxes(target_box if has_diverged else box, size)


@dataclass(frozen=True)
class SearchResult:
    """The `best` mask of one window around `expected_box`, or None if all are empty."""

    expected_box: Box
    auxiliary_box: Box
    best: WindowMask | None

    @property
    def log_odds(self) -> float:
        return -np.inf if self.best is None else self.best.log_odds

    @property
    def score(self) -> float:
        return self.log_odds + EXPECTED_IOU_BONUS * self.compute_iou(self.expected_box)

    @property
    def is_jump(self) -> bool:
        """Whether the mask is disjoint from both boxes, which often indicates a distractor."""
        iou = max(self.compute_iou(self.expected_box), self.compute_iou(self.auxiliary_box))
        return self.best is not None and iou < DISJOINT_IOU

    def compute_iou(self, box: Box) -> float:
        """Return the IoU of `box` with the best mask's box; 0 without a mask."""
        return 0.0 if self.best is None else float(compute_iou(self.best.box, box))


@dataclass(eq=False)
class TargetSearch:
    """`miss_count` counts consecutive frames without the target."""

    segmenter: Segmenter
    sampler: WindowSampler
    motion: MotionModel
    auxiliary: AuxiliaryTracker
    mean_log_odds: float = INITIAL_MEAN_LOG_ODDS
    miss_count: int = 0

    def find_target(self, image: Image, frame: int, hint: Box | None) -> Steps[tuple[SearchResult, bool]]:
        """Return the best result in `image`, and whether the target is present. `hint` is an extra box."""
        self._image, self._frame, self._hint, mean = image, frame, hint, self.mean_log_odds
        result = yield from self._search_locally()
        is_present = result.log_odds > (JUMP_THRESHOLD * mean if result.is_jump else 0)
        if not is_present or result.log_odds < UNCERTAIN_THRESHOLD * mean:
            redetection = yield from self._redetect_target(result)
            # The margin keeps a rejected jump from being accepted at once as a re-detection.
            needs_margin = is_present or self.miss_count < MAX_GROWTH_FRAMES
            min_log_odds = result.log_odds + REDETECTION_MARGIN if needs_margin else 0
            if redetection.log_odds > max(REDETECTION_THRESHOLD * mean, min_log_odds):
                result, is_present = redetection, True
        mean += MEAN_RATE * (result.log_odds - mean) if is_present else -MEAN_DECAY * mean
        self.mean_log_odds = max(mean, REDETECTION_MARGIN)
        return result, is_present

    def _search_window(self, window: SearchWindow, expected: Box, auxiliary: Box) -> Steps[SearchResult]:
        has_hint = self._hint is not None and compute_iou(self._hint, expected) >= DISJOINT_IOU
        boxes = [expected, auxiliary, expected if self._hint is None else self._hint]
        weights = [EXPECTED_WEIGHT, AUXILIARY_WEIGHT, HINT_WEIGHT if has_hint else 0.0]
        best = yield from self.segmenter.search_window(self._image, window, self._frame, boxes, weights)
        return SearchResult(expected, auxiliary, best)

    def _search_around(self, box: Box) -> Steps[SearchResult]:
        return self._search_window(self.sampler.create_window(self._image, box), box, box)

    def _search_locally(self) -> Steps[SearchResult]:
        boxes, results, hint = (yield from self.motion.predict(self._image)), [], self._hint
        if self.miss_count:
            boxes = [boxes[self.miss_count % len(boxes)]]
        scale = WINDOW_GROWTH ** min(self.miss_count, MAX_GROWTH_FRAMES)
        for box in boxes:
            shift = get_centres(box) - self.motion.centre
            auxiliary_box = yield from self.auxiliary.track(self._image, shift)
            window = self.sampler.create_window(self._image, box, scale)
            results.append((yield from self._search_window(window, box, auxiliary_box)))
        best = max(results, key=lambda result: result.score + STATIONARY_BONUS * (result is results[0]))
        if hint is None or self.miss_count or compute_iou(hint, boxes[0]) < DISJOINT_IOU:
            return best
        if best.compute_iou(hint) >= DISJOINT_IOU:
            return best
        # The hint overlaps the last box but not the mask, so the mask may be the one that has drifted.
        hinted = yield from self._search_around(hint)
        return hinted if hinted.score + STATIONARY_BONUS > best.score else best

    def _redetect_target(self, local: SearchResult) -> Steps[SearchResult]:
        """Search the next scan window, and verify a detection in a centred one; else return `local`."""
        if not self.miss_count:
            self._scan = self.sampler.scan_frame(self._image, local.expected_box)
        hint, expected = self._hint, local.expected_box
        if hint is not None and self.miss_count % 2 == 0 and compute_iou(hint, expected) < DISJOINT_IOU:
            return (yield from self._search_around(hint))
        scanned = yield from self._search_window(next(self._scan), expected, local.auxiliary_box)
        if scanned.best is None or scanned.log_odds <= 0:
            return local
        box = scanned.best.box
        return (yield from self._search_around(resize_boxes(box, np.sqrt(box[2:] * self.motion.size))))
