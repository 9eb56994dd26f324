"""A target's location as a box, a polygon or a run-length encoded mask, on one frame and on many."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from sotlab.boxes import (
    MAX_COORDINATE,
    BoolArray,
    Box,
    FloatArray,
    IntArray,
    get_bounding_boxes,
    get_corners,
    is_valid_box,
    make_centred_boxes,
)
from sotlab.utils.errors import InputError
from sotlab.utils.files import get_file_stamp

BOX, POLYGON, MASK = REGION_KINDS = ("box", "polygon", "mask")  # in increasing order of detail
CHUNK_ROWS = 256
MAX_LOADED_BYTES = 2**22


@dataclass(frozen=True, eq=False)
class Mask:
    """VOT's encoding: row-major `run_lengths` alternate background and target, and the rest is background."""

    x: int
    y: int
    width: int
    height: int
    run_lengths: IntArray

    @classmethod
    def from_pixels(cls, pixels: BoolArray, x: int = 0, y: int = 0) -> Mask:
        """Encode the smallest patch that contains the true `pixels`, whose origin is at `x`, `y`."""
        rows, columns = np.flatnonzero(pixels.any(axis=1)), np.flatnonzero(pixels.any(axis=0))
        if not len(rows):
            return cls(0, 0, 0, 0, np.zeros(1, dtype=np.intp))
        patch = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        transitions = np.flatnonzero(np.diff(patch.ravel(), prepend=False))
        run_lengths = np.diff(transitions, prepend=0, append=patch.size)
        return cls(x + int(columns[0]), y + int(rows[0]), patch.shape[1], patch.shape[0], run_lengths)

    @classmethod
    def from_numbers(cls, numbers: list[int]) -> Mask:
        """Create a mask from the `numbers` that `to_numbers` returns."""
        x, y, width, height, *run_lengths = numbers
        return cls(x, y, width, height, np.array(run_lengths, dtype=np.intp))

    def to_numbers(self) -> list[int]:
        """Return x, y, width, height and the run lengths."""
        return [self.x, self.y, self.width, self.height, *self.run_lengths.tolist()]

    def to_text(self) -> str:
        """Return the mask as a row of a VOT text file."""
        return "m" + ",".join(map(str, self.to_numbers()))

    def get_box(self) -> Box:
        """Return the patch's box, or NaN if it is empty."""
        return np.array([self.x, self.y, self.width, self.height] if self.width else [np.nan] * 4, float)

    def decode_patch(self) -> BoolArray:
        """Return the patch's pixels (height, width)."""
        pixels = np.zeros(self.width * self.height, dtype=bool)
        decoded = np.repeat(np.arange(len(self.run_lengths)) % 2 == 1, self.run_lengths)
        pixels[: len(decoded)] = decoded
        return pixels.reshape(self.height, self.width)


@dataclass(frozen=True, eq=False)
class EncodedMasks:
    """The masks of many frames, parsed on demand in chunks.

    `extents` (N, 2) has each row's half-open range in `source`, which is empty for a row without a mask.
    Negative offsets count from the end. `source` is a file, its bytes, or an array of parsed numbers.
    `stamp` is the file's `get_file_stamp` when it was first read. Errors report the row's entry in `lines`.
    """

    source: bytes | Path | np.ndarray
    extents: IntArray
    is_binary: bool = False
    stamp: tuple[int, int] | None = None

    @classmethod
    def from_masks(cls, masks: list[Mask | None]) -> EncodedMasks:
        """Encode `masks`, which has None for a frame without one."""
        texts = ["" if mask is None else mask.to_text() for mask in masks]
        offsets = np.cumsum([0, *map(len, texts)])
        return cls("".join(texts).encode(), np.column_stack([offsets[:-1], offsets[1:]]))

    @property
    def has_mask(self) -> BoolArray:
        return self.extents[:, 1] > self.extents[:, 0]

    def take(self, rows: Any) -> EncodedMasks:
        """Select `rows` by a slice or by indices."""
        return replace(self, extents=self.extents[rows])

    def iter_chunks(self) -> Iterator[EncodedMasks]:
        """Yield `CHUNK_ROWS` rows at a time."""
        return (self.take(slice(row, row + CHUNK_ROWS)) for row in range(0, len(self.extents), CHUNK_ROWS))

    def __iter__(self) -> Iterator[Mask | None]:
        for chunk in self.iter_chunks():
            numbers, offsets = chunk.decode_rows()
            for start, end in zip(offsets[:-1], offsets[1:]):
                yield Mask.from_numbers(numbers[start:end].tolist()) if end > start else None

    def load_if_small(self, lines: IntArray | None = None) -> EncodedMasks:
        """Parse the masks on `lines` into memory for repeated use, unless they exceed `MAX_LOADED_BYTES`."""
        if isinstance(self.source, np.ndarray) or np.diff(self.extents).sum() > MAX_LOADED_BYTES:
            return self
        numbers, offsets = self.decode_rows(lines)
        return EncodedMasks(numbers, np.column_stack([offsets[:-1], offsets[1:]]), self.is_binary)

    def compute_boxes(self, lines: IntArray) -> FloatArray:
        """Return the bounding boxes of the masks on `lines`; NaN for an empty mask."""
        from sotlab.structures.mask_kernels import compute_mask_boxes  # imports Numba

        chunks = zip(self.iter_chunks(), np.split(lines, range(CHUNK_ROWS, len(lines), CHUNK_ROWS)))
        return np.concatenate([compute_mask_boxes(*chunk.decode_rows(part)) for chunk, part in chunks])

    def decode_rows(self, lines: IntArray | None = None) -> tuple[np.ndarray, IntArray]:
        """Parse the masks on `lines` into `numbers, offsets`, as `mask_kernels` defines them."""
        from sotlab.structures.mask_kernels import ERROR_MESSAGES, decode_masks, gather_masks

        if isinstance(self.source, np.ndarray):
            return gather_masks(self.source, np.ascontiguousarray(self.extents))
        used = self.extents[self.has_mask]
        start, end = (int(used.min()), int(used.max())) if len(used) else (0, 0)
        content = np.frombuffer(self._read_bytes(start, end), dtype=np.uint8)
        extents = np.ascontiguousarray(self.extents - start)
        numbers, offsets, row, error_code = decode_masks(content, extents, self.is_binary)
        if error_code:
            file = self.source if isinstance(self.source, Path) else "a run"
            location = file if lines is None else f"{file}, row {lines[row]}"
            raise InputError(f"{location}: {ERROR_MESSAGES[error_code]}")
        return numbers[: offsets[-1]], offsets

    def _read_bytes(self, start: int, end: int) -> bytes:
        if not isinstance(self.source, Path):
            return bytes(self.source[start:end])
        with self.source.open("rb") as file:
            file.seek(start, os.SEEK_END if start < 0 else os.SEEK_SET)
            content = file.read(end - start)
        if len(content) < end - start or self.stamp not in (None, get_file_stamp(self.source)):
            raise InputError(f"{self.source} has changed since it was read; rerun the command")
        return content


@dataclass(frozen=True, eq=False)
class Region:
    """A box `x, y, width, height`, which is NaN without a target, and optionally its polygon or mask.

    Example:
        >>> region = Region.from_mask(np.eye(3, dtype=bool), x=10, y=20)
        >>> region.kind, region.box.tolist()
        ('mask', [10.0, 20.0, 3.0, 3.0])
    """

    box: Box
    polygon: FloatArray | None = None  # (corners, 2)
    mask: Mask | None = None

    @classmethod
    def from_box(cls, box: Any) -> Region:
        """Create a region from a `box` of x, y, width, height."""
        return cls(np.array(box, dtype=np.float64).reshape(4))

    @classmethod
    def from_polygon(cls, points: Any) -> Region:
        """Create a region from `points`, as x, y pairs or a flat list. Fewer than three mean no target."""
        polygon = np.array(points, dtype=np.float64).reshape(-1, 2)
        if len(polygon) < 3:
            return cls(np.full(4, np.nan))
        low = polygon.min(axis=0)
        return cls(np.concatenate([low, polygon.max(axis=0) - low]), polygon)

    @classmethod
    def from_mask(cls, pixels: Any, x: int = 0, y: int = 0) -> Region:
        """Create a region from 2D `pixels`, true or positive on the target, with their origin at `x`, `y`."""
        values = np.asarray(pixels)
        if values.ndim != 2:
            raise ValueError(f"a mask must have the shape (height, width), but has {values.shape}")
        if values.dtype.kind not in "biu" and not ((values == 0) | (values == 1)).all():
            raise ValueError(f"the mask contains scores ({values.dtype}); threshold them, as in scores > 0.5")
        mask = Mask.from_pixels(values > 0, int(x), int(y))
        return cls(mask.get_box(), mask=mask)

    @classmethod
    def from_lists(cls, box: list[float], polygon: list[Any] | None, mask: list[int] | None) -> Region:
        """Create a region from the `box`, `polygon` and `mask` that `to_lists` returns."""
        points = None if polygon is None else np.array(polygon)
        return cls(np.array(box), points, None if mask is None else Mask.from_numbers(mask))

    def to_lists(self) -> tuple[Any, ...]:
        """Return the box, polygon and mask as built-in types, for an interpreter with another NumPy."""
        polygon = None if self.polygon is None else self.polygon.tolist()
        return self.box.tolist(), polygon, None if self.mask is None else self.mask.to_numbers()

    @property
    def kind(self) -> str:
        """One of "box", "polygon" and "mask"."""
        return MASK if self.mask is not None else POLYGON if self.polygon is not None else BOX

    def points(self) -> FloatArray:
        """Return a copy of the polygon, or else the corners of the box, with shape (corners, 2)."""
        return get_corners(self.box).reshape(4, 2) if self.polygon is None else self.polygon.copy()

    def pixels(self, shape: tuple[int, ...], x: int = 0, y: int = 0) -> BoolArray:
        """Rasterise the region into a boolean image of `shape`, whose origin is at `x`, `y` in the frame."""
        canvas = np.zeros(shape[:2], dtype=bool)
        if self.mask is not None:
            _paste_patch(canvas, self.mask.decode_patch(), self.mask.x - x, self.mask.y - y)
        elif self.polygon is not None:
            _fill_polygon(canvas, np.clip(self.polygon, -MAX_COORDINATE, MAX_COORDINATE) - (x, y))
        elif is_valid_box(self.box):
            left, top, width, height = (round(value) for value in self.box.tolist())
            rows = slice(max(top - y, 0), max(top - y + height, 0))
            canvas[rows, max(left - x, 0) : max(left - x + width, 0)] = True
        return canvas

    def to_text(self) -> str:
        """Return the region as a row of a VOT text file."""
        if self.mask is not None:
            return self.mask.to_text()
        return ",".join(map(repr, (self.box if self.polygon is None else self.polygon.ravel()).tolist()))


EMPTY_REGION = Region(np.full(4, np.nan))


@dataclass(frozen=True, eq=False)
class Regions:
    """One region per frame. `boxes` (N, 4) has a row for every frame.

    `polygons` (N, 2 * corners) is padded with NaN, and is all NaN in a row without a polygon.
    """

    boxes: FloatArray
    polygons: FloatArray | None = None
    masks: EncodedMasks | None = None

    @classmethod
    def of(cls, regions: list[Region]) -> Regions:
        """Stack `regions`, one per frame."""
        polygons = {row: region.polygon for row, region in enumerate(regions) if region.polygon is not None}
        boxes, masks = np.array([region.box for region in regions]), [region.mask for region in regions]
        encoded = EncodedMasks.from_masks(masks) if any(masks) else None
        return cls(boxes, pad_polygons(polygons, len(regions)), encoded)

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, row: int) -> Region:
        return next(iter(self.take([row])))

    def __iter__(self) -> Iterator[Region]:
        polygons = repeat(EMPTY_REGION.box) if self.polygons is None else self.polygons
        for box, coordinates, mask in zip(self.boxes, polygons, self.masks or repeat(None)):
            points = coordinates[~np.isnan(coordinates)].reshape(-1, 2)
            yield Region(box.copy(), points if len(points) else None, mask)

    @property
    def is_polygon(self) -> BoolArray:
        return np.zeros(len(self), dtype=bool) if self.polygons is None else ~np.isnan(self.polygons[:, 0])

    @property
    def is_mask(self) -> BoolArray:
        return np.zeros(len(self), dtype=bool) if self.masks is None else self.masks.has_mask

    @property
    def kind(self) -> str:
        """The most detailed kind of region in any row."""
        return MASK if self.masks is not None else POLYGON if self.polygons is not None else BOX

    def equals(self, other: Regions) -> bool:
        """Return whether `other` has the same regions, treating NaNs as equal."""
        if self.kind != other.kind or not np.array_equal(self.boxes, other.boxes, equal_nan=True):
            return False
        if self.masks is not None:
            return all(first.to_text() == second.to_text() for first, second in zip(self, other))
        other_polygons = np.asarray(other.polygons)
        return self.polygons is None or np.array_equal(self.polygons, other_polygons, equal_nan=True)

    def take(self, rows: Any) -> Regions:
        """Select `rows` by a slice or by indices."""
        polygons = None if self.polygons is None else self.polygons[rows]
        return Regions(self.boxes[rows], polygons, self.masks and self.masks.take(rows))

    def take_padded(self, count: int, start: int = 0) -> Regions:
        """Select `count` rows from `start`, with empty regions past the end."""
        rows = np.arange(start, start + count)
        return self.take(np.minimum(rows, len(self) - 1)).clear_except(rows < len(self))

    def clear_except(self, is_kept: BoolArray) -> Regions:
        """Return a copy with empty regions where `is_kept` is false."""
        polygons = None if self.polygons is None else np.where(is_kept[:, None], self.polygons, np.nan)
        masks = self.masks and replace(self.masks, extents=self.masks.extents * is_kept[:, None])
        return Regions(np.where(is_kept[:, None], self.boxes, np.nan), polygons, masks)

    def to_quadrilaterals(self) -> FloatArray | None:
        """Return four corners per row (N, 8), or None if any row is a mask or another kind of polygon."""
        if self.masks is not None:
            return None
        if self.polygons is None:
            return get_corners(self.boxes)
        is_polygon = self.is_polygon
        if self.polygons.shape[1] != 8 or (is_polygon & np.isnan(self.polygons[:, 7])).any():
            return None
        if is_polygon.all():
            return self.polygons
        return np.where(is_polygon[:, None], self.polygons, get_corners(self.boxes))

    def fit_area_boxes(self) -> Regions:
        """Scale each rotated rectangle's box to the same area and add one pixel, as got10k and pysot do."""
        if self.polygons is None or self.polygons.shape[1] != 8:
            return self
        points, size = self.polygons.reshape(-1, 4, 2), get_bounding_boxes(self.polygons)[:, 2:]
        area = np.linalg.norm(np.diff(points[:, :3], axis=1), axis=2).prod(axis=1)
        with np.errstate(all="ignore"):
            size = np.sqrt(area / size.prod(axis=1))[:, None] * size + 1
            boxes = make_centred_boxes(points.mean(axis=1), size)
        return replace(self, boxes=np.where(np.isnan(area)[:, None], self.boxes, boxes))


def pad_polygons(polygons: dict[int, FloatArray], row_count: int) -> FloatArray | None:
    """Convert `polygons`, keyed by row index, to the `row_count` rows of `Regions.polygons`."""
    if not polygons:
        return None
    rows = np.full((row_count, max(points.size for points in polygons.values())), np.nan)
    for row, points in polygons.items():
        rows[row, : points.size] = points.ravel()
    return rows


def _paste_patch(canvas: BoolArray, patch: BoolArray, left: int, top: int) -> None:
    patch = patch[max(-top, 0) :, max(-left, 0) :]
    target = canvas[max(top, 0) :, max(left, 0) :][: patch.shape[0], : patch.shape[1]]
    target[:] = patch[: target.shape[0], : target.shape[1]]


def _fill_polygon(canvas: BoolArray, points: FloatArray) -> None:
    """Set the pixels of `canvas` whose centres are inside the polygon `points`, by the even-odd rule."""
    rows, columns = (np.arange(count) + 0.5 for count in canvas.shape)
    for (x1, y1), (x2, y2) in zip(points, np.roll(points, 1, axis=0)):
        crossed = (y1 <= rows) != (y2 <= rows)
        if crossed.any():
            canvas[crossed] ^= columns > (x1 + (rows[crossed] - y1) * (x2 - x1) / (y2 - y1))[:, None]
