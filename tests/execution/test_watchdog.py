import pytest

from sotlab.execution.workers import Watchdog
from sotlab.utils.clock import CONSTRUCTING, LOADING, READING, STARTING, TRACKING, Heartbeat


def poll_until_timeout(activity, timeout, interval=0.25, beat_interval=None):
    """Return the seconds until the watchdog fires, and the limit that it names."""
    heartbeat, now = Heartbeat(), [0.0]
    heartbeat.send_beat(activity)
    watchdog = Watchdog(heartbeat, lambda: now[0])
    for count in range(1, 20_000):
        now[0] += interval
        if beat_interval and count % beat_interval == 0:
            heartbeat.send_beat(activity)
        if limit := watchdog.find_exceeded_limit(timeout):
            return now[0], limit
    return None


@pytest.mark.parametrize(
    ("activity", "timeout", "limit"),
    [(TRACKING, 4, 4), (CONSTRUCTING, 4, 40), (LOADING, 4, 1200), (STARTING, 4, 1200), (LOADING, 200, 2000)],
)
def test_each_activity_has_its_limit(activity, timeout, limit):
    assert poll_until_timeout(activity, timeout) == (limit + 0.25, limit)


def test_reading_frames_has_no_limit():
    assert poll_until_timeout(READING, 4) is None


def test_heartbeat_restarts_timeout():
    assert poll_until_timeout(TRACKING, 4, beat_interval=16) is None


def test_a_suspension_of_the_job_counts_as_half_a_second():
    assert poll_until_timeout(TRACKING, 4, interval=3600) == (9 * 3600, 4)
