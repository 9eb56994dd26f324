"""The calling script's state that workers reproduce: search path, module values and library settings."""

import inspect
import pickle
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from importlib.machinery import SourceFileLoader
from itertools import accumulate
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from sotlab.execution.pickling import pickle_in_chunks
from sotlab.execution.tracker_config import TrackerConfig
from sotlab.utils.errors import InputError
from sotlab.utils.files import write_atomically
from sotlab.worker import module_state
from sotlab.worker.determinism import get_library_settings
from sotlab.worker.introspection import LIBRARY, USER, get_file_origin, get_module_file
from sotlab.worker.ipc import PICKLE_PROTOCOL
from sotlab.worker.module_state import PAYLOAD_FILE, VALUES_FILE, ScriptModule, ScriptPayload, ScriptValue
from sotlab.worker.tracing.journal import JournalReader, ModuleState

# Their module values are caches and registries, which must not be copied to another process.
FRAMEWORKS = {"numpy", "scipy", "torch", "torchvision", "lightning", "numba", "cv2", "PIL", "matplotlib"}
FRAMEWORKS |= {"pandas", "transformers", "wandb", "tqdm", "hydra", "omegaconf", "IPython", "ipykernel"}
FRAMEWORKS |= {"pytest", "_pytest"}

# By module name: its `__spec__`, which a reload replaces, and its `ScriptModule.baseline`.
_baselines: dict[str, tuple[Any, dict[str, str]]] = {}


class ScriptState:
    """The state of this process for the workers of `config`. Module values are sent only if `may_configure`.

    `overridden_names` are the values that workers have applied, as far as `read_journal` has seen.
    """

    def __init__(self, config: TrackerConfig, *, may_configure: bool) -> None:
        self._search_path = [str(Path(entry).absolute()) for entry in sys.path]
        files = {name: file for name in list(sys.modules) if (file := get_module_file(name))}
        files.pop("__main__", None)
        self._user_files = {name: file for name, file in files.items() if get_file_origin(file) == USER}
        if not may_configure:
            names = []
        elif config.is_built_in:
            names = [name for name in files if name.startswith(module_state.COMPONENT_PACKAGES)]
        else:
            candidates = (name for name, file in files.items() if get_file_origin(file) != LIBRARY)
            names = [
                *filter(module_state.is_configurable, candidates),
                *_find_configured_libraries(config, files),
            ]
        self._files = {name: files[name] for name in names}
        # Built-in networks set their own precision, so PyTorch's settings do not apply to them.
        libraries = ("cv2",) if config.is_built_in else ("cv2", "torch")
        self.library_settings = get_library_settings(libraries if may_configure else ())
        self.overridden_names: set[str] = set()
        self._get_fingerprints = cache(module_state.fingerprint_module)

    def get_module_digest(self, name: str, file: str) -> str | None:
        """Return a digest of the values of module `name`, or None unless it was imported from `file`."""
        is_imported = self._files.get(name) == file
        return module_state.combine_fingerprints(self._get_fingerprints(name)) if is_imported else None

    def write_payload(self, scratch_directory: Path) -> None:
        """Write the files that `initialize_process` reads from a worker's `scratch_directory`."""
        values, chunks = self._pickled_values
        modules = {}
        for name, file in self._files.items():
            baseline = _get_baseline(name)
            modules[name] = ScriptModule(file, values[name], baseline, baseline is None and _is_edited(name))
        offsets = list(accumulate(map(len, chunks), initial=0))
        payload = ScriptPayload(self._search_path, self._user_files, self.library_settings, modules, offsets)
        contents = {PAYLOAD_FILE: [pickle.dumps(payload, PICKLE_PROTOCOL)], VALUES_FILE: chunks}
        for name, content in contents.items():
            with write_atomically(scratch_directory / name) as temporary, temporary.open("wb") as stream:
                stream.writelines(content)

    def read_journal(self, scratch_directory: Path) -> None:
        """Collect overridden names and baselines from the journal in a worker's `scratch_directory`."""
        with suppress(InputError, OSError):  # validation reports a damaged journal
            for record in JournalReader(scratch_directory).read_new_records() if self._files else ():
                if isinstance(record, ModuleState) and record.fingerprints is not None:
                    self.overridden_names.update(record.overridden_names)
                    if _get_baseline(record.name) is None:
                        _baselines[record.name] = _get_spec(record.name), record.fingerprints

    @cached_property
    def _pickled_values(self) -> tuple[dict[str, dict[str, ScriptValue]], list[bytes]]:
        with warnings.catch_warnings(action="ignore"):  # most values are unrelated to the tracker
            states = {name: module_state.get_module_state(name) for name in self._files}
            objects = {id(value): value for state in states.values() for value in state.values()}
            chunks, errors = pickle_in_chunks(list(objects.values()))
            indices = {object_id: index for index, object_id in enumerate(objects)}
            values: dict[str, dict[str, ScriptValue]] = {name: {} for name in states}
            for name, state in states.items():
                for key, value in state.items():
                    fingerprint, index = self._get_fingerprints(name).get(key, ""), indices[id(value)]
                    values[name][key] = ScriptValue(fingerprint, index, _get_module(value), errors.get(index))
        return values, chunks


def _find_configured_libraries(config: TrackerConfig, files: dict[str, str]) -> Iterator[str]:
    """Yield the installed modules in `files` that define the tracker, or that the script imports by name."""
    packages = set()
    for target in config.get_targets():
        classes = inspect.getmro(target) if isinstance(target, type) else [target]
        packages |= {(cls if isinstance(cls, str) else cls.__module__).partition(".")[0] for cls in classes}
    script_globals = dict(vars(sys.modules["__main__"]))
    imported = {value.__name__ for value in script_globals.values() if type(value) is ModuleType}
    settings = {key: item for key, item in script_globals.items() if isinstance(item, dict) and key[0] != "_"}
    for name, file in files.items():
        package = name.partition(".")[0]
        if package not in FRAMEWORKS and get_file_origin(file) == LIBRARY:
            is_config = name.endswith((".config", ".settings")) and package in imported
            is_shared = any(vars(sys.modules[name]).get(key) is value for key, value in settings.items())
            if package in packages or name in imported or is_config or is_shared:
                yield name


def _get_module(value: Any) -> str | None:
    with suppress(Exception):  # a proxy object may raise anything
        return str(value.__module__)
    return None


def _get_spec(name: str) -> Any:
    return getattr(sys.modules.get(name), "__dict__", {}).get("__spec__")


def _get_baseline(name: str) -> dict[str, str] | None:
    spec, baseline = _baselines.get(name, (None, None))
    return baseline if spec is not None and spec is _get_spec(name) else None


class _BytecodeOnlyLoader(SourceFileLoader):
    def source_to_code(self, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise ImportError("the cached bytecode is out of date")


def _is_edited(name: str) -> bool:
    """Return whether `importlib` now rejects the bytecode that it cached when module `name` was imported."""
    with suppress(AttributeError, OSError, EOFError, TypeError, ValueError):
        if (spec := _get_spec(name)).origin.endswith(".py") and Path(spec.cached).is_file():
            try:
                _BytecodeOnlyLoader(name, spec.origin).get_code(name)
            except ImportError:
                return True
    return False
