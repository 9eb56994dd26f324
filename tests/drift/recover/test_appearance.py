import numpy as np
import pytest
from sklearn.linear_model import Ridge

from sotlab.drift.appearance import PATCH_MARGIN, RIDGE, AppearanceMemory, crop_patch


def generate_unit_vectors(count, seed):
    vectors = np.random.default_rng(seed).normal(0.3, 1, (count, 200)).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize("seed", range(3))
def test_similarity_matches_scikit_learn_ridge_after_every_sample(seed):
    samples, queries = generate_unit_vectors(20, seed), generate_unit_vectors(5, seed + 10)
    labels = np.r_[1, 1, np.random.default_rng(seed).integers(0, 2, 18)]
    memory = AppearanceMemory(list(samples[:2]))
    for count in range(3, 21):
        memory.add(samples[count - 1], is_target=bool(labels[count - 1]))
        reference = Ridge(RIDGE, fit_intercept=False).fit(samples[:count], labels[:count])
        assert [memory.compute_similarity(query) for query in queries] == pytest.approx(
            reference.predict(queries), abs=1e-4
        )


def test_a_full_memory_replaces_the_most_similar_sample_and_keeps_the_initial_one():
    first, rare, common, negative, noise = generate_unit_vectors(5, 0)
    near_duplicate = common + 0.3 * noise
    memory = AppearanceMemory([first], positive_count=2, negative_count=1)
    memory.add(negative, is_target=False)
    for view in (rare, common, near_duplicate):
        memory.add(view, is_target=True)
    reference = Ridge(RIDGE, fit_intercept=False).fit([first, rare, near_duplicate, negative], [1, 1, 1, 0])
    queries = generate_unit_vectors(5, 1)
    assert [memory.compute_similarity(query) for query in queries] == pytest.approx(
        reference.predict(queries), abs=1e-4
    )


def test_a_patch_has_the_box_inside_its_margin():
    image = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    patch = crop_patch(image, np.array([40.0, 30.0, 128.0, 128.0]))
    expected = image[30:158, 40:168].reshape(64, 2, 64, 2, 3).mean(axis=(1, 3))
    assert np.abs(patch[PATCH_MARGIN:-PATCH_MARGIN, PATCH_MARGIN:-PATCH_MARGIN] - expected).max() <= 1


def test_nan_in_a_sample_is_an_error():
    first, second = generate_unit_vectors(2, 0)
    memory = AppearanceMemory([first])
    memory.add(second * np.nan, is_target=False)
    with pytest.raises(FloatingPointError):
        memory.compute_similarity(first)
