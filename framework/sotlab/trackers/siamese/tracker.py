"""The tracking loop of all Siamese trackers, with its crops and the decoding of the output maps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import cv2
import numpy as np

from sotlab.boxes import Box, FloatArray, Image, get_centres
from sotlab.inference.backend import Array, Batch
from sotlab.inference.model import LazyModel, ModelStage
from sotlab.inference.weights import WeightFile
from sotlab.structures.steps import PortableNetwork, Steps
from sotlab.structures.tracker import Estimate, validate_box, validate_frame
from sotlab.trackers.base import NetworkComponent, sigmoid
from sotlab.trackers.batched import BatchedTracker
from sotlab.utils.validation import NonNegativeFloat, UnitFloat
from sotlab.worker.model_cache import load_immutable_once

type Colour = tuple[int, ...]
type Rounding = Callable[[Array, Any], Array]

TEMPLATE_SIZE, SEARCH_SIZE = 127, 255
MIN_TARGET_SIDE = 10
ANCHOR_SIZES = np.array([[104, 88, 64, 40, 32], [32, 40, 64, 80, 96]], dtype=np.float64)
ANCHOR_STRIDE, POINT_STRIDE = 8, 16
KERNEL_PREFIX = "kernels"


def round_half_up(values: Array, xp: Any) -> Array:
    """Round `values` of the array library `xp` with ties towards positive infinity, as pysot does."""
    return xp.floor(values + 0.5)


def round_half_outward(values: Array, xp: Any) -> Array:
    """Round `values` of the array library `xp` with ties away from zero, as Python 2.7 does."""
    return xp.trunc(values + xp.sign(values) / 2)


def compute_context_size(width: Any, height: Any, xp: Any = np) -> Any:
    """Return the side of the square template for a target of `width` and `height` (numbers or arrays)."""
    margin = (width + height) / 2
    return xp.sqrt((width + margin) * (height + margin))


def compute_mean_colour(image: Image) -> Colour:
    """Return the mean of each channel of `image`, rounded down."""
    return tuple(int(total) // (image.shape[0] * image.shape[1]) for total in cv2.sumElems(image)[:3])


def crop_squares(
    batch: Batch, centres: Array, sides: Array, size: int, fill: Array, rounding: Rounding = round_half_up
) -> Array:
    """Crop squares of `sides` (B, 1) around `centres` (B, 2), padded with `fill` and resized to `size`.

    `rounding` locates the corners; with the authors' rule, the result is bit-identical to their crops.
    """
    sides = batch.xp.maximum(round_half_up(sides, batch.xp), batch.get_constant(np.ones, 1))
    corners = rounding(centres - (sides + 1) / 2, batch.xp)
    return batch.crop(batch.xp.concatenate([corners, sides, sides], axis=1), size, fill)


@dataclass(frozen=True, eq=False)
class SiameseStages:
    """The entry points of a network. Each takes uint8 crops (B, side, side, 3).

    `features(crops)` returns the backbone's feature maps, `template(crops)` a tuple of correlation kernels,
    and `search(crops, *kernels)` the classification and regression maps.
    """

    features: Any
    template: Any
    search: Any

    def store_templates(self, batch: Batch, crops: Array) -> None:
        """Write the correlation kernels of the template `crops` to the slots of `batch`."""
        for index, kernels in enumerate(batch.run(self.template, crops)):
            batch.write(f"{KERNEL_PREFIX}{index}", kernels)

    def match_templates(self, batch: Batch, crops: Array) -> tuple[Array, Array]:
        """Return the maps of the search `crops` under the stored kernels, in the dtype of box arithmetic."""
        kernels = [batch.read(name) for name in batch.state_names if name.startswith(KERNEL_PREFIX)]
        logits, regression = batch.run(self.search, crops, *kernels)
        return batch.xp.asarray(logits, dtype=batch.float), batch.xp.asarray(regression, dtype=batch.float)


class BoxCandidates(NamedTuple):
    """Log-odds (B, n), offsets from the centre and sizes (B, 2, n) in crop pixels, and Hann weights (n,)."""

    log_odds: Array
    offsets: Array
    sizes: Array
    window: Array


def decode_anchors(batch: Batch, logits: Array, regression: Array) -> BoxCandidates:
    """Decode `logits` (B, 10, N, N) and the `regression` deltas (B, 20, N, N) of five anchors per cell."""
    points, window = batch.get_constant(_build_grid, logits.shape[-1], ANCHOR_STRIDE, ANCHOR_SIZES.shape[1])
    anchors = batch.get_constant(_build_anchors, logits.shape[-1])
    deltas = regression.reshape(len(batch), 2, 2, -1)
    offsets, sizes = points + deltas[:, 0] * anchors, anchors * batch.xp.exp(deltas[:, 1])
    return BoxCandidates(_compute_log_odds(logits), offsets, sizes, window)


def decode_points(batch: Batch, logits: Array, regression: Array) -> BoxCandidates:
    """Decode `logits` (B, 2, N, N) and the `regression` distances (B, 4, N, N): left, top, right, bottom."""
    points, window = batch.get_constant(_build_grid, logits.shape[-1], POINT_STRIDE, 1)
    distances = regression.reshape(len(batch), 2, 2, -1)
    left_top, right_bottom = distances[:, 0], distances[:, 1]
    offsets = points + (right_bottom - left_top) / 2
    return BoxCandidates(_compute_log_odds(logits), offsets, left_top + right_bottom, window)


def _compute_log_odds(logits: Array) -> Array:
    classes = logits.reshape(len(logits), 2, -1)
    return classes[:, 1] - classes[:, 0]


def _build_grid(side: int, stride: int, boxes_per_cell: int) -> tuple[FloatArray, FloatArray]:
    coordinates = (np.arange(side, dtype=np.float64) - (side - 1) / 2) * stride
    points = np.reshape(np.meshgrid(coordinates, coordinates), (2, -1))
    window = np.outer(np.hanning(side), np.hanning(side)).ravel()
    return np.tile(points, boxes_per_cell), np.tile(window, boxes_per_cell)


def _build_anchors(side: int) -> FloatArray:
    return ANCHOR_SIZES.repeat(side**2, axis=1)


@dataclass(kw_only=True, eq=False)
class SiameseTracker(BatchedTracker, NetworkComponent):
    """Matches the first frame's template in a search region around the last box.

    `penalty` penalises changes of scale and aspect ratio, `window_weight` is the weight of the cosine
    window, and `size_rate` is the learning rate of the box size.
    """

    penalty: NonNegativeFloat
    window_weight: UnitFloat
    size_rate: UnitFloat

    weight_file: ClassVar[WeightFile]

    # The conventions of the pysot toolkit, which DaSiamRPN overrides.
    initial_centre_shift = -0.5
    rounding: ClassVar[Any] = staticmethod(round_half_up)
    decode = staticmethod(decode_anchors)

    # The target is its centre and size, since conversion to a box would move a crop on a rounding tie.
    run_attributes = (*BatchedTracker.run_attributes, "_target", "best_index")

    @classmethod
    def weight_files(cls, *, weights_root: str | Path = "weights", **_: Any) -> list[Path]:
        return [cls.weight_file.fetch(weights_root)]

    @classmethod
    def load(cls, weights_root: str | Path) -> SiameseStages:
        """Load the network from `weights_root`, once per process unless its checkpoint changes."""
        checkpoint = cls.weight_file.fetch(weights_root)
        return _load_stages(cls, checkpoint, checkpoint.stat().st_mtime_ns)

    @classmethod
    def build_network(cls) -> Any:
        """Return a `SiameseNetwork` with untrained weights."""
        raise NotImplementedError

    def get_search_size(self, image: Image, box: Box) -> int:
        """Return the side of the search input for a sequence that starts with `box` in `image`."""
        return SEARCH_SIZE

    def move(self, box: Box) -> None:
        """Centre the next search region on `box`, and keep the template."""
        validate_box(box)
        self._target = np.concatenate([get_centres(box), box[2:]])

    def init_steps(self, image: Image, box: Box) -> Steps[None]:
        validate_frame(image)
        self.move(box)
        self._target[:2] += self.initial_centre_shift
        self._stages, self._search_size = self.load(self.weights_root), self.get_search_size(image, box)
        self.supports_numpy = self.supports_graph = isinstance(self._stages.search, PortableNetwork)
        yield self.request_init(image, self._target, np.array(compute_mean_colour(image), np.uint8))

    def update_steps(self, image: Image) -> Steps[Estimate]:
        target, box, score, best_index = yield self.request_update(image, self._target)
        if math.isnan(sum(box.tolist())):
            raise FloatingPointError("NaN in network output; check weights or set trainer.precision=32-true")
        self._target, self.best_index = target, int(best_index)
        return Estimate(box, score)

    def init_batch(self, batch: Batch, targets: Array, padding: Array) -> None:  # type: ignore[override]
        """Store the templates of `targets` (B, 4), centres and sizes, and the `padding` colours (B, 3)."""
        sides = compute_context_size(targets[:, 2:3], targets[:, 3:], batch.xp)
        crops = crop_squares(batch, targets[:, :2], sides, TEMPLATE_SIZE, padding, self.rounding)
        self._stages.store_templates(batch, crops)
        batch.write("padding", padding)

    def update_batch(self, batch: Batch, targets: Array) -> tuple[Array, ...]:
        """Return the successors of `targets`, the same as boxes, their scores and their candidate indices."""
        xp, centres, sizes, size = batch.xp, targets[:, :2], targets[:, 2:], self._search_size
        scales = TEMPLATE_SIZE / compute_context_size(sizes[:, :1], sizes[:, 1:], xp)
        crops = crop_squares(batch, centres, size / scales, size, batch.read("padding"), self.rounding)
        candidates = self.decode(batch, *self._stages.match_templates(batch, crops))
        scores = sigmoid(candidates.log_odds, xp)
        penalised = scores * self._compute_penalties(xp, candidates.sizes, sizes * scales)
        windowed = (1 - self.window_weight) * penalised + self.window_weight * candidates.window
        rows, best = batch.get_constant(np.arange, len(batch)), windowed.argmax(1)
        rates, frame_sizes = self.size_rate * penalised[rows, best][:, None], batch.frame_sizes
        centres = centres + candidates.offsets[rows, :, best] / scales
        sizes = (1 - rates) * sizes + rates * candidates.sizes[rows, :, best] / scales
        centres = xp.maximum(xp.minimum(centres, frame_sizes), batch.get_constant(np.zeros, 1))
        sizes = xp.maximum(
            xp.minimum(sizes, frame_sizes), batch.get_constant(np.full, 1, MIN_TARGET_SIDE, float)
        )
        boxes = xp.concatenate([centres - sizes / 2, sizes], axis=1)
        return xp.concatenate([centres, sizes], axis=1), boxes, scores[rows, best], best

    def _compute_penalties(self, xp: Any, candidate_sizes: Array, sizes: Array) -> Array:
        widths, heights, width, height = (
            candidate_sizes[:, 0],
            candidate_sizes[:, 1],
            sizes[:, :1],
            sizes[:, 1:],
        )
        scale = compute_context_size(widths, heights, xp) / compute_context_size(width, height, xp)
        aspect = (width / height) * heights / widths
        return xp.exp(self.penalty * (1 - xp.maximum(scale, 1 / scale) * xp.maximum(aspect, 1 / aspect)))


@load_immutable_once
def _load_stages(tracker_class: Any, checkpoint: Path, mtime_ns: int) -> SiameseStages:
    """Return the stages of `tracker_class` with `checkpoint`; `mtime_ns` only extends the cache key."""
    build_network = tracker_class.build_network

    def build_modules() -> dict[str, Any]:
        from sotlab.trackers.siamese.network import load_modules

        return load_modules(build_network(), checkpoint)

    sources = [Path(__file__).with_name(name) for name in ("network.py", "architectures.py")]
    model = LazyModel(build_modules, [checkpoint], sources, (build_network.__qualname__,))
    if build_network.__module__.startswith(__package__):
        return SiameseStages(*(ModelStage(model, name) for name in ("features", "template", "search")))
    return SiameseStages(**model.modules)  # the ONNX cache cannot detect edits to a user's network
