"""The thesis's drift detector (Eq. 35 and 36), and its baseline, which uses saliency alone."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from sotlab.boxes import compute_iou
from sotlab.drift.base import Detector, Observation, Verdict
from sotlab.drift.proposals.base import crop_box, propose_in_crop
from sotlab.drift.proposals.edgeboxes import EdgeBoxes
from sotlab.drift.thesis.features import ForegroundModel, SaliencyMixin
from sotlab.utils.validation import NonNegativeFloat, UnitFloat, validate_value


@dataclass(kw_only=True)
class SaliencyDetector(SaliencyMixin, Detector):
    """Reports drift unless saliency is strictly between `saliency_low` (t_s1) and `saliency_high` (t_s2)."""

    saliency_low: UnitFloat = 0.375
    saliency_high: UnitFloat = 0.625

    def __post_init__(self) -> None:
        super().__post_init__()
        limits = Meta(ge=float(self.saliency_low), le=1)
        validate_value("saliency_high", self.saliency_high, Annotated[float, limits])

    def compute_saliency(self, observation: Observation) -> float:
        """Return the salient fraction of the box in `observation` (Eq. 34)."""
        return self.find_salient_regions(crop_box(observation.image, observation.box).pixels).fraction

    def check(self, seen: Observation) -> Verdict:
        return Verdict(not self.saliency_low < self.compute_saliency(seen) < self.saliency_high)


@dataclass(kw_only=True)
class SaliencyObjectnessDetector(SaliencyDetector):
    """Also requires that no proposal within `margin` (p_1) has an IoU above `objectness_threshold` (t_o1)."""

    objectness_threshold: UnitFloat = 0.4
    margin: NonNegativeFloat = 64.0
    max_proposals: int = 20
    edge_threshold: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._edge_boxes = EdgeBoxes(max_proposals=self.max_proposals, edge_threshold=self.edge_threshold)

    def compute_objectness(self, observation: Observation) -> float:
        """Return the highest IoU of a proposal with the box in `observation` (Eq. 35); 0 without any."""
        proposals = propose_in_crop(self._edge_boxes, observation.image, observation.box, self.margin)
        return float(compute_iou(proposals, observation.box).max(initial=0))

    def check(self, seen: Observation) -> Verdict:
        # Saliency is far cheaper than objectness, and decides most frames alone.
        is_suspect = super().check(seen).drifted
        return Verdict(is_suspect and self.compute_objectness(seen) <= self.objectness_threshold)


@dataclass(kw_only=True)
class ForegroundDetector(SaliencyObjectnessDetector):
    """Eq. 36 with salient pixels weighted by their foreground probability, as section 5.2 proposes.

    That fraction depends on the target, so it is normalised to give a saliency of 0.5 at its running mean.
    """

    saliency_low: UnitFloat = 0.41

    def init(self, first: Observation) -> None:
        self._foreground = ForegroundModel(first.image, first.box)
        self._mean_fraction = self._fraction = self._compute_fraction(first)

    def compute_saliency(self, observation: Observation) -> float:
        self._fraction = self._compute_fraction(observation)
        return (self._fraction + 1e-6) / (self._fraction + self._mean_fraction + 2e-6)

    def accept(self, final: Observation, verdict: Verdict, corrected: bool) -> None:
        self._foreground.update(final.image, final.box)
        if not corrected:
            self._mean_fraction += self._foreground.learning_rate * (self._fraction - self._mean_fraction)

    def _compute_fraction(self, observation: Observation) -> float:
        pixels = crop_box(observation.image, observation.box).pixels
        if not pixels.size:
            return 0.0
        mask = self.find_salient_regions(pixels).mask
        return float((mask * self._foreground.compute_probabilities(pixels)).mean())
