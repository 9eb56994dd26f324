"""The appearance model, which embeds samples by the leading solutions of K P K α = λ (K M K + ridge K) α.

In this Eq. 18, P is the penalty graph's Laplacian, and M that of the intrinsic graph plus β times the ℓ1
graph. Neither product is formed: the locally optimal conjugate gradient method (Knyazev's LOBPCG) needs only
matrix-vector products, and few of them when preconditioned with the exact solution for β = 0.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lu_factor

from sotlab.boxes import FloatArray, IntArray
from sotlab.trackers.gsdt import graphs
from sotlab.trackers.gsdt.features import SampleFeatures
from sotlab.trackers.gsdt.graphs import SampleGraph, add_l1_graph, apply_laplacian, compute_sparse_codes
from sotlab.trackers.gsdt.jit import Float32Array, dot, jit
from sotlab.trackers.gsdt.parameters import GSDTParameters

MAX_ITERATIONS = 100
TOLERANCE = 3e-3  # of a correction, relative to the solution
# Each vector is stored as four rows: α, K α, P K α and (M K + ridge) α.
ALPHA, VALUES, PENALTY, COST = range(4)
GRAPH_BUILDERS = {"local": graphs.build_local_graphs, "zhang": graphs.build_zhang_graphs}


class Preconditioner(NamedTuple):
    """`lu` and `pivots` factorise the transposed labelled block of L K + ridge; L is of `intrinsic`."""

    kernel: Float32Array
    intrinsic: SampleGraph
    ridge: float
    lu: Float32Array
    pivots: NDArray[np.int32]


def build_preconditioner(kernel: Float32Array, intrinsic: SampleGraph, ridge: float) -> Preconditioner:
    """Factorise L K + `ridge` for the Laplacian L of `intrinsic` and `kernel` K; needed once per update."""
    lu, pivots = lu_factor(_build_system(kernel, intrinsic, ridge).T, overwrite_a=True, check_finite=False)
    return Preconditioner(kernel, intrinsic, ridge, lu.T, pivots)


@jit
def _build_system(kernel: Float32Array, intrinsic: SampleGraph, ridge: float) -> Float32Array:
    """Return L K + `ridge` over the labelled samples, row by row. No edge of L joins the two classes."""
    positives, labelled, edges, weights, _, negative_weight = intrinsic
    system, negative_sum = np.zeros((labelled, labelled), np.float32), np.zeros(labelled, np.float32)
    for i in range(positives, labelled):
        for k in range(labelled):
            negative_sum[k] += kernel[i, k]
    weight, negatives = np.float32(negative_weight), np.float32(labelled - positives)
    for i in range(positives, labelled):
        for k in range(labelled):
            system[i, k] = weight * (negatives * kernel[i, k] - negative_sum[k])
    for edge in range(len(edges)):
        i, j, weight = edges[edge, 0], edges[edge, 1], np.float32(weights[edge])
        for k in range(labelled):
            flow = weight * (kernel[i, k] - kernel[j, k])
            system[i, k] += flow
            system[j, k] -= flow
    for i in range(labelled):
        system[i, i] += ridge
    return system


@jit
def apply_preconditioner(factors: Preconditioner, vector: FloatArray) -> None:
    """Multiply `vector` in place by (L K + ridge)⁻¹. It may include unlabelled samples, where L is 0."""
    kernel, intrinsic, ridge, lu, pivots = factors
    labelled, count = intrinsic.labelled, len(vector)
    vector[labelled:] /= ridge
    unlabelled = vector[labelled:].astype(np.float32)
    values, coupling = np.empty(labelled), np.empty(labelled)
    for i in range(labelled):
        values[i] = dot(kernel[i, labelled:count], unlabelled)
    apply_laplacian(intrinsic, values, coupling)
    solution = (vector[:labelled] - coupling).astype(np.float32)
    for i in range(labelled):
        solution[i] = (solution[i] - dot(lu[i, :i], solution[:i])) / lu[i, i]
    for i in range(labelled - 1, -1, -1):
        solution[i] -= dot(lu[i, i + 1 :], solution[i + 1 :])
    for i in range(labelled - 1, -1, -1):
        solution[i], solution[pivots[i]] = solution[pivots[i]], solution[i]
    for i in range(labelled):
        vector[i] = solution[i]


def solve_embedding(
    factors: Preconditioner, cost: SampleGraph, penalty: SampleGraph, count: int, rank: int
) -> Float32Array:
    """Return α (`count`, `rank`) over the first `count` samples; `cost` and `penalty` define M and P."""
    positives, labelled = penalty.positives, penalty.labelled
    vectors, initial = np.zeros((rank, 4, count)), np.zeros(count)
    initial[:positives], initial[positives:labelled] = 1 / positives, -1 / (labelled - positives)
    for index in range(rank):
        if index:
            initial[:labelled] = np.random.default_rng(index).standard_normal(labelled)
        vectors[index] = _maximise_quotient(factors, cost, penalty, initial, vectors[:index])
    return vectors[:, ALPHA].T.astype(np.float32)


@jit
def _maximise_quotient(
    factors: Preconditioner, cost: SampleGraph, penalty: SampleGraph, initial: FloatArray, earlier: FloatArray
) -> FloatArray:
    """Return the Rayleigh quotient's maximiser orthogonal to the `earlier` ones; 0 if there is none."""
    count = len(initial)
    basis, projected = np.zeros((3, 4, count)), np.empty((3, 3))
    solution, direction, residual = basis[0], basis[1], basis[2]
    for i in range(count):
        residual[ALPHA, i] = initial[i]
    for iteration in range(MAX_ITERATIONS):
        apply_preconditioner(factors, residual[ALPHA])
        _fill_products(factors, cost, penalty, residual)
        _orthonormalise(direction, basis[:1], earlier)
        if _orthonormalise(residual, basis[:2], earlier) < TOLERANCE**2 and iteration:
            break
        for a in range(3):
            for b in range(a + 1):
                projected[a, b] = projected[b, a] = dot(basis[a, VALUES], basis[b, PENALTY])
        eigenvalues, ritz = np.linalg.eigh(projected)
        if eigenvalues[2] <= 0:
            break
        for row in range(4):
            for i in range(count):
                direction[row, i] = ritz[1, 2] * direction[row, i] + ritz[2, 2] * residual[row, i]
                solution[row, i] = ritz[0, 2] * solution[row, i] + direction[row, i]
        for i in range(count):
            residual[ALPHA, i] = solution[PENALTY, i] / eigenvalues[2] - solution[COST, i]
    return solution


@jit
def _fill_products(factors: Preconditioner, cost: SampleGraph, penalty: SampleGraph, out: FloatArray) -> None:
    """Compute the other three rows of the vector `out` from its α."""
    alpha, kernel, ridge = out[ALPHA].astype(np.float32), factors.kernel, factors.ridge
    for i in range(len(alpha)):
        out[VALUES, i] = dot(alpha, kernel[i])
    apply_laplacian(penalty, out[VALUES], out[PENALTY])
    apply_laplacian(cost, out[VALUES], out[COST])
    for i in range(len(alpha)):
        out[COST, i] += ridge * alpha[i]


@jit
def _orthonormalise(vector: FloatArray, basis: FloatArray, earlier: FloatArray) -> float:
    """Orthonormalise `vector` against `basis` and `earlier` in the cost metric, or zero it if they span it.

    Return its squared norm after the projections.
    """
    initial_square = dot(vector[VALUES], vector[COST])
    for others in (earlier, basis):
        for k in range(len(others)):
            projection = dot(vector[VALUES], others[k, COST])
            for row in range(4):
                for i in range(vector.shape[1]):
                    vector[row, i] -= projection * others[k, row, i]
    square = dot(vector[VALUES], vector[COST])
    scale = 1 / np.sqrt(square) if square > 1e-8 * abs(initial_square) + 1e-30 else 0.0
    for row in range(4):
        for i in range(vector.shape[1]):
            vector[row, i] *= scale
    return square


class EmbeddingProjection(NamedTuple):
    """α (samples, R) and z⁺ (R,), scaled so that the negatives' centre lies 1 below z⁺ on the first axis."""

    alpha: Float32Array
    centre: Float32Array
    is_signed: bool

    def score_samples(self, kernel_rows: Float32Array) -> FloatArray:
        """Return 1 minus the distance of Eq. 19 for `kernel_rows`. If `is_signed`, axis 0 is signed."""
        offsets = (kernel_rows[:, : len(self.alpha)] @ self.alpha - self.centre).astype(np.float64)
        if self.is_signed:
            return 1 + offsets[:, 0] - np.linalg.norm(offsets[:, 1:], axis=1)
        return 1 - np.linalg.norm(offsets, axis=1)


class AppearanceModel:
    """Labelled and unlabelled samples occupy fixed slots, so only new samples need kernel entries."""

    def __init__(self, params: GSDTParameters, labelled: SampleFeatures) -> None:
        self._params = params
        slot_count = params.labelled + min(params.unlabelled, params.particles)
        # Centring on the first positive keeps the values small enough for single precision.
        self._origin = labelled.descriptors[0].copy()
        self._points = np.zeros((slot_count, len(self._origin)), np.float32)
        self._half_squares = np.zeros(slot_count, np.float32)
        self._templates = np.zeros((slot_count, labelled.templates.shape[1]), np.float32)
        self.kernel = np.zeros((slot_count, slot_count), np.float32)
        self.update(np.arange(params.labelled), labelled)

    def update(self, slots: IntArray, samples: SampleFeatures) -> None:
        """Store labelled `samples` in `slots`, and refit the supervised projection."""
        params = self._params
        self._store_samples(slots, samples, params.labelled)
        intrinsic, self._penalty = GRAPH_BUILDERS[params.graph](self.kernel, params)
        self._preconditioner = build_preconditioner(self.kernel, intrinsic, params.ridge)
        self._supervised = self._fit_projection(intrinsic, params.labelled)

    def score_supervised(self, descriptors: Float32Array) -> FloatArray:
        """Score `descriptors` with the projection of the labelled samples alone."""
        rows = self._compute_kernel_rows(self._normalise(descriptors), self._params.labelled)
        return self._supervised.score_samples(rows)

    def score_semi_supervised(self, unlabelled: SampleFeatures) -> FloatArray:
        """Solve Eq. 18 with the `unlabelled` samples, and return their scores."""
        params, templates = self._params, self._templates
        self._store_samples(slice(params.labelled, None), unlabelled, len(templates))
        support, _ = compute_sparse_codes(templates @ templates.T.copy(), params.sparsity, templates.shape[1])
        graph = add_l1_graph(self._preconditioner.intrinsic, support, len(templates), params.beta)
        return self._fit_projection(graph, len(templates)).score_samples(self.kernel[params.labelled :])

    def _normalise(self, descriptors: Float32Array) -> Float32Array:
        return (descriptors - self._origin) * np.float32(np.sqrt(2) / self._params.sigma)

    def _compute_kernel_rows(self, points: Float32Array, count: int) -> Float32Array:
        """Return the kernel between `points` and the first `count` samples."""
        rows = points @ self._points[:count].T
        if self._params.kernel == "gaussian":
            rows -= _compute_half_squares(points)[:, None]
            rows -= self._half_squares[:count]
            np.exp(rows, out=rows)
        return rows

    def _store_samples(self, slots: IntArray | slice, samples: SampleFeatures, count: int) -> None:
        """Store `samples` in `slots`, with their kernel entries against the first `count` samples."""
        points = self._normalise(samples.descriptors)
        self._points[slots], self._half_squares[slots] = points, _compute_half_squares(points)
        self._templates[slots] = samples.templates
        rows = self._compute_kernel_rows(points, count)
        self.kernel[slots, :count], self.kernel[:count, slots] = rows, rows.T

    def _fit_projection(self, cost: SampleGraph, count: int) -> EmbeddingProjection:
        params, kernel = self._params, self.kernel
        alpha = solve_embedding(self._preconditioner, cost, self._penalty, count, params.dimensions)
        positives, negatives = np.split(kernel[: params.labelled, :count] @ alpha, [params.positives])
        centre = positives.mean(axis=0)
        margin = centre[0] - negatives[:, 0].mean()
        if abs(margin) < 1e-6:  # the classes are inseparable, as in a flat frame: every score is 0
            return EmbeddingProjection(alpha[:, :1] * 0, np.ones(1, np.float32), True)
        return EmbeddingProjection(alpha / margin, centre / margin, params.score == "signed")


def _compute_half_squares(points: Float32Array) -> Float32Array:
    return np.einsum("ij,ij->i", points, points) / 2
