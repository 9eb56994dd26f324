"""Exception types. Only `InputError` messages are written for users."""


class InputError(ValueError):
    """Invalid user input. The message is one line that names the parameter or file, and the remedy."""


class TrackerLoadError(InputError):
    """A tracker cannot be loaded. This aborts the job instead of being scored as a crash."""


class SharedStateError(Exception):
    """A run modified the variable named in the message, which other runs in its process can read."""
