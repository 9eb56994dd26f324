"""VOT's protocol since 2020: a run from each anchor, forward or backward, without resets."""

from dataclasses import dataclass

import numpy as np

from sotlab.datasets.base import Dataset
from sotlab.datasets.sequence import Sequence
from sotlab.protocols.base import Protocol, ProtocolMetadata, Start
from sotlab.structures.runs import ANCHORS
from sotlab.utils.errors import InputError
from sotlab.utils.validation import PositiveInt

MEASURES = ("eao", "robustness", "accuracy")  # accuracy alone rewards an early failure


@dataclass(kw_only=True, eq=False)
class Anchors(Protocol):
    """A sequence that defines no anchors gets one every `spacing` frames, and one on its last frame."""

    spacing: PositiveInt = 50

    name = "anchors"

    def get_metadata(self, dataset: Dataset) -> ProtocolMetadata:
        return ProtocolMetadata(self.name, ANCHORS, "vot_toolkit", MEASURES, ("baseline", ""))

    def starts(self, sequence: Sequence) -> list[Start]:
        if sequence.anchors is None or sequence.start_only:
            return self._generate_starts(sequence)
        frames, is_backward = np.flatnonzero(sequence.anchors), (sequence.anchors < 0).tolist()
        if len(unannotated := frames[~sequence.annotated[frames]]):
            raise InputError(
                f"{sequence.name}: anchor.value, row {unannotated[0] + 1} starts a run where the ground "
                "truth has no target; set that row to 0"
            )
        return [Start.at(frame, sequence, backward=is_backward[frame]) for frame in frames.tolist()]

    def _generate_starts(self, sequence: Sequence) -> list[Start]:
        """Space anchors evenly on the nearest valid frames of `sequence`, directed to the longer side."""
        candidates, last = np.flatnonzero(sequence.valid_starts), len(sequence) - 1
        if not len(candidates):
            return super().starts(sequence)
        grid = [0, *range(self.spacing, last - self.spacing + 1, self.spacing), last]
        frames = dict.fromkeys(int(candidates[np.abs(candidates - frame).argmin()]) for frame in grid)
        return [Start.at(frame, sequence, backward=2 * frame > last) for frame in frames]
