"""A tolerant reader for CSV tables that were written by hand or exported from a spreadsheet."""

import csv
import math
import re
import statistics
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import NamedTuple

from sotlab.utils.errors import InputError
from sotlab.utils.parsing import read_text

FORMULA_ESCAPE = re.compile(r"^'(?=[=+\-@])")  # sotlab's CSV files write it before a name such as "=A"
MISSING_HEADER = "found no header with rows of scores; start with a row such as sequence,tracker1,tracker2"


class CsvRow(NamedTuple):
    """The `cells` of a row, and its line `number` for error messages."""

    number: int
    cells: list[str]


@dataclass(frozen=True)
class CsvTable:
    """The `header` and `body` of a table, without title rows, empty rows and empty columns."""

    path: Path
    header: list[str]
    body: list[CsvRow]

    def get_column(self, index: int) -> list[str]:
        """Return the body's cells in the column at `index`."""
        return [row.cells[index] for row in self.body]

    def get_records(self) -> list[dict[str, str]]:
        """Return the cells of each row by heading."""
        return [dict(zip(self.header, row.cells, strict=True)) for row in self.body]

    def parse_number(self, row: CsvRow, index: int, remedy: str = "write a score in every cell") -> float:
        """Return the cell of `row` at `index` as a number, or raise an `InputError` that ends in `remedy`."""
        cell, location = row.cells[index], f"{self.path}, row {row.number}"
        if (value := parse_cell_number(cell)) is None:
            raise InputError(f"{location}: {cell!r} under {self.header[index]} is not a number; {remedy}")
        return value


def read_csv_table(path: Path) -> CsvTable:
    """Read the file `path`, whose delimiter may be a tab, a semicolon or a comma."""
    text = read_text(path)
    delimiter = max("\t;,", key=lambda candidate: sum(candidate in line for line in text.split("\n")))
    reader = csv.reader(StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    try:
        rows = [CsvRow(reader.line_num, [FORMULA_ESCAPE.sub("", c.strip()) for c in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path}, row {reader.line_num}: {error}; check the quotation marks") from None
    rows = _drop_titles([row for row in rows if any(row.cells) and not row.cells[0].startswith("# ")])
    if len(rows) < 2:
        raise InputError(f"{path}: {MISSING_HEADER}")
    width = max(len(row.cells) for row in rows)
    rows = [CsvRow(number, cells + [""] * (width - len(cells))) for number, cells in rows]
    used = [index for index in range(width) if any(row.cells[index] for row in rows)]
    for row in rows[1:]:
        if unnamed := [index for index in used[1:] if row.cells[index] and not rows[0].cells[index]]:
            cause = f"column {unnamed[0] + 1} has no name in row {rows[0].number}"
            remedy = "name every column, and use a decimal point if commas separate the cells"
            raise InputError(f"{path}, row {row.number}: {cause}; {remedy}")
    header, *body = (CsvRow(number, [cells[index] for index in used]) for number, cells in rows)
    return CsvTable(path, header.cells, body)


def parse_cell_number(cell: str) -> float | None:
    """Parse `cell`, which may have a decimal comma or a percent sign. Return None for text and NaN."""
    try:
        value = float(cell.removesuffix("%").replace(",", ".").replace("−", "-"))
    except ValueError:
        return None
    return None if math.isnan(value) else value / 100 if cell.endswith("%") else value


def _drop_titles(rows: list[CsvRow]) -> list[CsvRow]:
    """Return `rows` from the first that is as wide as the table; narrower ones above it are titles."""
    widths = [sum(map(bool, row.cells[1:])) for row in rows]
    nonzero = [width for width in widths if width]
    typical = statistics.median_low(nonzero[len(nonzero) // 2 :]) if nonzero else 1
    return rows[next((index for index, width in enumerate(widths) if width >= typical), len(rows)) :]
