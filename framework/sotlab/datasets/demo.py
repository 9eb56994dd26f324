"""A synthetic dataset with exact ground truth, rendered from a random seed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
from msgspec import Meta

from sotlab.boxes import FloatArray, Image, make_centred_boxes
from sotlab.datasets.base import Dataset
from sotlab.datasets.frames import Frames
from sotlab.datasets.sequence import Sequence
from sotlab.utils.validation import NonNegativeInt, validate_value

FRAME_SIZE = np.array([320, 240])
SPRITE_SIZE = (96, 96)
# Represents the pixels in the keys of stored runs. Change it with any change to the rendering.
RENDERER_DIGEST = "39d1a96eaff3b1e95c832a254b06727b9ccec9a83de15a4669deb5a17260cf46"
# Each sequence's attributes, with OTB's abbreviations. BC adds distractors.
SCENE_ATTRIBUTES = {
    "plain": (),
    "occlusion": ("OCC",),
    "lookalikes": ("BC",),
    "scale": ("SV",),
    "blur": ("MB",),
    "fast": ("FM",),
    "lighting": ("IV", "SV"),
    "crowd": ("BC", "OCC"),
    "chase": ("FM", "MB", "SV"),
    "everything": ("BC", "FM", "IV", "MB", "OCC", "SV"),
}


class Demo(Dataset):
    """Ten synthetic sequences of `length` frames, rendered from `scene_seed`."""

    title = "demo"
    synthetic = True

    def __init__(self, *, scene_seed: int = 0, length: int = 50, every: int = 1) -> None:
        validate_value("dataset.length", length, Annotated[int, Meta(ge=2, le=10**6)])
        validate_value("dataset.scene_seed", scene_seed, NonNegativeInt)
        self.scene_seed, self.length, self.every = scene_seed, length, every

    def names(self) -> list[str]:
        return list(SCENE_ATTRIBUTES)

    def read(self, name: str) -> Sequence:
        scene = Scene((self.scene_seed, self.names().index(name)), self.length, SCENE_ATTRIBUTES[name])
        return Sequence(name, scene.compute_trajectory(0), scene, attributes=scene.attributes)


@dataclass(frozen=True)
class Scene(Frames):
    """The rendered frames of one demo sequence."""

    seed: tuple[int, int]
    length: int
    attributes: tuple[str, ...]

    def __len__(self) -> int:
        return self.length

    def get_key_parts(self) -> list[Path | str]:
        key = f"Scene(seed={self.seed}, length={self.length}, difficulties={self.attributes})"
        return [RENDERER_DIGEST, key]

    def compute_trajectory(self, object_index: int) -> FloatArray:
        """Return integer boxes inside the frame: of the target for `object_index` 0, else of a distractor."""
        rng = np.random.default_rng([*self.seed, object_index])
        time = np.arange(self.length)[:, None]
        speed = rng.uniform(0.025, 0.045, 2) * (3.5 if "FM" in self.attributes else 1)
        # The target starts at the side, so that it crosses the occluder in the middle.
        phase = np.array([rng.uniform(0, np.pi) if object_index else -np.pi / 3, rng.uniform(0, 2 * np.pi)])
        centre = FRAME_SIZE * (0.5 + np.array([0.33, 0.25]) * np.sin(speed * time + phase))
        scale = 1.6 ** (np.sin(time / 12) * ("SV" in self.attributes))
        return np.rint(make_centred_boxes(centre, rng.uniform(32, 46, 2) * scale))

    def read(self, indices: Iterable[int]) -> Iterator[Image]:
        rng = np.random.default_rng(self.seed)
        background = _render_noise(rng, FRAME_SIZE, grids=[5, 20, 70], contrast=20)
        target = _render_noise(rng, SPRITE_SIZE, grids=[2, 6], contrast=70)
        occluder = _render_noise(rng, (34, FRAME_SIZE[1]), grids=[3, 9], contrast=30)
        sprites = [(target, self.compute_trajectory(0))]
        for number in range(1, 4 if "BC" in self.attributes else 1):
            texture = _render_noise(rng, SPRITE_SIZE, grids=[2, 6], contrast=70)
            distractor = cv2.addWeighted(target, 0.8, texture, 0.2, 0)
            sprites.insert(0, (distractor, self.compute_trajectory(number)))
        for index in indices:
            image = background.copy()
            for sprite, boxes in sprites:
                x, y, width, height = boxes[index].astype(int)
                image[y : y + height, x : x + width] = cv2.resize(sprite, (width, height))
            if "OCC" in self.attributes:
                left = (FRAME_SIZE[0] - occluder.shape[1]) // 2
                image[:, left : left + occluder.shape[1]] = occluder
            if "MB" in self.attributes:
                image = cv2.blur(image, (1 + 2 * round(10 * abs(np.sin(index / 7))), 3))
            gain = 1 - 0.7 * np.sin(index / 9) ** 2 * ("IV" in self.attributes)
            noise = np.random.default_rng([*self.seed, 0, index]).integers(0, 12, image.shape, dtype=np.uint8)
            yield cv2.addWeighted(image, gain, noise, 1, -6)


def _render_noise(rng: np.random.Generator, size: Iterable[int], grids: list[int], contrast: int) -> Image:
    """Return smooth colour noise of `size`, with one layer for each resolution in `grids`."""
    width, height = map(int, size)
    samples = (rng.normal(size=(side, side, 3)) for side in grids)
    layers = (cv2.resize(sample, (width, height), interpolation=cv2.INTER_CUBIC) for sample in samples)
    return np.clip(128 + contrast * sum(layers), 0, 255).astype(np.uint8)
