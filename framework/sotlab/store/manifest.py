"""The dependencies of a run: recording them from a trace, and comparing them with their current state."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from sotlab.store.keys import hash_contents, hash_json, hash_library_file, hash_listing, hash_source_file
from sotlab.utils.files import hash_file
from sotlab.worker import introspection
from sotlab.worker.determinism import get_dispatch_variables, get_processor_features
from sotlab.worker.introspection import LIBRARY, SOTLAB, get_file_origin
from sotlab.worker.tracing import filter_environment, journal
from sotlab.worker.tracing.journal import AccessKind, FileAccess

# `keys.BEHAVIOUR_VERSION` stands for these parts of sotlab, so that work on them invalidates no run.
UNHASHED_PATHS = ("execution/", "plugins/", "store/", "worker/", "__init__.py")
HASHED_PATHS = ("worker/adapters", "worker/determinism", "worker/model_cache", "worker/specs")  # exceptions
IGNORED_LIBRARIES = ("cloudpickle", "msgspec", "natsort", "psutil", "simdjson")  # a worker's own imports
# The most informative first.
ACCESS_PRECEDENCE = (AccessKind.IMPORTED, AccessKind.READ, AccessKind.MISSING, AccessKind.NAMED)
READ_KINDS = (AccessKind.IMPORTED, AccessKind.READ, AccessKind.NAMED)
REPLACED = "replaced"  # begins the digest of a file that changed while the tracker was using it
MIN_CACHED_FILE_BYTES = 2**20


class DependencyKind(StrEnum):
    """The values are part of the stored format."""

    FILE = auto()
    OUTPUT = auto()  # a file that the tracker both read and wrote
    CODE = auto()  # a module of the user's
    LISTING = auto()  # the names in a directory
    LIBRARY = auto()
    SOTLAB = auto()  # a module of this package
    DATE = auto()  # a file's modification time
    VARIABLE = auto()
    ENVIRONMENT = auto()
    NUMERICS = auto()
    # These two are derived from `DependencyManifest.modules`, and never stored.
    MODULE_STATE = auto()
    MODULE_FILE = auto()


class Dependency(NamedTuple):
    """One input of a run. `members` are a library's loaded files, or the suffixes that a listing covers."""

    kind: DependencyKind
    name: str = ""
    members: tuple[str, ...] = ()

    @property
    def library_name(self) -> str:
        return Path(self.name).stem

    def __str__(self) -> str:
        return (DESCRIPTIONS.get(self) or DESCRIPTIONS.get(self.kind, "{0.name}")).format(self)


LIBRARY_SETTINGS = Dependency(DependencyKind.NUMERICS, "settings")
DISPATCH_VARIABLES = Dependency(DependencyKind.NUMERICS, "variables")
PROCESSOR_FEATURES = Dependency(DependencyKind.NUMERICS, "processor")
DESCRIPTIONS = {
    DependencyKind.LIBRARY: "the library {0.library_name}",
    DependencyKind.LISTING: "the listing of {0.name}",
    DependencyKind.SOTLAB: "sotlab's {0.name}",
    DependencyKind.VARIABLE: "the variable {0.name}",
    DependencyKind.ENVIRONMENT: "the environment",
    DependencyKind.DATE: "the modification time of {0.name}",
    DependencyKind.MODULE_FILE: "the file of the module {0.name}",
    DependencyKind.MODULE_STATE: "a value of the module {0.name}",
    LIBRARY_SETTINGS: "a setting of PyTorch or OpenCV in the script",
    DISPATCH_VARIABLES: "a variable that selects a library's code path, such as OPENCV_IPP,",
    PROCESSOR_FEATURES: "the processor's instruction sets",
}

type Digests = dict[Dependency, str | None]  # None for a dependency that was missing
type ModuleHasher = Callable[[str, str], str | None]  # the digest of the script's module, by name and file


class ModuleRecord(NamedTuple):
    """The digests of a module's variables in the worker and in the calling script."""

    file: str
    imported_digest: str | None  # None if the script overrode a variable
    script_digest: str | None


@dataclass(frozen=True, eq=False)
class DependencyManifest:
    """Everything that a tracker's processes used. Many runs share one manifest."""

    digests: Digests = field(default_factory=dict)
    modules: dict[str, ModuleRecord] = field(default_factory=dict)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Create a manifest from the `content` that `to_json` returned."""
        digests = {
            Dependency(DependencyKind(kind), name, tuple(members)): digest
            for (kind, name, members), digest in content["dependencies"]
        }
        return cls(digests, {name: ModuleRecord(*record) for name, record in content["modules"].items()})

    def to_json(self) -> dict[str, Any]:
        """Return the stored form, which does not depend on the order of use."""
        return {"dependencies": sorted(self.digests.items()), "modules": self.modules}

    def select_kinds(self, *kinds: DependencyKind) -> Digests:
        """Return the digests of the dependencies of `kinds`."""
        return {dependency: digest for dependency, digest in self.digests.items() if dependency.kind in kinds}

    def get_identity(self) -> Digests:
        """Return the digests on which two runs must agree to belong to one version of a tracker."""
        identity = self.select_kinds(*set(DependencyKind) - {DependencyKind.OUTPUT, DependencyKind.DATE})
        identity.pop(PROCESSOR_FEATURES, None)  # the shards of one job may run on different nodes
        for name, module in self.modules.items():
            overrides = module.script_digest if module.imported_digest is None else ""
            identity[Dependency(DependencyKind.MODULE_STATE, name)] = overrides
            if Dependency(DependencyKind.CODE, module.file) in self.digests:
                identity[Dependency(DependencyKind.MODULE_FILE, name)] = module.file
        return identity


def find_conflicts(identities: Iterable[Digests]) -> list[Dependency]:
    """Return the dependencies on which the first inconsistent one of `identities` contradicts the others."""
    merged: Digests = {}
    for identity in identities:
        if conflicts := [key for key in merged.keys() & identity.keys() if merged[key] != identity[key]]:
            return sorted(conflicts)
        merged |= identity
    return []


class DependencyHasher:
    """Hashes the current state of dependencies.

    Files under the working directory, a weights root or `sys.path` get relative names. A project can
    therefore be moved with its store, and a copy is never validated against its original.
    """

    def __init__(
        self, cache_directory: Path, weights_roots: list[Path], hash_module: ModuleHasher, settings: dict
    ) -> None:
        """Capture the environment, and the script's library `settings`."""
        self._cache_directory, self._hash_module = cache_directory, hash_module
        self._variables, self._working_directory = dict(os.environ), Path.cwd()
        self._roots = {f"<weights{index or ''}>": root for index, root in enumerate(weights_roots)}
        self._settings = {
            Dependency(DependencyKind.ENVIRONMENT): filter_environment(self._variables),
            LIBRARY_SETTINGS: settings,
            DISPATCH_VARIABLES: get_dispatch_variables(),
            PROCESSOR_FEATURES: get_processor_features(),
        }
        self._hash_once = cache(self.hash_dependency)

    def to_name(self, path: str) -> str:
        """Return the name that a manifest gives the absolute `path`."""
        for prefix, root in [*self._roots.items(), ("", self._working_directory)]:
            if introspection.is_inside(path, str(root)):
                return Path(prefix, Path(path).relative_to(root)).as_posix()
        return path

    def _to_path(self, name: str) -> Path:
        prefix, _, rest = name.partition("/")
        return self._roots[prefix] / rest if prefix in self._roots else self._working_directory / name

    def find_library_directory(self, library: Dependency) -> Path:
        """Return the directory that holds `library`, searching `sys.path` unless its name is absolute."""
        if Path(library.name).is_absolute():
            return Path(library.name).parent
        entries = (Path(entry).absolute() for entry in sys.path if Path(entry, library.members[0]).is_file())
        return next(entries, self._working_directory)

    def find_changes(self, manifest: DependencyManifest) -> list[Dependency]:
        """Return the dependencies whose digest now differs from the one in `manifest`."""
        changes = [key for key, digest in manifest.digests.items() if self._hash_once(key) != digest]
        for name, module in manifest.modules.items():
            # If the script has not imported the module, the worker uses it as imported.
            digest = self._hash_module(name, str(self._to_path(module.file))) or module.imported_digest
            if digest is None or digest not in (module.imported_digest, module.script_digest):
                changes.append(Dependency(DependencyKind.MODULE_STATE, name))
        return changes

    def hash_dependency(self, dependency: Dependency) -> str | None:
        """Return the current digest of `dependency`, or None if it is missing or unreadable."""
        kind, name, members = dependency
        try:
            match kind:
                case DependencyKind.VARIABLE:  # hashed, since the value may be a secret
                    return hash_json([name, self._variables[name]]) if name in self._variables else None
                case DependencyKind.ENVIRONMENT | DependencyKind.NUMERICS:
                    return hash_json(self._settings[dependency])
                case DependencyKind.DATE:
                    return str(self._to_path(name).stat().st_mtime_ns)
                case DependencyKind.SOTLAB:
                    source = Path(introspection.PACKAGE_DIRECTORY, name)
                    return hash_contents([source], self._cache_directory, hash_source_file)
                case DependencyKind.LIBRARY:
                    paths = map(self.find_library_directory(dependency).joinpath, members)
                    return hash_contents(paths, self._cache_directory, hash_library_file)
                case DependencyKind.LISTING:
                    return hash_listing((path.name for path in self._to_path(name).iterdir()), members)
            if (path := self._to_path(name)).exists() and not path.is_file():
                return "no file"
            is_small = path.stat().st_size < MIN_CACHED_FILE_BYTES
            return hash_file(path) if is_small else hash_contents([path], self._cache_directory)
        except (OSError, SyntaxError):
            return None


class ManifestBuilder:
    """Hashes each file once, at the end of the first run that uses it: a process keeps what it has loaded."""

    def __init__(self, scratch_directories: list[Path], hasher: DependencyHasher, *, on_cpu: bool) -> None:
        self._journals = [journal.JournalReader(directory) for directory in scratch_directories]
        self._hasher, self._files = hasher, FileAccessHistory(hasher)
        self._manifest = DependencyManifest()
        numerics = [LIBRARY_SETTINGS, DISPATCH_VARIABLES, *([PROCESSOR_FEATURES] if on_cpu else [])]
        self._digests = {dependency: hasher.hash_dependency(dependency) for dependency in numerics}
        self._modules: dict[str, ModuleRecord] = {}
        # Both by site-packages directory and top-level package.
        self._library_signatures: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
        self._library_digests: dict[tuple[str, str], tuple[Dependency, str | None]] = {}

    def build_manifest(self) -> DependencyManifest:
        """Return the manifest of all runs so far. It stays the same object until a dependency changes."""
        if new_records := [record for reader in self._journals for record in reader.read_new_records()]:
            for record in new_records:
                self._add_record(record)
            digests = self._files.collect_digests() | self._digests | self._hash_libraries()
            if (digests, self._modules) != (self._manifest.digests, self._manifest.modules):
                self._manifest = DependencyManifest(digests, dict(self._modules))
        return self._manifest

    def _add_record(self, record: journal.TraceRecord) -> None:
        match record:
            case journal.VariableRead(name):
                self._add_dependency(Dependency(DependencyKind.VARIABLE, name))
            case journal.EnvironmentRead():
                self._add_dependency(Dependency(DependencyKind.ENVIRONMENT))
            case journal.ModuleState(name, file, imported_digest, script_digest):
                self._modules[name] = ModuleRecord(self._hasher.to_name(file), imported_digest, script_digest)
            case FileAccess(path=path) if get_file_origin(path) == SOTLAB:
                module = Path(path).relative_to(introspection.PACKAGE_DIRECTORY).as_posix()
                if module.startswith(HASHED_PATHS) or not module.startswith(UNHASHED_PATHS):
                    self._add_dependency(Dependency(DependencyKind.SOTLAB, module))
            case FileAccess(kind, path, signature) if kind in READ_KINDS and get_file_origin(path) == LIBRARY:
                *_, site_packages = introspection.SITE_PACKAGES_PATTERN.finditer(path)
                member = Path(path[site_packages.end() :])
                library = path[: site_packages.end()], member.parts[0]
                self._library_signatures[library].setdefault(member.as_posix(), signature)
                self._library_digests.pop(library, None)
            case _:
                self._files.add_record(record)

    def _add_dependency(self, dependency: Dependency) -> None:
        if dependency not in self._digests:
            self._digests[dependency] = self._hasher.hash_dependency(dependency)

    def _hash_libraries(self) -> Digests:
        for (directory, package), signatures in self._library_signatures.items():
            members = sorted(file for file in signatures if directory + file not in self._files.written)
            if not members or package in IGNORED_LIBRARIES or (directory, package) in self._library_digests:
                continue
            library = Dependency(DependencyKind.LIBRARY, package, tuple(members))
            if self._hasher.find_library_directory(library) != Path(directory):  # of another environment
                library = library._replace(name=directory + package)
            digest = self._hasher.hash_dependency(library)
            if any(journal.get_file_signature(directory + file) != signatures[file] for file in members):
                digest = REPLACED
            self._library_digests[directory, package] = library, digest
        return dict(self._library_digests.values())


@dataclass
class FileUsage:
    """`digest` is that of the file at its first access, until its `signature` changes."""

    kind: AccessKind
    signature: Any
    digest: str | None


class FileAccessHistory:
    """Classifies a tracker's files as inputs or outputs by how it accessed each."""

    def __init__(self, hasher: DependencyHasher) -> None:
        self._hasher = hasher
        self.written: set[str] = set()
        self._probed: set[str] = set()
        self._fetched: set[str] = set()
        self._accesses: dict[str, FileUsage] = {}
        self._change_counts: Counter[str] = Counter()
        self._output_suffixes: dict[str, set[str]] = defaultdict(set)
        self._listings: dict[str, list[list[str]]] = defaultdict(list)
        self._modification_times: dict[str, str] = {}

    def add_record(self, record: journal.TraceRecord) -> None:
        """Add `record` to the history of its file or directory."""
        match record:
            case journal.DirectoryListing(path, names):
                self._listings[path].append(names)
            case journal.FileTimestamp(path, mtime_ns):
                self._modification_times[path] = str(mtime_ns)
            case FileAccess(AccessKind.WRITTEN, path):
                self.written.add(path)
                self._output_suffixes[str(Path(path).parent)].add(Path(path).suffix)
            case FileAccess(kind, path) if path in self.written:
                # A file that is written and then read is an input only if it had been missing.
                if path in self._probed and kind in (AccessKind.READ, AccessKind.IMPORTED):
                    self._fetched.add(path)
            case FileAccess(kind, path, signature):
                if kind in (AccessKind.PROBED, AccessKind.MISSING):
                    self._probed.add(path)
                if kind != AccessKind.PROBED:
                    self._record_access(kind, path, signature)

    def collect_digests(self) -> Digests:
        """Return the digests of the input files and directories. Call it at the end of a run."""
        for path, change_count in self._change_counts.items():
            if change_count > 1:  # no model is replaced twice within a run, so a child process wrote it
                self.add_record(FileAccess(AccessKind.WRITTEN, path))
        self._change_counts.clear()
        digests: Digests = {}
        for path, access in self._accesses.items():
            is_log = access.kind == AccessKind.NAMED and str(access.digest).startswith(REPLACED)
            if access.kind == AccessKind.IMPORTED:
                digests[self._to_dependency(DependencyKind.CODE, path)] = access.digest
            elif not is_log and path not in self.written:
                digests[self._to_dependency(DependencyKind.FILE, path)] = access.digest
        for path in self._select_paths(AccessKind.READ) & self.written | self._fetched:
            if Path(path).is_file():
                output = self._to_dependency(DependencyKind.OUTPUT, path)
                digests[output] = self._hasher.hash_dependency(output)
        for path, time in self._modification_times.items():
            if path not in self.written:
                digests[self._to_dependency(DependencyKind.DATE, path)] = time
        return digests | self._hash_listings()

    def _record_access(self, kind: AccessKind, path: str, signature: Any) -> None:
        replaced = f"{REPLACED} {signature}"
        if (access := self._accesses.get(path)) is None:
            digest = signature and self._hasher.hash_dependency(Dependency(DependencyKind.FILE, path))
            is_unchanged = signature is None or journal.get_file_signature(path) == signature
            self._accesses[path] = FileUsage(kind, signature, digest if is_unchanged else replaced)
            return
        access.kind = min(kind, access.kind, key=ACCESS_PRECEDENCE.index)
        if signature != access.signature:
            access.signature, access.digest = signature, replaced
            self._change_counts[path] += 1

    def _hash_listings(self) -> Digests:
        """Hash each listed directory. If files in it were then read, only names with their suffixes count."""
        digests: Digests = {}
        inputs = [Path(path) for path in self._select_paths(AccessKind.READ, AccessKind.NAMED)]
        for directory, listings in self._listings.items():
            suffixes = {path.suffix for path in inputs if str(path.parent) == directory}
            outputs = self._output_suffixes[directory]
            if not (outputs & suffixes if suffixes else outputs or directory in self.written):
                listing = self._to_dependency(DependencyKind.LISTING, directory, *sorted(suffixes))
                first, last = (hash_listing(listings[index], listing.members) for index in (0, -1))
                digests[listing] = first if first == last else f"{REPLACED} {last}"
        return digests

    def _select_paths(self, *kinds: AccessKind) -> set[str]:
        return {path for path, access in self._accesses.items() if access.kind in kinds}

    def _to_dependency(self, kind: DependencyKind, path: str, *members: str) -> Dependency:
        return Dependency(kind, self._hasher.to_name(path), members)
