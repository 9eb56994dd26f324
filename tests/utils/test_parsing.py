import numpy as np
import pytest

from sotlab import InputError
from sotlab.utils import parsing
from sotlab.utils.parsing import read_rows

EXPECTED_ROWS = [[10, 10, 20, 20], [11.5, -2, 20, 21], [np.nan] * 4]


def read_content(tmp_path, content):
    path = tmp_path / "boxes.txt"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_rows(path)


@pytest.mark.parametrize(
    "text",
    [
        "10,10,20,20\n11.5,-2,20,21\nnan,nan,nan,nan",
        "10\t10\t20\t20\n11.5 -2  20 21\nNaN, NaN,\tNaN ,NaN\n",
        "\ufeff10,10,20,20\r\n11.5,-2,20,21\r\nnan,nan,nan,nan\r\n\r\n  \r\n",
        "10,10,20,20\r11.5,-2,20,21\rnan,nan,nan,nan\r",
        "10,10,20,20\r\r\n11.5,-2,20,21\r\r\nnan,nan,nan,nan\r\r\n",
        '10,10,20,20\n"11,5",-2,20,"21,0"\nnan,nan,nan,nan\n',
        "10;10;20;20\n11,5;-2;20;21\nnan;nan;nan;nan\n;;;\n",
        '"10","10","20","20"\n"11.5","-2","20","21"\n"nan","nan","nan","nan"\n',
        "# from a script\nx,y,w,h\n1e1,10.0,+20,20,\n11.5,-2,20,21,\nnan,nan,nan,nan,\n",
    ],
)
def test_all_supported_formats_give_the_same_rows(tmp_path, text):
    np.testing.assert_array_equal(read_content(tmp_path, text).values, EXPECTED_ROWS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#DIV/0!,2,3,4\n1,2,3,4\n", "row 1: '#DIV/0!'"),
        ("1,5, 2,5, 3,5, 4,5\n", "row 1: '1,5, 2,5, 3,5, 4,5'"),
        ("", "empty"),
        ("1,2,3,4\n1,2,x,4\n", "row 2: 'x'"),
        ("1,2,3,4\n1,2,1_0,4\n", "row 2: '1_0'"),
        ("1,2,3,4\n".encode("utf-16"), "row 1: .*UTF-8"),
        ("1,5\t2,5\t3,5\t4,5\n", r"row 1: '1,5\\t2,5\\t3,5\\t4,5'"),
    ],
)
def test_parse_errors_name_the_file_row_and_value(tmp_path, content, message):
    with pytest.raises(InputError, match=f"boxes.txt.*{message}"):
        read_content(tmp_path, content)


def test_oversized_file_is_rejected_without_reading(tmp_path):
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(parsing.MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="256 MB"):
        read_rows(tmp_path / "big.txt")


@pytest.mark.parametrize("number_format", ["%r", "%.3f", "%.18e", "%d"])
def test_random_numbers_match_numpy(tmp_path, number_format):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(200, 4)) * 10.0 ** rng.integers(-8, 9, (200, 4))
    text = "\n".join(",".join(number_format % value for value in row) for row in values.tolist())
    actual = read_content(tmp_path, text).values
    np.testing.assert_array_equal(actual, np.loadtxt(tmp_path / "boxes.txt", delimiter=","))


def test_quoted_decimal_commas_are_not_a_polygon(tmp_path):
    rows = read_content(tmp_path, '"10,5","10,5","20,5","20,5"\n')
    assert rows.values.tolist() == [[10.5, 10.5, 20.5, 20.5]]


@pytest.mark.parametrize("seed", range(4))
def test_regular_tables_match_python_floats_exactly(tmp_path, seed):
    rng = np.random.default_rng(seed)
    numbers = rng.normal(size=(200, 4)) * 10.0 ** rng.integers(-8, 25, (200, 4))
    for number_format in ("{!r}", "{:.0f}", "{:.3f}", "{:.25g}", "{:E}", "{:+.2f}", "{:07.1f}"):
        tokens = [[number_format.format(number) for number in row] for row in numbers.tolist()]
        (tmp_path / "a.txt").write_text("\n".join(",\t "[seed % 3].join(row) for row in tokens))
        assert read_rows(tmp_path / "a.txt").values.tolist() == [list(map(float, row)) for row in tokens]


def test_ragged_rows_keep_their_widths(tmp_path):
    (tmp_path / "a.txt").write_text("1,2,3,4\n1,2,3\n1,2,3,4,5\n")
    assert read_rows(tmp_path / "a.txt").widths.tolist() == [4, 3, 5]
