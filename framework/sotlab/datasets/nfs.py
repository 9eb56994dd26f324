"""Need for Speed."""

import re
from dataclasses import replace
from pathlib import Path

from sotlab.boxes import XYWH, convert_corners
from sotlab.datasets import annotations
from sotlab.datasets.base import list_subdirectories, validate_choice
from sotlab.datasets.frames import FrameView, find_images
from sotlab.datasets.otb import OTBScoredDataset
from sotlab.datasets.sequence import Sequence
from sotlab.utils.errors import InputError
from sotlab.utils.parsing import parse_whitespace_rows, read_text

NFS_MAX_FPS = 240
NFS_PREFIX = "nfs_"  # on the file names of pytracking's repack


class NfS(OTBScoredDataset):
    """Need for Speed at an `fps` of 30 or 240, or pytracking's repack of the former."""

    size = 100
    homepage = "http://ci2cv.net/nfs/index.html"

    def __init__(self, *, root: str | Path, fps: int = 30, every: int = 1) -> None:
        super().__init__(root=root, box_format=XYWH, every=every)
        validate_choice("fps", fps, (30, NFS_MAX_FPS))
        self.fps, self.result_directory_pattern = fps, f"nfs({fps})?|{fps}"
        self.quoted_name = "nfs" if fps == 30 else "nfs240"
        stems = self.flat_annotations.names if fps == 30 else []
        self._repack_names = [stem[len(NFS_PREFIX) :] for stem in stems if stem.startswith(NFS_PREFIX)]
        # The repack's boxes were recovered from result files, so its scores differ from the original's.
        self.title = f"NfS-{fps} (pytracking's repack)" if self._repack_names else f"NfS-{fps}"

    def names(self) -> list[str]:
        return self._repack_names or list_subdirectories(self.require_path(self.root))

    def get_toolkit_directory(self, toolkit: str) -> str:
        return f"NfS/{self.fps}" if toolkit == "got10k" else f"NFS{self.fps}"

    def read(self, name: str) -> Sequence:
        sequence = self._read_repack(name) if self._repack_names else self._read_original(name)
        context = annotations.create_listed_context("nfs", name, NFS_PREFIX)
        # A result with twice the rows is a run at another frame rate.
        return replace(sequence, max_extra_rows=len(sequence) - 1, context=context)

    def _read_repack(self, name: str) -> Sequence:
        sequence = annotations.read_sequence(name, self.require_ground_truth(NFS_PREFIX + name), None)
        frames = find_images(self.root / "sequences" / name, numbers=range(1, len(sequence) + 1))
        return replace(sequence, frames=frames)

    def _read_original(self, name: str) -> Sequence:
        directory = self.root / name / str(self.fps)
        path = self.require_path(directory / f"{name}.txt")
        rows = parse_whitespace_rows(path, re.sub('".*', "", read_text(path).strip()))
        rows.check_widths((9,), "a track ID, xmin, ymin, xmax, ymax, four more numbers and a quoted label")
        boxes, frames = convert_corners(rows.values[:, 1:5]), find_images(directory / name)
        if frames is None or len(frames) != len(boxes):
            boxes = boxes[:: NFS_MAX_FPS // self.fps]  # the 30 fps directory has the 240 fps annotation
        if frames is None or len(frames) == len(boxes):
            return Sequence(name, boxes, frames)
        if abs(len(frames) - len(boxes)) > 1:
            reason = f"{len(rows.values)} rows do not fit {len(frames)} images at {self.fps} fps"
            raise InputError(f"{path}: {reason}; unpack the sequence again")
        length = min(len(frames), len(boxes))
        return Sequence(name, boxes[:length], FrameView(frames, range(length)))
