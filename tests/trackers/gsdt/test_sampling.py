import numpy as np

from sotlab.boxes import compute_iou
from sotlab.trackers.gsdt.parameters import GSDTParameters
from sotlab.trackers.gsdt.sampling import TrainingSampler, box_to_state, states_to_boxes

BOX = np.array([100.0, 100, 40, 60])
STATE = box_to_state(BOX)
PARTICLES = STATE + np.outer(np.arange(300) / 3, [1, 0, 0, 0, 0])
SCORES = np.linspace(1, 0, 300)


def create_sampler(**overrides):
    return TrainingSampler(GSDTParameters(**overrides), np.random.default_rng(0))


def test_the_first_frame_fills_both_buffers():
    ious = compute_iou(states_to_boxes(create_sampler().sample_initial(STATE)), BOX)
    assert len(ious) == 350
    assert ious[:50].min() > 0.85
    assert ious[50:].max() < 0.7


def test_every_slot_is_replaced_except_the_anchors():
    sampler = create_sampler()
    slots = np.concatenate([sampler.sample_update(STATE, 0.5, PARTICLES, SCORES)[0] for _ in range(70)])
    assert set(slots) == set(range(15, 350))


def test_a_high_score_updates_the_model_only_at_intervals():
    sampler = create_sampler()
    is_updated = [len(sampler.sample_update(STATE, 0.9, PARTICLES, SCORES)[0]) > 0 for _ in range(6)]
    assert is_updated == [False, False, True] * 2


def test_the_papers_rule_selects_the_lowest_third():
    slots, states = create_sampler(negative_rule="lowest").sample_update(STATE, 0.5, PARTICLES, SCORES)
    assert np.array_equal(states[slots >= 50], PARTICLES[:199:-1])


def test_hard_negatives_are_the_best_particles_off_the_target():
    slots, states = create_sampler().sample_update(STATE, 0.5, PARTICLES, SCORES)
    off_target = PARTICLES[compute_iou(states_to_boxes(PARTICLES), BOX) < 0.4]
    assert np.array_equal(states[slots >= 50][-10:], off_target[:10])
