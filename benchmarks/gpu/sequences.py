"""720p JPEG sequences in GOT-10k's layout, which are hard links to one loop of frames."""

import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from benchmarks.inputs import write_boxes
from sotlab.boxes import Image

WIDTH, HEIGHT, TARGET_WIDTH, TARGET_HEIGHT = 1280, 720, 120, 90
LOOP_LENGTH, ORBIT_RADII, PAN_RADIUS = 96, (170, 100), 24
BACKGROUND_COLOUR, TARGET_COLOUR, JPEG_QUALITY = (90, 120, 100), (40, 70, 220), 90
START_STRIDE = 37  # coprime with LOOP_LENGTH, so consecutive sequences start at different frames


class FrameLoop:
    """A textured target that orbits in front of a panning background, as JPEG files in `directory`."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir()
        rng = np.random.default_rng(0)
        self._background = generate_texture(
            rng, WIDTH + 2 * PAN_RADIUS, HEIGHT + 2 * PAN_RADIUS, BACKGROUND_COLOUR
        )
        self._target = generate_texture(rng, TARGET_WIDTH, TARGET_HEIGHT, TARGET_COLOUR)
        angles = np.linspace(0, 2 * np.pi, LOOP_LENGTH, endpoint=False)
        self._directions = np.column_stack([np.cos(angles), np.sin(angles)])
        corners = (
            np.array([WIDTH - TARGET_WIDTH, HEIGHT - TARGET_HEIGHT]) / 2 + self._directions * ORBIT_RADII
        )
        self.boxes = np.array([[*corner, TARGET_WIDTH, TARGET_HEIGHT] for corner in corners], int)
        self.directory, self.paths = directory, [directory / f"{index}.jpg" for index in range(LOOP_LENGTH)]
        with ThreadPoolExecutor() as executor:
            list(executor.map(self._write_frame, range(LOOP_LENGTH)))

    def write_dataset(self, sequences: Sequence[Sequence[int]]) -> Path:
        """Write a dataset whose `sequences` are lists of frame indices, and return its root."""
        root = Path(tempfile.mkdtemp(prefix="dataset-", dir=self.directory.parent))
        names = [f"GOT-10k_Val_{number:06d}" for number in range(1, len(sequences) + 1)]
        for name, indices in zip(names, sequences, strict=True):
            directory, wrapped = root / "val" / name, np.mod(indices, LOOP_LENGTH)
            write_boxes(directory / "groundtruth.txt", self.boxes[wrapped], "%d")
            (directory / "cover.label").write_text("8\n" * len(indices))
            (directory / "meta_info.ini").write_text(f"[METAINFO]\nresolution: ({WIDTH}, {HEIGHT})\n")
            for number, index in enumerate(wrapped, 1):
                os.link(self.paths[index], f"{directory}/{number:08d}.jpg")
        (root / "val/list.txt").write_text("\n".join(names) + "\n")
        return root

    def _write_frame(self, index: int) -> None:
        left, top = (PAN_RADIUS * (1 - self._directions[index])).astype(int)
        image = self._background[top : top + HEIGHT, left : left + WIDTH].copy()
        rows, columns = np.ogrid[-1 : 1 : TARGET_HEIGHT * 1j, -1 : 1 : TARGET_WIDTH * 1j]
        is_target = rows**4 + columns**4 <= 1
        x, y, width, height = self.boxes[index]
        image[y : y + height, x : x + width][is_target] = self._target[is_target]
        cv2.imwrite(str(self.paths[index]), image, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])


def plan_sequences(count: int, mean_length: float) -> list[range]:
    """Return the frame indices of `count` sequences of unequal lengths. A larger `count` only appends."""
    lengths = np.maximum(mean_length * np.random.default_rng(0).uniform(0.3, 1.7, count), 3).astype(int)
    return [
        range(index * START_STRIDE, index * START_STRIDE + length) for index, length in enumerate(lengths)
    ]


def generate_texture(rng: np.random.Generator, width: int, height: int, colour: tuple[int, ...]) -> Image:
    """Return noise around `colour` whose amplitude grows with its scale, as in a photograph."""
    texture = np.full((height, width, 3), colour, np.float32)
    for scale, amplitude in ((1, 3), (3, 7), (10, 14), (40, 20)):
        shape = (height // scale + 1, width // scale + 1)
        noise = rng.standard_normal((*shape, 1), np.float32) + 0.3 * rng.standard_normal(
            (*shape, 3), np.float32
        )
        texture += amplitude * cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)
    return texture.clip(0, 255).astype(np.uint8)
