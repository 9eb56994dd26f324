"""The intrinsic, penalty and ℓ1 graphs (Eq. 5-8 and 13) as edge lists, and the lasso codes behind the last.

Samples are ordered positives first, then negatives, then unlabelled ones.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sotlab.boxes import FloatArray
from sotlab.trackers.gsdt.jit import Float32Array, jit
from sotlab.trackers.gsdt.parameters import GSDTParameters

MIN_SQUARED_SCALE = 1e-6  # bounds the local scale of duplicate samples
SLACK = 1.02  # an atom's correlation must exceed the penalty by this factor; the objective barely changes
JITTER = 1e-4  # keeps the active atoms' Gram matrix invertible when templates are duplicates

type IndexArray = NDArray[np.uint32]


class SampleGraph(NamedTuple):
    """Undirected `edges` (E, 2), each listed once, with their `weights` (E,).

    Two dense sets of edges are implicit: every positive is joined to every negative with `between_weight`,
    and every negative to every other with `negative_weight`. `positives` and `labelled` are sample counts.
    """

    positives: int
    labelled: int
    edges: IndexArray
    weights: FloatArray
    between_weight: float = 0.0
    negative_weight: float = 0.0

    def add_edges(self, edges: IndexArray, weights: FloatArray) -> "SampleGraph":
        """Return a copy with the additional `edges` and their `weights`."""
        edges, weights = np.concatenate([self.edges, edges]), np.append(self.weights, weights)
        return self._replace(edges=edges, weights=weights)


def build_local_graphs(kernel: Float32Array, params: GSDTParameters) -> tuple[SampleGraph, SampleGraph]:
    """Return the paper's intrinsic and penalty graphs, with distances in the feature space of `kernel`."""
    edges, weights = _compute_affinities(kernel, 0, params.positives, params.neighbours, True)
    return build_fisher_graphs(_add_negatives(edges, weights + params.object_affinity, kernel, params))


def build_zhang_graphs(kernel: Float32Array, params: GSDTParameters) -> tuple[SampleGraph, SampleGraph]:
    """Return a PCA graph on the positives, and penalties to their nearest negatives under `kernel`."""
    positives, labelled = params.positives, params.labelled
    pairs = np.column_stack(np.triu_indices(positives, 1)).astype(np.uint32)
    intrinsic, _ = build_fisher_graphs(_add_negatives(pairs, np.ones(len(pairs)), kernel, params))
    distances = kernel.diagonal()[positives:labelled] - 2 * kernel[:positives, positives:labelled]
    nearest = positives + np.argsort(distances, axis=1)[:, : params.neighbours]
    edges = np.column_stack([np.indices(nearest.shape)[0].ravel(), nearest.ravel()]).astype(np.uint32)
    return intrinsic, SampleGraph(positives, labelled, edges, np.full(len(edges), 1 / labelled))


def build_fisher_graphs(affinities: SampleGraph) -> tuple[SampleGraph, SampleGraph]:
    """Return the intrinsic (Eq. 5) and penalty (Eq. 8) graphs of the within-class `affinities`."""
    positives, labelled, edges, weights, _, base = affinities
    negatives = labelled - positives
    within = weights / np.where(edges[:, 0] < positives, positives, negatives)
    intrinsic = SampleGraph(positives, labelled, edges, within, 0.0, base / negatives)
    penalties = (weights / labelled - within, 1 / labelled, base / labelled - base / negatives)
    return intrinsic, SampleGraph(positives, labelled, edges, *penalties)


def add_l1_graph(intrinsic: SampleGraph, support: IndexArray, count: int, beta: float) -> SampleGraph:
    """Return `intrinsic` plus `beta` times the ℓ1 graph (Eq. 13) of the `support` of `count` sparse codes."""
    edges = _drop_reverse_edges(support, count)
    return intrinsic.add_edges(edges, np.full(len(edges), beta / count))


def _add_negatives(
    edges: IndexArray, weights: FloatArray, kernel: Float32Array, params: GSDTParameters
) -> SampleGraph:
    """Return the graph of the positives' `edges` and `weights`, and the negatives' affinities (Eq. 7)."""
    positives, labelled = params.positives, params.labelled
    graph = SampleGraph(positives, labelled, edges, weights, 0.0, params.background_affinity)
    return graph.add_edges(*_compute_affinities(kernel, positives, labelled, params.neighbours, False))


@jit
def _compute_affinities(
    kernel: Float32Array, start: int, stop: int, neighbours: int, is_dense: bool
) -> tuple[IndexArray, FloatArray]:
    """Return locally scaled affinities of samples `start:stop`: all pairs (Eq. 6) or `neighbours` (Eq. 7)."""
    count = stop - start
    neighbours = min(neighbours, count - 1)
    norms = np.diag(kernel)[start:stop]
    degree = count - 1 if is_dense else neighbours
    pairs = np.empty((count, degree, 2), np.uint32)
    scales, squares = np.empty(count), np.empty(count, np.float32)
    for i in range(count):
        row = kernel[start + i, start:stop]
        for j in range(count):
            squares[j] = norms[i] + norms[j] - np.float32(2) * row[j]
        squares[i] = np.float32(1e30)
        nearest = _find_smallest(squares, neighbours)
        scales[i] = np.sqrt(max(squares[nearest[-1]], MIN_SQUARED_SCALE))
        for k in range(degree):
            pairs[i, k, 0], pairs[i, k, 1] = i, k + (k >= i) if is_dense else nearest[k]
    edges = _drop_reverse_edges(pairs.reshape(-1, 2), count)
    weights = np.empty(len(edges))
    for edge in range(len(edges)):
        i, j = edges[edge, 0], edges[edge, 1]
        square = max(norms[i] + norms[j] - 2 * kernel[start + i, start + j], 0)
        weights[edge] = np.exp(-square / (scales[i] * scales[j]))
        edges[edge, 0], edges[edge, 1] = start + i, start + j
    return edges, weights


@jit
def _find_smallest(values: Float32Array, count: int) -> NDArray[np.intp]:
    """Return the indices of the `count` smallest `values`, in ascending order of value."""
    indices, smallest = np.zeros(count, np.intp), np.full(count, np.float32(1e31))
    for j in range(len(values)):
        if values[j] < smallest[count - 1]:
            k = count - 1
            while k > 0 and smallest[k - 1] > values[j]:
                indices[k], smallest[k] = indices[k - 1], smallest[k - 1]
                k -= 1
            indices[k], smallest[k] = j, values[j]
    return indices


@jit
def _drop_reverse_edges(pairs: IndexArray, count: int) -> IndexArray:
    """Return the `pairs` of `count` nodes whose reverse does not precede them."""
    is_listed = np.zeros((count, count), np.bool_)
    edges, size = np.empty_like(pairs), 0
    for edge in range(len(pairs)):
        i, j = pairs[edge, 0], pairs[edge, 1]
        is_listed[i, j] = True
        edges[size, 0], edges[size, 1] = i, j
        size += not is_listed[j, i]
    return edges[:size]


@jit
def apply_laplacian(graph: SampleGraph, values: FloatArray, out: FloatArray) -> None:
    """Write the product of the Laplacian (Eq. 3) of `graph` and `values` to `out`."""
    positives, labelled, edges, weights, between_weight, negative_weight = graph
    negatives = labelled - positives
    positive_sum, negative_sum = values[:positives].sum(), values[positives:labelled].sum()
    for i in range(positives):
        out[i] = between_weight * (negatives * values[i] - negative_sum)
    for i in range(positives, labelled):
        out[i] = between_weight * (positives * values[i] - positive_sum)
        out[i] += negative_weight * (negatives * values[i] - negative_sum)
    out[labelled:] = 0
    for edge in range(len(edges)):
        i, j = edges[edge, 0], edges[edge, 1]
        flow = weights[edge] * (values[i] - values[j])
        out[i] += flow
        out[j] -= flow


@jit
def compute_sparse_codes(gram: Float32Array, penalty: float, max_atoms: int) -> tuple[IndexArray, FloatArray]:
    """Minimise ½‖tᵢ − Σⱼ aⱼ tⱼ‖² + `penalty` ‖a‖₁ subject to aᵢ = 0, for each template tᵢ (section 2.3).

    An active-set method: add the atom most correlated with the residual, move to the best code with the
    current signs, and drop any atom whose coefficient crosses zero on the way.
    `gram` (N, N) holds the templates' dot products. `max_atoms` need not exceed a template's pixel count.
    Return the pairs (E, 2) of i and j with aⱼ ≠ 0, and those coefficients.
    """
    count, pair_count = len(gram), 0
    support, coefficients = np.empty((count * max_atoms, 2), np.uint32), np.empty(count * max_atoms)
    correlations = np.empty(count, np.float32)
    bits = correlations.view(np.int32)
    atoms = np.empty(max_atoms, np.uint32)
    values, signs, direction = np.empty(max_atoms), np.empty(max_atoms), np.empty(max_atoms)
    inverse = np.empty((max_atoms, max_atoms))
    for target in range(count):
        size = 0
        for _ in range(4 * max_atoms):
            _correlate_residual(gram, target, atoms, values, size, correlations)
            atom = _find_max_magnitude(bits)
            if abs(correlations[atom]) <= SLACK * penalty or size == max_atoms:
                break
            atoms[size], values[size], signs[size] = atom, 0.0, np.sign(correlations[atom])
            _extend_inverse(gram, atoms, size, inverse, direction)
            excess = correlations[atom] - signs[size] * penalty
            size = _update_code((atoms, values, signs), size + 1, excess, inverse, direction)
        for k in range(size):
            support[pair_count, 0], support[pair_count, 1] = target, atoms[k]
            coefficients[pair_count] = values[k]
            pair_count += 1
    return support[:pair_count], coefficients[:pair_count]


@jit
def _correlate_residual(
    gram: Float32Array, target: int, atoms: IndexArray, values: FloatArray, size: int, out: Float32Array
) -> None:
    """Write each atom's correlation with the residual to `out`; 0 for `target` and the active `atoms`."""
    for j in range(len(out)):
        out[j] = gram[target, j]
    unrolled = size - size % 4
    for k in range(0, unrolled, 4):  # four rows at a time, since the stores to `out` are the bottleneck
        a, b, c, d = atoms[k], atoms[k + 1], atoms[k + 2], atoms[k + 3]
        u, v = np.float32(values[k]), np.float32(values[k + 1])
        w, x = np.float32(values[k + 2]), np.float32(values[k + 3])
        for j in range(len(out)):
            out[j] -= u * gram[a, j] + v * gram[b, j] + w * gram[c, j] + x * gram[d, j]
    for k in range(unrolled, size):
        a, u = atoms[k], np.float32(values[k])
        for j in range(len(out)):
            out[j] -= u * gram[a, j]
    out[target] = 0
    for k in range(size):
        out[atoms[k]] = 0


@jit
def _find_max_magnitude(bits: NDArray[np.int32]) -> int:
    """Return the index of the float32 of largest magnitude, given the floats' `bits`.

    Magnitudes sort like their bits. With the index in the low bits, one vectorised integer maximum suffices.
    """
    index_mask = 1
    while index_mask < len(bits):
        index_mask = 2 * index_mask + 1
    magnitude_mask = np.int32(0x7FFFFFFF - index_mask)
    best = np.int32(0)
    for j in range(len(bits)):
        best = max(best, np.int32((bits[j] & magnitude_mask) | j))
    return int(best & index_mask)


@jit
def _extend_inverse(
    gram: Float32Array, atoms: IndexArray, size: int, inverse: FloatArray, work: FloatArray
) -> None:
    """Extend the `inverse` of the active atoms' Gram matrix by `atoms[size]`."""
    atom = atoms[size]
    for i in range(size):
        inverse[size, i] = gram[atom, atoms[i]]
    schur_complement = gram[atom, atom] + JITTER
    for i in range(size):
        total = 0.0
        for j in range(size):
            total += inverse[i, j] * inverse[size, j]
        work[i] = total
        schur_complement -= total * inverse[size, i]
    pivot = 1 / max(schur_complement, JITTER)
    for i in range(size):
        scaled = work[i] * pivot
        for j in range(size):
            inverse[i, j] += scaled * work[j]
        inverse[i, size] = inverse[size, i] = -scaled
    inverse[size, size] = pivot


@jit
def _update_code(
    code: tuple[Any, ...], size: int, excess: float, inverse: FloatArray, direction: FloatArray
) -> int:
    """Remove the last atom's `excess` correlation from `code`, keeping the others'; return the new `size`."""
    atoms, values, signs = code
    while True:
        last = size - 1
        step, leaving = 1.0, -1
        for k in range(size):
            direction[k] = inverse[last, k] * excess
            if k < last and (values[k] + step * direction[k]) * signs[k] < 0:
                step, leaving = -values[k] / direction[k], k
        for k in range(size):
            values[k] += step * direction[k]
        if leaving < 0:
            return size
        excess *= 1 - step
        for k in range(size):
            direction[k] = inverse[leaving, k]
        for i in range(last):
            source = i + (i >= leaving)
            scaled = direction[source] / direction[leaving]
            for j in range(leaving):
                inverse[i, j] = inverse[source, j] - scaled * direction[j]
            for j in range(leaving, last):
                inverse[i, j] = inverse[source, j + 1] - scaled * direction[j + 1]
            atoms[i], values[i], signs[i] = atoms[source], values[source], signs[source]
        size = last
