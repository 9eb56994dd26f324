import pytest
import torch

from sotlab.inference.devices import resolve_devices
from sotlab.utils.errors import InputError

CPU_TRAINER = {"accelerator": "cpu", "devices": 1, "precision": "32-true", "batch_size": 8}


@pytest.fixture
def mock_gpus(monkeypatch):
    def set_gpus(gpus, visible=None, apple=False):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: apple)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return set_gpus


@pytest.mark.parametrize(
    ("gpu_count", "visible", "accelerator", "devices", "expected"),
    [
        (4, None, "cpu", 1, ""),
        (0, None, "auto", "auto", ""),
        (4, None, "auto", "auto", "0123"),
        (2, None, "cuda", -1, "01"),
        (4, None, "gpu", 2, "01"),
        (4, None, "gpu", [3, 1], "31"),
        (2, "5, 7", "gpu", [1], "7"),
    ],
)
def test_selected_gpus(mock_gpus, gpu_count, visible, accelerator, devices, expected):
    mock_gpus(gpu_count, visible)
    config = resolve_devices(CPU_TRAINER | {"accelerator": accelerator, "devices": devices})
    assert (config.gpus, config.error) == (tuple(expected), None)
    assert config.get_metadata()["accelerator"] == ("cuda" if expected else "cpu")


@pytest.mark.parametrize("accelerator", ["mps", "gpu", "auto"])
def test_apple_gpu_is_accepted(mock_gpus, accelerator):
    mock_gpus(0, apple=True)
    config = resolve_devices(CPU_TRAINER | {"accelerator": accelerator})
    assert (config.name, config.error) == ("mps", None)


def test_auto_and_32_resolve_to_their_canonical_keys(mock_gpus):
    mock_gpus(0)
    assert (
        resolve_devices(CPU_TRAINER | {"accelerator": "auto", "precision": 32}).get_metadata()
        == resolve_devices(CPU_TRAINER).get_metadata()
    )


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        ({"accelerator": "tpu"}, "trainer.accelerator.*tpu"),
        ({"accelerator": "gpu", "devices": 3}, r"devices=3 .*\[0, 1\]"),
        ({"accelerator": "gpu", "devices": [2, 0]}, r"devices=\[2, 0\] .*\[0, 1\]"),
        ({"accelerator": "gpu", "devices": [0, 0]}, r"trainer.devices .*\[0, 0\]"),
        ({"accelerator": "gpu", "devices": []}, r"trainer.devices .*\[\]"),
        ({"devices": 0}, "trainer.devices .* 0$"),
        ({"precision": "16-true"}, "trainer.precision.*16-true"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"strategy": "ddp"}, "strategy"),
    ],
)
def test_invalid_setting_is_named(mock_gpus, overrides, expected_text):
    mock_gpus(2)
    with pytest.raises(InputError, match=expected_text):
        resolve_devices(CPU_TRAINER | overrides)


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        ({"accelerator": "gpu"}, "CUDA GPU"),
        ({"accelerator": "mps"}, "Apple GPU"),
        ({"devices": 2}, "trainer.devices=2"),
        ({"precision": "16-mixed"}, "trainer.precision=16-mixed"),
    ],
)
def test_unavailable_device_is_reported(mock_gpus, overrides, expected_text):
    mock_gpus(0)
    assert expected_text in resolve_devices(CPU_TRAINER | overrides).error
