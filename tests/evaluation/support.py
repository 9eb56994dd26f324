"""Queries on a scoreboard that several test modules share."""


def list_names(scoreboard, source=None):
    return [key.name for key in scoreboard.tracker_ids if source in (None, key.source)]


def get_diagnostic(scoreboard, code):
    """Return the only diagnostic of `scoreboard` that has `code`."""
    (diagnostic,) = (item for item in scoreboard.diagnostics if item.code == code)
    return diagnostic
