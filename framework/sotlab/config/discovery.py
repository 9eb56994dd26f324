"""Plugin discovery. A job imports only the plugins that it names, so a broken one affects no other job.

A tracker whose `register` call has literal arguments is imported only by its workers.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import entry_points
from importlib.resources import files
from pathlib import Path

from hydra.core.config_store import ConfigStore

from sotlab.config.yaml_files import read_named_trackers
from sotlab.plugins import get_directory, import_plugin, scope_directory, translate_import_errors
from sotlab.utils.errors import InputError
from sotlab.utils.names import make_unknown_name_error
from sotlab.worker.specs import CONFIG_GROUPS, REGISTRY

CONFIG_MODULE = "sotlab.conf"
CONFIG_DIRECTORY = Path(str(files(CONFIG_MODULE)))
ENTRY_POINT_GROUP = "sotlab.plugins"
DECLARATION = re.compile(r"""^[^#\n]*register\(\s*["'](\w+)["']\s*,\s*["']([\w-]+)["']""", re.MULTILINE)

type Importer = Callable[[], object]

# The plugin module of each tracker whose name is computed at import time.
_dynamic_trackers: dict[str, str] = {}


@contextmanager
def scope_plugins() -> Iterator[None]:
    """Use the plugins of the current working directory, and on exit unregister them."""
    registry = {kind: dict(REGISTRY[kind]) for kind in CONFIG_GROUPS}
    dynamic_trackers = dict(_dynamic_trackers)
    nodes = {group: dict(ConfigStore.instance().repo.get(group, {})) for group in CONFIG_GROUPS.values()}
    try:
        with scope_directory():
            yield
    finally:
        # A module that stays imported, as an installed plugin does, cannot register a second time.
        for kind, targets in registry.items():
            REGISTRY[kind] = targets | {
                name: target
                for name, target in REGISTRY[kind].items()
                if getattr(target, "__module__", None) in sys.modules
            }
        ConfigStore.instance().repo.update(nodes)
        _dynamic_trackers.clear()
        _dynamic_trackers.update(dynamic_trackers)


def list_built_in_choices(group: str) -> list[str]:
    """Return the names of the files in the directory `group` of `conf/`."""
    return sorted(path.stem for path in (CONFIG_DIRECTORY / group).glob("*.yaml"))


def list_choices(kind: str) -> list[str]:
    """Return the names of all components of `kind`, built-in ones first, without importing a plugin."""
    declared = [name for declared_kind, name in find_declarations() if declared_kind == kind]
    named = read_named_trackers() if kind == "tracker" else []
    plugins = sorted({*declared, *named, *REGISTRY[kind]})
    return list(dict.fromkeys([*list_built_in_choices(CONFIG_GROUPS[kind]), *plugins]))


def find_declarations() -> dict[tuple[str, str], list[Path]]:
    """Map each (kind, name) of a `register` call with literal arguments to the plugin files that have it."""
    declarations: dict[tuple[str, str], list[Path]] = {}
    for path, source in _read_plugin_files():
        for declaration in set(DECLARATION.findall(source)):
            declarations.setdefault(declaration, []).append(path)
    return declarations


def find_tracker_modules() -> dict[str, str]:
    """Map each tracker in `plugins/` to its module, unless the calling script has registered that name."""
    declarations = find_declarations().items()
    modules = {name: _get_module_name(paths[0]) for (kind, name), paths in declarations if kind == "tracker"}
    return {
        name: module
        for name, module in (_dynamic_trackers | modules).items()
        if name in _dynamic_trackers or getattr(REGISTRY["tracker"].get(name), "__module__", module) == module
    }


def load_choice(kind: str, name: str) -> None:
    """Import the plugin of `kind=name` if necessary. Raise `InputError` if it is unknown or ambiguous."""
    paths = find_declarations().get((kind, name), [])
    named = read_named_trackers().get(name) if kind == "tracker" and not paths else None
    if name in list_built_in_choices(CONFIG_GROUPS[kind]):
        if paths or name in REGISTRY[kind] or (named and named.base):
            origin = paths[0] if paths else named.path if named else "a plugin"
            raise InputError(f"{origin}: {kind}={name} is built in; rename the plugin")
        return
    if len(paths) > 1:
        raise InputError(f"{paths[0]} and {paths[1]} both register {kind}={name}; rename one")
    if named is not None and name not in REGISTRY[kind]:
        return load_choice(kind, named.require_base())
    if paths and kind == "tracker":  # only its workers import it
        return
    if paths and name not in REGISTRY[kind]:
        _import_file(paths[0])
    import_errors = []
    for importer in _iterate_importers(name):
        if name in REGISTRY[kind]:
            break
        try:
            importer()
        except InputError as error:
            import_errors.append(str(error))
    if name not in REGISTRY[kind]:
        unknown = make_unknown_name_error(kind, name, list_choices(kind))
        raise InputError(". Also, ".join([str(unknown), *import_errors]))


def import_tracker(name: str) -> None:
    """Import the plugin of tracker `name` to show its parameters. An import error is ignored."""
    for path in find_declarations().get(("tracker", name), []):
        with suppress(InputError):
            _import_file(path)


def load_all_plugins(*, installed_only: bool = False) -> None:
    """Import every plugin that can be imported, or with `installed_only` just the entry points."""
    for importer in _iterate_entry_points("") if installed_only else _iterate_importers(""):
        with suppress(InputError):
            importer()


def _read_plugin_files() -> Iterator[tuple[Path, str]]:
    for path in sorted(filter(Path.is_file, get_directory().glob("[!_.]*.py"))):
        yield path, path.read_text(encoding="utf-8", errors="replace")


def _get_module_name(path: Path) -> str:
    return f"sotlab.plugins.{path.stem}"


def _iterate_entry_points(first_name: str) -> Iterator[Importer]:
    for point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name != first_name):
        yield translate_import_errors(point.value)(point.load)


def _iterate_importers(first_name: str) -> Iterator[Importer]:
    """Yield the entry points, `first_name` first, and the files that register more than declared trackers."""
    yield from _iterate_entry_points(first_name)
    for path, source in _read_plugin_files():
        tracker_count = sum(kind == "tracker" for kind, _ in DECLARATION.findall(source))
        if len(re.findall(r"\bregister\(" if tracker_count else "register", source)) > tracker_count:
            yield partial(_import_file, path)


def _import_file(path: Path) -> None:
    known_trackers, module = set(REGISTRY["tracker"]), _get_module_name(path)
    import_plugin(module)
    _dynamic_trackers.update(dict.fromkeys(REGISTRY["tracker"].keys() - known_trackers, module))
