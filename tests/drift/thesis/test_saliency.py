import cv2
import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from benchmarks.drift_detector import compute_reference_saliency, compute_reference_superpixels
from sotlab.drift.thesis.features import (
    SaliencyMixin,
    compare_histograms,
    compute_region_saliency,
    compute_superpixels,
    convert_to_lab,
)


def generate_smooth_image(seed):
    rng = np.random.default_rng(seed)
    return cv2.resize(rng.integers(0, 256, (7, 7, 3), np.uint8), rng.integers(12, 120, 2).tolist())


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("smoothing", [0, 10])
def test_superpixels_match_scikit_image(seed, smoothing):
    lab = convert_to_lab(generate_smooth_image(seed))
    labels = compute_superpixels(lab, 130, smoothing)
    assert np.bincount(labels.ravel()).all()
    assert (
        adjusted_rand_score(labels.ravel(), compute_reference_superpixels(lab, 130, smoothing).ravel())
        > 0.999
    )


def test_saliency_of_two_regions_matches_a_manual_calculation():
    lab = np.zeros((4, 8, 3), np.float32)
    lab[:, 2:] = (3, 4, 0)
    labels = (lab[..., 0] > 0).astype(np.intp)
    # The colours are 5 apart and the centres half a box; each region is weighted by the other's pixels.
    np.testing.assert_allclose(
        compute_region_saliency(lab, labels, 0.5), np.array([24, 8]) * 5 * np.exp(-0.5 / 0.25)
    )


@pytest.mark.parametrize("seed", range(3))
def test_saliency_equals_the_sum_over_regions(seed):
    lab = convert_to_lab(generate_smooth_image(seed))
    labels = compute_superpixels(lab, 50, 2)
    np.testing.assert_allclose(
        compute_region_saliency(lab, labels, 0.3), compute_reference_saliency(lab, labels, 0.3)[0]
    )


def test_a_patch_is_salient_and_the_far_background_is_not():
    pixels = np.full((80, 80, 3), 120, np.uint8)
    pixels[28:52, 28:52] = (0, 0, 255)
    mask = SaliencyMixin().find_salient_regions(pixels).mask
    assert mask[32:48, 32:48].all()
    assert not mask[:8].any()


def test_bhattacharyya_distances_match_opencv():
    rng = np.random.default_rng(0)
    reference, bins, labels = rng.integers(0, 30, 80), rng.integers(5, 20, 200), np.arange(200) % 4
    first, *others = (
        np.bincount(values, minlength=30).astype(np.float32)
        for values in (reference, *(bins[labels == label] for label in range(4)))
    )
    expected = [cv2.compareHist(first, other, cv2.HISTCMP_BHATTACHARYYA) for other in others]
    np.testing.assert_allclose(compare_histograms(reference, bins, labels), expected, atol=1e-6)
