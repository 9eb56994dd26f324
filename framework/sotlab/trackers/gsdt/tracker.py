"""GSDT's tracking loop: draw particles, score them, estimate the target's state, and update the model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sotlab.boxes import Box, FloatArray, Image
from sotlab.structures.regions import Region
from sotlab.structures.tracker import RICHEST, Estimate, to_region
from sotlab.trackers.gsdt import sampling
from sotlab.trackers.gsdt.parameters import Degrees, GSDTParameters
from sotlab.trackers.gsdt.sampling import ANGLE, CENTRE, LOG_SIZE, box_to_state, get_sizes, states_to_boxes

if TYPE_CHECKING:
    from sotlab.trackers.gsdt.features import SearchRegion

# The running mean starts low, so that the first frames update the model even if the target changes fast.
INITIAL_MEAN_SCORE = 0.05
# It adapts slowly while the target is lost, so that a lasting appearance change is eventually accepted.
MEAN_SCORE_RATE, LOST_MEAN_SCORE_RATE = 0.1, 0.03


class GSDT(GSDTParameters):
    """The confidence is 1 for a region that scores like the positives, and 0 like the negatives."""

    def init(self, image: Image, box: Any) -> None:
        self._init_state(image, box_to_state(box))

    def _init_state(self, image: Image, state: FloatArray) -> None:
        # These import Numba, which a job that reuses stored runs does not need.
        from sotlab.trackers.gsdt.embedding import AppearanceModel
        from sotlab.trackers.gsdt.features import ColourContrastModel, FeatureExtractor

        rng = np.random.default_rng(self.seed)
        self._filter = sampling.ParticleFilter(self, state, image, rng)
        self._extractor, self._sampler = FeatureExtractor(self), sampling.TrainingSampler(self, rng)
        region = self._crop_search_region(image, state[CENTRE], 0)
        samples = self._extractor.extract_samples(region, self._sampler.sample_initial(state))
        self._model, self._mean_score = AppearanceModel(self, samples), INITIAL_MEAN_SCORE
        self._contrast = ColourContrastModel(region, states_to_boxes(state))

    def update(self, image: Image) -> Estimate:
        radius = sampling.MAX_PARTICLE_RADIUS * self._filter.spread
        region = self._crop_search_region(image, self._filter.predicted_centre, radius)
        state, score, particles, scores = self._search_target(region)
        confidence = min(max(score, 0.0), 1.0)
        is_lost = confidence < self.hold_below * self._mean_score
        rate = LOST_MEAN_SCORE_RATE if is_lost else MEAN_SCORE_RATE
        self._mean_score += rate * (confidence - self._mean_score)
        if is_lost:
            self._filter.widen_search()
            state[LOG_SIZE] = self._filter.state[LOG_SIZE]
            return self._build_estimate(state, confidence)
        self._filter.update(state)
        self._contrast.update(states_to_boxes(self._filter.state))
        slots, states = self._sampler.sample_update(self._filter.state, score, particles, scores)
        if len(slots):
            self._model.update(slots, self._extractor.extract_samples(region, states))
        return self._build_estimate(self._filter.state, confidence)

    def move(self, box: Box) -> None:
        """Continue from `box`, and keep the appearance model and the angle."""
        state, current = box_to_state(box), self._filter.state
        # `box` encloses the rotated target, so its size differs from the target's.
        state[LOG_SIZE] += current[LOG_SIZE] - np.log(states_to_boxes(current)[2:])
        state[ANGLE] = current[ANGLE]
        self._filter.reset(state)

    def _search_target(self, region: "SearchRegion") -> tuple[FloatArray, float, FloatArray, FloatArray]:
        """Return the state in `region`, its supervised score, and all particles with their scores."""
        self._contrast.set_search_region(region)
        particles, scores, contrasts = np.empty((0, len(self._filter.state))), np.empty(0), np.empty(0)
        features = []
        for round_index in range(self.rounds):
            drawn = self._filter.draw_particles(round_index, particles, scores + contrasts)
            features.append(self._extractor.extract_descriptors(region, drawn))
            particles = np.concatenate([particles, drawn])
            scores = np.append(scores, self._model.score_supervised(features[-1][0]))
            contrast = self._contrast.score_boxes(states_to_boxes(drawn))
            contrasts = np.append(contrasts, self.contrast_weight * contrast)
        state, best = self._filter.estimate_state(particles, scores + contrasts)
        if self.beta:
            # The other particles have no weight in the estimate, and would take most of the time.
            top = np.argsort(self._filter.add_motion_prior(particles, scores + contrasts))[-self.unlabelled :]
            descriptors, patches = (np.concatenate(parts)[top] for parts in zip(*features, strict=True))
            unlabelled = self._extractor.build_samples(descriptors, patches)
            top_scores = self._model.score_semi_supervised(unlabelled)
            state, _ = self._filter.estimate_state(particles[top], top_scores + contrasts[top])
        return state, float(scores[best]), particles, scores

    def _build_estimate(self, state: FloatArray, confidence: float) -> Estimate:
        return Estimate(states_to_boxes(state), confidence)

    def _crop_search_region(self, image: Image, centre: FloatArray, distance: float) -> "SearchRegion":
        """Crop `image` to cover a target within `distance` of `centre`, and its negative samples."""
        from sotlab.trackers.gsdt.features import SearchRegion

        state = self._filter.state
        radius = distance + (sampling.MAX_NEGATIVE_OFFSET + 0.6) * states_to_boxes(state)[2:]
        return SearchRegion(image, centre, radius, get_sizes(state), self)


@dataclass(kw_only=True, eq=False)
class RotatingGSDT(GSDT):
    """GSDT with in-plane rotation. It reports polygons if it is initialised from one."""

    rotation_step: Degrees = 4.0

    starts_from = RICHEST

    def init(self, image: Image, box: Any) -> None:
        start = to_region(box, image)
        state, self._reports_polygons = box_to_state(start.box), start.polygon is not None
        self._init_state(image, state if start.polygon is None else sampling.polygon_to_state(start.polygon))

    def _build_estimate(self, state: FloatArray, confidence: float) -> Estimate:
        polygon = Region.from_polygon(sampling.state_to_polygon(state)) if self._reports_polygons else None
        return Estimate(states_to_boxes(state), confidence, region=polygon)
