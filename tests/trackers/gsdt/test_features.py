import cv2
import numpy as np
import pytest
from scipy.linalg import logm
from scipy.ndimage import gaussian_filter, map_coordinates
from scipy.stats import ortho_group

from sotlab.trackers.gsdt.features import (
    NOISE_LEVEL,
    FeatureExtractor,
    SearchRegion,
    compute_block_covariances,
    compute_matrix_logarithms,
)
from sotlab.trackers.gsdt.parameters import GSDTParameters
from sotlab.trackers.gsdt.sampling import box_to_state


def flatten_triangle(matrix):
    return (matrix * np.where(np.eye(6), 1, np.sqrt(2)))[np.triu_indices(6)]


def generate_smooth_image(width, height, blur):
    noise = gaussian_filter(np.random.default_rng(0).normal(size=(height, width, 3)), (blur, blur, 0))
    return np.clip(128 + 40 * noise / noise.std(), 0, 255).astype(np.uint8)


def extract_samples(image, box, **parameters):
    state = box_to_state(np.array(box, float))
    region = SearchRegion(image, state[:2], np.array(box[2:]), np.array(box[2:]), GSDTParameters())
    return FeatureExtractor(GSDTParameters(**parameters)).extract_samples(region, state[None])


@pytest.mark.parametrize("smallest", [1, 1e-2, 1e-4])
def test_logarithms_match_scipy(smallest):
    rng = np.random.default_rng(0)
    bases = ortho_group.rvs(6, size=150, random_state=rng)
    eigenvalues = smallest ** rng.random((150, 1, 6)) * 3
    matrices = ((bases * eigenvalues) @ bases.transpose(0, 2, 1)).astype(np.float32)
    expected = [flatten_triangle(logm(matrix.astype(float)).real) for matrix in matrices]
    np.testing.assert_allclose(compute_matrix_logarithms(matrices), expected, atol=3e-3)


def test_descriptors_match_numpy_covariances_and_scipy_logarithms():
    patches = np.random.default_rng(1).normal(size=(2, 34, 34)).astype(np.float32)
    patches[1, :20] = 0.7  # flat blocks, whose covariances are singular without the floor
    expected = []
    for patch in patches:
        dy, dx = np.gradient(patch)
        planes = np.stack([patch, dx, dy, np.hypot(dx, dy)])[:, 1:-1, 1:-1]
        y, x = np.indices((8, 8)) / np.arange(8).std()
        for top, left in 8 * np.array(list(np.ndindex(4, 4))):
            block = np.concatenate([[x, y], planes[:, top : top + 8, left : left + 8]])
            expected.append(np.cov(block.reshape(6, -1)) + 0.01 * np.eye(6))
    covariances = compute_block_covariances(patches, 8, 0.01)
    np.testing.assert_allclose(covariances, expected, atol=1e-5)
    logarithms = [flatten_triangle(logm(covariance)) for covariance in expected]
    np.testing.assert_allclose(compute_matrix_logarithms(covariances), logarithms, atol=1e-3)


@pytest.mark.parametrize(("centre", "angle"), [((40.3, 30.6), 0), ((40, 30), 0.7), ((2, 58), -2)])
def test_patches_match_scipy_interpolation(centre, angle):
    image, centre, extent = generate_smooth_image(80, 60, 2), np.array(centre, float), np.array([30.0, 20])
    region = SearchRegion(image, centre, 2 * extent, extent, GSDTParameters())
    patches, _ = region.extract_patches(np.array([[*centre, *np.log(extent), angle]]))
    down, across = (np.indices((34, 34)) - 16.5) / 32 * extent[::-1, None, None]
    x = centre[0] - 0.5 + across * np.cos(angle) - down * np.sin(angle)
    y = centre[1] - 0.5 + across * np.sin(angle) + down * np.cos(angle)
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2YCrCb)[..., 0].astype(float)
    expected = map_coordinates(grey, [y, x], order=1, mode="nearest")
    expected = (expected - expected.mean()) / np.hypot(expected.std(), NOISE_LEVEL)
    np.testing.assert_allclose(patches[0], expected, atol=1e-3)


@pytest.mark.parametrize("scale", [2, 3, 7])
def test_an_enlarged_target_has_the_same_template(scale):
    image, box = generate_smooth_image(120, 120, 3), np.array([40, 40, 40, 32])
    enlarged = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
    assert (
        extract_samples(image, box).templates[0] @ extract_samples(enlarged, box * scale).templates[0] > 0.998
    )


def test_feature_sizes_match_the_paper():
    samples = extract_samples(generate_smooth_image(120, 120, 3), [40, 40, 40, 32], colour_weight=0)
    assert samples.descriptors.shape == (1, 336)
    assert samples.templates.shape == (1, 100)
    assert np.linalg.norm(samples.templates) == pytest.approx(1)
