"""Copies of frames on a device. A worker uploads them ahead of the step that needs them, where it can.

PyTorch is imported lazily.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sotlab.boxes import Image

if TYPE_CHECKING:
    import torch

# Streams come from a small pool for each priority, so one of the default priority may be capturing a graph.
UPLOAD_STREAM_PRIORITY = -1

# By the `id` of a frame: the frame, which keeps that unique, and its flat copy on the device.
_device_copies: dict[int, tuple[Image, torch.Tensor]] = {}


def pack_frames(
    images: Sequence[Image], device: torch.device, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Return the bytes of `images`, one frame after another, as a flat tensor on `device`.

    If `out` is given, they are written to its beginning and `out` is returned.
    """
    import torch

    frames = [_get_pixels(image, device) for image in images]
    if out is None:
        return torch.cat(frames)
    torch.cat(frames, out=out[: sum(image.size for image in images)])
    return out


def _get_pixels(image: Image, device: torch.device) -> torch.Tensor:
    import torch

    if (entry := _device_copies.get(id(image))) is not None:
        return entry[1].to(device) if entry[1].device != device else entry[1]
    return torch.from_numpy(np.require(image, requirements=["C", "W"]).reshape(-1)).to(device)


class FrameUploader:
    """Copies frames to `device` from any thread: for CUDA, through pinned memory and on a side stream."""

    def __init__(self) -> None:
        self.device: torch.device | None = None  # None while it is disabled
        self._stream: Any = None
        self._compute_stream: Any = None

    def enable(self, device: torch.device) -> None:
        """Upload to `device` from now on, for use on the calling thread's current stream."""
        import torch

        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device, priority=UPLOAD_STREAM_PRIORITY)
            self._compute_stream = torch.cuda.current_stream(device)
        self.device = device

    def upload_frame(self, image: Image) -> None:
        """Copy `image` for `pack_frames`, and make it read-only."""
        if (device := self.device) is None:
            return
        try:
            pixels = self._copy_to_device(image, device)
        except RuntimeError:  # out of pinned or device memory; a step then uploads its own frames
            self.disable()
        else:
            image.flags.writeable = False
            _device_copies[id(image)] = image, pixels

    def release_frame(self, image: Image) -> None:
        """Free the device copy of `image`, if it has one."""
        _device_copies.pop(id(image), None)

    def disable(self) -> None:
        """Free all device copies, and make no more."""
        self.device = None
        _device_copies.clear()

    def _copy_to_device(self, image: Image, device: torch.device) -> torch.Tensor:
        import torch

        pixels = torch.from_numpy(image.reshape(-1))
        if device.type != "cuda":
            return pixels.to(device, copy=True)
        torch.cuda.set_stream(self._stream)  # for this thread; `torch.cuda.stream` holds the GIL for longer
        try:
            pixels = pixels.pin_memory().to(device)  # waits for the side stream only
        finally:
            torch.cuda.set_stream(self._compute_stream)
        pixels.record_stream(self._compute_stream)  # its memory is not reused while kernels read it
        return pixels
