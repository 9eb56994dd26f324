import cv2
import numpy as np
import pytest

from sotlab.boxes import get_centres
from sotlab.drift.base import Observation, Verdict
from sotlab.drift.thesis.correctors import GrabCutCorrector, ProposalCorrector
from sotlab.structures.steps import run_steps

RED, GREEN = (30, 30, 220), (40, 200, 40)
LEFT, RIGHT = np.array([100.0, 80, 40, 40]), np.array([150.0, 80, 40, 40])


def draw_discs(*discs):
    """Speckled discs, each given as (box, colour), on grey."""
    image = np.full((200, 300, 3), 120, np.uint8)
    for box, colour in discs:
        cv2.circle(image, get_centres(box).astype(int).tolist(), 15, colour, cv2.FILLED)
    return image + np.random.default_rng(0).integers(0, 30, (200, 300, 1), np.uint8)


class FixedProposals:
    """Proposes the given boxes of the frame, to a corrector that searches 64 pixels around LEFT."""

    def __init__(self, *boxes):
        self.boxes = np.reshape(boxes, (-1, 4))

    def propose(self, image):
        assert image.shape == (168, 168, 3)
        return self.boxes - (36, 16, 0, 0)


def select_candidate(*boxes, **params):
    candidate = run_steps(
        ProposalCorrector(proposals=FixedProposals(*boxes), **params).select_candidate(
            Observation(draw_discs(), LEFT)
        )
    )
    return None if candidate is None else candidate.tolist()


@pytest.mark.parametrize(
    ("size", "passes"),
    [
        ((35, 40), True),
        ((40, 35), True),
        ((34, 40), False),
        ((95, 95), True),
        ((96, 96), False),
        ((0, 0), False),
    ],
)
def test_equations_37_and_38_filter_by_shape_and_area(size, passes):
    # The box has aspect 1, and 1,600 of 60,000 pixels: an eighth more makes 9,100, between 95² and 96².
    assert (select_candidate([90, 70, *size]) is not None) == passes


def test_the_tolerances_can_be_set():
    assert select_candidate([90, 70, 20, 40], aspect_tolerance=0.5) == [90, 70, 20, 40]
    assert select_candidate([90, 70, 50, 50], area_tolerance=0.01) is None


def test_the_candidate_is_the_similar_proposal_with_the_highest_iou():
    assert select_candidate([130, 80, 40, 40], [100, 80, 40, 30], [115, 80, 40, 40]) == [115, 80, 40, 40]


def create_initialised_corrector(*proposals):
    corrector = ProposalCorrector(proposals=FixedProposals(*proposals))
    run_steps(corrector.init(Observation(draw_discs((LEFT, RED)), LEFT)))
    return corrector


def test_equation_39_prefers_the_targets_colours():
    correction = run_steps(
        create_initialised_corrector(RIGHT).correct(
            Observation(draw_discs((LEFT, GREEN), (RIGHT, RED)), LEFT)
        )
    )
    assert correction.box.tolist() == RIGHT.tolist()
    assert (
        run_steps(
            create_initialised_corrector(RIGHT).correct(
                Observation(draw_discs((LEFT, RED), (RIGHT, GREEN)), LEFT)
            )
        )
        is None
    )


def test_equation_39_compares_with_the_previous_box_too():
    observation = Observation(draw_discs((LEFT, (220, 40, 40)), (RIGHT, GREEN)), LEFT)
    for colour, is_corrected in ((GREEN, True), ((220, 40, 40), False)):
        corrector = create_initialised_corrector(RIGHT)
        corrector.accept(Observation(draw_discs((LEFT, colour)), LEFT), Verdict(False), False)
        assert (run_steps(corrector.correct(observation)) is not None) == is_corrected


def test_without_proposals_there_is_no_correction():
    assert (
        run_steps(create_initialised_corrector().correct(Observation(draw_discs((RIGHT, RED)), LEFT))) is None
    )


@pytest.mark.parametrize("max_pixels", [100_000, 3000])
@pytest.mark.parametrize("shift", [(13, 0), (-9, 13)])
def test_grabcut_centres_the_box_on_the_object(shift, max_pixels):
    observation = Observation(draw_discs((LEFT, RED)), LEFT + np.r_[shift, 0, 0])
    np.testing.assert_allclose(GrabCutCorrector(max_pixels=max_pixels).correct(observation).box, LEFT, atol=2)


@pytest.mark.parametrize("params", [{"min_shift": 0.4}, {"min_size": 0.9}, {"max_size": 0.6}])
def test_grabcut_ignores_a_small_move_and_a_segment_of_another_size(params):
    observation = Observation(draw_discs((LEFT, RED)), LEFT + np.array([13, 0, 0, 0]))
    assert GrabCutCorrector(**params).correct(observation) is None


def test_grabcut_does_not_correct_a_box_with_the_backgrounds_colours():
    assert GrabCutCorrector().correct(Observation(draw_discs(), LEFT)) is None


def test_grabcut_does_not_advance_opencvs_random_generator():
    def draw_random_after(action):
        cv2.setRNGSeed(1)
        action()
        return cv2.randu(np.zeros(4), 0, 1).tolist()

    observation = Observation(draw_discs((LEFT, RED)), LEFT + np.array([9, 0, 0, 0]))
    assert draw_random_after(lambda: GrabCutCorrector().correct(observation)) == draw_random_after(
        lambda: None
    )
