"""A run that runs out of memory in a batch is tracked again alone."""

import pytest

from tests.support import FAST_OVERRIDES

TRACKER_SOURCE = """
    import os
    from sotlab.structures.steps import PortableNetwork

    class Step(PortableNetwork):
        def run_on_cpu(self, inputs):
            return inputs[0] + (2, 0, 0, 0)

    NETWORK = Step()

    @sotlab.register("tracker", "mine")
    class Mine(sotlab.SteppedTracker):
        '''Exact, but its memory suffices for only `capacity` concurrent runs.'''

        uses_network = True

        def __init__(self, capacity=1):
            self.capacity = capacity

        def init_steps(self, image, box):
            self.box = box
            yield from ()

        def update_steps(self, image):
            os.environ["ACTIVE_RUNS"] = os.environ.get("ACTIVE_RUNS", "") + "x"
            try:
                if len(os.environ["ACTIVE_RUNS"]) > self.capacity:
                    raise MemoryError("batch too large")
                self.box = yield sotlab.Request(NETWORK, (self.box,))
            finally:
                os.environ["ACTIVE_RUNS"] = os.environ["ACTIVE_RUNS"][1:]
            return sotlab.Estimate(self.box)
"""


@pytest.fixture
def command(workspace):
    workspace.write_plugin("mine", TRACKER_SOURCE)
    return *workspace.write_videos(3), "tracker=mine", "measures=aor", *FAST_OVERRIDES


def test_runs_that_fit_alone_are_not_lost(workspace, command):
    result = workspace.run(*command)
    assert result.read_aor() == {"mine": 1} and result.tracked_count == 3


def test_run_that_does_not_fit_alone_fails(workspace, command):
    result = workspace.run_unchecked(*command, "tracker.mine.capacity=0")
    assert "tracker_failed" in result.codes and "MemoryError: batch too large" in result.stderr
