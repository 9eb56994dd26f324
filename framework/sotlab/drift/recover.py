"""`drift=recover`: verifies the tracked object's identity, and re-detects a lost target."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sotlab.boxes import Box, Image, compute_iou, get_centres
from sotlab.drift import appearance, base
from sotlab.drift.appearance import Descriptor, WindowScheduler, crop_patch
from sotlab.drift.base import Correction, Corrector, Detector, Observation, Verdict
from sotlab.drift.proposals.siamese import TemplateMatcher, clip_search_window
from sotlab.structures.steps import Steps
from sotlab.trackers.motion import MotionModel
from sotlab.trackers.siamese.tracker import compute_context_size
from sotlab.trackers.siamese.variants import NanoTrack
from sotlab.utils.validation import NonNegativeInt, UnitFloat

MATCH_IOU, DISJOINT_IOU = 0.4, 0.1
PARTIAL_AREA_RATIO = 0.8  # a candidate below this fraction of a box's area may be an occluded target

# In units of evidence.
LOG_ODDS_WEIGHT, MAX_LOG_ODDS = 0.02, 10.0
CONTINUITY_EVIDENCE, UNMATCHED_CONTINUITY_EVIDENCE = 0.35, 0.6  # with and without a matching candidate
TRACKED_EVIDENCE = 0.45  # from this on, a box updates the memory and is the origin of the next search
DISTANCE_PENALTY, MAX_DISTANCE = 0.05, 3.0  # per context size; in context sizes
RECENTRING_MARGIN = 0.25  # a candidate at most this far below `accept_from` is searched again, centred

# In frames.
UPDATE_INTERVAL = 5  # also the number of initial frames that all update: one view cannot reject distractors
PENALTY_HALF_LIFE, CONFIRMATION_FRAMES, MAX_OCCLUSION_FRAMES = 10, 4, 8

# In searches. The budget is a token bucket: it allows a burst after a loss, and bounds the mean cost.
INITIAL_SEARCHES, SEARCHES_PER_FRAME, MAX_SEARCH_BUDGET = 8, 1.6, 45.0


@dataclass(frozen=True, eq=False)
class TargetCandidate:
    """A template match. `evidence` is its `similarity` plus a multiple of the network's log-odds."""

    box: Box
    descriptor: Descriptor
    similarity: float
    evidence: float


class TargetVerifier:
    """Scores boxes on the current frame, and updates its appearance memory from the reported box.

    A track is continuous while each box overlaps the previous one and has enough evidence. Continuity
    separates identical objects, which appearance cannot. After a discontinuity, the next box with evidence
    is unconfirmed for some frames: the memory is frozen and re-detection continues.
    """

    image: Image

    def __init__(self, weights_root: str | Path) -> None:
        self._matcher, self._scheduler = TemplateMatcher(weights_root), WindowScheduler()
        self._extractor = appearance.get_descriptor_extractor(self._matcher.stages)
        self.unconfirmed_frames = self._lost_frames = self._frames_since_confirmed = 0
        self._frame_count = self._frames_since_search = 0
        self.search_budget, self._is_continuous = MAX_SEARCH_BUDGET, True
        self._clear_frame_state()

    def _clear_frame_state(self) -> None:
        self.candidates: list[TargetCandidate] = []
        self._similarities: dict[bytes, float] = {}
        self._predicted_boxes: list[Box] | None = None

    def init(self, image: Image, box: Box) -> Steps[None]:
        self.image, patch = image, crop_patch(image, box)
        self._last_box = self._confirmed_box = clip_search_window(image, box)
        self._motion = MotionModel(self._confirmed_box)
        yield from self._motion.init_steps(image)
        yield from self._matcher.init(image, box)
        descriptors = []
        for augmented in appearance.augment_patch(patch):
            descriptors.append((yield from self._extractor.describe_patch(augmented)))
        self._memory = appearance.AppearanceMemory(descriptors)
        self._scheduler.update(patch, self._confirmed_box)
        self._scheduler.restart()
        yield from self.search_locally(box)
        for _ in range(INITIAL_SEARCHES):
            yield from self.search_globally()
        yield from self._add_negatives(box)
        self._clear_frame_state()

    def compute_evidence(self, box: Box) -> Steps[float]:
        """Return the similarity of `box`, or the evidence of its matching candidate if that is higher."""
        similarity, match = (yield from self._compute_similarity(box)), self._find_match(box)
        return similarity if match is None else max(similarity, match.evidence)

    def find_better_candidates(self, box: Box, margin: float) -> Steps[list[TargetCandidate]]:
        """Return the candidates that beat `box` by `margin`; on a continuous track, only overlapping ones."""
        similarity = yield from self._compute_similarity(box)
        evidence = yield from self.compute_evidence(box)
        is_continuous = self._continues_track(box, evidence)
        if is_continuous and similarity >= UNMATCHED_CONTINUITY_EVIDENCE:
            return []
        min_iou = DISJOINT_IOU if is_continuous else 0
        return [
            candidate
            for candidate in self.candidates
            if min_iou <= compute_iou(candidate.box, box) < MATCH_IOU
            and not self._is_partial_view(candidate, box)
            and min(candidate.similarity - similarity, self._score_candidate(candidate) - evidence) > margin
        ]

    def select_best(self, candidates: list[TargetCandidate], min_score: float) -> TargetCandidate | None:
        """Return the best of `candidates`, or None if its score is below `min_score`."""
        best = max(candidates, key=self._score_candidate, default=None)
        return best if best is not None and self._score_candidate(best) >= min_score else None

    def search_window(self, window: Box) -> Steps[None]:
        """Add the template matches around `window` to `candidates`."""
        self.search_budget -= 1
        matches = yield from self._matcher.find_matches(self.image, clip_search_window(self.image, window))
        for box, log_odds in matches:
            descriptor = yield from self._describe_box(box)
            similarity = self._similarities[box.tobytes()] = self._memory.compute_similarity(descriptor)
            evidence = similarity + LOG_ODDS_WEIGHT * min(log_odds, MAX_LOG_ODDS)
            self.candidates.append(TargetCandidate(box, descriptor, similarity, evidence))

    def search_locally(self, box: Box) -> Steps[None]:
        """Search the last and the predicted position, at most once per frame; after a loss, `box` in turn."""
        if self._predicted_boxes is not None:
            return
        self._predicted_boxes = windows = yield from self._motion.predict(self.image)
        if self._lost_frames >= CONFIRMATION_FRAMES:
            windows = [windows[:1], [box], windows[1:]][self._lost_frames % 3]
        for window in windows:
            yield from self.search_window(window)

    def search_if_needed(self, box: Box, min_similarity: float) -> Steps[None]:
        """Search locally periodically, after a loss or a jump, or if `box` is below `min_similarity`."""
        is_due = self._frame_count < UPDATE_INTERVAL or self._frames_since_search >= UPDATE_INTERVAL - 1
        is_due = is_due or self._lost_frames > 0 or not self._overlaps_last_box(box)
        if is_due or (yield from self._compute_similarity(box)) < min_similarity:
            yield from self.search_locally(box)

    def search_globally(self) -> Steps[None]:
        """Search the next re-detection window."""
        yield from self.search_window(self._scheduler.select_next_window(self.image, self._confirmed_box))

    def finish_frame(self, box: Box, corrected: bool) -> Steps[None]:
        yield from self.search_if_needed(box, TRACKED_EVIDENCE)
        evidence = yield from self.compute_evidence(box)
        self._is_continuous = self._continues_track(box, evidence)
        yield from self._update_motion(box, evidence)
        if self._lost_frames or self.unconfirmed_frames:
            self._frames_since_confirmed += 1
        else:
            self._confirmed_box = clip_search_window(self.image, box)
            self._frames_since_confirmed, self._is_continuous = 0, True
            yield from self._update_memory(box)
        if self._frames_since_confirmed == 1:
            self._scheduler.restart()
        self._frames_since_search = self._frames_since_search + 1 if self._predicted_boxes is None else 0
        self._last_box, self._frame_count = box, self._frame_count + 1
        self.search_budget = min(self.search_budget + SEARCHES_PER_FRAME, MAX_SEARCH_BUDGET)
        self._clear_frame_state()

    def _compute_similarity(self, box: Box) -> Steps[float]:
        key = box.tobytes()
        if key not in self._similarities:
            self._similarities[key] = self._memory.compute_similarity((yield from self._describe_box(box)))
        return self._similarities[key]

    def _update_motion(self, box: Box, evidence: float) -> Steps[None]:
        if self._predicted_boxes is None:
            yield from self._motion.predict(self.image)
        if evidence < TRACKED_EVIDENCE:
            self._lost_frames += 1
            self._motion.reset_velocity()
            return
        has_jumped = not self._is_continuous and (self._lost_frames > 1 or not self._overlaps_last_box(box))
        self.unconfirmed_frames = CONFIRMATION_FRAMES if has_jumped else max(self.unconfirmed_frames - 1, 0)
        if has_jumped:
            self._motion.reset(clip_search_window(self.image, box))
        else:
            self._motion.update(clip_search_window(self.image, box), was_lost=self._lost_frames > 0)
        self._lost_frames = 0

    def _overlaps_last_box(self, box: Box) -> bool:
        return bool(compute_iou(box, self._last_box) >= DISJOINT_IOU)

    def _continues_track(self, box: Box, evidence: float) -> bool:
        threshold = UNMATCHED_CONTINUITY_EVIDENCE if self._find_match(box) is None else CONTINUITY_EVIDENCE
        # One frame of weak evidence is tolerated, since motion blur or a fast rotation can cause it.
        has_evidence = evidence >= threshold or not self._lost_frames
        return self._is_continuous and has_evidence and self._overlaps_last_box(box)

    def _is_partial_view(self, candidate: TargetCandidate, box: Box) -> bool:
        """Return whether `candidate` may be only the visible part of an occluded target in `box`."""
        is_smaller = candidate.box[2:].prod() < PARTIAL_AREA_RATIO * box[2:].prod()
        is_recent = self._lost_frames < MAX_OCCLUSION_FRAMES
        return bool(is_recent and is_smaller and compute_iou(candidate.box, box) >= DISJOINT_IOU)

    def _score_candidate(self, candidate: TargetCandidate) -> float:
        """Return the evidence of `candidate` minus a distance penalty that decays during a loss."""
        origins = np.array([self._confirmed_box, *(self._predicted_boxes or [])])
        distances = np.linalg.norm(get_centres(candidate.box) - get_centres(origins), axis=1)
        distance = min(distances.min() / compute_context_size(*self._confirmed_box[2:]), MAX_DISTANCE)
        decay = 1 + self._frames_since_confirmed / PENALTY_HALF_LIFE
        return candidate.evidence - DISTANCE_PENALTY * distance / decay

    def _update_memory(self, box: Box) -> Steps[None]:
        # The sample is the matching candidate's box; with the tracker's, the memory would drift too.
        match = self._find_match(box)
        if match is None or match.evidence < TRACKED_EVIDENCE:
            return
        if self.search_budget >= MAX_SEARCH_BUDGET - 1:
            yield from self.search_globally()  # mines distractors while the target's position is known
        self._memory.add(match.descriptor, is_target=True)
        self._scheduler.update(crop_patch(self.image, match.box), match.box)
        yield from self._add_negatives(match.box)

    def _add_negatives(self, target: Box) -> Steps[None]:
        """Store the background on each side of `target`, and every disjoint candidate, as negatives."""
        for direction in ((1, 0), (-1, 0), (0, 1), (0, -1)):
            neighbour = np.concatenate([target[:2] + target[2:] * direction, target[2:]])
            self._memory.add((yield from self._describe_box(neighbour)), is_target=False)
        for candidate in self.candidates:
            if compute_iou(candidate.box, target) < DISJOINT_IOU:
                self._memory.add(candidate.descriptor, is_target=False)

    def _find_match(self, box: Box) -> TargetCandidate | None:
        matches = (candidate for candidate in self.candidates if compute_iou(candidate.box, box) >= MATCH_IOU)
        return max(matches, key=lambda candidate: candidate.evidence, default=None)

    def _describe_box(self, box: Box) -> Steps[Descriptor]:
        return self._extractor.describe_box(self.image, box)


class VerifierPart(base.SharedModelPart[TargetVerifier]):
    """Either part also works with another module's counterpart."""

    model_key = "verifier"
    weight_files = NanoTrack.weight_files

    def create_model(self) -> TargetVerifier:
        return TargetVerifier(self.weights_root)


@dataclass(kw_only=True, eq=False)
class IdentityDetector(VerifierPart, Detector):
    """Reports drift if the box's evidence is below `drifted_below`, or a candidate beats it by `margin`.

    A similarity of `trusted_from` skips the search. With evidence below `absent_below` the target is absent.
    """

    trusted_from: UnitFloat = 0.6
    drifted_below: UnitFloat = 0.45
    absent_below: UnitFloat = 0.35
    margin: UnitFloat = 0.1

    def check(self, seen: Observation) -> Steps[Verdict]:
        verifier, box = self.get_model(seen), seen.box
        yield from verifier.search_if_needed(box, self.trusted_from)
        if verifier.unconfirmed_frames and verifier.search_budget >= 1:
            yield from verifier.search_globally()
        evidence = yield from verifier.compute_evidence(box)
        is_weak = evidence < self.drifted_below
        drifted = is_weak or bool((yield from verifier.find_better_candidates(box, self.margin)))
        return Verdict(drifted, float(np.clip(evidence, 0, 1)), absent=evidence < self.absent_below)


@dataclass(kw_only=True, eq=False)
class SearchCorrector(VerifierPart, Corrector):
    """Moves the tracker to a candidate whose score reaches `accept_from` and beats the box's by `margin`.

    After the local search, it runs at most `windows` global searches per frame.
    """

    accept_from: UnitFloat = 0.62
    margin: UnitFloat = 0.1
    windows: NonNegativeInt = 2

    def correct(self, seen: Observation) -> Steps[Correction | None]:
        verifier = self.get_model(seen)
        yield from verifier.search_locally(seen.box)
        examined: set[TargetCandidate] = set()
        for remaining_windows in range(self.windows, -1, -1):
            candidates = yield from verifier.find_better_candidates(seen.box, 0)
            unexamined = [candidate for candidate in candidates if candidate not in examined]
            best = verifier.select_best(unexamined, self.accept_from - RECENTRING_MARGIN)
            if best is not None and verifier.search_budget >= 0:
                # The network is most accurate on a centred target of the expected size.
                yield from verifier.search_window(best.box)
                examined.update(verifier.candidates)
            candidates = yield from verifier.find_better_candidates(seen.box, self.margin)
            if (best := verifier.select_best(candidates, self.accept_from)) is not None:
                return base.clip_correction(seen.image, best.box, float(np.clip(best.evidence, 0, 1)))
            if not remaining_windows or verifier.search_budget < 1:
                break
            yield from verifier.search_globally()
        return None
