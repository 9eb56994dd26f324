from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from sotlab import InputError
from sotlab.utils.validation import PositiveInt, UnitFloat, convert_value

Interval = tuple[PositiveInt, PositiveInt] | Literal["fitted"]


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        (1, list[str], ["1"]),
        (("a", 2), list[str] | None, ["a", "2"]),
        (None, list[str], []),
        (None, list[str] | None, None),
        (None, bool | list[str], False),
        (1, bool | list[str], True),
        ("ATOM", bool | list[str], ["ATOM"]),
        ("~/a.csv", bool | list[Path], [Path.home() / "a.csv"]),
        (Path("~/a"), Path, Path.home() / "a"),
        ([2018], Path | None, Path("2018")),
        (3.8, str | None, "3.8"),
        ({1: 2}, dict[str, str] | None, {"1": "2"}),
        (np.int64(4), PositiveInt | None, 4),
        (1, UnitFloat, 1),
        (0.5, UnitFloat, 0.5),
        ([100, 356], Interval, (100, 356)),
        ("fitted", Interval, "fitted"),
    ],
)
def test_value_is_converted_to_its_annotation(value, annotation, expected):
    actual = convert_value("setting", value, annotation)
    assert (actual, type(actual)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("value", "annotation", "pattern"),
    [
        (["a", "b"], Path, r"\['a', 'b'\].* -m setting=a,b"),
        (["a", "b"], str | None, r"\['a', 'b'\].* -m setting=a,b"),
        (None, Path, "None"),
        ("a", dict[str, str] | None, r"\{name:value\}.*'a'"),
        ("4", PositiveInt, ">= 1.*'4'"),
        (True, int, "integer.*True"),
        (1.5, UnitFloat, "0 to 1.*1.5"),
        ("no", bool, "true or false.*'no'"),
        ([0, 5], Interval, r"fitted.*\[0, 5\]"),
    ],
)
def test_conversion_error_names_the_setting_and_the_value(value, annotation, pattern):
    with pytest.raises(InputError, match=f"^setting .*{pattern}"):
        convert_value("setting", value, annotation)
