"""Keeping secrets from Hydra, which copies the command line and the config into its files."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sotlab.utils.files import write_text
from sotlab.utils.redaction import REDACTED, VARIABLE_PREFIX, redact_text, replace_secrets, replace_values


@contextmanager
def hide_secrets(arguments: list[str]) -> Iterator[list[str]]:
    """Yield `arguments` with each secret replaced by a reference to a temporary environment variable."""
    variables: list[str] = []

    def move_to_environment(secret: str) -> str:
        variables.append(f"{VARIABLE_PREFIX}{len(variables)}")
        os.environ[variables[-1]] = secret
        return f"${{oc.env:{variables[-1]}}}"

    def hide_argument(argument: str) -> str:
        key, separator, values = argument.partition("=")
        is_sweep = "," in values and not re.search(r"[{\\[ ]", values)
        if is_sweep and (hidden := replace_values(key, values, move_to_environment)) != values:
            return key + separator + hidden
        return replace_secrets(argument, move_to_environment)

    try:
        yield list(map(hide_argument, arguments))
    finally:
        for name in variables:
            del os.environ[name]


def redact_override(override: str) -> str:
    """Return `override` with `REDACTED` for each secret, or for the reference to it."""
    return redact_text(re.sub(rf"\$\\?\{{oc\.env\\?:{VARIABLE_PREFIX}\d+\\?\}}", REDACTED, override))


def redact_files(paths: Iterable[Path]) -> None:
    """Redact the secrets of the user's config files in Hydra's copies at `paths`, where they exist."""
    for path in filter(Path.is_file, paths):
        text = path.read_text(encoding="utf-8")
        if (redacted := redact_text(text)) != text:
            # Quoted, since `*` starts a YAML alias.
            write_text(path, re.sub(r"(?m)(: |- )(\*\*\*.*)$", r"\1'\2'", redacted))
