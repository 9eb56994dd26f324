"""Model files under `weights_root` or on the Hugging Face Hub, their download and their digests."""

import hashlib
import os
import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from sotlab.utils.download import DownloadError, download_file, get_version_file
from sotlab.utils.errors import InputError
from sotlab.utils.files import get_or_compute, hash_file, write_atomically
from sotlab.worker.tracing import journal

MAX_REASON_LENGTH = 160
MODEL_FILES = ("config.json", "model.safetensors")
MAX_TIMEOUT_SECONDS = 86_400  # the hub's HTTP client overflows on a timeout of 25 days or more
PINNED_REVISIONS = {
    "facebook/sam2.1-hiera-tiny": "de431c4043854a71d8101e17995dfe596bf101a5",
    "facebook/sam2.1-hiera-small": "ee5bba1d82bb8749febdf90f45e84b687142ba03",
    "facebook/sam2.1-hiera-base-plus": "b7320756a13354e7530a63935656d35b2f91a290",
    "facebook/sam2.1-hiera-large": "665f8e2ad61cf5f53d65644ff27c8ee525124610",
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
}
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def get_cache_directory() -> Path:
    """Return the network cache under `SOTLAB_CACHE`, or else under the platform's cache directory."""
    return Path(os.environ.get("SOTLAB_CACHE") or user_cache_path("sotlab")).expanduser() / "networks"


def hash_model_file(path: Path) -> str:
    """Return the SHA-256 of the file `path`, which is read only if it has changed."""
    return get_or_compute(get_cache_directory() / "digests", "sha256", [path], partial(hash_file, path))


@dataclass(frozen=True)
class WeightFile:
    """A file at the path `name` under `weights_root`. `sha256`, if known, verifies its download from `url`.

    `page` is the address for a manual download, if it is not `url`.
    """

    name: str
    url: str | None = None
    sha256: str | None = None
    page: str | None = None

    def fetch(self, weights_root: str | Path) -> Path:
        """Return the path under `weights_root`, downloading the file only if it is missing."""
        path = (Path(weights_root).expanduser() / self.name).absolute()
        if path.is_file():
            return path
        remedy = f"get it from {self.page or self.url} and save it as {path}, or set weights_root"
        if self.url is None:
            raise InputError(f"{self.name} is missing and has no direct link: {remedy}")
        try:
            with write_atomically(path) as temporary:
                try:
                    download_file(self.url, temporary)
                finally:
                    get_version_file(temporary).unlink(missing_ok=True)
                if self.sha256 is not None and (actual := hash_file(temporary)) != self.sha256:
                    raise DownloadError(f"SHA-256 mismatch: expected {self.sha256}, got {actual}")
        except DownloadError as error:
            raise InputError(f"could not download {self.name} ({error}): {remedy}") from None
        return path


def define_drive_file(name: str, file_id: str) -> WeightFile:
    """Define the file `name`, which Google Drive serves as `file_id`."""
    # `confirm` skips the virus-scan page that Drive shows for a large file.
    url = f"https://drive.usercontent.google.com/download?id={file_id}&export=download&confirm=t"
    return WeightFile(name, url, page=f"https://drive.google.com/file/d/{file_id}/view")


def define_drive_directory_file(name: str, directory_id: str) -> WeightFile:
    """Define the file `name` in Google Drive's `directory_id`, which has no direct download link."""
    return WeightFile(name, page=f"https://drive.google.com/drive/folders/{directory_id}")


def fetch_model_files(model: str, remedy: str) -> list[Path]:
    """Return the paths of a model's config and weights, and download those that are not cached.

    Args:
        model: A directory, a repository on the hub, or `REPOSITORY@REVISION` with a commit, tag or branch.
            The default revision is that in `PINNED_REVISIONS`, or else `main`.
        remedy: The end of the error message.
    """
    directory = Path(model).expanduser()
    try:
        with journal.suspend_tracing():
            locate_file = directory.absolute().joinpath if directory.is_dir() else partial(_fetch_file, model)
            files = [locate_file(name) for name in MODEL_FILES]
            for file in files:
                file.stat()
    except Exception as error:  # the hub's client has many exception types
        reason = textwrap.shorten(str(error), MAX_REASON_LENGTH)
        raise InputError(f"could not get the model {model} ({reason}): {remedy}") from error
    return files


def _fetch_file(model: str, name: str) -> Path:
    from huggingface_hub import constants, hf_hub_download

    constants.HF_HUB_DISABLE_TELEMETRY = True
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)
    repository, _, revision = model.partition("@")
    commit = revision or PINNED_REVISIONS.get(repository)
    download = partial(hf_hub_download, repository, name, revision=commit)
    with suppress(FileNotFoundError):
        path = Path(download(local_files_only=True))
        return path if _is_intact(path) else Path(download(force_download=True))
    return Path(download())


def _is_intact(path: Path) -> bool:
    """Return whether `path` matches its name in the cache: a SHA-256, or a small file's Git object ID."""
    name = path.resolve().name
    if re.fullmatch("[0-9a-f]{40}", name):
        content = path.read_bytes()
        return hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest() == name
    return not re.fullmatch("[0-9a-f]{64}", name) or hash_model_file(path) == name


def load_pretrained(model_class: Any, directory: Path, remedy: str, **options: Any) -> Any:
    """Load `model_class` from `directory` with `options`, and reject missing weights with `remedy`."""
    options |= {"use_kernels": False}  # kernels from the hub would need a download, and change results
    network, loading_info = model_class.from_pretrained(directory, output_loading_info=True, **options)
    if missing_keys := loading_info["missing_keys"]:  # transformers initialises them randomly
        raise InputError(f"{directory} lacks weights such as {min(missing_keys)}: {remedy}")
    return network


@contextmanager
def silence_transformers() -> Iterator[Any]:
    """Yield `transformers` without its progress bars and loading reports, which every worker would print."""
    transformers: Any = import_module("transformers")
    logging = transformers.logging
    verbosity, had_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()
