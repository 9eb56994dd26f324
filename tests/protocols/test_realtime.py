from types import SimpleNamespace

import numpy as np
import pytest

import sotlab
from sotlab.protocols.realtime import Realtime
from sotlab.utils.clock import add_paused_seconds
from tests.protocols.scripted import run_protocol


class SlowTracker:
    """A tracker whose images are frame indices, which it reports as x after a simulated `seconds[image]`."""

    def __init__(self, seconds):
        self.seconds = seconds

    def init(self, image, box):
        add_paused_seconds(-self.seconds[image])

    def update(self, image):
        add_paused_seconds(-self.seconds[image])
        return [image, 10, 20, 20]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("grace", [0, 3])
def test_missed_frames_match_the_toolkit(seed, grace):
    runtimes = pytest.importorskip("vot.tracker")
    seconds = np.random.default_rng(seed).choice([20, 150, 250, 550], 60)
    inner = type("Runtime", (runtimes.OnlineTrackerRuntime,), {"__init__": lambda _: None, "tracker": None})
    inner.__abstractmethods__ = frozenset()
    inner.initialize = inner.update = lambda _, frame, __: (frame, seconds[frame])
    reference = runtimes.RealtimeTrackerRuntime(inner(), grace, 100)
    expected = [reference.initialize(0)[0], *(reference.update(frame)[0] for frame in range(1, 60))]

    run = run_protocol(
        Realtime(base="ope", fps=0.01, grace=grace), SlowTracker(seconds), [[0, 10, 20, 20]] * 60
    )
    assert run.boxes[:, 0].tolist() == expected
    missed = [frame for frame in range(60) if expected[frame] != frame]
    assert run.events == {"missed": missed} and np.flatnonzero(np.isnan(run.times)).tolist() == missed


@pytest.mark.parametrize(("year", "kind"), [(2018, "reset"), (2021, "anchor")])
def test_realtime_defaults_to_the_dataset_protocol(year, kind):
    dataset = sotlab.create("dataset", "vot", year=year)
    metadata = Realtime().bind_dataset(dataset).get_metadata(dataset)
    assert (metadata.kind, metadata.experiments) == (kind, ("realtime",))
    assert [Realtime().get_frame_rate(SimpleNamespace(fps=fps)) for fps in (30, None)] == [30, 20]
