"""VOT's supervised protocol until 2019: a tracker is reinitialised five frames after each failure."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sotlab.boxes import Image
from sotlab.datasets.base import Dataset
from sotlab.datasets.sequence import Sequence
from sotlab.geometry.overlap import compute_overlaps
from sotlab.protocols.base import Protocol, ProtocolMetadata, RunRecorder, Start
from sotlab.structures.regions import BOX, Region, Regions
from sotlab.structures.runs import FAILED, RESET, RESTART_GAP, SKIPPED, STARTED, TRACKED, Run
from sotlab.structures.steps import Steps
from sotlab.structures.tracker import Tracker

MEASURES = ("eao", "failures", "accuracy", "robustness")  # accuracy alone rewards frequent resets


class Reset(Protocol):
    name = "reset"

    def get_metadata(self, dataset: Dataset) -> ProtocolMetadata:
        return ProtocolMetadata(self.name, RESET, "vot", MEASURES, ("baseline", ""))

    def get_ground_truth_inputs(self, sequence: Sequence) -> Any:
        regions, shapes = sequence.regions, None
        if regions.kind != BOX:
            corners = regions.to_quadrilaterals()
            shapes = [region.to_text() for region in regions] if corners is None else corners.tolist()
        return [regions.boxes.tolist(), shapes, sequence.annotated.tolist()]

    def starts(self, sequence: Sequence) -> list[Start]:
        # A run covers the whole sequence; frames before the first annotated one are skipped.
        return [Start(0, super().starts(sequence)[0].box)]

    def track(
        self, tracker: Tracker, sequence: Sequence, start: Start, images: Iterator[Image]
    ) -> Steps[Run]:
        recorder = RunRecorder(tracker, len(sequence))
        codes = np.full(len(sequence), SKIPPED, dtype=np.int8)
        restart_frame: int | None = 0
        for frame, image in enumerate(images):
            if restart_frame is None:
                yield from recorder.record_update(frame, image)
                codes[frame] = TRACKED
                if sequence.annotated[frame] and _is_failure(recorder.regions[frame], sequence, frame):
                    codes[frame], restart_frame = FAILED, frame + RESTART_GAP
            elif frame >= restart_frame and sequence.annotated[frame]:
                yield from recorder.record_init(frame, image, sequence.regions[frame])
                codes[frame], restart_frame = STARTED, None
        return recorder.build_run(start, codes)


def _is_failure(region: Region, sequence: Sequence, frame: int) -> bool:
    return bool(compute_overlaps(sequence.regions.take([frame]), Regions.of([region]), "raster")[0] <= 0)
