"""Errors and connections between sotlab's processes."""

import pickle
import sys
from subprocess import DEVNULL

import pytest

from sotlab.worker import ipc


def test_remote_error_keeps_its_reason_and_traceback_when_pickled():
    with pytest.raises(KeyError) as raised:
        {}["missing"]
    error = pickle.loads(pickle.dumps(ipc.to_remote_error(raised.value), ipc.PICKLE_PROTOCOL))
    assert str(error) == error.reason and error.reason.startswith(f"KeyError: 'missing' ({__file__}, line")
    assert error.details.startswith("Traceback") and error.details.endswith("KeyError: 'missing'\n")


def test_call_to_an_exited_process_reports_its_exit_code():
    process, (connection,) = ipc.start_process(sys.executable, "sotlab.no_such_module", stderr=DEVNULL)
    with pytest.raises(ipc.RemoteError, match=r"code 1$"), connection:
        ipc.call_remote(connection, process, "load")
