"""Atomic writes, path lookup, a cache of values derived from files, and the output manifest.

The manifest lets a job remove an earlier job's outputs without touching files that the user added or edited.
"""

from __future__ import annotations

import hashlib
import json
import os
import time
import uuid
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from sotlab.utils.errors import InputError

MANIFEST_FILE, SWEEP_JOB_FILE = ".outputs", "job.json"
CHECKSUM_BYTES, HASH_BLOCK_BYTES = 4, 2**18
SECOND = 10**9
# Timestamps have a limited resolution, so a newer file could be modified again without changing them.
MIN_AGE_NANOSECONDS = SECOND // 10
COARSE_MIN_AGE_NANOSECONDS = 2 * SECOND  # for timestamps in whole seconds

current_cache_directory: ContextVar[Path | None] = ContextVar("cache_directory", default=None)

# Called with every path that `write_atomically` has written. Forked processes inherit them.
write_listeners: list[Callable[[Path], None]] = []


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` once the block has written it."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            temporary.replace(path)
            for listener in write_listeners:
                listener(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        remedy = "free disk space or choose another directory, then rerun the command to resume"
        raise InputError(f"{path} cannot be written ({error.strerror or error}); {remedy}") from None


def write_text(path: Path, text: str, *, durable: bool = False) -> None:
    """Write `text` to `path` atomically as UTF-8, with an fsync if `durable`."""
    write_chunks(path, [text], durable=durable)


def write_chunks(path: Path, chunks: Iterable[str], *, durable: bool = False) -> None:
    """Stream the text `chunks` to `path` atomically as UTF-8, with an fsync if `durable`."""
    with write_atomically(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        file.writelines(chunks)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def remove_stale_files(directory: Path, pattern: str, excluded: Collection[Path]) -> None:
    """Delete the files in `directory` that match `pattern` and are not in `excluded`."""
    for path in directory.glob(pattern):
        if path not in excluded and path.is_file():
            path.unlink()


def get_file_stamp(path: Path) -> tuple[int, int]:
    """Return the size and the modification time of `path`."""
    status = os.stat(path)  # noqa: PTH116  (in a worker, `Path.stat` would add the time to the run's key)
    return status.st_size, status.st_mtime_ns


def match_case(path: Path, depth: int = 1) -> Path:
    """Return `path`, or if it is missing, an existing one whose last `depth` components differ only in case.

    Datasets from Windows and macOS have such names. Several matches raise `InputError`.
    """
    if not depth or path.exists():
        return path
    parent, expected, matches = match_case(path.parent, depth - 1), path.name.casefold(), []
    with suppress(OSError):
        matches = sorted(name for name in os.listdir(parent) if name.casefold() == expected)  # noqa: PTH208
    if len(matches) > 1 and path.name not in matches:
        raise InputError(f"{parent} has both {matches[0]} and {matches[1]}; keep one")
    return parent / (path.name if path.name in matches else matches[0]) if matches else path


@contextmanager
def use_cache_directory(directory: Path) -> Iterator[None]:
    """Set `current_cache_directory` to `directory` for datasets, which have no reference to the store."""
    token = current_cache_directory.set(directory.absolute())
    try:
        yield
    finally:
        current_cache_directory.reset(token)


def _stat_files(paths: Iterable[Path]) -> list[tuple[Any, ...]] | None:
    """Return metadata that changes with any of `paths`, or None if one was modified too recently."""
    metadata, now = [], time.time_ns()
    for path in paths:
        status = path.stat()
        changed = status.st_ctime_ns if os.name == "posix" else max(status.st_ctime_ns, status.st_mtime_ns)
        if now - changed < (MIN_AGE_NANOSECONDS if changed % SECOND else COARSE_MIN_AGE_NANOSECONDS):
            return None
        metadata.append((str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return metadata


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of the file `path`."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(HASH_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def hash_values(*values: Any) -> str:
    """Return the SHA-256 hex digest of the `repr` of `values`."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()


def get_cache_path(directory: Path | None, key: Any, paths: list[Path]) -> Path | None:
    """Return the entry in `directory` for `key` and the files `paths`, or None if they cannot have one."""
    if directory is None or (metadata := _stat_files(paths)) is None:
        return None
    return directory / hash_values(key, metadata)


def get_or_compute(directory: Path | None, key: Any, paths: list[Path], compute: Callable[[], str]) -> str:
    """Return `compute()`, cached in `directory`. It must depend only on `key` and the files `paths`."""
    if (entry := get_cache_path(directory, key, paths)) is None:
        return compute()
    if (cached := read_cache_entry(entry)) is not None:
        return cached.decode()
    value = compute()
    write_cache_entry(entry, value.encode())
    return value


def read_cache_entry(path: Path) -> bytes | None:
    """Return the content that `write_cache_entry` wrote to `path`, or None if it is missing or corrupt."""
    with suppress(OSError):
        stored = path.read_bytes()
        content = stored[:-CHECKSUM_BYTES]
        if stored[-CHECKSUM_BYTES:] == _compute_checksum(path, content):
            return content
    return None


def write_cache_entry(path: Path, content: bytes) -> None:
    """Write `content` and its checksum to `path` atomically, ignoring a read-only cache."""
    with suppress(InputError), write_atomically(path) as temporary:
        temporary.write_bytes(content + _compute_checksum(path, content))


def _compute_checksum(path: Path, content: bytes) -> bytes:
    """Return the CRC of `content` and the name of `path`, so that another entry's content fails too."""
    return zlib.crc32(content, zlib.crc32(os.fsencode(path.name))).to_bytes(CHECKSUM_BYTES, "big")


@contextmanager
def record_outputs(directory: Path | None) -> Iterator[None]:
    """Add the files that the block writes inside `directory` to its manifest. It must write no stored run."""
    listeners = [] if directory is None else [partial(record_output, directory)]
    write_listeners.extend(listeners)
    try:
        yield
    finally:
        for listener in listeners:
            write_listeners.remove(listener)


def record_output(directory: Path, path: Path) -> None:
    """Add the file `path` to the manifest of `directory`, if it is inside it and is not a cache entry."""
    if directory in path.parents and ".cache" not in (name := path.relative_to(directory)).parts:
        with (directory / MANIFEST_FILE).open("a", encoding="ascii") as manifest:
            manifest.write(json.dumps([name.as_posix(), get_file_stamp(path)]) + "\n")


def list_outputs(directory: Path) -> dict[Path, tuple[int, int]]:
    """Return the `get_file_stamp` of each unmodified file in the manifest of `directory`."""
    outputs, manifest = {}, directory / MANIFEST_FILE
    for line in manifest.read_bytes().splitlines() if manifest.is_file() else ():
        with suppress(OSError, TypeError, ValueError):
            name, stamp = json.loads(line)
            path = directory / name
            if get_file_stamp(path) == tuple(stamp) and directory.resolve() in path.resolve().parents:
                outputs[path] = get_file_stamp(path)
    return outputs


def list_sweep_outputs(directory: Path) -> dict[Path, tuple[int, int]]:
    """Return the outputs in `directory` and in the numbered job directories of a sweep below it."""
    jobs = [path.parent for path in directory.glob(f"*/{SWEEP_JOB_FILE}") if path.parent.name.isdigit()]
    return {path: stamp for root in [directory, *jobs] for path, stamp in list_outputs(root).items()}


def remove_outputs(directory: Path, outputs: dict[Path, Any], excluded: Iterable[Path] = ()) -> None:
    """Delete the `outputs` not rewritten since they were listed, and emptied subdirectories of `directory`.

    Files in or below the paths `excluded`, such as the job's inputs, are not deleted.
    """
    protected, parents = {path.resolve() for path in excluded}, set()
    for path, stamp in outputs.items():
        with suppress(FileNotFoundError):
            resolved = path.resolve()
            if get_file_stamp(path) == stamp and protected.isdisjoint([resolved, *resolved.parents]):
                path.unlink()
                parents |= {directory / parent for parent in path.relative_to(directory).parents}
    for parent in sorted(parents - {directory}, reverse=True):
        if not list_outputs(parent):
            (parent / MANIFEST_FILE).unlink(missing_ok=True)
        with suppress(OSError):
            parent.rmdir()
