"""The operators of `array_operators` in PyTorch, with fixed shapes and without host synchronisation."""

import torch
from torch import Tensor
from torch.nn import functional

from sotlab.trackers.sam2.array_operators import BACKGROUND_LOGIT, DILATION_SIZE

MAX_COMPONENTS = 12
POINTER_JUMPS = 3  # in each round of the labelling


def resize_logits(logits: Tensor, size: int) -> Tensor:
    """Return `logits` resized bilinearly to (N, `size`, `size`)."""
    return functional.interpolate(logits[:, None], (size, size), mode="bilinear")[:, 0]


def label_components(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return labels, boxes and areas as `array_operators.label_components` does.

    Only the `MAX_COMPONENTS` largest components are measured; the others share the next label.
    """
    mask, (count, size, _) = logits > 0, logits.shape
    labels = _label_largest(mask).long()
    weights, zeros = mask.float(), logits.new_zeros(count, MAX_COMPONENTS + 2, size)
    histograms = [zeros.scatter_add(1, labels, weights), zeros.scatter_add(1, labels.mT, weights.mT)]
    counts = torch.stack(histograms, dim=2)[:, 1:-1]  # (N, K, 2, S): pixels in each column and each row
    is_empty, positions = counts == 0, torch.arange(size, dtype=counts.dtype, device=counts.device)
    high = torch.where(is_empty, 0, positions + 1).amax(3)
    low = torch.where(is_empty, high[..., None], positions).amin(3)
    return labels, torch.cat([low, high - low], dim=2), counts[:, :, 0].sum(2)


def erase_components(logits: Tensor, labels: Tensor, is_selected: Tensor) -> Tensor:
    """Return `logits` without the unselected components, as `array_operators.erase_components` does."""
    selected = functional.pad(is_selected.float(), (1, 1)).gather(1, labels.flatten(1)).view_as(logits)
    is_near = functional.max_pool2d(selected[:, None], DILATION_SIZE, 1, DILATION_SIZE // 2)[:, 0] > 0
    has_dropped = ((labels > 0) & (selected == 0)).flatten(1).any(1)
    return logits.masked_fill(has_dropped[:, None, None] & ~is_near, BACKGROUND_LOGIT)


def _label_largest(mask: Tensor) -> Tensor:
    """Return float labels of the components of `mask`, from 1 in order of decreasing area."""
    roots, weights = _find_roots(mask), mask.flatten(1).float()
    largest = torch.zeros_like(weights).scatter_add_(1, roots, weights).topk(MAX_COMPONENTS).indices
    ranks = torch.arange(1, MAX_COMPONENTS + 1, dtype=weights.dtype, device=mask.device).expand_as(largest)
    labels = torch.full_like(weights, MAX_COMPONENTS + 1).scatter_(1, largest, ranks).gather(1, roots)
    return (labels * weights).view_as(mask)


def _find_roots(mask: Tensor) -> Tensor:
    """Return for each cell of `mask` (N, H, W) the flat index (N, H * W) of its component's last cell.

    This is parallel union-find: each round hooks trees onto their neighbours, and compresses the paths.
    """
    is_set = mask.flatten(1)
    parents = torch.arange(is_set.shape[1], device=mask.device).repeat(len(mask), 1)
    for _ in range(mask.shape[1].bit_length()):
        indices = parents.float()  # exact below 2**24; MPS cannot scatter the maximum of int64
        grid = (indices * is_set).view_as(mask)[:, None]
        neighbours = functional.max_pool2d(grid, 3, 1, 1).flatten(1) * is_set
        parents = indices.scatter_reduce(1, parents, neighbours, "amax").maximum(neighbours).long()
        for _ in range(POINTER_JUMPS):
            parents = parents.gather(1, parents)
    return parents
