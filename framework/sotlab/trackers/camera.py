"""Camera motion between consecutive frames, by phase correlation of thumbnails that stay on the device."""

from functools import cache
from typing import Any

import cv2
import numpy as np

from sotlab.inference.backend import Batch
from sotlab.inference.operations import BatchedOperation
from sotlab.inference.slots import SlotTable

THUMBNAIL_SIZE = 96
MIN_CORRELATION_PEAK = 0.15
PEAK_RADIUS = 2  # OpenCV's, within which it takes the centroid
GREY_WEIGHTS = (0.114, 0.587, 0.299)


def _store_thumbnails(batch: Batch) -> None:
    batch.write("thumbnail", _compute_thumbnails(batch))


def _estimate_shifts(batch: Batch) -> tuple[Any, Any]:
    """Return the shifts (B, 2) in pixels since each slot's last frame, and whether they are reliable."""
    previous, current = batch.read("thumbnail"), _compute_thumbnails(batch)
    batch.write("thumbnail", current)
    if batch.xp is np:
        shifts, peaks = map(np.array, zip(*map(cv2.phaseCorrelate, previous, current), strict=True))
    else:
        shifts, peaks = _correlate_tensors(batch.xp, previous, current)
    return shifts * batch.frame_sizes / THUMBNAIL_SIZE, peaks > MIN_CORRELATION_PEAK


def _compute_thumbnails(batch: Batch) -> Any:
    """Return grey thumbnails of the frames of `batch`, with zero mean and a Hann window."""
    xp, sizes = batch.xp, batch.frame_sizes
    images = batch.crop(xp.concatenate([xp.zeros_like(sizes), sizes], 1), 2 * THUMBNAIL_SIZE)
    if xp is np:
        greys = [cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) for image in images]
        shape = (THUMBNAIL_SIZE,) * 2
        thumbnails = np.array([cv2.resize(grey, shape, interpolation=cv2.INTER_AREA) for grey in greys], "f")
    else:
        weighted = sum(images[..., channel] * weight for channel, weight in enumerate(GREY_WEIGHTS))
        thumbnails = (xp.nn.functional.avg_pool2d(xp.round(weighted), 2) + 0.5).floor()
    return (thumbnails - thumbnails.mean((1, 2), keepdims=True)) * batch.get_constant(_create_hann_window)


@cache
def _create_hann_window() -> Any:
    return cv2.createHanningWindow((THUMBNAIL_SIZE, THUMBNAIL_SIZE), cv2.CV_32F)


def _correlate_tensors(torch: Any, previous: Any, current: Any) -> tuple[Any, Any]:
    """Return the shifts and peaks that `cv2.phaseCorrelate` gives for each pair of thumbnails."""
    spectrum = torch.view_as_real(torch.fft.rfft2(previous) * torch.fft.rfft2(current).conj())
    phases = torch.view_as_complex(torch.nn.functional.normalize(spectrum, dim=-1))
    surface = torch.fft.fftshift(torch.fft.irfft2(phases), dim=(1, 2)).flatten(1)
    cells = torch.arange(surface.shape[1], device=surface.device)
    points = torch.stack([cells % THUMBNAIL_SIZE, cells // THUMBNAIL_SIZE])
    offsets = points - points.T[surface.argmax(1)][..., None]
    weights = surface * (offsets.abs().amax(1) <= PEAK_RADIUS)
    peaks = weights.sum(1)
    centroids = (weights[:, None] * points).sum(2) / peaks[:, None].clamp(min=1e-6)
    return THUMBNAIL_SIZE / 2 - centroids, peaks


THUMBNAILS = SlotTable()
STORE_THUMBNAIL = BatchedOperation(_store_thumbnails, table=THUMBNAILS, supports_graph=False)
ESTIMATE_SHIFT = BatchedOperation(_estimate_shifts, table=THUMBNAILS)
