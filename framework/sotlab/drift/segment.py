"""`drift=segment`: SAM 2 runs on keyframes to check, refine and correct the boxes of any tracker."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from msgspec import Meta

from sotlab.boxes import Box, Image, compute_iou, get_centres, make_centred_boxes
from sotlab.drift import base
from sotlab.drift.base import Correction, Corrector, Detector, Observation, Verdict
from sotlab.structures.regions import Region
from sotlab.structures.steps import Steps
from sotlab.trackers.sam2.tracker import Sam2
from sotlab.utils.validation import NonNegativeFloat, PositiveInt, UnitFloat

AGREEMENT_IOU, SUPPORT_IOU, CONTINUITY_IOU, DISJOINT_IOU = 0.6, 0.5, 0.35, 0.1
KEYFRAME_INTERVAL = 4
WINDOWS_PER_FRAME, INITIAL_BUDGET, MAX_BUDGET = 0.4, 24.0, 90.0  # in SAM 2 windows
MIN_RELIABILITY, RELIABILITY_RATE = 0.5, 0.1
CONFIDENT_LOG_ODDS = 0.6  # relative to the running mean
# A mask has leaked if its box has this multiple of the tracker's area and contains this fraction of it.
LEAK_AREA_RATIO, LEAK_CONTAINMENT = 1.8, 0.85
MISSES_PER_BACKOFF, MAX_BACKOFF = 4, 2


class Localisation(NamedTuple):
    """`box` is None while the target is absent. The tracker is moved to it only if `allows_correction`."""

    box: Box | None
    confidence: float
    relative_log_odds: float = 0.0
    allows_correction: bool = False


class BoxPropagator(NamedTuple):
    """A tracker's box and the target's box on the last keyframe."""

    tracker_box: Box
    target_box: Box

    def propagate(self, box: Box) -> Box:
        """Return `target_box` under the translation and scaling that take `tracker_box` to `box`."""
        centre = get_centres(self.target_box) + get_centres(box) - get_centres(self.tracker_box)
        return make_centred_boxes(centre, self.target_box[2:] * box[2:] / self.tracker_box[2:])


class KeyframeSegmenter:
    """Runs SAM 2 on keyframes. In between, the tracker and NanoTrack propagate the box while they agree.

    The tracker counts only while its reliability, the running mean IoU of its boxes with the masks, is high.
    """

    image: Image

    def __init__(self, sam2: Sam2, interval: int, windows_per_frame: float) -> None:
        self._sam2, self._interval, self._windows_per_frame = sam2, interval, windows_per_frame
        self._budget, self._frames_to_keyframe, self._miss_count = INITIAL_BUDGET, 0, 0
        self._result: Localisation | None = None

    def init(self, image: Image, box: Box) -> Steps[None]:
        yield from self._sam2.init_steps(image, Region.from_box(box))
        self._last_box, self._confidence, self._reliability, self._has_leaked = box, 1.0, 1.0, False
        self._auxiliary = BoxPropagator(box, box)
        self._tracker: BoxPropagator | None = BoxPropagator(box, box)

    def localise(self, tracker_box: Box, *, has_drifted: bool = False) -> Steps[Localisation]:
        """Localise the target once per frame, given `tracker_box`. `has_drifted` requests a keyframe."""
        if self._result is None:
            self._result = yield from self._segment_or_propagate(tracker_box, has_drifted)
        return self._result

    def finish_frame(self, box: Box, corrected: bool) -> Steps[None]:
        if self._result is None:
            yield from self._sam2.skip_frame(self.image, box, box)
            self._last_box = box
        if corrected:
            self._tracker, self._reliability = BoxPropagator(box, box), 0.0
        self._budget = min(self._budget + self._windows_per_frame, MAX_BUDGET)
        self._frames_to_keyframe, self._result = self._frames_to_keyframe - 1, None

    def _segment_or_propagate(self, tracker_box: Box, has_drifted: bool) -> Steps[Localisation]:
        has_budget = self._budget >= 1
        if has_budget and (self._frames_to_keyframe <= 0 or (has_drifted and not self._miss_count)):
            return (yield from self._segment(tracker_box))
        if self._miss_count:
            return Localisation(None, 0.0)
        auxiliary_box = yield from self._sam2.track_auxiliary(self.image)
        box = self._auxiliary.propagate(auxiliary_box)
        from_tracker = box if self._tracker is None else self._tracker.propagate(tracker_box)
        iou = compute_iou(box, from_tracker)
        if iou >= CONTINUITY_IOU and self._reliability >= MIN_RELIABILITY:
            box = (box + from_tracker) / 2
        if has_budget and (iou < AGREEMENT_IOU or compute_iou(box, self._last_box) < CONTINUITY_IOU):
            return (yield from self._segment(tracker_box))
        yield from self._sam2.skip_frame(self.image, box, auxiliary_box)
        self._last_box = box
        keeps_tracker_box = self._has_leaked and iou >= CONTINUITY_IOU
        return Localisation(tracker_box if keeps_tracker_box else box, self._confidence)

    def _segment(self, tracker_box: Box) -> Steps[Localisation]:
        """Run SAM 2 on the current frame, with `tracker_box` as a hint, and schedule the next keyframe."""
        sam2, previous_window_count = self._sam2, self._sam2.window_count
        hint = tracker_box if self._miss_count or self._reliability >= MIN_RELIABILITY else None
        estimate = yield from sam2.update_steps(self.image, hint)
        self._budget -= sam2.window_count - previous_window_count
        box, auxiliary_box, self._confidence = estimate.box, sam2.auxiliary_box, estimate.confidence or 0.0
        if estimate.absent:
            self._miss_count += 1
            self._frames_to_keyframe = 1 + min(self._miss_count // MISSES_PER_BACKOFF, MAX_BACKOFF)
            return Localisation(None, self._confidence)
        is_continuous = compute_iou(box, self._last_box) >= CONTINUITY_IOU
        if is_continuous and sam2.relative_log_odds >= CONFIDENT_LOG_ODDS:
            self._frames_to_keyframe = self._interval
        else:
            self._frames_to_keyframe = 2 if is_continuous and self._budget < INITIAL_BUDGET else 1
        self._last_box, self._miss_count = box, 0
        iou = float(compute_iou(tracker_box, box))
        self._reliability += RELIABILITY_RATE * (iou - self._reliability)
        self._tracker = BoxPropagator(tracker_box, box) if iou >= DISJOINT_IOU else None
        auxiliary_overlaps = compute_iou(auxiliary_box, box) >= DISJOINT_IOU
        self._auxiliary = BoxPropagator(auxiliary_box if auxiliary_overlaps else box, box)
        self._has_leaked = self._reliability >= MIN_RELIABILITY and _is_leak(box, tracker_box, auxiliary_box)
        is_tracker_supported = compute_iou(auxiliary_box, tracker_box) > SUPPORT_IOU and iou > DISJOINT_IOU
        reported_box = tracker_box if self._has_leaked else box
        return Localisation(reported_box, self._confidence, sam2.relative_log_odds, not is_tracker_supported)


def _is_leak(mask_box: Box, tracker_box: Box, auxiliary_box: Box) -> bool:
    """Return whether `mask_box` encloses a much smaller `tracker_box` that fits `auxiliary_box` better."""
    ratio = tracker_box[2:].prod() / mask_box[2:].prod()
    if not (ratio < 1 / LEAK_AREA_RATIO and compute_iou(mask_box, tracker_box) > LEAK_CONTAINMENT * ratio):
        return False
    return bool(compute_iou(auxiliary_box, tracker_box) > compute_iou(auxiliary_box, mask_box))


@dataclass(kw_only=True, eq=False)
class KeyframePart(base.SharedModelPart[KeyframeSegmenter]):
    """A box has drifted if its IoU with the mask's box is below `drifted_below`."""

    model: str = "tiny"
    drifted_below: UnitFloat = 0.35

    weight_files = Sam2.weight_files
    gap, looks = KEYFRAME_INTERVAL, WINDOWS_PER_FRAME  # settings only in the detector

    @property
    def model_key(self) -> str:
        return f"keyframe segmenter {self.model}"

    def create_model(self) -> KeyframeSegmenter:
        return KeyframeSegmenter(Sam2(model=self.model, weights_root=self.weights_root), self.gap, self.looks)

    def _has_drifted(self, box: Box, target: Localisation) -> bool:
        if target.box is None or not target.allows_correction:
            return False
        return bool(compute_iou(target.box, box) < self.drifted_below)


@dataclass(kw_only=True, eq=False)
class MaskDetector(KeyframePart, Detector):
    """Runs SAM 2 every `gap` frames and on uncertain ones, within a budget of `looks` windows per frame.

    Every box is refined towards the mask's box; the tracker's has the weight `tracker_weight` times the IoU.
    """

    gap: PositiveInt = KEYFRAME_INTERVAL
    looks: Annotated[float, Meta(gt=0, le=10)] = WINDOWS_PER_FRAME
    tracker_weight: UnitFloat = 0.5

    def check(self, seen: Observation) -> Steps[Verdict]:
        target = yield from self.get_model(seen).localise(seen.box)
        if target.box is None:
            return Verdict(True, target.confidence, absent=True)
        iou = compute_iou(target.box, seen.box)
        weight = self.tracker_weight * iou if iou >= self.drifted_below else 0
        refined = target.box + weight * (seen.box - target.box)
        return Verdict(self._has_drifted(seen.box, target), target.confidence, refined=refined)


@dataclass(kw_only=True, eq=False)
class MaskCorrector(KeyframePart, Corrector):
    """Moves the tracker to the mask's box if the log-odds reach `accept_from` times their running mean."""

    accept_from: NonNegativeFloat = 0.4

    def correct(self, seen: Observation) -> Steps[Correction | None]:
        target = yield from self.get_model(seen).localise(seen.box, has_drifted=True)
        is_uncertain = target.relative_log_odds < self.accept_from
        if target.box is None or is_uncertain or not self._has_drifted(seen.box, target):
            return None
        return base.clip_correction(seen.image, target.box, target.confidence)
