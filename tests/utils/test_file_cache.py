"""Corrupt cache entries are recomputed."""

import hashlib
import runpy

import pytest

from sotlab.inference import weights as hub
from sotlab.utils.files import get_or_compute, hash_file
from tests.support import write_lines

CORRUPTIONS = {
    "zeroed": lambda content: bytes(len(content) - 1) + content[-1:],
    "truncated": lambda content: content[: len(content) // 2],
    "emptied": lambda content: b"",
    "one_bit": lambda content: bytes([content[0] ^ 1]) + content[1:],
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_cached_value_is_recomputed(tmp_path, no_mtime_delay, corruption):
    source, values = write_lines(tmp_path / "source"), iter(["first", "second"])

    def get_value():
        return get_or_compute(tmp_path / "cache", "key", [source], lambda: next(values))

    assert get_value() == get_value() == "first"
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(CORRUPTIONS[corruption](entry.read_bytes()))
    assert get_value() == get_value() == "second"


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_corrupt_numba_cache_is_recompiled(tmp_path, suffix):
    lines = ("from sotlab.utils.jit import jit_compile", "@jit_compile()", "def double(x): return 2 * x")
    source = str(write_lines(tmp_path / "kernel.py", *lines))

    def count_cache_hits():
        double = runpy.run_path(source, run_name=__name__)["double"]
        assert double(21) == 42
        return double.stats.cache_hits.total()

    assert [count_cache_hits(), count_cache_hits()] == [0, 1]
    (entry,) = tmp_path.rglob(f"*.{suffix}")
    entry.write_bytes(CORRUPTIONS["zeroed"](entry.read_bytes()))
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]


def test_corrupt_hub_model_is_downloaded_again(tmp_path, monkeypatch):
    pytest.importorskip("huggingface_hub")
    blob = tmp_path / hashlib.sha256(b"weights").hexdigest()

    def download(*_, force_download=False, **__):
        if force_download:
            blob.write_bytes(b"weights")
        return blob

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setenv("SOTLAB_CACHE", str(tmp_path))
    blob.write_bytes(b"weigh\0\0")
    assert hub.fetch_model_files("someone/model", "")[1].read_bytes() == b"weights"


@pytest.mark.parametrize("size", [0, 5, 2**20 + 1])
def test_file_hash_is_sha256_of_the_content(tmp_path, size):
    content = bytes(range(256)) * (size // 256) + b"x" * (size % 256)
    (tmp_path / "file").write_bytes(content)
    assert hash_file(tmp_path / "file") == hashlib.sha256(content).hexdigest()
