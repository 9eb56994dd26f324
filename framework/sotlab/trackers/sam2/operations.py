"""SAM 2's batched operations: crops, networks, the choice of mask and the memory bank, all on the device."""

from functools import partial
from typing import Any

from sotlab.inference.backend import Batch
from sotlab.inference.model import ModelStage
from sotlab.inference.operations import BatchedOperation
from sotlab.inference.slots import SlotTable
from sotlab.trackers.base import sigmoid
from sotlab.trackers.sam2 import masks
from sotlab.trackers.sam2.memory import POINTER_WIDTH, PROMPTED_ENTRY, TOKEN_STRIDE, MemoryBank

NO_POINT, CLICK, TOP_LEFT, BOTTOM_RIGHT = -1, 1, 2, 3  # prompt labels
MULTIMASK_COUNT = 3
RETAINED_WINDOW_COUNT = 5  # at least the number of windows that one frame can need
MAX_BATCH_PIXELS = 8 * 1024**2  # enough to occupy a GPU; more would only take memory


class Sam2Operations:
    """The operations on the `stages` of one model, with `entry_count` memories in each slot of `table`.

    `windows` (B, 4) are the boxes of the search windows. `selection` is that of `MemoryTable.select_entries`,
    and `entry` and `pointer_entry` are those of `MemoryTable.allocate_entries`.
    """

    def __init__(self, stages: dict[str, ModelStage], input_size: int, entry_count: int) -> None:
        self.stages, self._size, self._entry_count = stages, input_size, entry_count
        self.table, max_rows = SlotTable(), max(MAX_BATCH_PIXELS // input_size**2, 1)
        create = partial(BatchedOperation, table=self.table, max_rows=max_rows)
        self.search_window, self.add_window = create(self._search_window), create(self._add_window)
        # By `antialias`, which only the largest frames need, and which is expensive on a GPU.
        self.track_frame = {flag: create(partial(self._track_frame, flag)) for flag in (False, True)}
        # These run once for a sequence, so a CUDA graph would not pay.
        self.add_prompt = create(self._add_prompt, supports_graph=False)
        create = partial(BatchedOperation, max_rows=max_rows, supports_graph=False)
        self.decode_points = create(partial(self._decode_prompt, "point_decoder"))
        self.decode_mask = create(partial(self._decode_prompt, "mask_decoder"))

    def _decode_prompt(self, decoder: str, batch: Batch, windows: Any, *prompt: Any) -> tuple[Any, ...]:
        """Return the image tokens of a first frame, and the outputs of `decoder` for `prompt`."""
        features = batch.run(self.stages["image_encoder"], batch.crop(windows, self._size, antialias=True))
        return features[-1], *batch.run(self.stages[decoder], *features, *prompt)

    def _add_prompt(self, batch: Batch, tokens: Any, mask: Any, is_absent: Any, pointer: Any) -> None:
        entry = batch.xp.full_like(batch.slots, PROMPTED_ENTRY)
        self._add_memory(batch, entry, entry, tokens, mask, is_absent, pointer)

    def _search_window(
        self, batch: Batch, windows: Any, position: Any, boxes: Any, weights: Any, *selection: Any
    ) -> tuple[Any, ...]:
        """Choose the mask with the best predicted IoU plus IoUs with `boxes` (B, E, 4) times `weights`.

        The first two `boxes` also select its components. It is retained at `position` for `add_window`.

        Returns:
            Its index, logits and trimmed box; each mask's box and predicted IoU; and the presence log-odds.
        """
        xp, operators, count = batch.xp, masks.get_operators(batch.xp), len(batch)
        crops = batch.crop(windows, self._size, antialias=True)
        tokens, coarse, predicted_ious, pointers, log_odds = self._predict_masks(batch, crops, selection)
        coarse = coarse.reshape(-1, *coarse.shape[2:])  # one row for each mask
        logits, rows = operators.resize_logits(coarse, self._size), xp.arange(count, device=batch.device)
        mask_rows = xp.arange(len(coarse), device=batch.device) // MULTIMASK_COUNT
        components = masks.select_components(xp, logits, boxes[mask_rows, :2])
        mask_boxes = components.boxes.reshape(count, MULTIMASK_COUNT, 4)
        scores = predicted_ious + (masks.compute_ious(xp, mask_boxes, boxes) * weights[:, None]).sum(2)
        index = xp.where(mask_boxes[..., 2] > 0, scores, -1).argmax(1)
        best = rows * MULTIMASK_COUNT + index
        logits = operators.erase_components(
            logits[best], components.labels[best], components.is_selected[best]
        )
        for array, values in zip(
            self._get_retained_arrays(batch), (tokens, logits, pointers[rows, index]), strict=True
        ):
            array[batch.slots, position] = values
        trimmed_boxes = masks.compute_trimmed_boxes(xp, logits > 0, batch.float)
        return index, logits, trimmed_boxes, mask_boxes, predicted_ious, log_odds

    def _add_window(self, batch: Batch, position: Any, entry: Any, pointer_entry: Any) -> None:
        """Add the mask that `search_window` retained at `position` to the memory bank."""
        tokens, logits, pointer = (array[batch.slots, position] for array in self._get_retained_arrays(batch))
        is_absent = batch.xp.zeros_like(pointer[:, 0])
        self._add_memory(batch, entry, pointer_entry, tokens, sigmoid(logits, batch.xp), is_absent, pointer)

    def _track_frame(
        self, antialias: bool, batch: Batch, windows: Any, entry: Any, pointer_entry: Any, *selection: Any
    ) -> tuple[Any, ...]:
        """Store the mask with the best predicted IoU as a memory; return its logits, IoU and log-odds."""
        xp, crops = batch.xp, batch.crop(windows, self._size, antialias=antialias)
        tokens, coarse, predicted_ious, pointers, log_odds = self._predict_masks(batch, crops, selection)
        best = xp.arange(len(batch), device=batch.device), predicted_ious.argmax(1)
        coarse, is_present = coarse[best], xp.asarray(log_odds > 0, dtype=xp.float32)
        logits = masks.get_operators(xp).resize_logits(coarse, self._size)
        mask = sigmoid(logits, xp) * is_present[:, None, None]
        self._add_memory(batch, entry, pointer_entry, tokens, mask, 1 - is_present, pointers[best])
        return coarse, predicted_ious[best], log_odds

    def _predict_masks(self, batch: Batch, crops: Any, selection: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the image tokens, the multimask logits, predicted IoUs and pointers, and the log-odds."""
        xp, bank = batch.xp, MemoryBank(batch, self._size, self._entry_count)
        fine, middle, tokens = batch.run(self.stages["image_encoder"], crops)
        conditioned = batch.run(self.stages["memory_attention"], tokens, *bank.read(*selection))
        points = xp.zeros((len(batch), 1, 2), dtype=xp.float32, device=batch.device)
        labels = xp.full((len(batch), 1), NO_POINT, dtype=xp.int64, device=batch.device)
        prompt = points, labels, xp.zeros(len(batch), dtype=xp.float32, device=batch.device)
        *outputs, log_odds = batch.run(self.stages["point_decoder"], fine, middle, conditioned, *prompt)
        return tokens, *(output[:, 1:] for output in outputs), log_odds

    def _add_memory(
        self,
        batch: Batch,
        entry: Any,
        pointer_entry: Any,
        tokens: Any,
        mask: Any,
        is_absent: Any,
        pointer: Any,
    ) -> None:
        bank = MemoryBank(batch, self._size, self._entry_count)
        bank.write(
            entry, pointer_entry, batch.run(self.stages["memory_encoder"], tokens, mask, is_absent), pointer
        )

    def _get_retained_arrays(self, batch: Batch) -> list[Any]:
        """Return the arrays with the tokens, logits and pointer of each slot's latest windows."""
        shapes = {
            "window tokens": ((self._size // TOKEN_STRIDE) ** 2, POINTER_WIDTH),
            "window logits": (self._size, self._size),
            "window pointer": (POINTER_WIDTH,),
        }
        return [
            batch.get_state(name, (RETAINED_WINDOW_COUNT, *shape), batch.xp.float32)
            for name, shape in shapes.items()
        ]
