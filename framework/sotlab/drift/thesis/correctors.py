"""The thesis's correctors: its GrabCut baseline (reconstructed from reference 29), and Eq. 37 to 39."""

from dataclasses import dataclass
from typing import Annotated

import cv2
import numpy as np
from msgspec import Meta

from sotlab.boxes import BoolArray, Box, FloatArray, Image, IntArray, compute_iou, get_centres, is_valid_box
from sotlab.drift.base import Correction, Corrector, Observation, Verdict, clip_correction
from sotlab.drift.proposals.base import ProposalSource, TargetAwareSource, crop_box, propose_in_crop
from sotlab.drift.thesis.features import ForegroundModel, SaliencyMixin, compare_histograms, quantise_lab
from sotlab.structures.steps import Steps
from sotlab.trackers.base import Component, resize_boxes
from sotlab.utils.errors import InputError
from sotlab.utils.validation import NonNegativeFloat, PositiveInt, UnitFloat, validate_value

BACKGROUND_WIDTH = 8  # pixels of definite background, outside the probable background
MIXTURE_COMPONENTS = 5  # fixed by OpenCV

MIN_SEARCH_MARGIN = 2.5  # in target sizes
SIMILAR_SIZE_IOU, DISTINCT_IOU = 0.35, 0.3
# After this many lost frames, the corrector searches only at this interval.
DENSE_SEARCH_FRAMES, SEARCH_INTERVAL = 4, 3


@dataclass(kw_only=True)
class GrabCutCorrector(SaliencyMixin, Corrector):
    """Segments the object in the box, and centres the box on it at the same size.

    The box is probable foreground, the `margin` around it probable background, and the rest background.
    The seeds are the FAST corners in salient superpixels at least `seed_distance` from the background's
    colours. A region of more than `max_pixels` is downscaled for GrabCut.

    A segment is ignored unless its sides are from `min_size` to `max_size` times the box's, and its centre
    is offset by more than `min_shift` of a side: small offsets are mostly segmentation error.
    """

    margin: NonNegativeFloat = 24.0
    corner_threshold: Annotated[int, Meta(ge=0, le=255)] = 10
    seed_distance: UnitFloat = 0.5
    histogram_bins: Annotated[int, Meta(ge=2, le=64)] = 9
    iterations: PositiveInt = 1
    max_pixels: PositiveInt = 10000
    min_size: NonNegativeFloat = 0.3
    max_size: float = 1.25
    min_shift: NonNegativeFloat = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_value("max_size", self.max_size, Annotated[float, Meta(ge=float(self.min_size))])

    def correct(self, seen: Observation) -> Correction | None:
        crop = crop_box(seen.image, seen.box, self.margin + BACKGROUND_WIDTH)
        box = seen.box - crop.offset
        trimap = np.full(crop.pixels.shape[:2], cv2.GC_BGD, np.uint8)
        crop_box(trimap, box, self.margin).pixels[:] = cv2.GC_PR_BGD
        inside = crop_box(trimap, box).pixels
        inside[:] = cv2.GC_PR_FGD
        if not 0 < inside.size < trimap.size:
            return None
        seeds = np.zeros(trimap.shape, bool)
        crop_box(seeds, box).pixels[:] = self._find_seeds(crop.pixels, box, trimap != cv2.GC_PR_FGD)
        segment = self._segment_object(crop.pixels, trimap, seeds) if seeds.any() else None
        if segment is None or not self._indicates_drift(segment, box):
            return None
        return Correction(resize_boxes(segment, box[2:]) + crop.offset)

    def _indicates_drift(self, segment: Box, box: Box) -> bool:
        scale, shift = segment[2:] / box[2:], abs(get_centres(segment) - get_centres(box)) / box[2:]
        has_valid_size = self.min_size <= scale.min() and scale.max() <= self.max_size
        return bool(has_valid_size and shift.max() > self.min_shift)

    def _find_seeds(self, pixels: Image, box: Box, background: BoolArray) -> BoolArray:
        """Return the mask of definite foreground within `box`, given the `background` mask of `pixels`."""
        regions = self.find_salient_regions(crop_box(pixels, box).pixels)
        bins = quantise_lab(pixels, self.histogram_bins)
        distances = compare_histograms(bins[background], crop_box(bins, box).pixels, regions.labels)
        is_corner = np.zeros(background.shape, bool)
        for corner in cv2.FastFeatureDetector.create(self.corner_threshold).detect(pixels):
            is_corner[int(corner.pt[1]), int(corner.pt[0])] = True
        is_distinct = (distances >= self.seed_distance)[regions.labels]
        return crop_box(is_corner, box).pixels & regions.mask & is_distinct

    def _segment_object(self, pixels: Image, trimap: Image, seeds: BoolArray) -> Box | None:
        """Return the bounding box of the foreground components of `pixels` that contain `seeds`."""
        full_size = np.array(trimap.shape[::-1])
        size = np.ceil(full_size * min(np.sqrt(self.max_pixels / trimap.size), 1)).astype(int)
        pixels = cv2.resize(pixels, size.tolist(), interpolation=cv2.INTER_AREA)
        trimap = cv2.resize(trimap, size.tolist(), interpolation=cv2.INTER_NEAREST_EXACT)
        columns, rows = (np.argwhere(seeds)[:, ::-1] * size // full_size).T
        trimap[rows, columns] = cv2.GC_FGD
        foreground = run_grabcut(pixels, trimap, self.iterations)
        if foreground is None:
            return None
        _, components = cv2.connectedComponents(foreground.astype(np.uint8))
        seeded = np.isin(components, components[rows, columns]).astype(np.uint8)
        return np.array(cv2.boundingRect(seeded)) * np.tile(full_size / size, 2)


def run_grabcut(pixels: Image, trimap: Image, iterations: int) -> BoolArray | None:
    """Return the foreground mask of `pixels`, or None if a class of `trimap` is too small for a mixture."""
    foreground = np.isin(trimap, (cv2.GC_FGD, cv2.GC_PR_FGD))
    classes = pixels[~foreground], pixels[foreground]
    if min(map(len, classes)) < MIXTURE_COMPONENTS:
        return None
    mixtures = _initialise_mixture(classes[0]), _initialise_mixture(classes[1])
    result, _, _ = cv2.grabCut(pixels, trimap.copy(), (0, 0, 0, 0), *mixtures, iterations, cv2.GC_EVAL)
    return np.isin(result, (cv2.GC_FGD, cv2.GC_PR_FGD))


def _initialise_mixture(colours: Image) -> FloatArray:
    """Return OpenCV's mixture (weights, means, covariances) for `colours`, by splitting the widest cluster.

    OpenCV's initialisation is a k-means that reads and advances the global random generator.
    """
    clusters = [colours.astype(np.float64)]
    while len(clusters) < MIXTURE_COMPONENTS:
        spreads = [(np.trace(_compute_scatter(cluster)), len(cluster)) for cluster in clusters]
        widest = clusters.pop(spreads.index(max(spreads)))
        projections = widest @ np.linalg.eigh(_compute_scatter(widest)).eigenvectors[:, -1]
        split_index = np.clip(np.count_nonzero(projections < projections.mean()), 1, len(widest) - 1)
        clusters += np.split(widest[projections.argsort(kind="stable")], [split_index])
    weights = [len(cluster) / len(colours) for cluster in clusters]
    means = [cluster.mean(axis=0) for cluster in clusters]
    # Adding the identity keeps the covariances of flat and grey clusters invertible.
    covariances = [_compute_scatter(cluster) / len(cluster) + np.eye(3) for cluster in clusters]
    return np.concatenate([weights, np.ravel(means), np.ravel(covariances)])[np.newaxis]


def _compute_scatter(colours: FloatArray) -> FloatArray:
    centred = colours - colours.mean(axis=0)
    return centred.T @ centred


@dataclass(kw_only=True)
class BaseProposalCorrector(Corrector, Component):
    """In the thesis's notation, `margin` is p_2, `aspect_tolerance` c_r and `area_tolerance` c_a."""

    proposals: ProposalSource | TargetAwareSource
    margin: NonNegativeFloat = 64.0
    aspect_tolerance: NonNegativeFloat = 0.125
    area_tolerance: NonNegativeFloat = 0.125

    def __post_init__(self) -> None:
        super().__post_init__()
        if not hasattr(self.proposals, "propose") and not isinstance(self.proposals, TargetAwareSource):
            remedy = "set proposals=siamese, edgeboxes, detr or mmdet"
            raise InputError(f"proposals={self.proposals!r} is not a proposal source; {remedy}")

    def init(self, first: Observation) -> Steps[None]:
        if isinstance(self.proposals, TargetAwareSource):
            yield from self.proposals.init(first.image, first.box)

    def propose_similar_boxes(self, image: Image, box: Box, margin: float) -> Steps[FloatArray]:
        """Return the proposals in `image` within `margin` of `box` that pass Eq. 37 and 38."""
        if isinstance(self.proposals, TargetAwareSource):
            boxes = yield from self.proposals.propose_near(image, box, margin)
        else:
            boxes = propose_in_crop(self.proposals, image, box, margin)
        boxes = boxes[is_valid_box(boxes)]
        frame_area = image.shape[0] * image.shape[1]
        is_similar = abs(_compute_aspect_ratio(boxes) - _compute_aspect_ratio(box)) <= self.aspect_tolerance
        is_similar &= abs(boxes[:, 2:].prod(axis=1) - box[2:].prod()) / frame_area <= self.area_tolerance
        return boxes[is_similar]


@dataclass(kw_only=True)
class ForegroundCorrector(BaseProposalCorrector):
    """Eq. 39 on the foreground colour model, over all proposals of similar shape.

    The best replaces the box if its similarity reaches `accept_from` and exceeds the box's by `lead`.
    """

    aspect_tolerance: NonNegativeFloat = 0.3
    accept_from: UnitFloat = 0.78
    lead: UnitFloat = 0.3

    def init(self, first: Observation) -> Steps[None]:
        self._foreground = ForegroundModel(first.image, first.box)
        yield from super().init(first)

    def accept(self, final: Observation, verdict: Verdict, corrected: bool) -> None:
        self._foreground.update(final.image, final.box)

    def correct(self, seen: Observation) -> Steps[Correction | None]:
        foreground, image = self._foreground, seen.image
        lost_frames, last_box = foreground.lost_frames, foreground.last_target_box
        if lost_frames > DENSE_SEARCH_FRAMES and lost_frames % SEARCH_INTERVAL:
            return None
        min_similarity = max(self.accept_from, foreground.compute_similarity(image, seen.box) + self.lead)
        if min_similarity > 1:
            return None
        # The size of a drifted box is unreliable, and after a few frames so is its position.
        origin = last_box if lost_frames % 2 else resize_boxes(seen.box, last_box[2:])
        margin = max(self.margin, MIN_SEARCH_MARGIN * float(last_box[2:].prod()) ** 0.5)
        boxes = yield from self.propose_similar_boxes(image, origin, margin)
        has_similar_size = compute_iou(boxes, resize_boxes(boxes, last_box[2:])) > SIMILAR_SIZE_IOU
        boxes = boxes[has_similar_size & (compute_iou(boxes, seen.box) < DISTINCT_IOU)]
        similarities = [foreground.compute_similarity(image, box) for box in boxes]
        if not similarities or max(similarities) < min_similarity:
            return None
        best = boxes[np.argmax(similarities)]
        return clip_correction(image, best) if foreground.contains_target(image, best) else None


@dataclass(kw_only=True)
class ProposalCorrector(BaseProposalCorrector, SaliencyMixin):
    """The method as printed: the nearest proposal of similar shape, if it has the lower cost in Eq. 39."""

    histogram_bins: Annotated[int, Meta(ge=2, le=64)] = 5

    def init(self, first: Observation) -> Steps[None]:
        self._previous_pixels = crop_box(first.image, first.box).pixels.copy()
        self._initial_bins, _ = self._quantise_salient_pixels(self._previous_pixels)
        yield from super().init(first)

    def accept(self, final: Observation, verdict: Verdict, corrected: bool) -> None:
        # Saliency is deferred, since most frames never need it. A camera reuses its buffer, hence the copy.
        self._previous_pixels = crop_box(final.image, final.box).pixels.copy()

    def correct(self, seen: Observation) -> Steps[Correction | None]:
        candidate = yield from self.select_candidate(seen)
        if candidate is None:
            return None
        previous_bins, _ = self._quantise_salient_pixels(self._previous_pixels)
        references = [bins for bins in (self._initial_bins, previous_bins) if bins.size]
        cost, old_cost = (self._compute_cost(seen.image, box, references) for box in (candidate, seen.box))
        return Correction(candidate) if cost < old_cost else None

    def select_candidate(self, observation: Observation) -> Steps[Box | None]:
        """Return the proposal with the highest IoU in `observation`, among those that pass Eq. 37 and 38."""
        boxes = yield from self.propose_similar_boxes(observation.image, observation.box, self.margin)
        return boxes[compute_iou(boxes, observation.box).argmax()] if len(boxes) else None

    def _quantise_salient_pixels(self, pixels: Image) -> tuple[IntArray, IntArray]:
        """Return the histogram bin and the superpixel label of each salient pixel of `pixels`."""
        regions = self.find_salient_regions(pixels)
        labels = regions.labels[regions.mask]
        return quantise_lab(pixels, self.histogram_bins)[regions.mask] if labels.size else labels, labels

    def _compute_cost(self, image: Image, box: Box, references: list[IntArray]) -> float:
        """Return Eq. 39 for `box` against the closest of `references`; infinite without salient pixels."""
        bins, labels = self._quantise_salient_pixels(crop_box(image, box).pixels)
        if not bins.size:
            return np.inf
        distances = (compare_histograms(reference, bins, labels) for reference in references)
        return min((by_label[np.unique(labels)].mean() for by_label in distances), default=np.inf)


def _compute_aspect_ratio(boxes: FloatArray) -> FloatArray:
    return boxes[..., 2:].min(axis=-1) / boxes[..., 2:].max(axis=-1)
