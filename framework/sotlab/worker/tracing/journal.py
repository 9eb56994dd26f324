"""Trace records, and the JSON Lines file to which a worker and all its descendants append them."""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path
from types import FrameType
from typing import NamedTuple, Union, get_args

from sotlab.utils.errors import InputError
from sotlab.worker.introspection import PYTHON, get_file_origin, is_inside

SCRATCH_VARIABLE = "SOTLAB_SCRATCH"
JOURNAL_FILE, ERROR_MARKER_PREFIX = "trace.jsonl", "failed-"
TRACING_DIRECTORY = os.path.dirname(__file__)
# Inputs that tracing cannot identify, which cause a run to be replayed in full before reuse:
# the tracker loads native code or starts programs; its process read data after the first frames.
NATIVE_CODE, LATE_READ = "native code", "late read"

untraced_kinds: set[str] = set()  # of the current run; `NATIVE_CODE` persists, since a library stays loaded
_scratch_directory = os.environ.get(SCRATCH_VARIABLE)
_written_lines: set[str] = set()
_thread_state = threading.local()


class AccessKind(str, Enum):
    IMPORTED = "imported"
    READ = "read"
    NAMED = "named"  # its path was passed to code that cannot be traced, or its existence was tested
    MISSING = "missing"
    PROBED = "probed"  # missing when a library tested for it, as before a download
    WRITTEN = "written"


class FileAccess(NamedTuple):
    """`signature` is `get_file_signature(path)` at the time of an access to an existing input."""

    kind: AccessKind
    path: str
    signature: list[int] | None = None


class DirectoryListing(NamedTuple):
    path: str
    names: list[str]


class FileTimestamp(NamedTuple):
    path: str
    mtime_ns: int


class VariableRead(NamedTuple):
    name: str


class EnvironmentRead(NamedTuple):
    """User code iterated over all of `os.environ`."""


class ModuleState(NamedTuple):
    """The values of a module after its import.

    `imported_digest` is None if the calling script has replaced any, which `overridden_names` then lists.
    `script_digest` and the `fingerprints` of the fresh values are set only if the script has imported `file`.
    """

    name: str
    file: str
    imported_digest: str | None
    script_digest: str | None
    overridden_names: list[str]
    fingerprints: dict[str, str] | None = None


TraceRecord = Union[FileAccess, DirectoryListing, FileTimestamp, VariableRead, EnvironmentRead, ModuleState]
RECORD_TYPES = {record_type.__name__: record_type for record_type in get_args(TraceRecord)}


class JournalReader:
    """Reads the journal in `scratch_directory` incrementally, and creates it if it is missing."""

    def __init__(self, scratch_directory: Path) -> None:
        self._path, self._offset = scratch_directory / JOURNAL_FILE, 0
        self._path.touch()

    def read_new_records(self) -> list[TraceRecord]:
        """Return the records appended since the last call. Raise `InputError` if a write has failed."""
        for marker in self._path.parent.glob(f"{ERROR_MARKER_PREFIX}*"):
            reason = os.strerror(int(marker.name[len(ERROR_MARKER_PREFIX) :]))
            raise InputError(f"{self._path} cannot be written ({reason}); free disk space, or set TMPDIR")
        with self._path.open("rb") as file:
            file.seek(self._offset)
            complete_lines, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(complete_lines) + len(newline)
        return [_decode_record(line) for line in complete_lines.splitlines()]


def get_scratch_directory() -> str | None:
    """Return the worker's temporary directory, or None outside a job."""
    return _scratch_directory


def append_record(record: TraceRecord) -> None:
    """Append `record` to the journal, unless this process has already done so."""
    line = json.dumps([type(record).__name__, *record]) + "\n"
    if _scratch_directory is None or line in _written_lines:
        return
    _written_lines.add(line)
    # Reopened for each record, since a tracker's child processes may close or reuse any descriptor.
    path = os.path.join(_scratch_directory, JOURNAL_FILE)
    with suspend_tracing():
        try:
            with open(path, "ab") as file:
                file.write(line.encode())
        except OSError as error:  # the tracker might catch an exception, and a rename needs no disk space
            with suppress(OSError):
                os.rename(path, os.path.join(_scratch_directory, f"{ERROR_MARKER_PREFIX}{error.errno}"))


def list_files_read_under(directory: Path) -> list[Path]:
    """Return the files below `directory` that this process has read so far."""
    accesses = [r for r in map(_decode_record, list(_written_lines)) if isinstance(r, FileAccess)]
    return [Path(a.path) for a in accesses if a.kind == AccessKind.READ and is_inside(a.path, str(directory))]


def is_tracing() -> bool:
    """Return whether this thread is outside `suspend_tracing`."""
    return not getattr(_thread_state, "is_suspended", False)


@contextmanager
def suspend_tracing() -> Iterator[None]:
    """Exclude sotlab's work on this thread, such as reading frames, from the trace."""
    was_suspended, _thread_state.is_suspended = not is_tracing(), True
    try:
        yield
    finally:
        _thread_state.is_suspended = was_suspended


def iterate_callers() -> Iterator[FrameType]:
    """Yield the stack frames outside this package, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(TRACING_DIRECTORY):
            yield frame
        frame = frame.f_back


def get_caller_origin() -> str:
    """Return the origin of the innermost caller outside the standard library, or `PYTHON` in `importlib`."""
    for frame in iterate_callers():
        file = frame.f_code.co_filename
        if get_file_origin(file) != PYTHON or "importlib" in file:
            return get_file_origin(file)
    return PYTHON


def get_file_signature(path: str) -> list[int] | None:
    """Return the inode, size and modification time of `path`, or None if it is missing."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return [status.st_ino, status.st_size, status.st_mtime_ns]
    return None


def _decode_record(line: str | bytes) -> TraceRecord:
    """Return the record in the journal's `line`, a JSON list of its type's name and its fields."""
    type_name, *values = json.loads(line)
    record = RECORD_TYPES[type_name](*values)
    return record._replace(kind=AccessKind(record.kind)) if isinstance(record, FileAccess) else record
