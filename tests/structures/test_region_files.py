"""Region files are either read or rejected with `InputError`, without any warning."""

import re
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

from sotlab import InputError
from sotlab.datasets.tracks import read_tracks
from sotlab.evaluation.score_files import read_score_file
from sotlab.geometry.overlap import compute_overlaps
from sotlab.structures.mask_kernels import (
    ERROR_MESSAGES,
    NEGATIVE_VALUE,
    NOT_INTEGERS,
    RUNS_OVERFLOW,
    TOO_FEW_VALUES,
    TOO_LARGE,
)
from sotlab.structures.region_files import read_regions
from sotlab.utils.parsing import read_column, read_rows, read_values
from tests.support import BOX_ROW, write_lines

pytestmark = pytest.mark.filterwarnings("error")
SQUARE = "m2,3,4,4,0,16"
SAMPLES = [
    b"1,2,3,4\n5.5,6,7e1,8\n",
    b'x,y,w,h\n"1,5";2;3;4\r\nnan;nan;nan;nan\r\n',
    b"1\n1 2 3 4 5 6 7 8\n2\n0\n",
    b"sequence,a,b\nx,0.1,2%\ny,1,2\n",
    b"1,1,2,3,4,5,1,1,1\n2,1,2,3,4,5,1,1,1\n",
]
FRAGMENTS = [b"", b"\n", b"\r", b",", b";", b'"', b"\x0c", b"\xc2\xa0", b"\xff", b"nan", b"inf", b"-", b"#"]


def test_mutated_samples_are_read_or_rejected(tmp_path):
    rng, path, success_count = np.random.default_rng(0), tmp_path / "a.txt", 0
    for _ in range(600):
        content = bytearray(SAMPLES[rng.integers(len(SAMPLES))])
        for index in rng.integers(len(content), size=rng.integers(1, 4)):
            content[index : index + rng.integers(6)] = FRAGMENTS[rng.integers(len(FRAGMENTS))]
        path.write_bytes(content)
        for reader in (read_rows, read_values, read_column, read_regions, read_tracks, read_score_file):
            with suppress(InputError):
                success_count += reader(path) is not None
    assert 300 < success_count < 3000, "both outcomes must be common"


@pytest.mark.parametrize("reader", [read_rows, read_regions, read_tracks])
def test_file_of_separators_and_control_characters_is_empty(tmp_path, reader):
    with pytest.raises(InputError, match="empty"):
        reader(write_lines(tmp_path / "a.txt", ",,", "\x0c", ","))


@pytest.mark.parametrize("other", [BOX_ROW, "m1,0,2,2,0,4"])
def test_placeholder_value_is_rejected(tmp_path, other):
    with pytest.raises(InputError, match=r"-1\.25e\+300"):
        read_regions(write_lines(tmp_path / "a.txt", other, "-1.25e300", BOX_ROW))


@pytest.mark.parametrize("method", ["boxes", "exact", "raster", "pixels", "toolkit"])
@pytest.mark.parametrize("row", ["-1e307,3,1,1", "-1e308,-1e308,1e307,1e307", "-9,0,-9,9,-1e308,9,-1e308,0"])
def test_extreme_coordinates_have_zero_overlap(tmp_path, method, row):
    regions = read_regions(write_lines(tmp_path / "a.txt", row, BOX_ROW)).regions
    assert compute_overlaps(regions.take([0]), regions.take([1]), method, (64, 48)).tolist() == [0]


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\r\r\n"),
        lambda text: text.replace(",", ", ").rstrip(),
        lambda text: text.replace(",", "\t") + "\n\n",
        lambda text: text.replace(",", ";"),
        lambda text: text.replace("\n", ",,,\n"),
        lambda text: "".join(f'"{row}"\n' for row in text.split()),
        lambda text: "# a comment\n" + text,
    ],
)
def test_mask_file_format_variants_are_accepted(tmp_path, reformat):
    (tmp_path / "a.txt").write_bytes(reformat(f"{SQUARE}\n1,1,5,5\nm0,0,0,0,0\n{SQUARE}\n").encode())
    rows = [region.to_text() for region in read_regions(tmp_path / "a.txt").regions]
    assert rows == [SQUARE, "1.0,1.0,5.0,5.0", "m0,0,0,0,0", SQUARE]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("m1,1,2000000000,2000000000,0,4000000000000000000", ERROR_MESSAGES[TOO_LARGE]),
        (f"m1,1,{'9' * 500},2", ERROR_MESSAGES[TOO_LARGE]),
        ("m-99999,1,2,2,0,4", ERROR_MESSAGES[TOO_LARGE]),
        ("m1,1,2,2,0,5", ERROR_MESSAGES[RUNS_OVERFLOW]),
        ("m1,1,0,0,1", ERROR_MESSAGES[RUNS_OVERFLOW]),
        ("m1,1,2,2,3,-1", ERROR_MESSAGES[NEGATIVE_VALUE]),
        ("m1,1,-2,-2,0,4", ERROR_MESSAGES[NEGATIVE_VALUE]),
        ("m1,1,2", ERROR_MESSAGES[TOO_FEW_VALUES]),
        ("m1,1,2,2,0,1.5", ERROR_MESSAGES[NOT_INTEGERS]),
        ("m1,1,2,2,1,,2", ERROR_MESSAGES[NOT_INTEGERS]),
        ("m1,1,2,2,1-2", ERROR_MESSAGES[NOT_INTEGERS]),
        ("m1,1,2,2,0,4m1,1,2,2,0,4", ERROR_MESSAGES[NOT_INTEGERS]),
        ("m", "'m'"),
        ("mask", "'mask'"),
    ],
)
def test_malformed_mask_error_names_the_file_row_and_cause(tmp_path, row, message):
    path = write_lines(tmp_path / "a.txt", "# a comment", *[SQUARE] * 300, row, SQUARE)
    with pytest.raises(InputError, match=rf"a\.txt, row 302: {re.escape(message)}"):
        read_regions(path)


def test_mask_file_modified_after_indexing_is_rejected(tmp_path):
    regions = read_regions(write_lines(tmp_path / "a.txt", SQUARE)).regions
    write_lines(tmp_path / "a.txt", "m9,9,4,4,0,16,0")
    with pytest.raises(InputError, match=r"a\.txt.* changed"):
        compute_overlaps(regions, regions, "pixels")


def test_large_mask_file_is_streamed(tmp_path):
    row = "m100,100,4000,2000," + ",".join(["1000"] * 2000)
    path = write_lines(tmp_path / "a.txt", *[row] * 8000)
    compute_overlaps(*[read_regions(write_lines(tmp_path / "b.txt", row)).regions] * 2, "pixels")  # compiles
    tracemalloc.start()
    regions = read_regions(path).regions
    assert (compute_overlaps(regions, regions, "pixels") == 1).all()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 3
