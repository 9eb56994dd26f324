from concurrent.futures import ThreadPoolExecutor

import pytest
from numba.core.compiler_lock import global_compiler_lock

from sotlab.utils import clock


def test_timer_excludes_numba_compilation(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(clock, "perf_counter", lambda: now[0])
    clock.pause_timer_during_jit()
    start_time = clock.read_timer()
    now[0] += 2
    with global_compiler_lock:
        now[0] += 30
    assert clock.read_timer() - start_time == pytest.approx(2)


def test_nested_pauses_are_deducted_once(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(clock, "perf_counter", lambda: now[0])
    start_time = clock.read_timer()
    with clock.pause_timer():
        now[0] += 5
        with clock.pause_timer():
            now[0] += 7
    now[0] += 1
    assert clock.read_timer() - start_time == pytest.approx(1)


@pytest.fixture
def advance(monkeypatch, tmp_path):
    """A function that advances the clock of a new heartbeat in the file `tmp_path / "heartbeat"`."""
    now = [1000.0]
    monkeypatch.setattr(clock, "time", lambda: now[0])
    monkeypatch.setattr(clock._clock, "heartbeat", clock.Heartbeat(tmp_path / "heartbeat"))
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def read_seconds(directory):
    """Read the accounts through a second mapping, as the job process does."""
    seconds = clock.Heartbeat(directory / "heartbeat").read_accounts()[2]
    return [seconds[category] for category in (clock.DECODING, clock.TRACKER, clock.NETWORK, clock.WAITING)]


def test_each_second_is_accounted_to_the_innermost_category(advance, tmp_path):
    with clock.report_activity(clock.TRACKING):
        advance(1)
        with clock.account_time(clock.DECODING), clock.report_activity(clock.READING):
            advance(2)
        with clock.account_time(clock.NETWORK):
            advance(4)
            with clock.pause_timer():
                advance(8)
        advance(16)
        assert read_seconds(tmp_path) == [2, 17, 4, 8]
        clock.transfer_time(clock.NETWORK, clock.WAITING, 3)
    advance(32)
    assert read_seconds(tmp_path) == [2, 17, 1, 43]


def test_decoding_in_another_thread_is_not_accounted(advance, tmp_path):
    def decode_frame():
        with clock.account_time(clock.DECODING):
            advance(5)

    with clock.report_activity(clock.TRACKING), ThreadPoolExecutor() as executor:
        executor.submit(decode_frame).result()
    assert read_seconds(tmp_path) == [0, 5, 0, 0]
