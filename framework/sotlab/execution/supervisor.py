"""The process between the scheduler and a worker, which ensures that no descendant outlives either.

The worker cannot ensure this itself: it may be blocked in native code, or killed.
"""

import ctypes
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress

from sotlab.worker import ipc

PR_SET_CHILD_SUBREAPER = 36


def main(control_handle: str, worker_handle: str, scratch_directory: str) -> None:
    """Start a worker on `worker_handle`, and send its exit code over `control_handle`.

    Once the scheduler closes that pipe, kill all descendants and remove `scratch_directory`.
    """
    control_pipe = ipc.open_connection(control_handle)
    ipc.ignore_job_signals(signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM))
    if sys.platform == "linux":  # orphans then become this process's children, and can be found
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    command = ipc.build_command(sys.executable, "sotlab.execution.worker_main", worker_handle)
    worker = subprocess.Popen(command, close_fds=False)
    ipc.open_connection(worker_handle).close()

    def report_exit() -> None:
        with suppress(OSError):
            ipc.send_message(control_pipe, worker.wait())

    threading.Thread(target=report_exit, daemon=True).start()
    with suppress(EOFError, OSError):
        ipc.receive_message(control_pipe)
    _kill_descendants()
    shutil.rmtree(scratch_directory, ignore_errors=True)


def _kill_descendants() -> None:
    import psutil

    for _ in range(10):  # a process may start another while it is being killed
        if not (descendants := psutil.Process().children(recursive=True)):
            return
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)
