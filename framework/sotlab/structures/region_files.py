"""Parsing text files with one region per row: annotations and results."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sotlab.boxes import IntArray, get_bounding_boxes
from sotlab.structures.regions import EncodedMasks, Regions
from sotlab.structures.runs import FAILED, SKIPPED, STARTED, TRACKED
from sotlab.utils.errors import InputError
from sotlab.utils.files import get_file_stamp
from sotlab.utils.parsing import NumberRows, check_text_size, parse_rows, read_blocks

EXPECTED_REGION = "x,y,w,h, four corners or a mask (nan,nan,nan,nan where there is no box)"
TRUNCATED_ROW = f"found 1 number, so the row may be truncated; every row needs {EXPECTED_REGION}"
MASK_PREFIX = rb'(?:\xef\xbb\xbf)?[ \t"]*(m)[ \t]*[-\d]'
MASK_ROW, ANY_MASK_ROW = re.compile(MASK_PREFIX), re.compile(rb"(?:^|[\r\n])" + MASK_PREFIX)
PLACEHOLDER = -1.25e300  # replaces a mask among the rows of numbers
PLACEHOLDER_ROW = b"%r\n" % PLACEHOLDER


@dataclass(frozen=True)
class RegionFile:
    """A parsed file. `codes` has the VOT code of each row that is one and has no region, else `TRACKED`."""

    regions: Regions
    codes: np.ndarray
    rows: NumberRows

    def reject_codes(self) -> None:
        """Raise `InputError` if any row is a VOT code."""
        if (is_code := self.codes != TRACKED).any():
            raise self.rows.make_error(int(is_code.argmax()), TRUNCATED_ROW)


def read_regions(path: Path, *, any_polygon: bool = False, load_masks: bool = False) -> RegionFile:
    """Read the regions in `path`. With `load_masks`, a small file's masks are kept in memory.

    Polygons need four corners unless `any_polygon`, since wider rows usually hold something else.
    """
    blocks = []
    for offset, block in read_blocks(path):
        if b"m" in block and ANY_MASK_ROW.search(block):
            rows, masks, lines = _index_masks(path)
            masks = masks.load_if_small(lines) if load_masks else masks
            return parse_regions(rows, masks, lines, any_polygon=any_polygon)
        check_text_size(path, offset + len(block))
        blocks.append(block)
    return parse_regions(parse_rows(path, b"".join(blocks)), any_polygon=any_polygon)


def _index_masks(path: Path) -> tuple[NumberRows, EncodedMasks, IntArray]:
    """Return the rows of `path` with placeholders for masks, the masks, and their line numbers."""
    stamp, extents, line_numbers = get_file_stamp(path), [], []
    lines: list[bytes] = []
    for offset, block in read_blocks(path):
        for line in block.splitlines(keepends=True):
            if mask := MASK_ROW.match(line):
                extents.append((offset + mask.start(1), offset + len(line)))
                line_numbers.append(len(lines) + 1)
            lines.append(PLACEHOLDER_ROW if mask else line.rstrip(b"\r\n") + b"\n")
            offset += len(line)
    masks = EncodedMasks(path.absolute(), np.array(extents), stamp=stamp)
    return parse_rows(path, b"".join(lines)), masks, np.array(line_numbers)


def parse_regions(
    rows: NumberRows,
    masks: EncodedMasks | None = None,
    lines: IntArray | None = None,
    *,
    any_polygon: bool = False,
) -> RegionFile:
    """Convert `rows` to regions. `masks`, from the file's `lines`, replace the placeholder rows."""
    values, widths = rows.values, rows.widths
    if values.shape[1] == 4 and widths.min() == 4:
        return RegionFile(Regions(values), np.full(len(values), TRACKED, dtype=np.int8), rows)
    polygon_widths = np.unique(widths[(widths > 4) & (widths % 2 == 0)]) if any_polygon else ()
    rows.check_widths((1, 4, 8, *polygon_widths), EXPECTED_REGION)
    is_single, first = widths == 1, values[:, 0]
    is_code = is_single & ((first == SKIPPED) | (first == STARTED) | (first == FAILED))
    is_mask = is_single & (first == PLACEHOLDER)
    if is_mask.sum() != (0 if lines is None else len(lines)):  # the file itself contains the placeholder
        raise InputError(f"{rows.path}: a row is only {PLACEHOLDER:g}; every row needs {EXPECTED_REGION}")
    if (is_truncated := is_single & ~is_code & ~is_mask & ~np.isnan(first)).any():
        raise rows.make_error(int(is_truncated.argmax()), TRUNCATED_ROW)
    boxes, polygons = np.where((widths == 4)[:, None], values[:, :4], np.full(4, np.nan)), None
    if (is_polygon := (widths > 4) & (np.isfinite(values).sum(axis=1) == widths)).any():
        polygons = np.where(is_polygon[:, None], values, np.nan)
        boxes[is_polygon] = get_bounding_boxes(values[is_polygon])
    if masks is not None and lines is not None:
        boxes[is_mask] = masks.compute_boxes(lines)
        extents = np.zeros((len(boxes), 2), dtype=np.intp)
        extents[is_mask] = masks.extents
        masks = replace(masks, extents=extents)
    codes = np.where(is_code, first, TRACKED).astype(np.int8)
    return RegionFile(Regions(boxes, polygons, masks), codes, rows)
