"""The score table that rankers and significance tests take as input, and the display of results."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from sotlab.boxes import FloatArray
from sotlab.utils.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_TRACKERS = 1000
INFINITY_SUBSTITUTE = 1e100  # replaces a crashed run's infinite error, and can be squared without overflow


@dataclass(frozen=True, eq=False)
class ScoreTable:
    """The `values` (trackers, sequences) of one measure, which lie in [0, 1] if it is `bounded`."""

    trackers: Sequence[str]
    sequences: Sequence[str]
    values: FloatArray
    higher_is_better: bool = True
    bounded: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", np.asarray(self.values, dtype=np.float64))
        shape = (len(self.trackers), len(self.sequences))
        if self.values.shape != shape or not self.values.size:
            expected = f"the shape {shape} of {shape[0]} trackers by {shape[1]} sequences"
            raise InputError(f"values must be non-empty with {expected}, but has {self.values.shape}")
        if shape[0] > MAX_TRACKERS:
            raise InputError(f"{shape[0]} trackers are over the limit of {MAX_TRACKERS}; rank fewer at once")
        if duplicates := [name for name, count in Counter(self.trackers).items() if count > 1]:
            raise InputError(f"two trackers are called {duplicates[0]!r}; give each a unique name")
        if self.bounded and len(outliers := self.values[(self.values < -1e-9) | (self.values > 1 + 1e-9)]):
            raise InputError(f"a bounded measure lies in [0, 1], but has {outliers[0]:g}; set bounded=False")

    def to_quality(self, values: FloatArray | None = None) -> FloatArray:
        """Transpose `values`, by default the table's, and orient them so that higher is better."""
        values = self.values if values is None else values
        values = np.clip(values, -INFINITY_SUBSTITUTE, INFINITY_SUBSTITUTE).swapaxes(-1, -2)
        return np.ascontiguousarray(values if self.higher_is_better else float(self.bounded) - values)

    def drop_incomplete_rows(self) -> "ScoreTable":
        """Return the table of the trackers that have a value on every sequence."""
        is_complete = ~np.isnan(self.values).any(axis=1)
        trackers = list(compress(self.trackers, is_complete))
        return replace(self, trackers=trackers, values=self.values[is_complete])


class Tabular:
    """A result that prints as a table, also in a notebook."""

    def records(self) -> list[dict[str, Any]]:
        """Return one record per row."""
        raise NotImplementedError

    def to_frame(self) -> "DataFrame":
        """Return the records as a pandas DataFrame."""
        from pandas import DataFrame  # slow to import

        return DataFrame(self.records())

    def __repr__(self) -> str:
        return self.to_frame().to_string(index=False, na_rep="-", float_format="{:.3f}".format)

    def _repr_html_(self) -> str:
        return self.to_frame().to_html(index=False, na_rep="-", float_format="{:.3f}".format)
