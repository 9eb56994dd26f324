import os

import numpy as np
import pytest
import torch
from torch import nn

from sotlab.trackers.siamese.network import load_checkpoint
from sotlab.trackers.siamese.variants import NanoTrack
from sotlab.utils.errors import InputError


def build_small_network():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))


@pytest.mark.parametrize("is_zipped", [True, False])
@pytest.mark.parametrize(
    "transform",
    [
        lambda weights: weights,
        lambda weights: {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in weights.items()}},
        lambda weights: {k: v for k, v in weights.items() if "num_batches" not in k},
    ],
)
def test_the_authors_layouts_load(tmp_path, transform, is_zipped):
    source, target = build_small_network(), build_small_network()
    torch.save(transform(source.state_dict()), tmp_path / "model", _use_new_zipfile_serialization=is_zipped)
    load_checkpoint(target, tmp_path / "model")
    torch.testing.assert_close(target.state_dict(), source.state_dict())


@pytest.mark.parametrize("change", [{"0.bias": None}, {"extra": torch.ones(1)}, {"0.bias": torch.ones(5)}])
def test_missing_unexpected_and_misshapen_keys_are_rejected(tmp_path, change):
    weights = build_small_network().state_dict() | change
    torch.save({key: value for key, value in weights.items() if value is not None}, tmp_path / "model")
    with pytest.raises(InputError, match=f"model.*{next(iter(change))}"):
        load_checkpoint(build_small_network(), tmp_path / "model")


@pytest.mark.parametrize("is_zipped", [True, False])
def test_a_checkpoint_that_would_execute_code_is_rejected(tmp_path, monkeypatch, is_zipped):
    marker, path = tmp_path / "ran", tmp_path / NanoTrack.weight_file.name

    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # which some other toolkits require
    torch.save(
        {"state_dict": {}, "optimizer": DirectoryCreator()}, path, _use_new_zipfile_serialization=is_zipped
    )
    with pytest.raises(InputError, match="execute code"):
        NanoTrack(weights_root=tmp_path).init(np.zeros((50, 50, 3), np.uint8), [5, 5, 20, 20])
    assert not marker.exists()
    torch.load(path, weights_only=False)
    assert marker.exists()


@pytest.mark.parametrize("byte_count", [0, 10, 700])
def test_a_truncated_file_is_rejected(tmp_path, byte_count):
    path = tmp_path / "model"
    torch.save(build_small_network().state_dict(), path)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(InputError, match="model is corrupt"):
        load_checkpoint(build_small_network(), path)


def test_a_network_is_loaded_once_until_its_file_changes(tmp_path):
    path = tmp_path / NanoTrack.weight_file.name
    torch.save(NanoTrack.build_network().state_dict(), path)
    first = NanoTrack.load(tmp_path)
    assert NanoTrack.load(tmp_path) is first
    os.utime(path, (0, 0))
    assert NanoTrack.load(tmp_path) is not first
