"""The appearance models of `drift=recover`: a classifier of deep descriptors, and a colour histogram."""

from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from itertools import cycle
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.linalg.lapack import sposv

from sotlab.boxes import Box, FloatArray, Image, IntArray, get_centres, make_centred_boxes
from sotlab.drift.proposals.siamese import clip_search_window, tile_frame
from sotlab.inference.backend import Array, Batch
from sotlab.inference.crops import warp_image
from sotlab.inference.operations import BatchedOperation
from sotlab.structures.steps import Steps
from sotlab.trackers.base import resize_boxes
from sotlab.trackers.siamese.tracker import SiameseStages, compute_context_size
from sotlab.utils.colours import get_colour_bins

Descriptor = NDArray[np.float32]

PATCH_SIZE, PATCH_MARGIN = 96, 16  # the margin is one cell of the backbone's feature map
INNER_SIZE = PATCH_SIZE - 2 * PATCH_MARGIN
COLOUR_WEIGHT, COLOUR_LEVELS, STRIPE_COUNT = 0.25, 8, 3
RIDGE = 0.1

HISTOGRAM_LEVELS, HISTOGRAM_MOMENTUM = 16, 0.8
MAX_MAP_SIDE, MAX_TARGET_SIDE = 320, 16  # in pixels of the back-projection


def crop_patch(image: Image, box: Box) -> Image:
    """Warp `box` and a margin from `image` to a square, so that any aspect ratio fills the same cells."""
    return warp_image(image, _add_margin(box).tolist(), PATCH_SIZE)


def _add_margin(box: Box) -> Box:
    margin = box[2:] * (PATCH_MARGIN / INNER_SIZE)
    return np.concatenate([box[:2] - margin, box[2:] + 2 * margin])


def augment_patch(patch: Image) -> list[Image]:
    """Return `patch` with a flipped, a blurred and two rotated copies."""
    centre, size = ((PATCH_SIZE - 1) / 2,) * 2, (PATCH_SIZE, PATCH_SIZE)
    warps = (cv2.getRotationMatrix2D(centre, degrees, 1) for degrees in (-20, 20))
    rotated = (cv2.warpAffine(patch, warp, size, borderMode=cv2.BORDER_REPLICATE) for warp in warps)
    return [patch, cv2.flip(patch, 1), cv2.GaussianBlur(patch, (0, 0), 2), *rotated]


class DescriptorExtractor:
    """Computes unit vectors of the `backbone` features and the per-stripe colour histograms of patches."""

    def __init__(self, backbone: Any) -> None:
        self._backbone = backbone
        self._patch_operation = BatchedOperation(self._describe_patches)
        self._box_operation = BatchedOperation(self._describe_boxes)

    def describe_patch(self, patch: Image) -> Steps[Descriptor]:
        """Return the descriptor of `patch`."""
        return (yield self._patch_operation.request(patch))[0]

    def describe_box(self, image: Image, box: Box) -> Steps[Descriptor]:
        """Return the descriptor of `crop_patch(image, box)`, which is cropped on the device."""
        return (yield self._box_operation.request(_add_margin(box), image=image))[0]

    def _describe_boxes(self, batch: Batch, boxes: Array) -> tuple[Array]:
        return self._describe_patches(batch, batch.warp(boxes, PATCH_SIZE))

    def _describe_patches(self, batch: Batch, patches: Array) -> tuple[Array]:
        xp, (stripe_offsets, hann_weights) = batch.xp, batch.get_constant(_build_histogram_layout)
        features = batch.run(self._backbone, patches)[:, :, 1:-1, 1:-1].reshape(len(batch), -1)
        inner = patches[:, PATCH_MARGIN:-PATCH_MARGIN, PATCH_MARGIN:-PATCH_MARGIN] // (256 // COLOUR_LEVELS)
        levels = xp.asarray(inner, dtype=xp.int16)
        bins = (
            (levels[..., 2] * COLOUR_LEVELS + levels[..., 1]) * COLOUR_LEVELS
            + levels[..., 0]
            + stripe_offsets
        )
        histograms = batch.count_bins(
            bins.reshape(len(batch), -1), hann_weights, STRIPE_COUNT * COLOUR_LEVELS**3
        )
        # The dot product of square roots of histograms is their Bhattacharyya coefficient.
        colours = xp.sqrt(xp.asarray(histograms, dtype=xp.float32))
        parts = ((features, 1 - COLOUR_WEIGHT), (colours, COLOUR_WEIGHT))
        scaled = [part * xp.sqrt(weight / (part * part).sum(1)[:, None]) for part, weight in parts]
        return (xp.concatenate(scaled, axis=1),)


@lru_cache(maxsize=4)
def get_descriptor_extractor(stages: SiameseStages) -> DescriptorExtractor:
    """Return the one extractor for `stages`, since only requests to the same one share a batch."""
    return DescriptorExtractor(stages.features)


def _build_histogram_layout() -> tuple[IntArray, FloatArray]:
    """Return the first bin (rows, 1) of each pixel row's stripe, and the Hann weight of each pixel."""
    stripe_offsets = (np.arange(INNER_SIZE) * STRIPE_COUNT // INNER_SIZE * COLOUR_LEVELS**3)[:, None]
    return stripe_offsets, np.outer(*[np.hanning(INNER_SIZE + 2)[1:-1]] * 2).ravel()


class AppearanceMemory:
    """Ridge regression from unit descriptors to 1 for the target and 0 for background and distractors.

    The `initial` samples are permanent. Once the slots of its class are full, a new sample replaces the
    most similar one of that class, so that rare views outlast common ones.
    """

    def __init__(
        self, initial: list[Descriptor], positive_count: int = 48, negative_count: int = 128
    ) -> None:
        first_negative = len(initial) + positive_count
        size = first_negative + negative_count
        # An empty slot is a zero vector, which has no effect on the regression.
        self._samples = np.zeros((size, len(initial[0])), np.float32)
        self._samples[: len(initial)] = initial
        self._gram = self._samples @ self._samples.T
        self._labels = (np.arange(size) < first_negative).astype(np.float32)
        self._slots = {True: np.arange(len(initial), first_negative), False: np.arange(first_negative, size)}
        self._weights: Descriptor | None = None

    def add(self, descriptor: Descriptor, *, is_target: bool) -> None:
        """Store `descriptor` as a positive sample if `is_target`, else as a negative one."""
        slots = self._slots[is_target]
        products = self._samples @ descriptor
        is_empty = self._gram[slots, slots] == 0
        slot = slots[is_empty.argmax() if is_empty.any() else products[slots].argmax()]
        products[slot] = descriptor @ descriptor
        self._samples[slot] = descriptor
        self._gram[slot] = self._gram[:, slot] = products
        self._weights = None

    def compute_similarity(self, descriptor: Descriptor) -> float:
        """Return the regression output for `descriptor`: near 1 for the target, and near 0 otherwise."""
        if self._weights is None:
            system = self._gram + RIDGE * np.eye(len(self._labels), dtype=np.float32)
            # A Cholesky solve, without the condition estimate that triples the time of `scipy.linalg.solve`.
            _, coefficients, status = sposv(system, self._labels)
            if status or not np.isfinite(coefficients).all():
                raise FloatingPointError(
                    "NaN in a descriptor; check weights or set trainer.precision=32-true"
                )
            self._weights = coefficients @ self._samples
        return float(self._weights @ descriptor)


class WindowScheduler:
    """Selects re-detection windows: peaks of a colour back-projection alternate with tiles of the frame."""

    def __init__(self) -> None:
        self._recent_sizes: deque[FloatArray] = deque(maxlen=10)
        self._histogram = np.zeros(HISTOGRAM_LEVELS**3)
        self._visited_centres: deque[FloatArray] = deque(maxlen=6)

    def update(self, patch: Image, box: Box) -> None:
        """Update the target's size from `box`, and its colour histogram from `patch`."""
        if not self._recent_sizes:
            self._initial_size = box[2:]
        self._recent_sizes.append(box[2:])
        self._size = np.median(self._recent_sizes, axis=0)
        border = PATCH_MARGIN * 3 // 2  # the border of a box is mostly background
        bins = get_colour_bins(patch[border:-border, border:-border], HISTOGRAM_LEVELS)
        histogram = _compute_histogram(bins)
        self._histogram = HISTOGRAM_MOMENTUM * self._histogram + (1 - HISTOGRAM_MOMENTUM) * histogram

    def restart(self) -> None:
        """Begin a new scan of the frame."""
        self._visited_centres.clear()
        self._tiles: Iterator[Box] = iter(())
        self._scale_indices, self._uses_colour = cycle(range(4)), cycle((True, False))

    def select_next_window(self, image: Image, origin: Box) -> Box:
        """Return the next window to search in `image`, for a target last confirmed at `origin`."""
        if next(self._uses_colour) and (window := self._find_colour_peak(image, origin)) is not None:
            return window
        if (window := next(self._tiles, None)) is not None:
            return window
        # A target may return at a larger scale; a pass at twice the size needs a quarter of the tiles.
        size = (self._size, 2 * self._size, self._initial_size, 2 * self._size)[next(self._scale_indices)]
        tile = clip_search_window(image, resize_boxes(origin, size))
        self._tiles = iter(tile_frame(image, tile))
        return next(self._tiles)

    def _find_colour_peak(self, image: Image, origin: Box) -> Box | None:
        """Return the peak of the ratio histogram's back-projection, away from `origin` and recent peaks."""
        frame_size = np.array(image.shape[1::-1])
        size = clip_search_window(image, resize_boxes(origin, self._size))[2:]
        scale = min(1, MAX_TARGET_SIDE / np.sqrt(size.prod()), MAX_MAP_SIDE / frame_size.max())
        resized = cv2.resize(image, np.ceil(frame_size * scale).astype(int).tolist())
        bins = get_colour_bins(resized, HISTOGRAM_LEVELS)
        ratios = np.sqrt(self._histogram / (_compute_histogram(bins) + 1e-4), dtype=np.float32)
        kernel_size = np.ceil(0.8 * size * scale).astype(int).tolist()
        response = cv2.blur(ratios[bins], kernel_size, borderType=cv2.BORDER_CONSTANT)
        radius = round(0.6 * compute_context_size(*size) * scale)
        for centre in (get_centres(origin), *self._visited_centres):
            cv2.circle(response, (centre * scale).astype(int).tolist(), radius, (0,), cv2.FILLED)
        _, maximum, _, peak = cv2.minMaxLoc(response)
        # A search without a peak also appends an entry; otherwise a small frame would stay fully masked.
        self._visited_centres.append((np.array(peak) + 0.5) / scale if maximum > 0 else get_centres(origin))
        return make_centred_boxes(self._visited_centres[-1], size) if maximum > 0 else None


def _compute_histogram(bins: IntArray) -> FloatArray:
    return np.bincount(bins.ravel(), minlength=HISTOGRAM_LEVELS**3) / bins.size
