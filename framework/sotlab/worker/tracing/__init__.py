"""Tracing of the code, files, directories and environment variables that a tracker's processes use."""

from __future__ import annotations

import os
import re
from typing import Any

from sotlab.worker.introspection import USER, get_file_origin
from sotlab.worker.tracing import files, journal, native

STARTUP_DIRECTORY = os.path.join(os.path.dirname(os.path.dirname(__file__)), "startup")
# sotlab overwrites these for each worker.
WORKER_VARIABLES = re.compile(r"CUDA_VISIBLE_DEVICES|SOTLAB_(SCRATCH|PLUGINS)|\w+_(NUM|MAXIMUM)_THREADS")
# These describe the login session or the batch job, and are dependencies only if user code reads them.
SESSION_VARIABLES = re.compile(
    r"(SLURMD?|SUBMITIT|PBS|LSB|LSF|SGE|OMPI|PMIX?|SSH|XDG|LC|DBUS|CONDA|MAMBA|PYTEST|JPY|VSCODE|WANDB|HYDRA"
    r"|KMP|GNOME|GPG|JOB|VIRTUAL_ENV|LS)_\w*|(PYTHON|TERM|TMUX|LANG|JUPYTER)\w*|\w*_PROXY|\w*COLOR\w*"
    r"|_|PATH|LD_LIBRARY_PATH|HOME|USER|USERNAME|LOGNAME|HOSTNAME|(OLD)?PWD|SHELL|SHLVL|STY|WINDOW(ID)?|DISPLAY"
    r"|COLUMNS|LINES|TE?MP(DIR)?|(LOCAL_|NODE_)?RANK|CI|VIRTUAL_ENV|MPLBACKEND|INVOCATION_ID|JOURNAL_STREAM",
    re.IGNORECASE,
)
MAPPING_SOURCE_FILES = re.compile(r"\bos(\.py|>)$|_collections_abc")


def start_tracing() -> None:
    """Trace this process, and the Python processes that it starts. Outside a job, only hook imports."""
    if not files.install_import_hooks() or not os.path.isdir(journal.get_scratch_directory() or ""):
        return
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, dict.fromkeys([STARTUP_DIRECTORY, *inherited])))
    files.install_file_hooks()
    native.install_native_hooks()
    _install_variable_hooks()


def remove_tracing_hook(environment: dict[str, str]) -> dict[str, str]:
    """Return `environment` without the `sitecustomize` hook, for a process that calls `start_tracing`."""
    directories = environment.get("PYTHONPATH", "").split(os.pathsep)
    search_path = os.pathsep.join(directory for directory in directories if directory != STARTUP_DIRECTORY)
    others = {name: value for name, value in environment.items() if name != "PYTHONPATH"}
    return {**others, "PYTHONPATH": search_path} if search_path else others


def filter_environment(environment: dict[str, str]) -> dict[str, str]:
    """Return the variables of `environment` on which a tracker depends if it iterates over all of them."""
    ignored = {k for k in environment if WORKER_VARIABLES.fullmatch(k) or SESSION_VARIABLES.fullmatch(k)}
    return {name: value for name, value in environment.items() if name not in ignored}


def _install_variable_hooks() -> None:
    """Patch item access and iteration on `os.environ`."""
    environ_type: Any = type(os.environ)
    get_item, iterate = environ_type.__getitem__, environ_type.__iter__
    iteration_site = None  # reads from this call site belong to a copy of the whole environment

    def get_item_traced(environment: Any, key: Any) -> Any:
        site, is_user_code = _get_call_site()
        is_traced = journal.is_tracing() and site != iteration_site and isinstance(key, (str, bytes))
        if is_traced and not WORKER_VARIABLES.fullmatch(name := os.fsdecode(key)):
            if is_user_code or not SESSION_VARIABLES.fullmatch(name):
                journal.append_record(journal.VariableRead(name))
            if is_user_code:
                with journal.suspend_tracing():
                    files.record_named_files([os.getenv(name)])
        return get_item(environment, key)

    def iterate_traced(environment: Any) -> Any:
        nonlocal iteration_site
        iteration_site, is_user_code = _get_call_site()
        if is_user_code:
            journal.append_record(journal.EnvironmentRead())
        return iterate(environment)

    environ_type.__getitem__, environ_type.__iter__ = get_item_traced, iterate_traced


def _get_call_site() -> tuple[Any, bool]:
    """Return the bytecode position that accesses `os.environ`, and whether it is in user code."""
    for frame in journal.iterate_callers():
        if not MAPPING_SOURCE_FILES.search(frame.f_code.co_filename):
            return (frame.f_code, frame.f_lasti), get_file_origin(frame.f_code.co_filename) == USER
    return None, False
