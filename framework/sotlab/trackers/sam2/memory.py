"""The memory bank: its arrays, which stay on the device, and each sequence's table of their entries."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from sotlab.inference.backend import Batch

RECENT_MEMORY_COUNT, POINTER_COUNT, TOKENS_PER_POINTER = 6, 16, 4
TOKEN_STRIDE, POINTER_WIDTH = 16, 256
MEMORY_WIDTHS = (64, 256, 256, 256, 256)  # the values, and the keys of each attention layer
PROMPTED_ENTRY = 0
MASKED_BIAS = -1e4  # low enough for a softmax, and finite in half precision


class FrameMemory(NamedTuple):
    frame: int
    entry: int


class MemoryTable:
    """Assigns entries to the prompted frame, the most recent frames and `anchor_count` older anchor frames.

    A new memory never overwrites one that is in use, so an operation that reads and writes can be retried.
    """

    def __init__(self, anchor_count: int) -> None:
        self.recent: deque[FrameMemory] = deque(maxlen=RECENT_MEMORY_COUNT)
        self._anchors: deque[FrameMemory] = deque(maxlen=anchor_count and anchor_count + 1)
        self._pointers: deque[FrameMemory] = deque(maxlen=POINTER_COUNT - 1)
        self._anchor_count = anchor_count
        self.entry_count = 2 + RECENT_MEMORY_COUNT + (self._anchors.maxlen or 0)

    def select_entries(self, frame: int) -> tuple[Any, Any, Any]:
        """Return the memory entries, pointer entries and pointer ages that condition `frame`.

        Each starts with the prompted frame, continues from the newest, and is padded with the prompted frame.
        """
        recent, prompted = list(self.recent), FrameMemory(0, PROMPTED_ENTRY)
        anchors = [memory for memory in self._anchors if memory.frame < recent[-1].frame][
            : self._anchor_count
        ]
        memories = [prompted, *recent[: len(recent) - len(anchors)], *anchors]
        memories += [prompted] * (RECENT_MEMORY_COUNT - len(recent))
        pointers = [prompted, *self._pointers] + [prompted] * (POINTER_COUNT - 1 - len(self._pointers))
        return (
            np.array([memory.entry for memory in memories]),
            np.array([pointer.entry for pointer in pointers]),
            np.array([frame - pointer.frame for pointer in pointers], np.float32),
        )

    def allocate_entries(self, frame: int) -> tuple[int, int]:
        """Record `frame` as the newest memory, and return the entries for its features and its pointer."""
        used = {memory.entry for memory in (*self.recent, *self._anchors)}
        entry = next(index for index in range(1, self.entry_count) if index not in used)
        pointer_entry = self._pointers[0].entry % POINTER_COUNT + 1 if self._pointers else 1
        self.recent.appendleft(FrameMemory(frame, entry))
        self._pointers.appendleft(FrameMemory(frame, pointer_entry))
        return entry, pointer_entry

    def anchor_latest_memory(self) -> None:
        """Mark the latest memory as an anchor. Anchors replace the oldest recent memories."""
        self._anchors.appendleft(self.recent[0])


class MemoryBank:
    """The memories of the slots of `batch`: `entry_count` each, for inputs of `input_size`."""

    def __init__(self, batch: Batch, input_size: int, entry_count: int) -> None:
        self._batch, self._token_count = batch, (input_size // TOKEN_STRIDE) ** 2
        self._pointers = batch.get_state("pointers", (POINTER_COUNT + 1, POINTER_WIDTH), batch.xp.float32)
        self._features = [
            batch.get_state(f"memories {index}", (entry_count, self._token_count, width), batch.xp.float32)
            for index, width in enumerate(MEMORY_WIDTHS)
        ]

    def read(self, entries: Any, pointer_entries: Any, ages: Any) -> tuple[Any, ...]:
        """Return the inputs of the memory attention for the rows that `select_entries` gave."""
        xp, slots = self._batch.xp, self._batch.slots[:, None]
        biases = [
            self._compute_bias(entries, self._token_count),
            self._compute_bias(pointer_entries, TOKENS_PER_POINTER),
        ]
        features = (array[slots, entries] for array in self._features)
        return self._pointers[slots, pointer_entries], ages, xp.concatenate(biases, 1), *features

    def write(self, entries: Any, pointer_entries: Any, features: tuple[Any, ...], pointers: Any) -> None:
        """Store the memory encoder's `features` in `entries` (B,), and `pointers` in `pointer_entries`."""
        self._pointers[self._batch.slots, pointer_entries] = pointers
        for array, values in zip(self._features, features, strict=True):
            array[self._batch.slots, entries] = values

    def _compute_bias(self, entries: Any, token_count: int) -> Any:
        """Return the attention bias that masks the padding in `entries`, which have `token_count` each."""
        xp = self._batch.xp
        is_padding = (entries == PROMPTED_ENTRY) & (xp.arange(entries.shape[1], device=entries.device) > 0)
        bias = MASKED_BIAS * xp.asarray(is_padding, dtype=xp.float32)
        return xp.broadcast_to(bias[..., None], (*bias.shape, token_count)).reshape(len(bias), -1)
