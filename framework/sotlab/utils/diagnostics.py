"""Typed messages about a job, which functions return, and logging them to stderr."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import IntEnum

from sotlab.utils.redaction import redact_text

NOTICE = 25  # between INFO and WARNING: progress that the command line shows by default
LEVEL_PREFIXES = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}
CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")  # all but the newline

logger = logging.getLogger(__name__)


class Severity(IntEnum):
    """The `logging` level of a diagnostic. Any error gives the command exit status 1."""

    INFO = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR


@dataclass(frozen=True)
class Diagnostic:
    """A `message` for the user, with a snake_case `code` that identifies its cause.

    `tracker` and `sequence` are empty unless it concerns a single one.
    """

    code: str
    message: str
    severity: Severity
    tracker: str = ""
    sequence: str = ""

    @classmethod
    def info(cls, code: str, message: str, *, tracker: str = "", sequence: str = "") -> Diagnostic:
        """Create a diagnostic whose `message` appears only in the report and with `verbose=true`."""
        return cls(code, message, Severity.INFO, tracker, sequence)

    @classmethod
    def warning(cls, code: str, message: str, *, tracker: str = "", sequence: str = "") -> Diagnostic:
        """Create a diagnostic whose `message` changes how the scores must be read."""
        return cls(code, message, Severity.WARNING, tracker, sequence)

    @classmethod
    def error(cls, code: str, message: str, *, tracker: str = "", sequence: str = "") -> Diagnostic:
        """Create a diagnostic whose `message` reports a failure."""
        return cls(code, message, Severity.ERROR, tracker, sequence)

    @property
    def is_error(self) -> bool:
        return self.severity == Severity.ERROR

    def __str__(self) -> str:
        return self.message


class StderrHandler(logging.Handler):
    """Writes each record to the current `sys.stderr`, without secrets or terminal control characters."""

    def emit(self, record: logging.LogRecord) -> None:
        text = CONTROL_CHARACTERS.sub(" ", redact_text(self.format(record)))
        sys.stdout.flush()  # keeps the order if both streams go to one file
        print(LEVEL_PREFIXES.get(record.levelno, "") + text, file=sys.stderr, flush=True)


@contextmanager
def log_to_stderr(*, verbose: bool = False, from_script: bool = False) -> Iterator[None]:
    """Show sotlab's records on stderr from level NOTICE, or from INFO if `verbose`. Calls may nest.

    With `from_script` the default level is WARNING, and any handlers that the script has set up take over.
    """
    package_logger = logging.getLogger("sotlab")
    handler, previous = StderrHandler(), (package_logger.handlers, package_logger.level)
    handler.setLevel(logging.INFO if verbose else logging.WARNING if from_script else NOTICE)
    if not (from_script and package_logger.hasHandlers()):
        others = [other for other in package_logger.handlers if not isinstance(other, StderrHandler)]
        package_logger.handlers = [*others, handler]
    if verbose or not from_script:
        package_logger.setLevel(min(logging.INFO, package_logger.getEffectiveLevel()))
    try:
        yield
    finally:
        package_logger.handlers = previous[0]
        package_logger.setLevel(previous[1])


def redact_diagnostics(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Return `diagnostics` without secrets in their messages."""
    return [replace(diagnostic, message=redact_text(diagnostic.message)) for diagnostic in diagnostics]


@dataclass
class DiagnosticLog:
    """Logs each diagnostic once. In a sweep, an error counts once for each job, and any other once in all."""

    is_enabled: bool = True
    logged: set[tuple[Diagnostic, int | None]] = field(default_factory=set)

    def write(self, diagnostics: Iterable[Diagnostic], job_number: int | None = None) -> None:
        """Log the new `diagnostics`, errors last. `job_number` is that of their job in a sweep."""
        if not self.is_enabled:
            return
        prefix = "" if job_number is None else f"job {job_number}: "
        for diagnostic in sorted(redact_diagnostics(diagnostics), key=lambda other: other.is_error):
            if (key := (diagnostic, job_number if diagnostic.is_error else None)) not in self.logged:
                self.logged.add(key)
                logger.log(diagnostic.severity, "%s%s", prefix, diagnostic, extra={"diagnostic": diagnostic})
