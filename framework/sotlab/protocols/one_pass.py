"""OTB's protocols (Wu, Lim and Yang): one-pass (OPE), temporal (TRE) and spatial robustness (SRE)."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta

from sotlab.boxes import get_centres, make_centred_boxes, round_half_away
from sotlab.datasets.sequence import Sequence
from sotlab.protocols.base import Protocol, Start
from sotlab.utils.validation import PositiveInt

# Keyed by the OTB toolkit's names, which its result files use.
SHIFTS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
CORNERS = {"topLeft": (1, 1), "topRight": (0, 1), "bottomLeft": (1, 0), "bottomRight": (0, 0)}
SCALES = {"scale_8": 0.8, "scale_9": 0.9, "scale_11": 1.1, "scale_12": 1.2}
SHIFT_FRACTION = 0.1


class OnePass(Protocol):
    name = "ope"


@dataclass(kw_only=True, eq=False)
class TemporalRobustness(Protocol):
    """About `segments` runs from evenly spaced frames, each at least `shortest` frames long."""

    segments: Annotated[int, Meta(ge=2, le=1000)] = 20
    shortest: PositiveInt = 20

    name = "tre"

    def starts(self, sequence: Sequence) -> list[Start]:
        is_valid = sequence.valid_starts & (sequence.boxes > 0).all(axis=1)
        candidates = np.flatnonzero(is_valid[: max(len(sequence) - self.shortest + 1, 0)])
        if not len(candidates):
            return super().starts(sequence)
        gap_count, count = self.segments - 1, len(candidates)
        indices = [k * count // gap_count for k in range(gap_count) if k * count <= (count - 1) * gap_count]
        return [Start.at(candidates[index], sequence) for index in dict.fromkeys([*indices, count - 1])]


class SpatialRobustness(Protocol):
    """Twelve runs from shifted, enlarged and rescaled versions of the first box."""

    name = "sre"

    def starts(self, sequence: Sequence) -> list[Start]:
        (first,) = super().starts(sequence)
        box = np.array(first.box)
        corner, size = box[:2], box[2:]
        step = SHIFT_FRACTION * size
        boxes = {name: np.append(corner + np.ceil(step) * signs, size) for name, signs in SHIFTS.items()}
        for name, moves_origin in CORNERS.items():
            low = np.where(moves_origin, round_half_away(corner - step), corner)
            high = np.where(moves_origin, corner + size, round_half_away(corner + size + step))
            boxes[name] = np.append(low, high - low)
        for name, scale in SCALES.items():
            boxes[name] = round_half_away(make_centred_boxes(get_centres(box), scale * size))
        return [
            Start(first.frame, _clip_box(box, sequence.frame_size), name, SCALES.get(name, 1.0))
            for name, box in boxes.items()
        ]


def _clip_box(box: np.ndarray, image_size: tuple[int, int] | None) -> tuple[float, ...]:
    """Clip `box` to `image_size` as the OTB toolkit does, in its 1-based coordinates."""
    corner = np.maximum(box[:2], 1)
    max_size = np.inf if image_size is None else np.array(image_size) - corner + 1
    return tuple(np.append(corner, np.maximum(np.minimum(box[2:], max_size), 1)).tolist())
