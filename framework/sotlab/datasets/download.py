"""Downloading a benchmark's archives from the first mirror that has them."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from sotlab.utils.archives import BadArchiveError, ExtractionQuota, extract_archive, is_unsafe_path
from sotlab.utils.diagnostics import Diagnostic
from sotlab.utils.download import DownloadError, download_file
from sotlab.utils.errors import InputError
from sotlab.utils.files import hash_values, write_text
from sotlab.utils.parsing import check_text_size, decode_text

MAX_CONNECTION_FAILURES = 3  # consecutive ones per mirror, since each may cost a timeout
MAX_FILE_COUNT = 10**7


class RemoteArchive(NamedTuple):
    """An archive at `location`, a URL or a path on a mirror, which unpacks into `directory` of the root."""

    location: str
    directory: str = ""


class MirrorsExhaustedError(InputError):
    """No mirror has a valid copy of a file."""


class DatasetDownloader:
    """Downloads from `mirrors` into `root`, skipping unpacked archives and resuming partial transfers."""

    def __init__(self, root: Path, mirrors: Sequence[str]) -> None:
        self.root, self.mirrors = root, [f"{mirror.rstrip('/')}/" for mirror in mirrors]
        self._state_directory = root / ".download"
        self._failure_counts: Counter[str] = Counter()

    def fetch_text(self, location: str) -> str:
        """Return the content of the text file at `location`."""

        def read_copy(path: Path) -> str:
            try:
                check_text_size(Path(location), path.stat().st_size)
                return decode_text(Path(location), path.read_bytes())
            finally:  # an invalid copy must not be resumed
                path.unlink()

        return self._fetch_file(location, read_copy)

    def fetch_archives(self, archives: list[RemoteArchive]) -> list[Diagnostic]:
        """Download and unpack `archives`, and return an error for each one that no mirror has."""
        diagnostics = []
        for archive in archives:
            try:
                if not self.is_unpacked(archive):
                    self._fetch_archive(archive)
            except MirrorsExhaustedError as error:
                diagnostics.append(Diagnostic.error("download_failed", str(error)))
        return diagnostics

    def is_unpacked(self, archive: RemoteArchive) -> bool:
        """Return whether `archive` was unpacked, and all its files still exist."""
        if not (path := self._get_file_list_path(archive)).exists():
            return False
        return all((self.root / os.fsdecode(name)).is_file() for name in path.read_bytes().splitlines())

    def _get_file_list_path(self, archive: RemoteArchive) -> Path:
        return self._state_directory / f"{hash_values(*archive)[:16]}.done"

    def _fetch_file[T](self, location: str, process: Callable[[Path], T]) -> T:
        """Return the result of `process` on the first valid copy of `location`, which is then deleted."""
        self._state_directory.mkdir(parents=True, exist_ok=True)
        reasons = []
        for mirror in [""] if re.match("https?://", location) else self.mirrors:
            if mirror and self._failure_counts[mirror] >= MAX_CONNECTION_FAILURES:
                reasons.append(f"{mirror}: no connection")
                continue
            path = self._state_directory / f"{hash_values(mirror + location)[:16]}.part"
            failure_count = self._failure_counts.pop(mirror, 0)
            try:
                download_file(mirror + location, path)
                result = process(path)
                path.unlink(missing_ok=True)
                return result
            except DownloadError as error:
                self._failure_counts[mirror] = 0 if error.is_host_reachable else failure_count + 1
                reasons.append(f"{mirror or 'its host'}: {error}")
            except BadArchiveError as error:
                path.unlink()
                reasons.append(str(error))
        message = f"{location} could not be fetched ({'; '.join(reasons)}); retry later, or set mirrors="
        raise MirrorsExhaustedError(message)

    def _fetch_archive(self, archive: RemoteArchive) -> None:
        location, directory = archive
        if is_unsafe_path(directory):
            raise InputError(f"{location}: rejected, since {directory} lies outside {self.root}")

        def unpack_copy(path: Path) -> list[Path]:
            free_bytes = shutil.disk_usage(self.root).free
            message = f"{location} exceeds the {free_bytes >> 20} MB free in {self.root}"
            quota = ExtractionQuota(free_bytes, MAX_FILE_COUNT, message)
            return extract_archive(path, self.root / directory, quota, display_name="a copy")

        names = (f"{file.relative_to(self.root)}\n" for file in self._fetch_file(location, unpack_copy))
        write_text(self._get_file_list_path(archive), "".join(names))
