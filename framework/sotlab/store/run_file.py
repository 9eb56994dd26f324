"""The file format of a run: a JSON header, column names, a row for each frame, regions and a checksum."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from sotlab.boxes import FloatArray
from sotlab.store.timing import apply_latency
from sotlab.structures.regions import BOX, EncodedMasks, Regions, pad_polygons
from sotlab.structures.runs import TRACKED, Run
from sotlab.utils.errors import InputError
from sotlab.utils.files import write_text
from sotlab.utils.parsing import parse_whitespace_rows, read_blocks

FORMAT_VERSION = 2  # 1 has no polygons, masks or backward runs
COLUMNS = "x,y,width,height,confidence,absent,code,seconds"
CHECKSUM_PREFIX = "# sha256 "

# Each region's line, which for a mask is cut after its "m", and where it starts and stops. The offsets count
# from the file's end, so they stay valid if another job stores the same outputs with other timings.
type RegionLines = list[tuple[bytes, int, int]]


def write_run(path: Path, run: Run) -> None:
    """Write `run` to `path` atomically."""
    header = {
        "format": FORMAT_VERSION,
        "start": run.start,
        "backward": run.backward,
        "repeat": run.repeat,
        "scale": run.scale,
        "resets": run.codes is not None,
        "events": run.events,
        "replaced": run.replaced,
        "provenance": run.provenance,
    }
    absent = None if run.absent is None else run.absent.astype(int)
    optional = (run.confidences, np.nan), (absent, 0), (run.codes, TRACKED), (run.times, np.nan)
    columns = ([default] * len(run) if values is None else values.tolist() for values, default in optional)
    rows = (",".join(map(repr, row)) for row in zip(*run.boxes.T.tolist(), *columns, strict=True))
    lines = [f"# {json.dumps(header)}", f"# {COLUMNS}", *rows, *format_region_lines(run.regions)]
    text = "\n".join(lines) + "\n"
    write_text(path, f"{text}{CHECKSUM_PREFIX}{hashlib.sha256(text.encode()).hexdigest()}\n", durable=True)


def format_region_lines(regions: Regions) -> Iterator[str]:
    """Yield a line for each polygon and mask in `regions`."""
    for row, region in enumerate(() if regions.kind == BOX else regions):
        if region.kind != BOX:
            yield f"# {row} {region.to_text()}"


def is_intact(path: Path) -> bool:
    """Return whether the run file at `path` exists and matches its checksum."""
    with suppress(InputError):
        return bool(_read_content(path))
    return False


def peek_provenance(path: Path) -> dict[str, Any] | None:
    """Return the provenance in the first line of `path`, or None. The checksum is not verified."""
    with suppress(OSError, ValueError, KeyError, TypeError), path.open("rb") as file:
        provenance = json.loads(file.readline()[2:])["provenance"]
        return provenance if {"sequence", "start", "protocol", "tracker"} <= set(provenance) else None
    return None


def read_run(path: str | Path) -> Run:
    """Read a run from the store.

    Args:
        path: A run file, of any format so far.

    Returns:
        The run, with its `boxes`, `regions`, `frames`, `confidences`, `times` and `provenance`. If it shared
        a batch or a GPU, each time is its job's single-stream latency, and `times` is None without one.

    Raises:
        InputError: The file is missing, corrupt, or of a later format.
    """
    table, region_lines = _read_content(path := Path(path))
    first_line, _, body = table.decode().split("\n", 2)
    header = json.loads(first_line[2:])
    if header["format"] > FORMAT_VERSION:
        raise InputError(f"{path}: format {header['format']} is newer than {FORMAT_VERSION}; upgrade sotlab")
    values = parse_whitespace_rows(path, body.rstrip().replace(",", " "), first_line=3).values
    run = Run(
        _parse_regions(path, values[:, :4].copy(), region_lines),
        start=header["start"],
        backward=header.get("backward", False),
        repeat=header["repeat"],
        scale=header["scale"],
        confidences=values[:, 4].copy(),
        absent=values[:, 5] > 0,
        codes=values[:, 6].astype(np.int8) if header["resets"] else None,
        times=values[:, 7].copy(),
        events=header["events"],
        replaced={int(row): box for row, box in header["replaced"].items()},
        provenance=header["provenance"],
    )
    return apply_latency(run)


def _read_content(path: Path) -> tuple[bytes, RegionLines]:
    """Verify `path`, ignoring the CRLF that Git may introduce, and return its table and its regions."""
    if not path.is_file():
        raise InputError(f"{path}: no such file; check the path")
    table, regions, checksum, trailer, end = [], [], hashlib.sha256(), b"", 0
    for offset, block in read_blocks(path):
        header_size = 0 if offset else block.find(b"\n", block.find(b"\n") + 1) + 1
        rows, marker, rest = block[header_size:].partition(b"#")
        table.append(block[:header_size] + rows)
        checksum.update(table[-1].replace(b"\r\n", b"\n"))
        end = offset + len(table[-1])
        for line in (marker + rest).splitlines(keepends=True):
            end += len(line)
            if trailer or line.startswith(CHECKSUM_PREFIX.encode()):
                trailer += line
            else:
                checksum.update(line.replace(b"\r\n", b"\n"))
                regions.append((line[: line.find(b"m") + 1 or None], end - len(line), end))
    expected = trailer.decode(errors="replace").removeprefix(CHECKSUM_PREFIX).strip()
    if expected != checksum.hexdigest():
        digests = f"expected {expected[:12] or 'a checksum line'}, got {checksum.hexdigest()[:12]}"
        raise InputError(f"{path}: SHA-256 mismatch ({digests}); rerun the tracker")
    return b"".join(table), [(line, start - end, stop - end) for line, start, stop in regions]


def _parse_regions(path: Path, boxes: FloatArray, lines: RegionLines) -> Regions:
    polygons, extents = {}, np.zeros((len(boxes), 2), dtype=np.intp)
    for line, start, stop in lines:
        _, row, numbers = line.split()
        if numbers == b"m":
            extents[int(row)] = start + len(line) - 1, stop
        else:
            polygons[int(row)] = np.array(numbers.split(b","), dtype=np.float64)
    masks = EncodedMasks(path.absolute(), extents) if extents.any() else None
    return Regions(boxes, pad_polygons(polygons, len(boxes)), masks)
