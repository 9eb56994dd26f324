"""Seeded hard clips from real sequences: skipped frames, occlusion, distractors, out-of-view targets."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import cos, sin

import cv2
import numpy as np

from sotlab.boxes import Box, FloatArray, Image, compute_iou, get_centres, is_valid_box, make_centred_boxes
from sotlab.datasets.sequence import Sequence

MAX_CLIP_LENGTH = 70
ABSENT_OCCLUSION_RATIO = 0.75  # a target that is covered by more than this is absent
SMALL_SIDE = 24  # pixels

# In sizes of the target, and speeds in those a frame, relative to the target.
OCCLUDER_SCALE, OCCLUDER_SPEED = 2.5, 0.2
POLE_WIDTH, POLE_SPACING, POLE_SPEED = 0.9, 3.5, 0.15
TWIN_DISTANCE, TEAM_SPEED = 1.25, 0.1


@dataclass(frozen=True)
class Clip:
    name: str
    frames: list[Image]
    boxes: FloatArray

    @property
    def frame_indices(self) -> FloatArray:
        return np.arange(len(self.frames), dtype=float)

    @property
    def trajectory(self) -> FloatArray:
        """The boxes, interpolated over unannotated frames."""
        is_annotated = is_valid_box(self.boxes)
        return np.stack(
            [
                np.interp(self.frame_indices, self.frame_indices[is_annotated], column)
                for column in self.boxes[is_annotated].T
            ],
            axis=1,
        )


Augmentation = Callable[[Clip, np.random.Generator], Clip]


def add_occluder(clip: Clip, rng: np.random.Generator) -> Clip:
    """Slide a patch of the background across the target, in the first half of `clip`."""
    indices, trajectory = clip.frame_indices, clip.trajectory
    reach = (1 + OCCLUDER_SCALE) / 2
    speed = max(OCCLUDER_SPEED, 5 * reach / len(indices))  # faster in a short clip, so that it passes
    crossing = reach / speed + 2 + rng.uniform(0, len(indices) / 5)
    heading = rng.choice([(1, 0), (-1, 0), (0, 1), (0, -1)])
    size = trajectory[round(crossing), 2:]
    occluders = make_centred_boxes(
        get_centres(trajectory) + np.outer(indices - crossing, heading) * speed * size, size * OCCLUDER_SCALE
    )
    return _occlude_target(clip, occluders, rng)


def add_poles(clip: Clip, rng: np.random.Generator) -> Clip:
    """Move three narrow occluders across the target of `clip`."""
    trajectory = clip.trajectory
    size = np.median(trajectory[:, 2:], axis=0) * (POLE_WIDTH, 4)
    for index in range(3):
        offsets = (2 + index * POLE_SPACING - POLE_SPEED * clip.frame_indices) * trajectory[:, 2]
        clip = _occlude_target(
            clip, make_centred_boxes(get_centres(trajectory) + np.outer(offsets, (1, 0)), size), rng
        )
    return clip


def add_adjacent_distractor(clip: Clip, rng: np.random.Generator) -> Clip:
    """Slide a copy of the initial target out from behind the target, and keep it adjacent."""
    trajectory, frames = clip.trajectory, list(clip.frames)
    side = np.sign(frames[0].shape[1] / 2 - get_centres(trajectory)[:, 0].mean())
    distances = TWIN_DISTANCE * np.clip((clip.frame_indices - rng.uniform(8, 20)) / 12, 0, 1)
    for index in np.flatnonzero(distances):
        box = trajectory[index]
        adjacent_box = box + np.array([side * distances[index] * box[2], 0, 0, 0])
        background = _blend_patch(frames[index], adjacent_box, clip.frames[0], trajectory[0])
        frames[index] = _blend_patch(background, box, frames[index], box)
    return replace(clip, frames=frames)


def add_passing_distractors(clip: Clip, rng: np.random.Generator) -> Clip:
    """Move three copies of the target, from other frames, past it. The last passes in front."""
    trajectory, frames = clip.trajectory, list(clip.frames)
    for is_in_front in (False, False, True):
        crossing_index, lag = rng.uniform(0.3, 0.9) * len(frames), int(rng.integers(5, 15))
        heading = np.array([rng.choice([-1, 1]), rng.uniform(-0.3, 0.3)])
        lateral_offset = np.array([0, rng.choice([-1, 1]) * rng.uniform(0.3, 0.9)])
        speed = max(TEAM_SPEED, 1.5 / crossing_index)
        for index, box in enumerate(trajectory):
            source_index = abs(index - lag) % len(frames)
            offset = (lateral_offset + (index - crossing_index) * speed * heading) * box[2:]
            frame = _blend_patch(
                frames[index],
                box + np.append(offset, (0, 0)),
                clip.frames[source_index],
                trajectory[source_index],
            )
            frames[index] = frame if is_in_front else _blend_patch(frame, box, frames[index], box)
    return replace(clip, frames=frames)


def pan_out_of_view(clip: Clip, rng: np.random.Generator) -> Clip:
    """Pan until the target is out of view, and bring it back at another height."""
    trajectory, extent = clip.trajectory, np.array(clip.frames[0].shape[1::-1])
    keyframes = len(trajectory) * (rng.uniform(0.15, 0.3) + np.array([0, 0.12, 0.27, 0.39]))
    is_left = get_centres(trajectory)[:, 0].mean() < extent[0] / 2
    exit_shift = (
        -trajectory[:, 0] - 1.5 * trajectory[:, 2]
        if is_left
        else extent[0] - trajectory[:, 0] + trajectory[:, 2] / 2
    )
    rise = 0.3 * extent[1] * np.sign(extent[1] / 2 - get_centres(trajectory)[:, 1].mean())
    horizontal, vertical = (
        np.interp(clip.frame_indices, keyframes, [0, 1, 1, 0]),
        np.interp(clip.frame_indices, keyframes, [0, 0, 1, 1]),
    )
    return _transform_frames(clip, 1, np.stack([exit_shift * horizontal, rise * vertical], axis=1))


def shrink_scene(clip: Clip, rng: np.random.Generator) -> Clip:
    """Shrink the scene of `clip` within a frame of the same size."""
    scale = min(SMALL_SIDE / np.sqrt(clip.boxes[0, 2:].prod()), 1)
    margin = (1 - scale) * np.array(clip.frames[0].shape[1::-1]) / 2
    return _transform_frames(clip, scale, np.tile(margin, (len(clip.frames), 1)))


# Each has its step through the source, where a negative one plays backwards, and its augmentations.
SCENARIOS: dict[str, tuple[int, tuple[Augmentation, ...]]] = {
    "fifth": (5, ()),
    "occluded": (-2, (add_occluder,)),
    "twin": (2, (add_adjacent_distractor,)),
    "team": (-1, (add_passing_distractors,)),
    "team-occluded": (1, (add_passing_distractors, add_occluder)),
    "poles": (1, (shrink_scene, add_poles)),
    "leaving": (-2, (shrink_scene, pan_out_of_view)),
}


def generate_stress_clips(video: Sequence) -> Iterator[Clip]:
    """Yield a clip of `video` for each scenario."""
    for scenario, (step, augmentations) in SCENARIOS.items():
        name, direction = f"{video.name}/{scenario}", np.sign(step)
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        annotated = np.flatnonzero(is_valid_box(video.boxes))[::direction]
        start = annotated[rng.integers(len(annotated) // 8 + 1)]
        indices = np.arange(start, len(video) if direction > 0 else -1, step)[:MAX_CLIP_LENGTH]
        frames = list(video.require_frames().read(sorted(indices.tolist())))[::direction]
        clip = Clip(name, frames, video.boxes[indices])
        for augment in augmentations:
            clip = augment(clip, rng)
        yield clip


def generate_long_sequence(video: Sequence, length: int) -> Iterator[tuple[Image, Box]]:
    """Yield `length` grey frames that loop the start of `video`, with slow rotation and lighting changes."""
    span = min(len(video), MAX_CLIP_LENGTH) - 1
    frames = [
        cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY) for frame in video.require_frames().read(range(span + 1))
    ]
    rows, columns = np.indices(frames[0].shape, np.float32)
    for time in range(length):
        index = span - abs(time % (2 * span) - span)
        box, (x, y) = video.boxes[index], get_centres(video.boxes[index]).tolist()
        illumination = (
            ((columns - x) * cos(time / 47) + (rows - y) * sin(time / 47)) * 4 / float(box[2:].sum())
        )
        frame = cv2.convertScaleAbs(frames[index] * np.exp(0.4 * sin(time / 83) * np.tanh(illumination)))
        rotation = cv2.getRotationMatrix2D((x, y), 25 * sin(time / 37) * sin(time / 110), 1)
        frame = cv2.warpAffine(frame, rotation, frame.shape[::-1], borderMode=cv2.BORDER_REPLICATE)
        yield cv2.cvtColor(frame, cv2.COLOR_GRAY2BGR), box


def _transform_frames(clip: Clip, scale: float, shifts: FloatArray) -> Clip:
    extent = clip.frames[0].shape[1::-1]
    # A flat background around the scene would make every target stand out, and a mirror would copy it.
    background = cv2.resize(cv2.flip(cv2.resize(clip.frames[0], None, fx=0.1, fy=0.1), 0), extent)
    frames = [
        _paste_image(
            background, cv2.resize(frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA), shift
        )
        for frame, shift in zip(clip.frames, shifts, strict=True)
    ]
    boxes = clip.boxes * scale + np.pad(shifts.round(), ((0, 0), (0, 2)))
    boxes[_compute_covered_fraction(boxes, np.array([[0, 0, *extent]])) < 1 - ABSENT_OCCLUSION_RATIO] = np.nan
    return Clip(clip.name, frames, boxes)


def _occlude_target(clip: Clip, occluders: FloatArray, rng: np.random.Generator) -> Clip:
    texture = _sample_background(clip.frames[0], clip.boxes[0], occluders[0, 2:], rng)
    frames = [
        _paste_image(frame, texture, occluder[:2])
        for frame, occluder in zip(clip.frames, occluders, strict=True)
    ]
    boxes = clip.boxes.copy()
    boxes[1:][_compute_covered_fraction(boxes, occluders)[1:] > ABSENT_OCCLUSION_RATIO] = np.nan
    return Clip(clip.name, frames, boxes)


def _compute_covered_fraction(boxes: FloatArray, others: FloatArray) -> FloatArray:
    low = np.maximum(boxes[:, :2], others[:, :2])
    high = np.minimum(boxes[:, :2] + boxes[:, 2:], others[:, :2] + others[:, 2:])
    return np.maximum(high - low, 0).prod(axis=1) / np.maximum(boxes[:, 2:].prod(axis=1), 1)


def _paste_image(frame: Image, image: Image, corner: FloatArray) -> Image:
    shift = np.column_stack([np.eye(2), corner.round()])
    extent = frame.shape[1::-1]
    return cv2.warpAffine(image, shift, extent, frame.copy(), cv2.INTER_NEAREST, cv2.BORDER_TRANSPARENT)


def _blend_patch(frame: Image, destination: Box, source: Image, box: Box) -> Image:
    """Return `frame` with the `box` of `source` blended in at `destination`."""
    scale = destination[2:] / box[2:]
    warp = np.column_stack([np.diag(scale), destination[:2] - scale * box[:2]])
    warped = cv2.warpAffine(source, warp, frame.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
    horizontal, vertical = (
        ((np.arange(length, dtype=np.float32) - centre) / (side / 2)) ** 4
        for length, centre, side in zip(
            frame.shape[1::-1], get_centres(destination), destination[2:], strict=True
        )
    )
    weights = np.clip(1.6 - horizontal - vertical[:, None], 0, 1).astype(np.float32)
    return cv2.blendLinear(warped, frame, weights, 1 - weights)


def _sample_background(frame: Image, target: FloatArray, size: FloatArray, rng: np.random.Generator) -> Image:
    """Return a mirrored patch of `frame` away from `target`, resized to `size`."""
    extent = np.array(frame.shape[1::-1])
    crop_size = np.minimum(size, extent / 3).astype(int)
    candidates = np.hstack([rng.integers(0, extent - crop_size, (50, 2)), np.tile(crop_size, (50, 1))])
    x, y, width, height = candidates[compute_iou(candidates, target).argmin()]
    return cv2.resize(cv2.flip(frame[y : y + height, x : x + width], 1), np.rint(size).astype(int).tolist())
