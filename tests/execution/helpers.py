"""Trackers and helpers that the tests of execution and of the store share."""

import os
import time
from pathlib import Path

LATE_FRAME = 30  # past the start of a run that a replay covers
FAULTY_TRACKER_SOURCE = """
    import os, time
    import numpy as np

    @sotlab.register("tracker", "faulty")
    class Faulty:
        '''Exact, except for `fault` on the sequence with the widest frames.'''

        def __init__(self, fault="none"):
            self.fault = fault

        def init(self, image, box):
            self.box = box

        def update(self, image):
            self.box[0] += 2
            if image.shape[1] > 90:
                return getattr(self, self.fault)(image)
            return self.box

        def none(self, image): return self.box
        def raises(self, image): raise KeyError("oh no")
        def exits(self, image): raise SystemExit(0)
        def crashes(self, image): os.kill(os.getpid(), 9)
        def wrong_type(self, image): return "left a bit"
        def not_a_number(self, image): return [np.nan, 1, 2, 3]
        def negative(self, image): return [self.box[0] + 16, 36, -16, -16]

        def hangs(self, image):
            open(f"stall-{os.getpid()}-inf-0", "w").close()
            time.sleep(1000)
"""
WIDTH_TRACKER_SOURCE = """
    import os, numpy

    def network(widths):
        print(len(widths), file=open("batches.log", "a"), flush=True)
        {statement}
        return widths

    @sotlab.register("tracker", "mine")
    class Mine(sotlab.SteppedTracker):
        uses_network = True

        def init_steps(self, image, box):
            self.box = box
            yield from ()

        def update_steps(self, image):
            yield sotlab.Request(network, (numpy.array(image.shape[1]),))
            self.box[0] += 2
            return self.box
"""


class StaticTracker:
    def __init__(self, shift=0):
        self.shift = shift

    def init(self, image, box):
        self.box = box

    def update(self, image):
        return self.box + self.shift


def wait_until(condition):
    """Poll `condition` for up to two minutes, and return its first true value."""
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return value


def has_exited(pid):
    """Return whether the process `pid` is gone or a zombie."""
    try:
        os.kill(pid, 0)
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (ProcessLookupError, FileNotFoundError):
        return True


def get_message(result, code):
    """Return the message of the only diagnostic with `code` that the command of `result` logged."""
    assert result.codes.count(code) == 1, result.diagnostics
    return result.diagnostics[result.codes.index(code)].message


def write_late_step_plugin(workspace, expression, preamble):
    """Write the tracker `mine`, which sets its step to `expression` on frame `LATE_FRAME`."""
    body = f"""
        frame = 0

        def update(self, image):
            self.frame += 1
            if self.frame == {LATE_FRAME}:
                self.step = {expression}
            return super().update(image)
    """
    workspace.write_stepping_plugin("mine", body, preamble)
