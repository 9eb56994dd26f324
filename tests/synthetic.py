"""Synthetic benchmarks and stub networks: the demo's scenes, random weights and a template matcher."""

import zlib

import cv2
import numpy as np

from sotlab.datasets.demo import Demo, Scene
from sotlab.datasets.otb import OTB_TARGETS
from sotlab.structures.steps import PortableNetwork
from sotlab.trackers.siamese.tracker import SiameseStages
from tests.support import format_box_rows, write_lines


class StubNetwork(PortableNetwork):
    """A NumPy function as a network, for both the CPU and the batched driver."""

    def __init__(self, function):
        self.function = function

    def run_on_cpu(self, inputs):
        return self.function(*inputs)

    def get_module(self):
        import torch

        def run_batch(*batches):
            outputs = [self.function(*map(np.asarray, inputs)) for inputs in zip(*batches, strict=True)]
            if isinstance(outputs[0], np.ndarray):
                return torch.tensor(np.array(outputs))
            return [torch.tensor(np.array(column)) for column in zip(*outputs, strict=True)]

        return run_batch


def create_matching_stages(_=None):
    """Return a template matcher, at a single scale, that replaces NanoTrack's network."""
    return SiameseStages(*map(StubNetwork, (_compute_features, _crop_template, _match_template)))


def _compute_features(patch):
    small = cv2.resize(patch, (24, 24), interpolation=cv2.INTER_AREA).astype(np.float32)
    small += 0.01 - small[4:-4, 4:-4].mean(axis=(0, 1))
    return small.reshape(6, 4, 6, 12).transpose(1, 3, 0, 2).reshape(48, 6, 6)


def _crop_template(crop):
    return (cv2.pyrDown(crop)[20:44, 20:44].copy(),)


def _match_template(crop, template):
    """Return the logits and box of the best match in each of 15 by 15 cells."""
    similarity = cv2.matchTemplate(cv2.pyrDown(crop), template, cv2.TM_CCOEFF_NORMED)[:104, :104]
    cells = np.pad(similarity, 8, constant_values=-1).reshape(15, 8, 15, 8).swapaxes(1, 2).reshape(15, 15, 64)
    dy, dx = 2 * (np.array(np.divmod(cells.argmax(axis=2), 8)) - 4)
    log_odds = 80 * (cells.max(axis=2) - 0.85)
    sides = 32 + np.array([-dx, -dy, dx, dy])
    return np.array([0 * log_odds, log_odds], np.float32), sides.astype(np.float32)


class DemoAsOtb:
    """Loads a demo scene of similar difficulty for each OTB sequence that tests name."""

    def load(self, name):
        if name in ("Skiing", "DragonBaby"):  # fast motion
            return Demo(length=600, every=5).load("fast")
        return Demo(length=130, scene_seed=zlib.crc32(name.encode()) % 100).load("plain")


def write_otb(root, with_frames=()):
    """Write synthetic annotations of all 100 targets, and frames for the sequences `with_frames`."""
    for index, (name, metadata) in enumerate(OTB_TARGETS.items()):
        (first, last), (video, _, target) = metadata["images"], name.partition("-")
        scene = Scene((0, index), last - first + 1 + metadata.get("trimmed", 0), ())
        file = f"groundtruth_rect.{target}.txt" if target else "groundtruth_rect.txt"
        write_lines(root / video / file, *format_box_rows(scene.compute_trajectory(0).astype(int)))
        if name in with_frames:
            write_frames(root / video / "img", scene, "{:04d}.jpg", first)
    return root


def write_frames(directory, frames, pattern, first=1):
    directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(frames.read(range(len(frames))), first):
        cv2.imwrite(str(directory / pattern.format(index)), image)


def write_davis(root, name, sequence):
    write_frames(root / "JPEGImages/480p" / name, sequence.frames, "{:05d}.jpg", first=0)
    (directory := root / "Annotations/480p" / name).mkdir(parents=True)
    for index, region in enumerate(sequence.regions):
        cv2.imwrite(
            str(directory / f"{index:05d}.png"), region.pixels(sequence.frame_size[::-1]).view(np.uint8)
        )


def write_results(directory, dataset, names=None, seed=0):
    """Write a result file for each sequence: the ground truth with Gaussian noise."""
    rng = np.random.default_rng(seed)
    for name in names or dataset.names():
        boxes = dataset.load(name).boxes
        write_lines(
            directory / f"{name}.txt", *format_box_rows((boxes + rng.normal(0, 2, boxes.shape)).round(2))
        )
    return directory


def write_vot(root, results, names=("bag", "basketball")):
    """Write VOT's layout without frames, and a tracker's runs in one pass and with one reset."""
    for index, name in enumerate(names):
        boxes = Scene((1, index), 120, ()).compute_trajectory(0)
        write_lines(root / name / "groundtruth.txt", *format_box_rows(boxes))
        rows = format_box_rows(boxes + 3)
        write_lines(results / f"unsupervised/{name}/{name}_001.txt", 1, *rows[1:])
        write_lines(results / f"baseline/{name}/{name}_001.txt", 1, *rows[1:50], 2, *[0] * 4, 1, *rows[56:])
    return root
