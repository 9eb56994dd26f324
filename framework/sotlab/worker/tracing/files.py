"""Tracing of the modules that a process imports, its file accesses and the programs that it starts."""

from __future__ import annotations

import ast
import os
import re
import shlex
import shutil
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, wraps
from importlib.machinery import ExtensionFileLoader, SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from typing import Any

from sotlab.utils.clock import pause_timer
from sotlab.worker.introspection import LIBRARY, PYTHON, USER, collect_names, get_file_origin, is_inside
from sotlab.worker.tracing import journal
from sotlab.worker.tracing.journal import AccessKind, DirectoryListing, FileAccess, FileTimestamp

IGNORED_PATHS = re.compile(
    r"^/(proc|sys)/|^/dev/(?!shm/)|__pycache__|\.(dist|egg)-info\b|\.nb[ic]$|[/\\]\.?matplotlib[/\\]"
    r"|python\d+\.zip$"
)
# Libraries read these, and they differ between the nodes of a cluster.
SYSTEM_PATHS = re.compile(
    r"/(etc|lib(32|64)?|s?bin|System|run(?!/media)|usr/(lib\w*|s?bin|include|local/(lib|cuda[^/]*))"
    r"|usr/share/(zoneinfo|locale|fonts|mime|ca-certificates))/"
)
MTIME_RESOLUTION_NANOSECONDS, MAX_PATH_LENGTH, MAX_PROGRAM_BYTES = 10**7, 4096, 2**22
SCRIPT_SUFFIXES = (".sh", ".bash", ".m")
SCRIPT_COMMENT = re.compile(rb"(?m)(^\s*[#%]|\s#\s).*")
SCRIPT_WORD = re.compile(rb"[\w./+@\x80-\xff-]+")
BINARY_PATH = re.compile(rb"\0([\w./-]*\w\.(?!c\0|cpp\0|cc\0|h\0)\w{1,12})(?=\0)")  # not its source files

_isfile, _exists = os.path.isfile, os.path.exists  # unpatched
_program_start_times: list[int] = []  # of the last program that the current run has started, if any
_callbacks: dict[str, list[Callable[[], None]]] = defaultdict(list)
_thread_state = threading.local()
# Called after each import, with the names of the module and of the imports in progress.
import_listeners: list[Callable[[str, list[str]], None]] = []


def call_when_imported(name: str, callback: Callable[[], None]) -> None:
    """Call `callback` once the module `name` is imported, which may be now."""
    if name in sys.modules:
        callback()
    else:
        _callbacks[name].append(callback)


def install_import_hooks() -> bool:
    """Patch the file loaders of `importlib`. Return False if they were already patched."""
    if "get_code" in vars(SourceFileLoader):
        return False
    for loader in (SourceFileLoader, SourcelessFileLoader, ExtensionFileLoader):
        loader.exec_module = _wrap_exec_module(loader.exec_module)  # type: ignore[method-assign]
    SourceFileLoader.get_code = _wrap_get_code(SourceFileLoader.get_code)  # type: ignore[method-assign]
    return True


def record_import(file: str) -> None:
    """Record the module `file` as a dependency, unless it belongs to the standard library."""
    if get_file_origin(file) != PYTHON:
        journal.append_record(FileAccess(AccessKind.IMPORTED, file, journal.get_file_signature(file)))


def install_file_hooks() -> None:
    """Add the audit hook, and patch the path queries that raise no audit event."""
    sys.addaudithook(_handle_audit_event)
    for owner, names, wrap in (
        (os.path, "exists isfile isdir", _wrap_existence_test),
        (Path, "exists is_file is_dir", _wrap_existence_test),
        (os.path, "getmtime getctime getsize", _wrap_stat),
        (Path, "stat lstat", _wrap_stat),
        (os, "stat lstat access", _wrap_stat),
    ):
        for name in names.split():
            setattr(owner, name, wrap(getattr(owner, name)))


def begin_run() -> None:
    """Reset the tracing state that applies to a single run."""
    _program_start_times.clear()
    journal.untraced_kinds.discard(journal.LATE_READ)


def record_read(file: Any, kind: AccessKind = AccessKind.READ) -> None:
    """Record an access of `kind` to `file`, or its absence, which can also affect the tracker."""
    if (path := _to_traced_path(file)) and _isfile(path):
        _record_access(kind, path)
    elif path and not _exists(path) and get_file_origin(path) != LIBRARY:
        journal.append_record(FileAccess(AccessKind.MISSING, path))


def record_write(file: Any, *_: Any) -> None:
    """Record `file` as an output."""
    if path := _to_traced_path(file):
        journal.append_record(FileAccess(AccessKind.WRITTEN, path))


def record_named_files(values: Iterable, directory: str = "", kind: AccessKind = AccessKind.NAMED) -> None:
    """Record each string in `values` that names a file from `directory`, since untraced code may read it."""
    for value in values:
        if isinstance(value, (list, tuple, dict)):
            record_named_files(value.values() if isinstance(value, dict) else value, directory, kind)
        elif isinstance(value, (str, os.PathLike)):
            path = _to_traced_path(os.path.join(directory, os.path.expanduser(value)))
            if path and _isfile(path):
                _record_access(kind, path)


def record_command(command: Any, directory: Any) -> None:
    """Record the program of `command`, and the files that its arguments name from `directory`."""
    parts = [command] if isinstance(command, (str, bytes, os.PathLike)) else command
    words = [os.fsdecode(part) for part in parts]
    with suppress(ValueError):  # unbalanced quotes
        words += [token for word in words for token in shlex.split(word)]
    with journal.suspend_tracing():
        program = shutil.which(words[0]) if words else None
        names = [*filter(None, [program]), *words, *(word.partition("=")[2] for word in words)]
        _record_recursively(names, os.fsdecode(directory or ""), set())


def _record_native_code(library: Any = None) -> None:
    """Record the use of native code or a program, and the files named in `library` or the calling modules."""
    journal.untraced_kinds.add(journal.NATIVE_CODE)
    with journal.suspend_tracing():
        _record_recursively([library] if isinstance(library, (str, os.PathLike)) else [], "", set())
        for source in {frame.f_code.co_filename for frame in journal.iterate_callers()}:
            record_named_files(_list_string_literals(source) if get_file_origin(source) == USER else ())


def _record_recursively(names: list[Any], directory: str, visited: set[str]) -> None:
    """Record the files `names` from `directory` and, in turn, those that programs among them name."""
    record_named_files(names, directory)
    for path in filter(None, (_to_absolute_path(os.path.join(directory, name)) for name in names)):
        is_user_file = _isfile(path) and get_file_origin(path) == USER and not SYSTEM_PATHS.match(path)
        if is_user_file and path not in visited:
            visited.add(path)
            words = [os.fsdecode(word) for word in _list_embedded_paths(path)]
            words += [os.path.join(os.path.dirname(path), word.lstrip("/")) for word in words]
            _record_recursively([word for word in words if not SYSTEM_PATHS.match(word)], directory, visited)


def _list_embedded_paths(path: str) -> set[bytes]:
    """Return the words of a script, or the path-like strings of a small ELF file, at `path`."""
    with suppress(OSError), open(path, "rb") as file:
        magic = file.read(4)
        if path.endswith(SCRIPT_SUFFIXES) or (magic.startswith(b"#!") and not path.endswith(".py")):
            return set(SCRIPT_WORD.findall(SCRIPT_COMMENT.sub(b"", magic + file.read(MAX_PROGRAM_BYTES))))
        if magic == b"\x7fELF":
            return set(BINARY_PATH.findall(file.read(MAX_PROGRAM_BYTES)))
    return set()


@lru_cache(maxsize=None)
def _list_string_literals(source: str) -> list[str]:
    with suppress(OSError, SyntaxError, ValueError), open(source, "rb") as file:
        values = [node.value for node in ast.walk(ast.parse(file.read())) if isinstance(node, ast.Constant)]
        return [os.fsdecode(value) for value in values if isinstance(value, (str, bytes))]
    return []


def _record_access(kind: AccessKind, path: str) -> None:
    signature = journal.get_file_signature(path)
    if signature and _program_start_times and _program_start_times[0] < signature[-1] <= time.time_ns():
        journal.append_record(FileAccess(AccessKind.WRITTEN, path))  # an output of that program
    journal.append_record(FileAccess(kind, path, signature))


def _record_timestamp(file: Any) -> None:
    if (path := _to_traced_path(file)) and _isfile(path):
        journal.append_record(FileTimestamp(path, os.stat(path).st_mtime_ns))


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in AUDIT_HANDLERS and journal.is_tracing():
        with journal.suspend_tracing(), suppress(OSError):
            AUDIT_HANDLERS[event](*arguments)


def _handle_open(file: Any, _mode: Any, flags: int) -> None:
    if not flags & (os.O_WRONLY | os.O_APPEND | os.O_TRUNC | os.O_EXCL):
        record_read(file)
    if flags & (os.O_WRONLY | os.O_RDWR):
        record_write(file)


def _handle_listdir(directory: Any) -> None:
    path = _to_traced_path("." if directory is None else directory)
    if path and journal.get_caller_origin() == USER:
        listing = DirectoryListing(path, sorted(os.listdir(path))) if _exists(path) else None
        journal.append_record(listing or FileAccess(AccessKind.MISSING, path))


def _handle_scandir(directory: Any) -> None:
    """Record `directory`, with timestamps if the caller uses `stat`: `DirEntry.stat` cannot be traced."""
    _handle_listdir(directory)
    path = _to_absolute_path("." if directory is None else directory)
    caller = next(journal.iterate_callers()).f_code
    if path and _exists(path) and get_file_origin(caller.co_filename) == USER:
        for name in os.listdir(path) if "stat" in collect_names(caller) else ():
            _record_timestamp(os.path.join(path, name))


def _handle_spawn(command: Any, directory: Any = None) -> None:
    if journal.get_caller_origin() == USER:
        record_command(command, directory)
        _record_native_code()
        _program_start_times[:] = [time.time_ns() - MTIME_RESOLUTION_NANOSECONDS]


def _handle_dlopen(library: Any) -> None:
    record_named_files([library])
    if journal.get_caller_origin() == USER:
        _record_native_code(library)


AUDIT_HANDLERS: dict[str, Any] = {
    "open": _handle_open,
    "os.mkdir": record_write,
    "os.remove": record_write,
    "os.rename": lambda _source, target, *_: record_write(target),
    "os.listdir": _handle_listdir,
    "os.scandir": _handle_scandir,
    "os.system": _handle_spawn,
    "subprocess.Popen": lambda _program, command, directory, _environment: _handle_spawn(command, directory),
    "ctypes.dlopen": _handle_dlopen,
    "sqlite3.connect": lambda database: record_named_files([database]),
}


def _wrap_existence_test(function: Any) -> Any:
    @wraps(function)
    def call_traced(path: Any, *args: Any, **kwargs: Any) -> Any:
        if not journal.is_tracing():
            return function(path, *args, **kwargs)
        with journal.suspend_tracing():
            origin = journal.get_caller_origin()
            if origin == USER:
                record_read(path, AccessKind.NAMED)
            elif origin == LIBRARY and (file := _to_traced_path(path)) and get_file_origin(file) == USER:
                # An older torch.jit.load tests for a file that its C++ reads, and a hub before a download.
                if _exists(file):
                    record_named_files([file])
                else:
                    journal.append_record(FileAccess(AccessKind.PROBED, file))
            return function(path, *args, **kwargs)

    return call_traced


def _wrap_stat(function: Any) -> Any:
    """Trace `function` for trackers that use a file's size or timestamp, as to find the newest checkpoint."""

    @wraps(function)
    def call_traced(path: Any, *args: Any, **kwargs: Any) -> Any:
        if journal.is_tracing() and get_file_origin(sys._getframe(1).f_code.co_filename) == USER:
            with journal.suspend_tracing():
                record_read(path, AccessKind.NAMED)
                if function.__name__ not in ("getsize", "access"):
                    _record_timestamp(path)
        return function(path, *args, **kwargs)

    for feature in ("dir_fd", "fd", "follow_symlinks", "effective_ids"):  # `shutil` checks these sets
        if function in (supported := getattr(os, f"supports_{feature}")):
            supported.add(call_traced)
    return call_traced


def _to_absolute_path(file: Any) -> str | None:
    with suppress(TypeError, ValueError, OSError):
        path = os.path.abspath(os.fsdecode(file))
        return path if len(path) < MAX_PATH_LENGTH and "\0" not in path else None
    return None


def _to_traced_path(file: Any) -> str | None:
    """Return the absolute path of `file` if it can be an input or an output of the tracker."""
    path, scratch_directory = _to_absolute_path(file), journal.get_scratch_directory()
    if not path or not scratch_directory or is_inside(path, scratch_directory) or IGNORED_PATHS.search(path):
        return None
    origin = get_file_origin(path)
    if origin == USER and SYSTEM_PATHS.match(path):
        return path if journal.get_caller_origin() == USER else None
    return path if origin in (USER, LIBRARY) else None


def _wrap_get_code(get_code: Any) -> Any:
    def get_code_uncached(loader: SourceFileLoader, name: str) -> Any:
        with journal.suspend_tracing():
            if get_file_origin(os.path.abspath(loader.path)) != USER:
                return get_code(loader, name)
            # The bytecode cache misses an edit within the same second that keeps the file's size.
            return loader.source_to_code(loader.get_data(loader.path), loader.path)

    return get_code_uncached


def _wrap_exec_module(exec_module: Any) -> Any:
    def exec_module_traced(loader: Any, module: Any) -> None:
        name, path = module.__name__, os.path.abspath(loader.path)
        record_import(path)
        if isinstance(loader, ExtensionFileLoader) and get_file_origin(path) == USER:
            _record_native_code(loader.path)
        callbacks = _callbacks.pop(name, ())  # before execution, since cv2 imports itself recursively
        importers = getattr(_thread_state, "import_stack", [])
        _thread_state.import_stack = [*importers, name]
        with pause_timer():
            try:
                exec_module(loader, module)
            finally:
                _thread_state.import_stack = importers
            for callback in callbacks:
                callback()
            for listener in import_listeners:
                listener(name, importers)

    return exec_module_traced
