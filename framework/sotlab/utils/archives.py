"""Extraction of zip and tar archives: regular files only, inside one directory, and within a quota."""

from __future__ import annotations

import posixpath
import re
import shutil
import stat
import tarfile
import zipfile
from bisect import bisect, bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Callable, NamedTuple

from sotlab.utils.errors import InputError

# pytracking names its checkpoints .pth.tar.
ARCHIVE_NAME = re.compile(r"(.+?)(?<!\.pth)\.(zip|tar|tgz|txz|tbz2|tzst|tar\.(gz|xz|bz2|zst))", re.IGNORECASE)
MAX_PADDING_BYTES = 2**24
UTF8_FLAG = 0x800
MAX_LINK_DEPTH, MAX_LINKED_FILES, MAX_PATH_BYTES = 8, 10**6, 4096
NON_RESULT_NAME = re.compile(r"\..*|(sequence|data|dataset|img|color|cache|checkpoint|weight|model|log)s?")
NameFilter = Callable[[str], Any]


class BadArchiveError(InputError):
    """An archive is corrupt or has an unsafe member. Another copy of it may be valid."""


@dataclass
class ExtractionQuota:
    """The remaining extraction budget. `exceeded_message` states the limit and the remedy."""

    remaining_bytes: int
    remaining_files: int
    exceeded_message: str

    def charge_file(self, archive_name: str, size: int) -> None:
        """Deduct one file of `size` bytes in `archive_name`, raising `InputError` if over the quota."""
        self.remaining_bytes -= size
        self.remaining_files -= 1
        if min(self.remaining_bytes, self.remaining_files) < 0:
            raise InputError(f"{archive_name}: {self.exceeded_message}")


class ArchiveMember(NamedTuple):
    name: str
    size: int
    open: Callable[[], Any]
    link_target: str | None = None


def get_archive_stem(name: str) -> str | None:
    """Return the file `name` without its archive suffixes, or None if it has none."""
    match = ARCHIVE_NAME.fullmatch(name)
    return match[1] if match else None


def is_unsafe_path(name: str) -> bool:
    """Return whether the path `name` is absolute or has a `..` component."""
    path = PureWindowsPath(name)  # the stricter syntax; some Windows archivers also write backslashes
    return bool(path.anchor) or ".." in path.parts


def extract_archive(
    path: Path, directory: Path, quota: ExtractionQuota, *, display_name: str, is_selected: NameFilter = bool
) -> list[Path]:
    """Extract the members of `path` that pass `is_selected` into `directory`, and return their paths.

    Links become copies. Every member is charged to `quota`. Errors refer to the archive as `display_name`.
    """
    written, names, links = [], [], {}

    def check_member(member: ArchiveMember) -> ArchiveMember:
        if is_unsafe_path(member.name):
            raise BadArchiveError(f"{display_name}: member {member.name} is outside the archive's directory")
        quota.charge_file(display_name, member.size)
        return member

    def write_member(member: ArchiveMember, name: str) -> None:
        written.append(directory / name)
        written[-1].parent.mkdir(parents=True, exist_ok=True)
        with member.open() as source, written[-1].open("wb") as file:
            shutil.copyfileobj(source, file)

    try:
        for member in _iter_members(path, check_member):
            name = _normalize_path(member.name)
            if member.link_target is not None:
                links[name] = member.link_target
                continue
            names.append(name)
            if is_selected(name):
                write_member(member, name)
        if copies := _resolve_links(names, links, is_selected, display_name):
            for member in _iter_members(path, lambda member: member):
                for name in copies.get(_normalize_path(member.name), []) if not member.link_target else []:
                    quota.charge_file(display_name, member.size)
                    write_member(member, name)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each decompressor has its own exception type, without a common base
        if isinstance(error, OSError) and error.errno is not None:  # gzip and bzip2 errors have no errno
            raise InputError(f"{display_name}: cannot extract into {directory} ({error.strerror})") from None
        message = f"{display_name}: corrupt or truncated zip or tar archive ({error}); download it again"
        raise BadArchiveError(message) from None
    return written


def _resolve_links(
    names: list[str], links: dict[str, str], is_selected: NameFilter, archive_name: str
) -> dict[str, list[str]]:
    """Map each file in `names` to the selected paths at which `links` to it or its directories expose it.

    Link targets are relative to the archive's root. A dangling link is an error if it could hide a result.
    """

    def resolve_path(name: str) -> str:
        for _ in range(MAX_LINK_DEPTH):
            path = PurePosixPath(name)
            prefixes = map(str, [*reversed(path.parents), path])
            if (link := next((prefix for prefix in prefixes if prefix in links), None)) is None:
                return name
            name = posixpath.normpath(links[link] / path.relative_to(link))
        return ".."

    def list_descendants(directory: str) -> list[str]:
        return members[bisect(members, f"{directory}/") : bisect_left(members, f"{directory}0")]

    copies: dict[str, list[str]] = defaultdict(list)
    files, members = set(names), sorted([*names, *links])
    # A link with members below it is an ordinary directory.
    links = {name: target for name, target in links.items() if not list_descendants(name)}
    queue = [(link, resolve_path(link), 0) for link in links]
    for name, target, depth in queue:  # grows by the contents of each linked directory
        if target in files:
            copies[target] += [name] if is_selected(name) else []
        elif children := list_descendants(target):
            if len(queue) > MAX_LINKED_FILES:
                message = f"its links expand to over {MAX_LINKED_FILES} files; extract it manually"
                raise BadArchiveError(f"{archive_name}: {message}")
            if not name.startswith(f"{target}/") and depth < MAX_LINK_DEPTH:  # skips a link to an ancestor
                queue += [(name + c[len(target) :], resolve_path(c), depth + 1) for c in children]
        elif target != "." and (is_selected(name) or _may_contain_results(PurePosixPath(name))):
            cause = f"member {name} is a link to {links.get(name, target)}, which is not in the archive"
            raise BadArchiveError(f"{archive_name}: {cause}; recreate it with tar --dereference")
    return {name: copy_names for name, copy_names in copies.items() if copy_names}


def _may_contain_results(link: PurePosixPath) -> bool:
    """Return whether `link` could be a directory of results, as opposed to a file or frames."""
    return not (link.suffix[1:2].isalpha() or NON_RESULT_NAME.fullmatch(link.name))


def _normalize_path(name: str) -> str:
    return PureWindowsPath(name).as_posix()


def _to_symlink(member: ArchiveMember, target: str) -> ArchiveMember:
    """Return `member` as a symbolic link, with its `target` made relative to the archive's root."""
    parent = posixpath.dirname(_normalize_path(member.name))
    return member._replace(link_target=posixpath.normpath(posixpath.join(parent, target)))


def _iter_members(path: Path, check: Callable[[ArchiveMember], ArchiveMember]) -> Iterator[ArchiveMember]:
    """Yield the members of `path` after `check`. A zip file has an index, so it is checked up front."""
    if not tarfile.is_tarfile(path):
        with zipfile.ZipFile(path) as zip_file:
            files = (info for info in zip_file.infolist() if not info.filename.endswith(("/", "\\")))
            yield from [check(_read_zip_member(zip_file, info)) for info in files]
        return
    with tarfile.open(path) as tar_file:
        for info in tar_file:
            member = check(ArchiveMember(info.name, info.size, partial(tar_file.extractfile, info)))
            if info.issym():
                yield _to_symlink(member, info.linkname)
            elif info.islnk():
                yield member._replace(link_target=_normalize_path(info.linkname))
            elif info.isfile():
                yield member
        # tarfile treats a corrupt header as the end, and checksums are verified only at the stream's end.
        padding = tar_file.fileobj.read(MAX_PADDING_BYTES)  # type: ignore[union-attr]
        has_end_marker = tarfile.BLOCKSIZE <= len(padding) < MAX_PADDING_BYTES and not padding.strip(b"\0")
        if not tar_file.offset or not has_end_marker:
            raise tarfile.ReadError("no end-of-archive marker")


def _read_zip_member(zip_file: zipfile.ZipFile, info: zipfile.ZipInfo) -> ArchiveMember:
    name = info.filename
    if not info.flag_bits & UTF8_FLAG:  # macOS writes UTF-8 without the flag
        name = name.encode("cp437").decode(errors="replace")
    member = ArchiveMember(name, info.file_size, partial(zip_file.open, info))
    if not stat.S_ISLNK(info.external_attr >> 16):
        return member
    with member.open() as file:  # `zip --symlinks` stores the target as the content
        return _to_symlink(member, file.read(MAX_PATH_BYTES).decode(errors="replace"))
