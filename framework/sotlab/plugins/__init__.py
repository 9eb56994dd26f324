"""The files in `plugins/` of the working directory import as modules of this package, in every process."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from pathlib import Path

from sotlab.utils.errors import InputError, TrackerLoadError

DIRECTORY_VARIABLE = "SOTLAB_PLUGINS"


def _locate_directory() -> str:
    return str(Path(os.environ.get(DIRECTORY_VARIABLE, "plugins")).absolute())


__path__.append(_locate_directory())
sys.path.append(__path__[-1])  # last, so that a plugin can import its siblings but shadows no other module


def get_directory() -> Path:
    """Return the absolute path of the plugin directory in use."""
    return Path(__path__[-1])


@contextmanager
def scope_directory() -> Iterator[None]:
    """Use `plugins/` of the current working directory, and on exit unload the modules imported from it."""
    original_directory, original_path, original_modules = __path__[-1], list(sys.path), set(sys.modules)
    __path__[-1] = directory = _locate_directory()
    sys.path[:] = [directory if entry == original_directory else entry for entry in sys.path]
    invalidate_caches()
    try:
        yield
    finally:
        __path__[-1], sys.path[:] = original_directory, original_path
        for name in sys.modules.keys() - original_modules:
            if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(directory + os.sep):
                del sys.modules[name]


def import_plugin(module: str) -> None:
    """Import `module` from the plugin directory. Raise `InputError` if that fails."""
    stem = module[len(__name__) + 1 :]
    with translate_import_errors(str(get_directory() / f"{stem}.py")):
        if "." in stem:
            raise ImportError("the file name must have no dot before .py")
        import_module(module)


@contextmanager
def translate_import_errors(origin: str) -> Iterator[None]:
    """Convert an exception from importing the plugin `origin` to an `InputError` with its line number."""
    try:
        yield
    except TrackerLoadError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == origin]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        remedy = "fix it or remove it"
        if isinstance(error, ModuleNotFoundError):
            remedy = "install that, or for a tracker name its own environment with python=PATH"
        raise InputError(
            f"{origin}{f', line {line}' if line else ''}: the plugin fails to import "
            f"({type(error).__name__}: {error}); {remedy}"
        ) from error
