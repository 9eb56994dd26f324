"""The thesis's features: saliency (Eq. 33 and 34), Lab histograms, and the foreground colour model."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import cv2
import numpy as np
from msgspec import Meta
from scipy.spatial.distance import cdist
from skimage.util import regular_grid

from sotlab.boxes import BoolArray, Box, FloatArray, Image, IntArray
from sotlab.drift.proposals.base import crop_box
from sotlab.trackers.base import Component, resize_boxes
from sotlab.utils.colours import get_colour_bins
from sotlab.utils.jit import jit_compile
from sotlab.utils.validation import NonNegativeFloat, PositiveInt

COLOUR_LEVELS = 20
CORE_SCALE, BACKGROUND_SCALE = 0.8, 3.0  # sides relative to the box's
SUBSAMPLED_SIDE = 60  # pixels; a larger region is subsampled
MIN_FOREGROUND_RATIO = 0.7  # relative to the running mean of the foreground fraction
# The model also adapts slowly while the target is lost, so that it accepts a lasting illumination change.
LEARNING_RATE, LOST_LEARNING_RATE = 0.05, 0.005

MIN_SEGMENTS, PIXELS_PER_EXTRA_SEGMENT = 100, 100
SLIC_COMPACTNESS, SLIC_ITERATIONS = 10.0, 10
SLIC_SEARCH_RADIUS = 2  # in grid steps


def convert_to_lab(pixels: Image) -> Image:
    """Convert BGR `pixels` to float Lab, with L from 0 to 100."""
    return cv2.cvtColor(pixels.astype(np.float32) / 255, cv2.COLOR_BGR2Lab)


def quantise_lab(pixels: Image, levels: int) -> IntArray:
    """Return the joint Lab histogram bin of each of `pixels`, with `levels` per channel.

    Odd `levels` put neutral grey at the centre of a bin, where noise does not split it.
    """
    return get_colour_bins(cv2.cvtColor(pixels, cv2.COLOR_BGR2Lab), levels)


def compare_histograms(reference_bins: IntArray, bins: IntArray, labels: IntArray) -> FloatArray:
    """Return the Bhattacharyya distance (0 to 1) from each region's histogram to that of `reference_bins`.

    `bins` and `labels` describe the same pixels. The result is indexed by label.
    """
    bins, labels = bins.ravel(), labels.ravel()
    bin_count = bins.max() + 1
    reference = np.bincount(reference_bins.ravel(), minlength=bin_count) / reference_bins.size
    # A region's histogram is sparse, so only the (label, bin) pairs that occur are counted.
    pairs, counts = np.unique(labels * bin_count + bins, return_counts=True)
    pair_labels, pair_bins = np.divmod(pairs, bin_count)
    frequencies = counts / np.bincount(labels)[pair_labels]
    return np.sqrt(np.maximum(1 - np.bincount(pair_labels, np.sqrt(frequencies * reference[pair_bins])), 0))


class ForegroundModel:
    """The "absolute foreground" of section 5.2: colour histograms of the target and its surroundings.

    `last_target_box` is the last box that had the target's colours, `lost_frames` frames ago.
    """

    def __init__(self, image: Image, box: Box) -> None:
        self._target = _compute_target_histogram(image, box)
        self._background = _compute_background_histogram(image, box)
        self._update_probabilities()
        self._initial_foreground = self._recent_foreground
        self._mean_fraction = float(self._target @ self._probabilities)
        self.last_target_box, self.lost_frames = box, 0

    @property
    def learning_rate(self) -> float:
        return LOST_LEARNING_RATE if self.lost_frames else LEARNING_RATE

    def compute_probabilities(self, pixels: Image) -> FloatArray:
        """Return the foreground probability of each of `pixels`."""
        return self._probabilities[quantise_lab(pixels, COLOUR_LEVELS)]

    def contains_target(self, image: Image, box: Box) -> bool:
        """Return whether the foreground fraction of `box` in `image` is close to its running mean."""
        fraction = _compute_target_histogram(image, box) @ self._probabilities
        return bool(fraction >= MIN_FOREGROUND_RATIO * self._mean_fraction)

    def compute_similarity(self, image: Image, box: Box) -> float:
        """Return the higher Bhattacharyya coefficient of `box` with the initial or the recent foreground."""
        histogram = _compute_target_histogram(image, box)
        references = (self._initial_foreground, self._recent_foreground)
        return float(max(np.sqrt(histogram * reference).sum() for reference in references))

    def update(self, image: Image, box: Box) -> None:
        """Blend the histograms inside and around `box` in `image` into the model."""
        target, background = _compute_target_histogram(image, box), _compute_background_histogram(image, box)
        fraction = float(target @ self._probabilities)
        if fraction >= MIN_FOREGROUND_RATIO * self._mean_fraction:
            self.last_target_box, self.lost_frames = box, 0
        else:
            self.lost_frames += 1
        self._target += self.learning_rate * (target - self._target)
        self._background += self.learning_rate * (background - self._background)
        self._mean_fraction += self.learning_rate * (fraction - self._mean_fraction)
        self._update_probabilities()

    def _update_probabilities(self) -> None:
        self._probabilities = self._target / (self._target + self._background + 1e-4)
        self._recent_foreground = _normalise(self._target * self._probabilities)


def _compute_target_histogram(image: Image, box: Box) -> FloatArray:
    return _normalise(_count_colours(image, box, CORE_SCALE))


def _compute_background_histogram(image: Image, box: Box) -> FloatArray:
    counts = _count_colours(image, box, BACKGROUND_SCALE) - _count_colours(image, box, 1)
    return _normalise(np.maximum(counts, 0))


def _count_colours(image: Image, box: Box, scale: float) -> FloatArray:
    pixels = crop_box(image, resize_boxes(box, scale * box[2:])).pixels
    if not pixels.size:
        return np.zeros(COLOUR_LEVELS**3)
    stride = max(int(np.sqrt(pixels[..., 0].size) / SUBSAMPLED_SIDE), 1)
    bins = quantise_lab(pixels[::stride, ::stride], COLOUR_LEVELS)
    return stride**2 * np.bincount(bins.ravel(), minlength=COLOUR_LEVELS**3).astype(np.float64)


def _normalise(counts: FloatArray) -> FloatArray:
    return counts / max(counts.sum(), 1e-9)


class SalientRegions(NamedTuple):
    """Each pixel's superpixel label, and whether that superpixel is salient; both (H, W)."""

    labels: IntArray
    mask: BoolArray

    @property
    def fraction(self) -> float:
        """Eq. 34; 0 for a box outside the image."""
        return float(self.mask.mean()) if self.mask.size else 0.0


@dataclass(kw_only=True)
class SaliencyMixin(Component):
    """The saliency parameters of detectors and correctors.

    `spatial_sigma` is σ_s, with the box scaled to a unit square. A superpixel is salient above
    `salient_threshold` times the mean saliency of the box's superpixels.
    """

    spatial_sigma: Annotated[float, Meta(ge=0.001)] = 0.22
    salient_threshold: NonNegativeFloat = 0.95
    smoothing: NonNegativeFloat = 10.0
    max_segments: PositiveInt = 400

    def find_salient_regions(self, pixels: Image) -> SalientRegions:
        """Segment BGR `pixels` into superpixels, and threshold their saliency."""
        if not pixels.size:
            return SalientRegions(np.zeros(pixels.shape[:2], np.intp), np.zeros(pixels.shape[:2], bool))
        lab = convert_to_lab(pixels)
        count = min(MIN_SEGMENTS + lab[..., 0].size // PIXELS_PER_EXTRA_SEGMENT, self.max_segments)
        labels = compute_superpixels(lab, count, self.smoothing)
        saliency = compute_region_saliency(lab, labels, self.spatial_sigma)
        return SalientRegions(labels, (saliency > self.salient_threshold * saliency.mean())[labels])


def compute_region_saliency(lab: Image, labels: IntArray, spatial_sigma: float) -> FloatArray:
    """Return Eq. 33 for each region of `labels`, from its centroid and its mean colour in `lab`."""
    sizes = np.bincount(labels.ravel())
    rows, columns = np.indices(labels.shape)
    features = (*lab.transpose(2, 0, 1), rows / labels.shape[0], columns / labels.shape[1])
    means = np.stack([np.bincount(labels.ravel(), feature.ravel()) / sizes for feature in features], axis=1)
    colours, centroids = means[:, :3], means[:, 3:]
    return (cdist(colours, colours) * np.exp(cdist(centroids, centroids) / -(spatial_sigma**2))) @ sizes


def compute_superpixels(lab: Image, count: int, smoothing: float) -> IntArray:
    """Return consecutive labels (H, W) of about `count` SLIC superpixels (Achanta et al. 2012) of `lab`.

    They match scikit-image's `slic`, which is slower. `smoothing` is the σ, in pixels, of a prior blur.
    """
    planes = np.ascontiguousarray(lab.transpose(2, 0, 1), dtype=np.float64) / SLIC_COMPACTNESS
    if smoothing:
        for plane in planes:
            cv2.GaussianBlur(plane, (0, 0), smoothing, dst=plane, borderType=cv2.BORDER_REFLECT)
    _, rows, columns = regular_grid((1, *lab.shape[:2]), count)
    seeds = np.indices(lab.shape[:2])[:, rows, columns].reshape(2, -1).T
    centroids = np.hstack([seeds, np.zeros((len(seeds), 3))], dtype=np.float64)
    labels = _cluster_pixels(planes, centroids, max(rows.step or 1, columns.step or 1))
    return (np.cumsum(np.bincount(labels.ravel()) > 0) - 1)[labels]


@jit_compile()
def _cluster_pixels(planes: FloatArray, centroids: FloatArray, step: int) -> IntArray:
    """Run local k-means on (row, column, L, a, b) of `planes`, from `centroids` on a grid of `step`."""
    _, height, width = planes.shape
    labels = np.zeros((height, width), dtype=np.intp)
    distances = np.empty((height, width))
    for _ in range(SLIC_ITERATIONS):
        distances[:] = np.inf
        for label in range(len(centroids)):
            if not np.isnan(centroids[label, 0]):
                _assign_pixels(planes, centroids[label], label, step, distances, labels)
        sizes = np.zeros(len(centroids))
        centroids[:] = 0
        for row in range(height):
            for column in range(width):
                label = labels[row, column]
                sizes[label] += 1
                centroids[label, 0] += row
                centroids[label, 1] += column
                for channel in range(3):
                    centroids[label, 2 + channel] += planes[channel, row, column]
        centroids /= sizes.reshape(-1, 1)  # NaN disables the centroid of an empty cluster
    return labels


@jit_compile(inline="always")
def _assign_pixels(
    planes: FloatArray, centroid: FloatArray, label: int, step: int, distances: FloatArray, labels: IntArray
) -> None:
    """Assign `label` to the pixels whose distance to `centroid` is below their `distances`."""
    y, x, lightness, red, yellow = centroid[0], centroid[1], centroid[2], centroid[3], centroid[4]
    height, width = labels.shape
    radius, spatial_weight = SLIC_SEARCH_RADIUS * step, 1.0 / step**2
    # Unsigned indices need no wraparound check, which lets the compiler vectorise the inner loop.
    left, right = np.uint64(max(x - radius, 0)), np.uint64(min(x + radius + 1, width))
    for row in range(np.uint64(max(y - radius, 0)), np.uint64(min(y + radius + 1, height))):
        for column in range(left, right):
            distance = ((y - row) ** 2 + (x - np.int32(column)) ** 2) * spatial_weight + (
                (planes[0, row, column] - lightness) ** 2
                + (planes[1, row, column] - red) ** 2
                + (planes[2, row, column] - yellow) ** 2
            )
            if distance < distances[row, column]:
                distances[row, column] = distance
                labels[row, column] = label
