"""Reading text files, and parsing files with rows of numbers."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import BufferedReader, FileIO
from pathlib import Path

import numpy as np
import simdjson

from sotlab.boxes import FloatArray, IntArray
from sotlab.utils.errors import InputError

MAX_TEXT_BYTES = 256 * 2**20
BLOCK_BYTES = 2**18
BOX_HEADER = re.compile(r"\W*(x|left)\W+(y|top)\W+(w|width)\W+(h|height)\W*\n", re.IGNORECASE)
COMMENTS = re.compile(r"(\s*#(?![A-Z/0]+[!?]|N/A).*\n)*\s*")  # but not a spreadsheet's #DIV/0!
COMMA_PAIRS = re.compile(r"\n(-?\d+,\d+(,?[\t ]+-?\d+,\d+){3})[\t ]*(?![^\n])")
QUOTED_DECIMAL = re.compile(r'"(-?\d+),(\d+)"')
SEPARATORS = ' \t\n\xa0,;"'
CONTROL_CHARACTERS = "".join(map(chr, range(32)))
NUMBER_CHARACTERS = b"0123456789.-+eE"
TO_COMMAS = bytes.maketrans(b"\t \n", b",,,")
WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass(frozen=True)
class NumberRows:
    """Rows of numbers, padded with NaN to the longest. `widths` has the unpadded length of each row."""

    path: Path
    values: FloatArray
    widths: IntArray
    first_line: int = 1

    @classmethod
    def from_numbers(cls, path: Path, numbers: FloatArray, widths: IntArray, line: int = 1) -> NumberRows:
        """Split the flat `numbers` into rows of `widths`, which begin on `line` of `path`."""
        if widths.max() * len(widths) == len(numbers):
            return cls(path, numbers.reshape(len(widths), -1), widths, line)
        if len(widths) * widths.max() > 100 * len(numbers):
            line += int(widths.argmax())
            raise InputError(f"{path}, row {line}: found {widths.max()} numbers; write one row per frame")
        values = np.full((len(widths), widths.max()), np.nan)
        values[np.arange(widths.max()) < widths[:, None]] = numbers
        return cls(path, values, widths, line)

    def make_error(self, row: int, message: str) -> InputError:
        """Return an error with `message`, prefixed by the path and the line number of `row`."""
        return InputError(f"{self.path}, row {row + self.first_line}: {message}")

    def check_widths(self, widths: tuple[int, ...], expected: str) -> None:
        """Raise `InputError`, naming the `expected` format, unless every row has one of `widths`."""
        is_invalid = np.logical_and.reduce([self.widths != width for width in widths])
        if is_invalid.any():
            row = int(is_invalid.argmax())
            if not self.widths[row]:
                raise self.make_error(row, f"the line is blank; delete it, or for a frame write {expected}")
            raise self.make_error(row, f"found {self.widths[row]} numbers; every row needs {expected}")


def read_text(path: Path) -> str:
    """Return the UTF-8 text of `path` with normalised line endings."""
    return decode_text(path, _read_bytes(path))


def decode_text(path: Path, content: bytes) -> str:
    """Decode the UTF-8 `content` of `path`, and normalise its line endings."""
    if content.startswith(WORKBOOK_SIGNATURES):
        raise InputError(f"{path}: a workbook or an archive, not text; save the sheet as CSV, or extract it")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, row {line}: not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_blocks(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield the file `path`, of any size, as blocks of whole lines with their offsets."""
    with _open_file(path) as raw:
        if os.fstat(raw.fileno()).st_size <= BLOCK_BYTES:
            yield 0, raw.readall()
            return
        file, offset = BufferedReader(raw), 0
        while block := file.read(BLOCK_BYTES):
            block += file.readline(MAX_TEXT_BYTES)
            check_text_size(path, len(block))
            yield offset, block
            offset += len(block)


def check_text_size(path: Path, size: int) -> None:
    """Raise `InputError` if `size` bytes of `path` exceed `MAX_TEXT_BYTES`."""
    if size > MAX_TEXT_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_TEXT_BYTES >> 20} MB; check the path")


def read_rows(path: Path) -> NumberRows:
    """Read the rows of numbers in `path`, in any format that `parse_rows` accepts."""
    return parse_rows(path, _read_bytes(path))


def read_values(path: Path) -> FloatArray:
    """Return all numbers in `path` as a flat array, however they are divided into lines."""
    content = _read_bytes(path)
    if not decode_text(path, content).strip():
        return np.empty(0)
    rows = parse_rows(path, content)
    return rows.values[np.arange(rows.values.shape[1]) < rows.widths[:, None]]


def read_column(path: Path) -> NumberRows:
    """Read one line per frame from `path`, with NaN for a blank line."""
    lines = re.sub(r"\n\Z", "", read_text(path)).replace(",", " ").split("\n")
    return parse_whitespace_rows(path, "\n".join(line.strip() or "nan" for line in lines))


def parse_rows(path: Path, content: bytes) -> NumberRows:
    """Parse the `content` of `path`: numbers separated by commas, tabs, spaces or semicolons.

    Leading `#` comments and an `x,y,w,h` header are skipped.
    """
    if (values := _parse_regular_table(content)) is not None:
        return NumberRows(path, values, np.full(len(values), values.shape[1]))
    text = decode_text(path, content).rstrip(SEPARATORS)
    start = COMMENTS.match(text).end()  # type: ignore[union-attr]
    if header := BOX_HEADER.match(text, start):
        start = header.end()
    first_line, text = text.count("\n", 0, start) + 1, text[start:]
    if not text.strip(SEPARATORS + CONTROL_CHARACTERS):
        raise InputError(f"{path}: the file is empty; it needs one row for each frame")
    if text.startswith("\n\n", max(text.find("\n"), 0)) and text.count("\n") == 2 * text.count("\n\n"):
        text = text.replace("\n\n", "\n")  # Python's csv writes a blank line after every row on Windows
    if '"' in text:
        text = QUOTED_DECIMAL.sub(r"\1.\2", text + '"')  # the last quotation mark was stripped above
    if ";" in text and re.search(r";[^\S\n]*\S", text):
        text = text.replace(",", ".")  # between semicolons, a comma is a decimal separator
    elif ("\t" in text or " " in text) and "," in text and (pairs := COMMA_PAIRS.search(f"\n{text}")):
        line = first_line + text.count("\n", 0, pairs.start())
        cause = f"{pairs[1]!r} may be a box with decimal commas or four corners"
        raise InputError(f"{path}, row {line}: {cause}; use decimal points and a single kind of separator")
    text = text.replace(";", " ").replace(",", " ").replace('"', " ").replace("\xa0", " ")
    return parse_whitespace_rows(path, text, first_line)


def parse_whitespace_rows(path: Path, text: str, first_line: int = 1) -> NumberRows:
    """Parse the whitespace-separated numbers in `text`, which begins on `first_line` of `path`."""
    content = f" {text}\n".encode()
    characters = np.frombuffer(content, dtype=np.uint8)
    is_token = characters > ord(" ")
    token_starts = (is_token[1:] > is_token[:-1]).nonzero()[0]
    row_ends = token_starts.searchsorted((characters == ord("\n")).nonzero()[0])
    tokens = content.split()
    numbers: list[float] = []
    # `numbers` ends before the first invalid token. `float` would accept underscores, as in 1_000.
    with suppress(ValueError):
        numbers.extend(map(float, content.replace(b"_", b"?").split() if b"_" in content else tokens))
    if len(numbers) < len(tokens):
        line, token = first_line + row_ends.searchsorted(len(numbers), "right"), tokens[len(numbers)].decode()
        raise InputError(f"{path}, row {line}: {token[:40]!r} is not a number; correct or remove it")
    widths = row_ends - np.append(0, row_ends[:-1])
    return NumberRows.from_numbers(path, np.fromiter(numbers, np.float64, len(numbers)), widths, first_line)


def _parse_regular_table(content: bytes) -> FloatArray | None:
    """Parse `content` as JSON, which is several times faster, if it has equal rows and one separator."""
    content = (content.replace(b"\r\n", b"\n") if b"\r" in content else content).rstrip()
    separators = content.translate(None, NUMBER_CHARACTERS) + b"\n"
    width = separators.index(b"\n") + 1
    separator = separators[:1] if separators[:1] in b"\t " else b","
    if not content or separators != (separator * (width - 1) + b"\n") * (len(separators) // width):
        return None
    items = content.replace(b"\n", b",") if separator == b"," else content.translate(TO_COMMAS)
    try:
        numbers = simdjson.Parser().parse(b"".join([b"[", items, b"]"])).as_buffer(of_type="d")  # type: ignore[union-attr]
    except (ValueError, RuntimeError):  # such as 007 or .5, which JSON does not allow
        return None
    return np.frombuffer(numbers).reshape(-1, width).copy()


def _read_bytes(path: Path) -> bytes:
    with _open_file(path) as file:
        check_text_size(path, os.fstat(file.fileno()).st_size)
        return file.read()


def _open_file(path: Path) -> FileIO:
    try:
        return FileIO(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check the path") from None
