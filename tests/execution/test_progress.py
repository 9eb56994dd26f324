import io
import logging

import pytest

from sotlab.execution import progress
from sotlab.execution.progress import Progress


@pytest.fixture
def now(monkeypatch):
    times = [0.0]
    monkeypatch.setattr(progress, "monotonic", lambda: times[0])
    return times


def test_time_left_follows_the_longest_task(now):
    with Progress("Tracking", {"long": 10_000} | dict.fromkeys(range(100), 90)) as bar:
        now[0] = 50  # start-up, which the rate excludes
        bar.update_task("long", 0)
        for second in range(1, 11):
            now[0] += 1
            bar.update_task(second)
            bar.update_task("long", 10 * second)
        assert bar.format_status() == "1,000 of 19,000 frames, 100 frames/s, 16:30 left"


def test_a_log_file_gets_a_line_now_and_then(now, caplog, capsys):
    with caplog.at_level(logging.INFO, "sotlab"), Progress("Tracking", {"only": 360_000}) as bar:
        for second in range(3600):
            now[0] = second
            bar.update_task("only", 100 * second)
    assert caplog.messages[0] == "Tracking: 6,000 of 360,000 frames, 100 frames/s, 59:00 left."
    assert 20 < len(caplog.messages) < 30 and not capsys.readouterr().err


def test_a_terminal_gets_a_bar(now, monkeypatch, caplog):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    with caplog.at_level(logging.INFO, "sotlab"), Progress("Replaying", {"only": 400}) as bar:
        for frame_count in (0, 100, 200):
            now[0] = frame_count
            bar.update_task("only", frame_count)
        line = terminal.getvalue().rpartition("\r")[2]
    assert line.startswith("Replaying  50%|") and not caplog.messages
    assert line.endswith("| 200 of 400 frames, 1.00 frames/s, 03:20 left")
