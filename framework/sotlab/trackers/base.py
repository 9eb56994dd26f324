"""Base classes and arithmetic common to the built-in trackers, drift parts and proposal sources."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sotlab.boxes import FloatArray, get_centres, make_centred_boxes
from sotlab.utils.validation import validate_fields


class Component:
    """The base of deterministic dataclasses whose fields are settings, validated by their annotations."""

    deterministic = True

    def __post_init__(self) -> None:
        validate_fields(self)


@dataclass(kw_only=True, eq=False)
class NetworkComponent(Component):
    """A component that yields network requests, with its checkpoints under `weights_root`."""

    weights_root: str | Path = "weights"
    uses_network = True


def resize_boxes(boxes: FloatArray, size: FloatArray) -> FloatArray:
    """Return boxes of `size` (width, height) at the centres of `boxes`."""
    return make_centred_boxes(get_centres(boxes), size)


def sigmoid(logits: Any, xp: Any = np) -> Any:
    """Return the logistic function of `logits` in the array library `xp`, in a form that cannot overflow."""
    return (1 + xp.tanh(logits / 2)) / 2
