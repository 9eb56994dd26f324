"""UAV123."""

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from sotlab.boxes import BoxFormat
from sotlab.datasets import annotations
from sotlab.datasets.base import validate_choice
from sotlab.datasets.frames import find_images
from sotlab.datasets.otb import OTBScoredDataset
from sotlab.datasets.sequence import Sequence
from sotlab.utils.files import match_case
from sotlab.utils.names import normalize_name

UAV_FIRST_IMAGES = annotations.read_table("uav123")
UAV_ATTRIBUTES = "SV ARC LR FM FOC POC OV BC IV VC CM SOB"
UAV_10FPS = "UAV123_10fps"
# Each subset's size, and the pattern of its result directory.
UAV_SUBSETS = {
    "UAV123": (123, "uav(123)?(30fps)?"),
    "UAV20L": (20, "uav((123)?20l)?"),
    UAV_10FPS: (123, "uav(123)?10fps"),
}
UAV_SPLIT_VIDEOS = {name.rpartition("_")[0] for name in UAV_FIRST_IMAGES}  # complete only in UAV20L
UAV_LONG_VIDEOS = (
    "bike1 bird1 car1 car3 car6 car8 car9 car16 group1 group2 group3 person2 person4 person5 person7 "
    "person14 person17 person19 person20 uav1"
)


class UAV123(OTBScoredDataset):
    """UAV123, or as `subset` its long videos (UAV20L) or its copy at 10 fps (UAV123_10fps)."""

    result_prefix = "uav"
    homepage = "https://cemse.kaust.edu.sa/ivul/uav123"

    def __init__(
        self, *, root: str | Path, subset: str = "UAV123", box_format: BoxFormat | None = None, every: int = 1
    ) -> None:
        super().__init__(root=root, box_format=box_format, every=every)
        validate_choice("subset", subset, UAV_SUBSETS)
        self.title, (self.size, self.result_directory_pattern) = subset, UAV_SUBSETS[subset]
        self.quoted_name, self.bundle_name = subset.lower(), "uav123" if subset == "UAV123" else None
        unpacked = match_case(self.root / subset / "anno", depth=2)  # each archive creates such a directory
        self._top_directory = unpacked.parent if unpacked.is_dir() else self.root

    @cached_property
    def flat_annotations(self) -> annotations.FlatAnnotations:
        directory = match_case(self._top_directory / "anno" / self.title, depth=2)
        # Both frame rates have the same sequence names, so only the root's name distinguishes them.
        has_same_rate = ("10fps" in normalize_name(self.root.resolve().name)) == (self.title == UAV_10FPS)
        uses_root = has_same_rate and not directory.is_dir()
        return annotations.FlatAnnotations(self.root if uses_root else directory)

    def names(self) -> list[str]:
        if not (names := self.flat_annotations.names):
            self.require_path(self._top_directory / "anno" / self.title)
        if self.title == "UAV20L":
            return [name for name in names if name in UAV_LONG_VIDEOS.split()]
        return [name for name in names if name not in UAV_SPLIT_VIDEOS]

    def get_video_name(self, name: str) -> str:
        return re.sub(r"_\d+$", "", name)  # long videos are split into parts, such as car1_2

    def read(self, name: str) -> Sequence:
        context = annotations.create_listed_context("uav", name, prefix="uav_")
        sequence = annotations.read_sequence(name, self.require_ground_truth(name), None, context=context)
        first, frame_set = UAV_FIRST_IMAGES.get(name, 1), "UAV123"
        if self.title == UAV_10FPS:
            first, frame_set = (first - 1) // 3 + 1, UAV_10FPS
        directory = self._top_directory / "data_seq" / frame_set / self.get_video_name(name)
        frames = find_images(directory, numbers=range(first, first + len(sequence)))
        return self.flat_annotations.add_attributes(replace(sequence, frames=frames), UAV_ATTRIBUTES)
