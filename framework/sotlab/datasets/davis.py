"""DAVIS, and its label images: one PNG per frame, whose pixel values are object IDs."""

from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import PIL.Image
from natsort import natsorted

from sotlab.datasets.annotations import create_start_only_sequence
from sotlab.datasets.base import DiskDataset, list_subdirectories
from sotlab.datasets.frames import find_images, list_files
from sotlab.datasets.sequence import Sequence
from sotlab.structures.regions import Region, Regions
from sotlab.utils.errors import InputError
from sotlab.utils.files import match_case
from sotlab.utils.parsing import read_text
from sotlab.utils.validation import validate_value

VOID_LABEL = 255
# Object counts. 2016 has one object per video.
SIZES = {2016: {"train": 30, "val": 20, "trainval": 50}, 2017: {"train": 144, "val": 61, "trainval": 205}}


class DAVIS(DiskDataset):
    """Each object is a sequence; `year=2016` merges a video's objects. Without `ImageSets`, all are read."""

    rules = "davis"
    measures = ("jf", "j", "f", "aor", "fr")
    experiment = "baseline"
    result_directory_pattern = r"davis(\d{4})?(train|val|testdev)?|dv\d{4}(val)?"
    has_png_results = True
    homepage = "https://davischallenge.org/"

    def __init__(
        self,
        *,
        root: str | Path,
        year: int = 2017,
        split: str = "val",
        resolution: str = "480p",
        every: int = 1,
    ) -> None:
        super().__init__(root=root, every=every)
        validate_value("dataset.year", year, Literal[2016, 2017])
        self.year, self.split, self.resolution = year, str(split), str(resolution)
        self._annotations = match_case(self.root / "Annotations" / self.resolution, depth=2)
        self._image_sets = match_case(self.root / "ImageSets")
        has_splits = self._image_sets.is_dir()
        self.title = f"DAVIS {year} {split}" if has_splits else "DAVIS"
        self.size = SIZES[year].get(self.split if has_splits else "trainval", 0)
        self.quoted_name = f"davis{year}" if has_splits and split == "val" else None

    def names(self) -> list[str]:
        return list(self._objects)

    def get_video_name(self, name: str) -> str:
        return self._objects[name][0]

    def read(self, name: str) -> Sequence:
        video, object_id = self._objects[name]
        directory = self._annotations / video
        paths = list_label_images(directory) or [self.require_path(directory / "00000.png")]
        regions, size = read_masks(paths, object_id)
        frames = find_images(match_case(self.root / "JPEGImages") / self.resolution / video)
        fields = {"image_size": size, "video": None if video == name else video}
        if len(regions) == 1:
            return create_start_only_sequence(name, regions[0], frames, **fields)
        return Sequence.of(name, regions, frames, **fields)

    @cached_property
    def _objects(self) -> dict[str, tuple[str, int | None]]:
        """The video and the object ID of each sequence, by its name."""
        objects: dict[str, tuple[str, int | None]] = {}
        for video in self._list_videos():
            paths = list_label_images(self._annotations / video)
            ids = _read_object_ids(paths[0]) if paths and self.year == 2017 else [None]
            objects |= {f"{video}_{number}" if len(ids) > 1 else video: (video, number) for number in ids}
        return objects

    def _list_videos(self) -> list[str]:
        if not self._image_sets.is_dir():
            return list_subdirectories(self.require_path(self._annotations))
        if (path := match_case(self._image_sets / str(self.year) / f"{self.split}.txt")).is_file():
            return read_text(path).split()
        image_list = match_case(self._image_sets / self.resolution / f"{self.split}.txt")
        if self.year == 2016 and image_list.is_file():  # it lists each image with its mask
            return list(dict.fromkeys(Path(image).parent.name for image in read_text(image_list).split()))
        raise InputError(f"{path} is missing; set dataset.year= and dataset.split= to those of this copy")


def list_label_images(directory: Path) -> list[Path]:
    """Return the PNG files in `directory`, in frame order."""
    return [directory / name for name in natsorted(list_files(directory, (".png",)))]


def read_masks(paths: list[Path], object_id: int | None) -> tuple[Regions, tuple[int, int]]:
    """Return the masks of `object_id`, or of all objects for None, in `paths`; and the width and height."""
    first, regions = _read_labels(paths[0]), []
    has_ids = ((first > 0) & (first < VOID_LABEL)).any()
    if object_id is not None and not has_ids and first.any():
        raise InputError(f"{paths[0]}: black and white, for several objects; number the objects from 1")
    drops_void = has_ids and object_id is None  # without IDs, that value is the object itself
    for path in paths:
        labels = _read_labels(path)
        if labels.shape != first.shape:
            raise InputError(f"{path}: not the size of {paths[0].name}; give all masks the frames' size")
        pixels = labels > 0 if object_id is None else labels == object_id
        regions.append(Region.from_mask(pixels & (labels != VOID_LABEL) if drops_void else pixels))
    return Regions.of(regions), (first.shape[1], first.shape[0])


def _read_labels(path: Path) -> np.ndarray:
    try:
        with PIL.Image.open(path) as image:
            labels = np.asarray(image if image.mode in ("P", "L", "I", "I;16") else image.convert("RGB"))
    except (OSError, PIL.Image.DecompressionBombError):
        raise InputError(f"{path}: not a readable image; replace it with an intact copy") from None
    if labels.ndim == 3 and np.ptp(labels, axis=2).any():
        raise InputError(f"{path}: RGB colours do not identify the objects; save it as an indexed PNG")
    return labels[..., 0] if labels.ndim == 3 else labels


def _read_object_ids(path: Path) -> list[int | None]:
    """Return the object IDs in the label image `path`, or `[None]` for a black and white mask."""
    ids = [label for label in np.unique(_read_labels(path)).tolist() if label not in (0, VOID_LABEL)]
    if ids != list(range(1, len(ids) + 1)):
        raise InputError(f"{path}: objects must be numbered 1, 2 and so on, or one be 255, without blur")
    return ids or [None]
