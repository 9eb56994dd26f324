"""Sampling of target states: the particle filter, and the training samples (section 2.5).

A state is centre x and y, log width, log height, and angle in radians.
"""

import cv2
import numpy as np
from numpy.random import Generator

from sotlab.boxes import Box, FloatArray, Image, IntArray, compute_iou, get_centres, make_centred_boxes
from sotlab.structures.tracker import validate_box
from sotlab.trackers.gsdt.parameters import GSDTParameters

CENTRE, LOG_SIZE, ANGLE = slice(0, 2), slice(2, 4), 4
GOLDEN_ANGLE = np.pi * (3 - np.sqrt(5))

MAX_PARTICLE_RADIUS = 3.0  # of the first round, in spreads
# Per-round factors of the particle count, and of the step and the temperature.
COUNT_DECAY, ANNEALING_RATE = 0.7, 0.36
RESAMPLING_STEP, RESAMPLING_TEMPERATURE = 0.07, 0.1  # in the second round
ERROR_WEIGHT = 1.5  # of the recent prediction error in the spread
SPREAD_GROWTH, MAX_SPREAD_SCALE = 1.15, 2.0
MODE_RADIUS = 0.2  # in target sizes; particles this close to the best one belong to its mode
MIN_TARGET_SIDE = 4.0

POSITIVE_JITTER = 0.01  # standard deviation, in target sizes
INITIAL_ROTATIONS = (0, 0.2, -0.2, 0, 0.1, -0.1)  # radians, applied cyclically to the first positives
MIN_NEGATIVE_OFFSET, MAX_NEGATIVE_OFFSET = 0.33, 0.9  # in target sizes
# This fraction of the near negatives has a wrong log size, within this range, instead of an offset.
RESIZED_FRACTION, LOG_SCALE_RANGE = 0.25, (0.35, 0.7)
MAX_HARD_NEGATIVE_IOU = 0.4
NOVELTY_SCORE = 0.78  # a lower score indicates an appearance change, and triggers an immediate update
EARLY_COPIES = 2  # slots per estimate while copies of the first frame remain, which would outweigh it


def box_to_state(box: Box) -> FloatArray:
    """Validate `box`, and convert it to a state with angle 0."""
    validate_box(box)
    return np.concatenate([get_centres(box), np.log(np.asarray(box[2:], np.float64)), [0]])


def polygon_to_state(polygon: FloatArray) -> FloatArray:
    """Convert the minimum-area rectangle of `polygon` to a state with an angle of at most 45 degrees."""
    centre, size, degrees = cv2.minAreaRect(polygon.astype(np.float32))
    quarter_turns = round(degrees / 90)
    sides = np.maximum(size[::-1] if quarter_turns % 2 else size, 1)
    return np.concatenate([centre, np.log(sides), [np.radians(degrees - 90 * quarter_turns)]])


def state_to_polygon(state: FloatArray) -> FloatArray:
    """Convert `state` to its corners (4, 2)."""
    cosine, sine = np.cos(state[ANGLE]), np.sin(state[ANGLE])
    offsets = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * get_sizes(state) / 2
    return state[CENTRE] + offsets @ np.array([[cosine, sine], [-sine, cosine]])


def get_sizes(states: FloatArray) -> FloatArray:
    """Return the widths and heights (..., 2) of `states`."""
    return np.exp(states[..., LOG_SIZE])


def states_to_boxes(states: FloatArray) -> FloatArray:
    """Convert `states` to the bounding boxes of their inscribed ellipses; few targets fill their corners."""
    size, angle = get_sizes(states), states[..., ANGLE, None]
    extent = np.hypot(size * np.cos(angle), size[..., ::-1] * np.sin(angle))
    return make_centred_boxes(states[..., CENTRE], extent)


def sample_spiral(radii: FloatArray, rng: Generator) -> FloatArray:
    """Return offsets (N, 2) at ascending `radii` on a golden-angle spiral, which is more even than noise."""
    angles = rng.uniform(0, 2 * np.pi) + GOLDEN_ANGLE * np.arange(len(radii))
    return np.column_stack([np.cos(angles), np.sin(angles)]) * radii[:, None]


class ParticleFilter:
    """An annealed particle filter: the first round covers the predicted position, later ones resample."""

    def __init__(self, params: GSDTParameters, state: FloatArray, image: Image, rng: Generator) -> None:
        self._params, self._frame_size, self._rng = params, np.array(image.shape[1::-1], np.float64), rng
        self._min_log_size = np.minimum(state[LOG_SIZE], np.log(MIN_TARGET_SIDE))
        self._max_log_size = np.maximum(state[LOG_SIZE], np.log(self._frame_size))
        cumulative = np.cumsum(COUNT_DECAY ** np.arange(params.rounds))
        self._counts = np.diff(np.rint(cumulative / cumulative[-1] * params.particles).astype(int), prepend=0)
        self.reset(state)

    def reset(self, state: FloatArray) -> None:
        """Set `state`, with zero velocity and prediction error."""
        self.state, self._velocity, self._error, self._spread_scale = state, np.zeros(2), 0.0, 1.0
        self._predict()

    def update(self, state: FloatArray) -> None:
        """Advance to the estimated `state`, with a smoothed size."""
        residual = state[CENTRE] - self.predicted_centre
        self._error = np.sqrt(0.8 * self._error**2 + 0.2 * np.mean(residual**2))
        self._velocity = (self._velocity + state[CENTRE] - self.state[CENTRE]) / 2
        growth = self._params.size_rate * (state[LOG_SIZE] - self.state[LOG_SIZE])
        log_size = np.clip(self.state[LOG_SIZE] + growth, self._min_log_size, self._max_log_size)
        self.state, self._spread_scale = np.concatenate([state[CENTRE], log_size, state[ANGLE:]]), 1.0
        self._predict()

    def widen_search(self) -> None:
        """Keep the last state and increase the spread, for a frame on which the target is lost."""
        self._spread_scale = min(self._spread_scale * SPREAD_GROWTH, MAX_SPREAD_SCALE)
        self._velocity *= 0.9
        self._predict()

    def draw_particles(self, round_index: int, particles: FloatArray, scores: FloatArray) -> FloatArray:
        """Return the particles of round `round_index`, given the earlier `particles` and their `scores`."""
        count = self._counts[round_index]
        if round_index == 0:  # densest at the predicted centre
            quantiles = np.arange(count) / count
            radii = MAX_PARTICLE_RADIUS * self.spread * np.sqrt(quantiles) * (1 + quantiles**2) / 2
            drawn = np.tile(self.state, (count, 1))
            drawn[:, CENTRE] = self.predicted_centre + sample_spiral(radii, self._rng)
        else:  # systematic resampling
            annealing = ANNEALING_RATE ** (round_index - 1)
            cdf = np.cumsum(self._compute_weights(particles, scores, RESAMPLING_TEMPERATURE * annealing))
            drawn = particles[np.searchsorted(cdf, (np.arange(count) + self._rng.random()) / count * cdf[-1])]
            noise = self._draw_noise(count, 2)
            drawn[:, CENTRE] += noise * RESAMPLING_STEP * annealing * get_sizes(self.state)
        if round_index or len(self._counts) == 1:
            scale, aspect, rotation = self._draw_noise(count, 3).T
            drawn[:, LOG_SIZE] += np.outer(scale, [self._params.scale_step] * 2)
            drawn[:, LOG_SIZE] += np.outer(aspect * self._params.aspect_step, [1, -1])
            drawn[:, ANGLE] += rotation * np.radians(self._params.rotation_step)
        return drawn

    def estimate_state(self, particles: FloatArray, scores: FloatArray) -> tuple[FloatArray, int]:
        """Return the posterior mean of `particles` over the highest mode, and the best particle's index."""
        weights = self._compute_weights(particles, scores, self._params.temperature)
        best = int(weights.argmax())
        offsets = np.abs(particles[:, CENTRE] - particles[best, CENTRE])
        weights *= (offsets <= MODE_RADIUS * get_sizes(self.state)).all(axis=1)
        return weights @ particles / weights.sum(), best

    def add_motion_prior(self, particles: FloatArray, scores: FloatArray) -> FloatArray:
        """Return `scores` plus the log prior of `particles`, which is heavy-tailed to allow abrupt motion."""
        squares = ((particles[:, CENTRE] - self.predicted_centre) ** 2).sum(axis=1) / self.spread**2
        return scores - self._params.motion_prior * np.log1p(squares)

    def _predict(self) -> None:
        centre = self.state[CENTRE] + self._params.momentum * self._velocity
        self.predicted_centre = np.clip(centre, 0, self._frame_size)
        side = np.sqrt(get_sizes(self.state).prod())
        self.spread = np.hypot(self._params.spread * side, ERROR_WEIGHT * self._error) * self._spread_scale

    def _compute_weights(self, particles: FloatArray, scores: FloatArray, temperature: float) -> FloatArray:
        """Return the posterior weights of `particles` at `temperature`, scaled to a maximum of 1."""
        posterior = self.add_motion_prior(particles, scores)
        return np.exp((posterior - posterior.max()) / (temperature * max(scores.max(), 0.1) + 1e-12))

    def _draw_noise(self, count: int, dimensions: int) -> FloatArray:
        """Return normal noise (`count`, `dimensions`) in antithetic pairs, which add no bias."""
        noise = self._rng.standard_normal((count, dimensions))
        noise[1::2] = -noise[: count - 1 : 2]
        return noise


class TrainingSampler:
    """Fills two ring buffers of labelled samples. The first `anchors` positives are permanent."""

    def __init__(self, params: GSDTParameters, rng: Generator) -> None:
        self._params, self._rng = params, rng
        self._frame_count = self._positives_added = self._negatives_added = 0

    def sample_initial(self, state: FloatArray) -> FloatArray:
        """Return the states that fill both buffers, given the first frame's `state`."""
        positives = self._jitter_state(state, self._params.positives)
        positives[:, ANGLE] += np.resize(INITIAL_ROTATIONS, len(positives))
        negatives = self._rng.permutation(self._sample_near_negatives(state, self._params.negatives))
        return np.concatenate([positives, negatives])

    def sample_update(
        self, state: FloatArray, score: float, particles: FloatArray, scores: FloatArray
    ) -> tuple[IntArray, FloatArray]:
        """Return buffer slots and their new states, given the estimated `state` and scored `particles`."""
        params = self._params
        self._frame_count += 1
        if score >= NOVELTY_SCORE and self._frame_count % params.positive_interval:
            return np.empty(0, int), particles[:0]
        negatives = self._select_negatives(state, particles, scores)[: params.negatives]
        negative_slots = (self._negatives_added + np.arange(len(negatives))) % params.negatives
        self._negatives_added += len(negatives)
        capacity = params.positives - params.anchors
        count = min(max(capacity - self._positives_added, 1), EARLY_COPIES)
        positive_slots = params.anchors + (self._positives_added + np.arange(count)) % capacity
        self._positives_added += count
        states = np.concatenate([negatives, self._jitter_state(state, count)])
        return np.append(params.positives + negative_slots, positive_slots), states

    def _jitter_state(self, state: FloatArray, count: int) -> FloatArray:
        """Return `count` states: `state` itself, then copies with a little noise."""
        states, scales = np.tile(state, (count, 1)), np.concatenate([get_sizes(state), np.ones(3)])
        states[1:] += self._rng.normal(0, POSITIVE_JITTER, states[1:].shape) * scales
        return states

    def _select_negatives(self, state: FloatArray, particles: FloatArray, scores: FloatArray) -> FloatArray:
        ascending = particles[np.argsort(scores)]
        if self._params.negative_rule == "lowest":
            return ascending[: len(particles) // 3]
        ious = compute_iou(states_to_boxes(ascending), states_to_boxes(state))
        hard = ascending[ious < MAX_HARD_NEGATIVE_IOU][::-1][: self._params.hard_negatives]
        return np.concatenate([self._sample_near_negatives(state, self._params.near_negatives), hard])

    def _sample_near_negatives(self, state: FloatArray, count: int) -> FloatArray:
        """Return `count` shifted or resized copies of `state`, which teach the model both errors."""
        rng, states = self._rng, np.tile(state, (count, 1))
        resized, shifted = np.split(states, [int(count * RESIZED_FRACTION)])
        quantiles = (np.arange(len(shifted)) + rng.random()) / len(shifted)
        radii = MIN_NEGATIVE_OFFSET * (MAX_NEGATIVE_OFFSET / MIN_NEGATIVE_OFFSET) ** quantiles
        shifted[:, CENTRE] += sample_spiral(radii, rng) * get_sizes(state)
        signs = (-1) ** (np.arange(len(resized)) + rng.integers(2))
        log_scales = (signs * rng.uniform(*LOG_SCALE_RANGE, len(resized)))[:, None]
        resized[:, LOG_SIZE] += log_scales
        resized[:, CENTRE] += rng.uniform(-0.4, 0.4, (len(resized), 2)) * log_scales * get_sizes(state)
        return states
