from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sotlab.inference import frames
from sotlab.inference.devices import DeviceConfig
from sotlab.inference.frames import FrameUploader, pack_frames
from sotlab.inference.lightning import run_batched_in_lightning
from sotlab.structures.steps import Request

CPU = torch.device("cpu")


class OperatorCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


@pytest.fixture
def uploader():
    uploader = FrameUploader()
    uploader.enable(CPU)
    yield uploader
    uploader.disable()


def create_images(count):
    rng = np.random.default_rng(count)
    return [rng.integers(256, size=(*rng.integers(1, 9, 2), 3), dtype=np.uint8) for _ in range(count)]


def test_frames_are_packed_in_order_whether_or_not_uploaded_ahead(uploader):
    images = create_images(4)
    uploader.upload_frame(images[1])
    images.append(images[1][::-1, :, ::-1])
    expected, out = b"".join(image.tobytes() for image in images), torch.zeros(1000, dtype=torch.uint8)
    assert pack_frames(images, CPU).numpy().tobytes() == expected
    assert pack_frames(images, CPU, out) is out and out.numpy().tobytes() == expected.ljust(1000, b"\0")
    assert pack_frames(images, torch.device("meta")).is_meta


@pytest.mark.parametrize("count", [1, 20])
def test_packing_uploaded_frames_is_one_operator(uploader, count):
    for image in (images := create_images(count)):
        uploader.upload_frame(image)
    with OperatorCounter() as counter:
        pack_frames(images, CPU)
    assert counter.count == 1


def test_uploaded_frame_is_read_only(uploader):
    uploader.upload_frame(image := create_images(1)[0])
    with pytest.raises(ValueError, match="read-only"):
        image[0] = 0


def test_cuda_copy_is_pinned_and_runs_on_the_side_stream(monkeypatch):
    calls = []
    copy = SimpleNamespace(record_stream=lambda stream: calls.append(f"used on {stream}"))
    pinned = SimpleNamespace(to=lambda device: calls.append(f"copy to {device}") or copy)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda _: pinned)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device, priority: "side")
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: "compute")
    monkeypatch.setattr(torch.cuda, "set_stream", calls.append)
    monkeypatch.setattr(frames, "_device_copies", {})
    uploader = FrameUploader()
    uploader.enable(torch.device("cuda:0"))
    uploader.upload_frame(create_images(1)[0])
    assert calls == ["side", "copy to cuda:0", "compute", "used on compute"]


def test_failed_upload_frees_all_copies_and_loses_no_frame(uploader, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    images = create_images(2)
    uploader.upload_frame(images[0])
    monkeypatch.setattr(uploader, "_copy_to_device", raise_out_of_memory)
    uploader.upload_frame(images[1])
    assert not frames._device_copies and uploader.device is None
    assert pack_frames(images, CPU).numpy().tobytes() == b"".join(image.tobytes() for image in images)


def test_network_that_runs_out_of_memory_is_retried_without_the_uploaded_frames(uploader):
    def negate(values):
        if frames._device_copies:
            raise torch.OutOfMemoryError
        return -values

    def create_item():
        uploader.upload_frame(create_images(1)[0])
        outputs.extend((yield Request(negate, (np.ones(1),))))

    outputs = []
    run_batched_in_lightning([create_item()], DeviceConfig(), uploader)
    assert outputs == [-1]
