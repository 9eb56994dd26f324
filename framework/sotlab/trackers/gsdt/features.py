"""Sample features: patches, their log-Euclidean block covariances (section 2.1), and a colour contrast."""

from typing import NamedTuple

import cv2
import numpy as np

from sotlab.boxes import FloatArray, Image, IntArray
from sotlab.trackers.gsdt.jit import Float32Array, jit
from sotlab.trackers.gsdt.parameters import GSDTParameters
from sotlab.trackers.gsdt.sampling import ANGLE, CENTRE, get_sizes
from sotlab.utils.colours import get_colour_bins

NOISE_LEVEL = 4.0  # a standard deviation in grey levels, which is not stretched to full contrast
MAX_OVERSAMPLING = 1.25  # pixels of the search region per pixel of a patch
COLOUR_LEVELS, LEARNING_RATE = 32, 0.06
CORE_SCALE, BORDER_SCALE, BACKGROUND_SCALE, SURROUND_SCALE = 0.75, 1.05, 2.0, 1.5  # sides relative to a box's

CHROMA_UNIT = 4.0  # chroma levels that weigh as much as one standard deviation of luma
ORDER = 6  # of a covariance matrix
TRIANGLE_SIZE = ORDER * (ORDER + 1) // 2
LANES, MAX_SWEEPS = 128, 12  # SIMD lanes and Jacobi sweeps of the matrix logarithm
# Convergence is quadratic, so a sweep with no larger squared cosine leaves only rounding error.
JACOBI_TOLERANCE = np.float32(1e-4)
EPSILON = np.float32(1e-30)


class SearchRegion:
    """The crop of `image` within `radius` of `centre`, downscaled so patches of `extent` do not alias."""

    def __init__(
        self, image: Image, centre: FloatArray, radius: FloatArray, extent: FloatArray, params: GSDTParameters
    ) -> None:
        side, grid_size = params.patch_size, params.patch_size // params.block_size
        frame_size = np.array(image.shape[1::-1])
        low = np.clip(centre - radius, 0, frame_size - 1).astype(int)
        high = np.clip(centre + radius, low + 1, frame_size).astype(int)
        size = np.ceil((high - low) * np.minimum(MAX_OVERSAMPLING * side / extent, 1)).astype(int)
        self.pixels = _downscale(image[low[1] : high[1], low[0] : high[0]], *size)
        self._origin, self._scale, self._side, self._grid_size = low, size / (high - low), side, grid_size
        # Bilinear sampling reads one more row and column at the far edges.
        padded = cv2.copyMakeBorder(self.pixels, 0, 1, 0, 1, cv2.BORDER_REPLICATE)
        kernel = (np.minimum(extent * self._scale / grid_size, size) // 2 * 2 + 1).astype(int).tolist()
        self._grey, *_ = channels = cv2.split(cv2.cvtColor(padded, cv2.COLOR_BGR2YCrCb))
        self._blurred = [cv2.blur(channel, kernel, borderType=cv2.BORDER_REPLICATE) for channel in channels]

    def map_boxes(self, boxes: FloatArray, scale: float) -> IntArray:
        """Return the left, top, right and bottom in `pixels` of frame `boxes` enlarged by `scale`."""
        margins = (scale - 1) / 2 * boxes[..., 2:]
        corners = boxes[..., :2] - margins, boxes[..., :2] + boxes[..., 2:] + margins
        indices = np.concatenate([np.rint((corner - self._origin) * self._scale) for corner in corners], -1)
        return np.minimum(np.maximum(indices.astype(np.intp), 0), self.pixels.shape[1::-1] * 2).T

    def extract_patches(self, states: FloatArray) -> tuple[Float32Array, Float32Array]:
        """Return grey patches (N, side + 2, side + 2) and cell colours (N, 3, cells) of `states`.

        Patches are standardised, with a border for gradients. Colours are YCrCb. Frame edges replicate.
        """
        centres = states[:, CENTRE] - self._origin
        warps = _compute_warps(centres, get_sizes(states), states[:, ANGLE], self._scale)
        patches = _sample_bilinear(self._grey, warps, self._side + 2, 1 / self._side)
        size = self._grid_size
        colours = np.stack([_sample_bilinear(plane, warps, size, 1 / size) for plane in self._blurred], 1)
        _standardise(patches, colours)
        return patches.reshape(len(warps), self._side + 2, -1), colours


class ColourContrastModel:
    """Colour histograms of target and background. Unlike block descriptors, they tolerate deformation."""

    def __init__(self, region: SearchRegion, box: FloatArray) -> None:
        self._region, self._bins = region, get_colour_bins(region.pixels, COLOUR_LEVELS)
        self._target, self._background = self._compute_histograms(box)

    def set_search_region(self, region: SearchRegion) -> None:
        """Compute the integral image of the target probabilities in the next frame's `region`."""
        bins = get_colour_bins(region.pixels, COLOUR_LEVELS)
        target = self._target[bins]
        probabilities = (target + 1e-6) / (target + self._background[bins] + 2e-6)
        self._region, self._bins, self._integral = region, bins, cv2.integral(probabilities)

    def score_boxes(self, boxes: FloatArray) -> FloatArray:
        """Return the mean target probability inside each of `boxes`, minus that in a ring around it."""
        inner, inner_area = self._sum_probabilities(boxes, 1)
        outer, outer_area = self._sum_probabilities(boxes, SURROUND_SCALE)
        return inner / np.maximum(inner_area, 1) - (outer - inner) / np.maximum(outer_area - inner_area, 1)

    def update(self, box: FloatArray) -> None:
        """Blend the histograms inside and around `box` into the model."""
        target, background = self._compute_histograms(box)
        self._target += LEARNING_RATE * (target - self._target)
        self._background += LEARNING_RATE * (background - self._background)

    def _compute_histograms(self, box: FloatArray) -> tuple[Float32Array, Float32Array]:
        target = self._count_colours(box, CORE_SCALE)
        background = self._count_colours(box, BACKGROUND_SCALE) - self._count_colours(box, BORDER_SCALE)
        return target / np.maximum(target.sum(), 1), background / np.maximum(background.sum(), 1)

    def _count_colours(self, box: FloatArray, scale: float) -> Float32Array:
        left, top, right, bottom = self._region.map_boxes(box, scale)
        bins = self._bins[top:bottom, left:right]
        return np.bincount(bins.ravel(), minlength=COLOUR_LEVELS**3).astype(np.float32)

    def _sum_probabilities(self, boxes: FloatArray, scale: float) -> tuple[FloatArray, IntArray]:
        (left, top, right, bottom), sums = self._region.map_boxes(boxes, scale), self._integral
        total = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
        return total, (right - left) * (bottom - top)


def _downscale(image: Image, width: int, height: int) -> Image:
    """Resize `image` through a power of two times the target size, since only halving averages fast."""
    halving_count = min(int(np.log2(max(image.shape[1] / width, image.shape[0] / height)) + 0.6), 2)
    for level in range(halving_count, -1, -1):
        image = cv2.resize(image, (width << level, height << level), interpolation=cv2.INTER_LINEAR)
    return image


@jit
def _compute_warps(
    centres: FloatArray, extents: FloatArray, angles: FloatArray, scale: FloatArray
) -> Float32Array:
    """Return affine warps (N, 6) at `scale`: the `centres`, and the vectors along width and height."""
    warps = np.empty((len(centres), 6), np.float32)
    for n in range(len(centres)):
        cosine, sine = np.cos(angles[n]), np.sin(angles[n])
        warps[n, 0], warps[n, 1] = centres[n, 0] * scale[0] - 0.5, centres[n, 1] * scale[1] - 0.5
        warps[n, 2], warps[n, 3] = cosine * extents[n, 0] * scale[0], sine * extents[n, 0] * scale[1]
        warps[n, 4], warps[n, 5] = -sine * extents[n, 1] * scale[0], cosine * extents[n, 1] * scale[1]
    return warps


@jit
def _sample_bilinear(plane: Image, warps: Float32Array, side: int, spacing: float) -> Float32Array:
    """Sample `plane` under `warps` on a grid (N, `side`²) whose `spacing` is a fraction of the patch."""
    pixel_count = side * side
    patches = np.empty((len(warps), pixel_count), np.float32)
    columns, rows = np.empty(pixel_count, np.float32), np.empty(pixel_count, np.float32)
    for row in range(side):
        for column in range(side):
            columns[row * side + column] = (column - (side - 1) / 2) * spacing
            rows[row * side + column] = (row - (side - 1) / 2) * spacing
    flat, width = plane.reshape(-1), np.int32(plane.shape[1])
    zero, max_x, max_y = np.float32(0), np.float32(plane.shape[1] - 2), np.float32(plane.shape[0] - 2)
    indices, x_weights, y_weights = np.empty(pixel_count, np.uint32), np.empty_like(rows), np.empty_like(rows)
    packed = np.empty(pixel_count, np.uint32)
    right, down = np.uint64(1), np.uint64(width)  # unsigned indices skip Numba's wraparound check
    # The loop is split in three, so that only the gather is not vectorised.
    for n in range(len(warps)):
        x0, y0, xx, xy, yx, yy = warps[n]
        for k in range(pixel_count):
            x = min(max(x0 + xx * columns[k] + yx * rows[k], zero), max_x)
            y = min(max(y0 + xy * columns[k] + yy * rows[k], zero), max_y)
            x_weights[k], y_weights[k] = x - np.floor(x), y - np.floor(y)
            indices[k] = np.int32(y) * width + np.int32(x)
        for k in range(pixel_count):
            i = np.uint64(indices[k])
            packed[k] = flat[i] | flat[i + right] << 8 | flat[i + down] << 16 | flat[i + down + right] << 24
        for k in range(pixel_count):
            word = packed[k]
            a, b = np.float32(np.int32(word & 255)), np.float32(np.int32(word >> 8 & 255))
            c, d = np.float32(np.int32(word >> 16 & 255)), np.float32(np.int32(word >> 24))
            upper, lower = a + x_weights[k] * (b - a), c + x_weights[k] * (d - c)
            patches[n, k] = upper + y_weights[k] * (lower - upper)
    return patches


@jit
def _standardise(patches: Float32Array, colours: Float32Array) -> None:
    """Normalise the brightness and contrast of `patches` in place, and the luma of `colours` alike."""
    pixel_count = patches.shape[1]
    for n in range(len(patches)):
        total = squares = np.float32(0)
        for k in range(pixel_count):
            total += patches[n, k]
        mean = np.float32(total / pixel_count)
        for k in range(pixel_count):
            squares += (patches[n, k] - mean) * (patches[n, k] - mean)
        gain = np.float32(1 / np.sqrt(squares / pixel_count + NOISE_LEVEL**2))
        for k in range(pixel_count):
            patches[n, k] = (patches[n, k] - mean) * gain
        for k in range(colours.shape[2]):
            colours[n, 0, k] = (colours[n, 0, k] - mean) * gain


class SampleFeatures(NamedTuple):
    descriptors: Float32Array
    templates: Float32Array


class FeatureExtractor:
    def __init__(self, params: GSDTParameters) -> None:
        self._params = params
        profile = np.ones(params.patch_size // params.block_size)
        profile[[0, -1]] = params.edge_weight
        weights = np.outer(profile, profile).reshape(-1, 1)
        self._block_gains = np.sqrt(weights / weights.mean()).astype(np.float32)
        channel_gains = np.array([1, 1 / CHROMA_UNIT, 1 / CHROMA_UNIT], np.float32)
        self._colour_gains = params.colour_weight * channel_gains
        identity = np.eye(params.patch_size, dtype=np.float32)
        matrix = cv2.resize(identity, (params.patch_size, params.template_size), interpolation=cv2.INTER_AREA)
        self._downsampling = np.pad(matrix, ((0, 0), (1, 1))).T.copy()

    def extract_samples(self, region: SearchRegion, states: FloatArray) -> SampleFeatures:
        """Return the descriptors and templates of `states` in `region`."""
        return self.build_samples(*self.extract_descriptors(region, states))

    def extract_descriptors(self, region: SearchRegion, states: FloatArray) -> tuple[Float32Array, ...]:
        """Return the descriptors and the grey patches of `states` in `region`."""
        patches, colours = region.extract_patches(states)
        params = self._params
        covariances = compute_block_covariances(patches, params.block_size, params.covariance_floor)
        blocks = compute_matrix_logarithms(covariances).reshape(len(states), -1, TRIANGLE_SIZE)
        if params.colour_weight:
            # Half of the patch's mean chroma is attributed to the illumination.
            colours[:, 1:] -= colours[:, 1:].mean(axis=2, keepdims=True) / 2
            blocks = np.concatenate([blocks, colours.transpose(0, 2, 1) * self._colour_gains], axis=2)
        blocks *= self._block_gains
        return blocks.reshape(len(states), -1), patches

    def build_samples(self, descriptors: Float32Array, patches: Float32Array) -> SampleFeatures:
        """Pair `descriptors` with templates: `patches` downsampled, with mean 0 and norm 1 (0 if flat)."""
        count, side, _ = patches.shape
        # Two large matrix products are much faster than two small ones per patch.
        narrow = (patches.reshape(-1, side) @ self._downsampling).reshape(count, side, -1)
        rows = (narrow.transpose(0, 2, 1).reshape(-1, side) @ self._downsampling).reshape(count, -1)
        rows -= rows.mean(axis=1, keepdims=True)
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        return SampleFeatures(descriptors, rows / np.maximum(norms, 1e-3)[:, None])


@jit
def compute_block_covariances(patches: Float32Array, block_size: int, floor: float) -> Float32Array:
    """Return Eq. 1 (N · blocks, 6, 6) of (x, y, I, Ix, Iy, |∇I|) in `patches`, plus `floor` on the diagonal.

    `patches` (N, side + 2, side + 2) have a border. Coordinates have unit variance, so no feature dominates.
    """
    grid_size = (patches.shape[1] - 2) // block_size
    pixel_count = block_size * block_size
    covariances = np.empty((len(patches) * grid_size * grid_size, ORDER, ORDER), np.float32)
    coordinates = np.arange(block_size) - (block_size - 1) / 2
    coordinates /= coordinates.std()
    xs, ys = np.empty(pixel_count, np.float32), np.empty(pixel_count, np.float32)
    for pixel in range(pixel_count):
        xs[pixel], ys[pixel] = coordinates[pixel % block_size], coordinates[pixel // block_size]
    grey, dx, dy = np.empty_like(xs), np.empty_like(xs), np.empty_like(xs)
    half = np.float32(0.5)
    one, two = np.uint64(1), np.uint64(2)  # unsigned indices skip Numba's wraparound check
    for index in range(len(covariances)):
        patch, block = divmod(index, grid_size * grid_size)
        top, left = block // grid_size * block_size, block % grid_size * block_size
        for row in range(block_size):
            y = np.uint64(top + row)
            for column in range(block_size):
                x, k = np.uint64(left + column), np.uint64(row * block_size + column)
                grey[k] = patches[patch, y + one, x + one]
                dx[k] = half * (patches[patch, y + one, x + two] - patches[patch, y + one, x])
                dy[k] = half * (patches[patch, y + two, x + one] - patches[patch, y, x + one])
        _compute_covariance((xs, ys, grey, dx, dy), floor, covariances[index])
    return covariances


@jit
def _compute_covariance(features: tuple[Float32Array, ...], floor: float, out: Float32Array) -> None:
    xs, ys, grey, dx, dy = features
    # Scalar sums stay in registers, unlike an array. i, u, v, m: grey, dx, dy, gradient magnitude.
    si = su = sv = sm = xi = xu = xv = xm = yi = yu = yv = ym = np.float32(0)
    ii = iu = iv = im = uu = uv = um = vv = vm = np.float32(0)
    pixel_count = len(xs)
    for k in range(pixel_count):
        x, y, i, u, v = xs[k], ys[k], grey[k], dx[k], dy[k]
        m = np.sqrt(u * u + v * v)
        si, su, sv, sm = si + i, su + u, sv + v, sm + m
        xi, xu, xv, xm = xi + x * i, xu + x * u, xv + x * v, xm + x * m
        yi, yu, yv, ym = yi + y * i, yu + y * u, yv + y * v, ym + y * m
        ii, iu, iv, im = ii + i * i, iu + i * u, iv + i * v, im + i * m
        uu, uv, um, vv, vm = uu + u * u, uv + u * v, um + u * m, vv + v * v, vm + v * m
    zero, count = np.float32(0), np.float32(pixel_count)
    sums = (zero, zero, si, su, sv, sm)
    products = (
        (count, zero, xi, xu, xv, xm),
        (zero, count, yi, yu, yv, ym),
        (xi, yi, ii, iu, iv, im),
        (xu, yu, iu, uu, uv, um),
        (xv, yv, iv, uv, vv, vm),
        (xm, ym, im, um, vm, uu + vv),
    )
    per_pixel, per_degree = np.float32(1 / pixel_count), np.float32(1 / (pixel_count - 1))
    for a in range(ORDER):
        for b in range(ORDER):
            out[a, b] = (products[a][b] - sums[a] * sums[b] * per_pixel) * per_degree
        out[a, a] += floor


@jit
def compute_matrix_logarithms(matrices: Float32Array) -> Float32Array:
    """Return the upper triangles (N, 21) of the logarithms of positive definite `matrices` (N, 6, 6).

    Off-diagonal entries are multiplied by √2, so that Euclidean distance is the log-Euclidean distance.
    One-sided Jacobi rotations orthogonalise the columns, which leaves each an eigenvector times its
    eigenvalue. The matrices lie along the last axis, so that the loops vectorise over them.
    """
    count = len(matrices)
    triangles = np.empty((count, TRIANGLE_SIZE), np.float32)
    columns = np.empty((ORDER, ORDER, LANES), np.float32)
    flat = columns.reshape(ORDER, ORDER * LANES)
    entries = np.empty((TRIANGLE_SIZE, LANES), np.float32)
    for start in range(0, count, LANES):
        for lane in range(LANES):
            source = min(start + lane, count - 1)
            for i in range(ORDER):
                for j in range(ORDER):
                    columns[i, j, lane] = matrices[source, i, j]
        for _ in range(MAX_SWEEPS):
            unconverged = 0
            for p in range(ORDER - 1):
                for q in range(p + 1, ORDER):
                    unconverged += _rotate_columns(flat[p], flat[q])
            if unconverged == 0:
                break
        _assemble_logarithms(columns, entries)
        for lane in range(min(LANES, count - start)):
            for entry in range(TRIANGLE_SIZE):
                triangles[start + lane, entry] = entries[entry, lane]
    return triangles


@jit
def _rotate_columns(first: Float32Array, second: Float32Array) -> int:
    """Orthogonalise `first` and `second` in every lane; return the number of lanes that had not converged."""
    unconverged = np.float32(0)
    for lane in range(LANES):
        first_square = second_square = product = np.float32(0)
        for row in range(ORDER):
            a, b = first[row * LANES + lane], second[row * LANES + lane]
            first_square += a * a
            second_square += b * b
            product += a * b
        unconverged += np.float32(product * product > JACOBI_TOLERANCE * first_square * second_square)
        half_gap = np.float32(0.5) * (second_square - first_square)
        root = np.sqrt(half_gap * half_gap + product * product + EPSILON)
        tangent = product / (half_gap + np.copysign(root, half_gap))
        cosine = np.float32(1) / np.sqrt(np.float32(1) + tangent * tangent)
        sine = cosine * tangent
        for row in range(ORDER):
            a, b = first[row * LANES + lane], second[row * LANES + lane]
            first[row * LANES + lane] = cosine * a - sine * b
            second[row * LANES + lane] = sine * a + cosine * b
    return int(unconverged)


@jit
def _assemble_logarithms(columns: Float32Array, entries: Float32Array) -> None:
    """Write the sum of log(λ) u uᵀ over the orthogonal `columns` λ u to `entries`."""
    entries[:] = 0
    weights = np.empty(LANES, np.float32)
    for k in range(ORDER):
        for lane in range(LANES):
            square = np.float32(0)
            for row in range(ORDER):
                square += columns[k, row, lane] * columns[k, row, lane]
            weights[lane] = np.float32(0.5) * np.log(square) / square
        entry = 0
        for i in range(ORDER):
            for j in range(i, ORDER):
                factor = np.float32(1 if i == j else np.sqrt(2))
                for lane in range(LANES):
                    entries[entry, lane] += factor * weights[lane] * columns[k, i, lane] * columns[k, j, lane]
                entry += 1
