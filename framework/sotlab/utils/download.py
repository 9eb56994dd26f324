"""Resumable HTTP downloads of datasets and weights."""

from __future__ import annotations

import json
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path

from sotlab.utils.errors import InputError
from sotlab.utils.files import read_cache_entry, write_cache_entry

TIMEOUT_SECONDS, MAX_STALLED_ATTEMPTS = 30, 3
OVERLAP_BYTES, CHUNK_BYTES = 2**10, 2**16


class DownloadError(InputError):
    """A failed download. The message is only the `reason`, to which callers add the file and the remedy."""

    def __init__(self, reason: str, *, is_host_reachable: bool = True) -> None:
        super().__init__(reason)
        self.is_host_reachable = is_host_reachable


def download_file(url: str, path: Path) -> None:
    """Download `url` to `path`, resuming from its content and after each interruption."""
    import requests

    max_size, stalled_attempts, has_restarted = 0, 0, False
    while stalled_attempts < MAX_STALLED_ATTEMPTS:
        try:
            if _request_remainder(url, path):
                get_version_file(path).unlink(missing_ok=True)
                return
        except (requests.ConnectionError, requests.Timeout):
            raise DownloadError("no connection", is_host_reachable=False) from None
        except requests.RequestException as error:
            raise DownloadError(" ".join(str(error).split())) from None
        if not path.exists() and not has_restarted:  # it held another version
            max_size, has_restarted = 0, True
        stalled_attempts = 0 if _get_size(path) > max_size else stalled_attempts + 1
        max_size = max(max_size, _get_size(path))
    raise DownloadError(f"the transfer made no progress in {MAX_STALLED_ATTEMPTS} attempts")


def get_version_file(path: Path) -> Path:
    """Return the file that records which version of a download the incomplete file `path` holds."""
    return path.with_name(f"{path.name}.version")


def _request_remainder(url: str, path: Path) -> bool:
    """Make one request for `url`, and return whether `path` is complete.

    Delete `path` if the server's version differs by `If-Range`, by length or in the last `OVERLAP_BYTES`.
    """
    import requests
    from tqdm import tqdm

    version_file = get_version_file(path)
    version = json.loads(read_cache_entry(version_file) or "null")
    offset = max(_get_size(path) - OVERLAP_BYTES, 0) if version else 0
    headers = {"Accept-Encoding": "identity"}
    if offset:
        headers.update({"Range": f"bytes={offset}-"}, **({"If-Range": version[0]} if version[0] else {}))
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if offset and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            path.unlink()  # the server's file has shrunk
            return False
        if not response.ok:
            raise DownloadError(f"{response.status_code} {response.reason}")
        # File hosts return a sign-in or quota page with status 200, which only a checksum would reject.
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise DownloadError("the URL returned an HTML page")
        offset = offset if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        size = int(response.headers.get("Content-Length", 0))
        validator, total = _get_validator(response.headers), _get_total_size(response.headers, offset + size)
        if not offset:
            path.write_bytes(b"")
            write_cache_entry(version_file, json.dumps([validator, total]).encode())
        elif validator not in (None, version[0]) or (total and version[1] and total != version[1]):
            path.unlink()
            return False
        name = url.rpartition("/")[2][:40]
        try:
            with path.open("a+b") as file, tqdm.wrapattr(file, "write", size or None, desc=name) as progress:
                file.seek(offset)
                overlap = file.read()
                for chunk in response.iter_content(CHUNK_BYTES):
                    if not overlap.startswith(chunk[: len(overlap)]):
                        break
                    progress.write(chunk[len(overlap) :])
                    overlap = overlap[len(chunk) :]
        except requests.RequestException:
            return False
    if overlap:
        path.unlink()
    return not overlap and _get_size(path) >= total


def _get_validator(headers: Mapping[str, str]) -> str | None:
    """Return the value for `If-Range` in `headers`: a strong entity tag, or else a date."""
    tag = headers.get("ETag")
    return tag if tag and not tag.startswith("W/") else headers.get("Last-Modified")


def _get_total_size(headers: Mapping[str, str], default: int) -> int:
    """Return the length of the whole file, or 0 if `headers` do not state it."""
    if (total := headers.get("Content-Range", "").rpartition("/")[2]).isdigit():
        return int(total)
    return default if "Content-Length" in headers and "Content-Encoding" not in headers else 0


def _get_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
