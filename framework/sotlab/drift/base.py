"""Base classes of drift detectors and correctors. Any hook may be a generator of network requests."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from sotlab.boxes import Box, Image
from sotlab.structures.steps import Steps, to_steps
from sotlab.trackers.base import NetworkComponent


@dataclass(frozen=True)
class Observation:
    """A frame and the box on it. `shared` is one dict per run, common to the detector and the corrector."""

    image: Image
    box: Box
    confidence: float | None = None
    shared: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Verdict:
    """A detector's decision on the tracker's box.

    Unless a correction follows, `absent` is reported, and `refined` replaces a plain box in the output
    without moving the tracker.
    """

    drifted: bool
    confidence: float | None = None
    absent: bool = False
    refined: Box | None = None


@dataclass(frozen=True)
class Correction:
    """The `box` to which the tracker is moved. A `confidence` replaces the reported one."""

    box: Box
    confidence: float | None = None


class DriftPart:
    """The optional hooks of detectors and correctors."""

    def init(self, first: Observation) -> Steps[None] | None:
        """Initialise from `first`, the first frame with its ground-truth box."""

    def accept(self, final: Observation, verdict: Verdict, corrected: bool) -> Steps[None] | None:
        """Update from the reported box in `final`, given the `verdict` and whether it was `corrected`."""


class Detector(DriftPart):
    def check(self, seen: Observation) -> Steps[Verdict] | Verdict:
        """Decide whether the tracker's box in `seen` has drifted."""
        raise NotImplementedError


class Corrector(DriftPart):
    def correct(self, seen: Observation) -> Steps[Correction | None] | Correction | None:
        """Return a replacement for the drifted box in `seen`, or None to keep it."""
        raise NotImplementedError


class TargetModel(Protocol):
    """Per-run state about the target. `image` is the current frame."""

    image: Image

    def init(self, image: Image, box: Box) -> Steps[None]:
        """Initialise from the first frame `image` and its ground-truth `box`."""

    def finish_frame(self, box: Box, corrected: bool) -> Steps[None] | None:
        """Update from the reported `box`, which is a correction if `corrected`."""


class SharedModelPart[Model: TargetModel](DriftPart, NetworkComponent):
    """Parts with equal `model_key` share one target model, which the first of them creates and updates."""

    @property
    def model_key(self) -> str:
        raise NotImplementedError

    def create_model(self) -> Model:
        """Return an uninitialised target model."""
        raise NotImplementedError

    def init(self, first: Observation) -> Steps[None]:
        self._owns_model = self.model_key not in first.shared
        if self._owns_model:
            first.shared[self.model_key] = self.create_model()
            yield from self.get_model(first).init(first.image, first.box)

    def accept(self, final: Observation, verdict: Verdict, corrected: bool) -> Steps[None]:
        if self._owns_model:
            yield from to_steps(self.get_model(final).finish_frame(final.box, corrected))

    def get_model(self, observation: Observation) -> Model:
        """Return the shared model, with its `image` set to the frame of `observation`."""
        model = observation.shared[self.model_key]
        model.image = observation.image
        return model


def clip_correction(image: Image, box: Box, confidence: float | None = None) -> Correction | None:
    """Return a correction to the part of `box` inside `image`, since many trackers reject any other box."""
    low, high = np.maximum(box[:2], 0), np.minimum(box[:2] + box[2:], image.shape[1::-1])
    return Correction(np.concatenate([low, high - low]), confidence) if (high > low).all() else None
