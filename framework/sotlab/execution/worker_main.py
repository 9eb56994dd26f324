"""The entry point of a worker. It serves one tracker, so that no two trackers share their modules."""

import os
from contextlib import suppress

from sotlab.utils.errors import InputError, SharedStateError
from sotlab.utils.processes import pause_garbage_collection
from sotlab.worker import ipc
from sotlab.worker.bootstrap import flush_open_files, initialize_process


def main(handle: str) -> None:
    """Serve the scheduler over the connection `handle`, until it asks this process to exit.

    If the worker cannot continue, its last message is a `SharedStateError`, or else an `InputError`.
    """
    connection, pid = ipc.open_connection(handle), os.getpid()
    with suppress(EOFError, ConnectionError):  # the scheduler has exited
        try:
            with pause_garbage_collection():
                initialize_process(is_tracker_process=False)
                # Imported once tracing has started, so that its libraries enter the manifest.
                from sotlab.execution.task_runner import TaskRunner
            TaskRunner(connection).serve_requests()
        except SharedStateError as error:
            ipc.send_message(connection, error)
        except (Exception, SystemExit) as error:
            if os.getpid() != pid:  # a child that the tracker forked is exiting
                raise
            crash = f"it did not start: {ipc.to_remote_error(error)}"
            ipc.send_message(connection, InputError(str(error) if isinstance(error, InputError) else crash))
    flush_open_files()
