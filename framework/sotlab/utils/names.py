"""Matching, formatting and sanitising names."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from difflib import get_close_matches
from functools import lru_cache
from itertools import chain, count

from sotlab.utils.errors import InputError

# Human4 has a single target, which its annotation file and many authors number 2.
SEQUENCE_ALIASES = {"human42": "human4"}
PATTERN_SIGNS = re.compile(r"(^|/)\s*[-!~^−–]|[*?%$]|-\s*$|\[.*\]")


@lru_cache(maxsize=2**14)
def normalize_name(name: str) -> str:
    """Return the sequence `name` without case or punctuation, in which toolkits differ."""
    key = re.sub(r"[\W_]", "", unicodedata.normalize("NFC", name).casefold())
    return SEQUENCE_ALIASES.get(key, key)


class SequenceNameIndex:
    """A lookup of a dataset's sequence `names` that tolerates differences in case and punctuation."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)
        self._by_casefold = _index_names(self._names, str.casefold)
        self._by_normalized = _index_names(self._names, normalize_name)

    def __len__(self) -> int:
        return len(self._names)

    def find_name(self, query: str) -> str | None:
        """Return the name that matches `query`, or None if there is none or the match is ambiguous."""
        if query in self._names:
            return query
        return self._by_casefold.get(query.casefold()) or self._by_normalized.get(normalize_name(query))

    def select_names(self, queries: Iterable[str]) -> list[str]:
        """Return the names that match `queries` in dataset order, raising `InputError` for an unknown one."""
        selected = set()
        for query in queries:
            if query.casefold() not in self._by_casefold:
                reject_name_pattern(query)
            if (name := self.find_name(query)) is None:
                raise make_unknown_name_error("sequence", query, self._names)
            selected.add(name)
        return [name for name in self._names if name in selected]


def _index_names(names: Iterable[str], key: Callable[[str], str]) -> dict[str, str | None]:
    index: dict[str, str | None] = {}  # None if several names have the key
    for name in names:
        index[key(name)] = None if key(name) in index else name
    return index


def reject_name_pattern(name: str) -> None:
    """Raise `InputError` if `name` looks like a pattern: -Deer would select Deer, and Car1* only Car1."""
    if PATTERN_SIGNS.search(name):
        raise InputError(f"{name!r}: patterns are not supported; list the sequence names, or use exclude=")


def make_unknown_name_error(kind: str, name: str, choices: Collection[str]) -> InputError:
    """Return the error for an unknown `name` of a `kind`, with the closest `choices` as suggestions."""
    by_casefold = {choice.casefold(): choice for choice in choices}
    matches = [by_casefold[match] for match in get_close_matches(name.casefold(), by_casefold, n=2)]
    hint = f"did you mean {' or '.join(matches)}? " if matches else ""
    return InputError(f"unknown {kind} {name!r}: {hint}The choices are {format_names(choices, 16) or 'none'}")


def format_names(names: Iterable[str], limit: int = 8) -> str:
    """Join the first `limit` of `names` with commas, followed by the count of the rest."""
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def sanitize_file_name(name: str) -> str:
    """Return `name` as a safe path component."""
    return re.sub(r"[^\w+=.-]+", "_", name).strip(".")[:60] or "_"


def make_unique_file_names(
    names: Iterable[str], sanitize: Callable[[str], str] = sanitize_file_name
) -> dict[str, str]:
    """Map each of `names` to `sanitize(name)`, with a numeric suffix after a case-insensitive collision."""
    file_names: dict[str, str] = {}
    used: set[str] = set()
    for name in names:
        candidates = chain([sanitize(name)], (f"{sanitize(name)}_{number}" for number in count(2)))
        file_names[name] = next(candidate for candidate in candidates if candidate.casefold() not in used)
        used.add(file_names[name].casefold())
    return file_names
