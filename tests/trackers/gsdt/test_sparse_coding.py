import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from sklearn.linear_model import Lasso

from sotlab.trackers.gsdt.graphs import compute_sparse_codes


def generate_templates():
    """Return 650 crops of one image, with duplicates as among the tracker's samples."""
    rng = np.random.default_rng(0)
    image = gaussian_filter(rng.normal(size=(90, 90)), 3)
    rows = np.array([image[y : y + 40 : 4, x : x + 40 : 4].ravel() for y, x in rng.integers(0, 50, (650, 2))])
    rows -= rows.mean(axis=1, keepdims=True)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def compute_dense_codes(templates, penalty):
    support, coefficients = compute_sparse_codes((templates @ templates.T).astype(np.float32), penalty, 100)
    codes = np.zeros((len(templates),) * 2)
    codes[tuple(support.T)] = coefficients
    return codes


@pytest.mark.parametrize("penalty", [0.2, 0.05, 0.01])
def test_the_objective_is_within_one_percent_of_scikit_learn_lasso(penalty):
    templates = generate_templates()
    codes = compute_dense_codes(templates, penalty)
    assert not codes.diagonal().any()
    for index in range(0, 650, 26):
        target, others = templates[index], np.delete(templates, index, axis=0)
        lasso = Lasso(alpha=penalty / 100, fit_intercept=False, max_iter=50_000).fit(others.T, target)
        actual, expected = (
            np.sum((target - code @ others) ** 2) / 2 + penalty * np.abs(code).sum()
            for code in (np.delete(codes[index], index), lasso.coef_)
        )
        assert actual == pytest.approx(expected, rel=0.01)


def test_a_code_selects_the_reconstructing_atoms_and_not_the_nearest():
    templates = np.array([[1, 1, 0], [1, 0, 0], [0, -1, 0], [1, 0, 0.3], [0, 0, 0]])
    templates[:4] /= np.linalg.norm(templates[:4], axis=1, keepdims=True)
    codes = compute_dense_codes(templates, 0.1)
    assert np.sign(codes[0]).tolist() == [0, 1, -1, 0, 0]
    assert not codes[4].any()
