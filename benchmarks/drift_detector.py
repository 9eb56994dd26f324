"""Speed of the thesis's drift detector against a plain version of it, and whether their decisions agree."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from time import process_time

import cv2
import numpy as np
from skimage.segmentation import slic
from threadpoolctl import threadpool_limits

from sotlab.boxes import FloatArray, Image, IntArray
from sotlab.datasets.otb import OTB
from sotlab.drift.base import Observation
from sotlab.drift.proposals.base import crop_box
from sotlab.drift.thesis.detectors import SaliencyObjectnessDetector
from sotlab.drift.thesis.features import convert_to_lab
from sotlab.trackers.opencv import CSRT

DETECTOR = SaliencyObjectnessDetector()


def compute_reference_superpixels(lab: Image, count: int, smoothing: float) -> IntArray:
    """Return about `count` superpixels of the image `lab`, from scikit-image's SLIC."""
    # scikit-image scales its input to [0, 1], so the compactness is scaled alike.
    compactness = 10 / (float(lab.max()) - float(lab.min()) or 1)
    options = {"sigma": smoothing, "convert2lab": False, "enforce_connectivity": False}
    return slic(lab.astype(np.float64), count, compactness, **options)


def compute_reference_saliency(
    lab: Image, labels: IntArray, spatial_sigma: float
) -> tuple[FloatArray, FloatArray]:
    """Return Eq. 33 and the size of each region in `labels`, computed in a plain loop."""
    regions = [np.nonzero(labels == label) for label in np.unique(labels)]
    sizes = np.array([len(rows) for rows, _ in regions])
    colours = np.array([lab[region].mean(axis=0, dtype=np.float64) for region in regions])
    centres = np.array([np.mean(region, axis=1) for region in regions]) / labels.shape
    saliency = []
    for colour, centre in zip(colours, centres, strict=True):
        proximity = np.exp(-np.linalg.norm(centres - centre, axis=1) / spatial_sigma**2)
        saliency.append(np.sum(sizes * np.linalg.norm(colours - colour, axis=1) * proximity))
    return np.array(saliency), sizes


def detect_drift_reference(observation: Observation) -> bool:
    """Apply Eq. 33 to 36 to `observation`, with scikit-image's SLIC and both measures on every frame."""
    pixels, salient_fraction = crop_box(observation.image, observation.box).pixels, 0.0
    if pixels.size:
        lab = convert_to_lab(pixels)
        labels = compute_reference_superpixels(
            lab, min(100 + lab[..., 0].size // 100, 400), DETECTOR.smoothing
        )
        saliency, sizes = compute_reference_saliency(lab, labels, DETECTOR.spatial_sigma)
        salient_fraction = sizes[saliency > DETECTOR.salient_threshold * saliency.mean()].sum() / sizes.sum()
    objectness = DETECTOR.compute_objectness(observation)
    return bool((salient_fraction <= 0.375 or salient_fraction >= 0.625) and objectness <= 0.4)


def detect_drift(observation: Observation) -> bool:
    """Return the built-in detector's decision on `observation`."""
    return DETECTOR.check(observation).drifted


def generate_observations(dataset: OTB, names: list[str], length: int, step: int) -> Iterator[Observation]:
    """Yield every `step`-th of CSRT's boxes in the first `length` frames of each sequence."""
    for name in names:
        sequence, tracker = dataset.load(name), CSRT()
        frames = sequence.require_frames().read(range(min(length, len(sequence))))
        tracker.init(next(frames), sequence.boxes[0])
        for index, image in enumerate(frames):
            box = tracker.update(image).box
            if box is not None and index % step == 0:
                yield Observation(image, box)


def time_detection(detect: Callable[[Observation], bool], observation: Observation) -> tuple[bool, float]:
    """Return the result of `detect` on `observation`, and its CPU time."""
    start_time = process_time()
    return detect(observation), process_time() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=Path("../shared/data"), help="the directory that holds otb"
    )
    parser.add_argument("--quick", action="store_true", help="a few frames of two sequences")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    dataset = OTB(root=arguments.data / "otb")
    names = [name for name in dataset.names() if dataset.load(name).frames is not None]
    if not names:
        parser.error(f"no sequence in {dataset.root} has frames: set --data")
    names, length = (names[:2], 10) if arguments.quick else (names, 120)

    rows: list[list[tuple[bool, float]]] = []
    with threadpool_limits(1):
        for observation in generate_observations(dataset, names, length, step=3):
            if not rows:  # compiles and imports
                detect_drift_reference(observation), detect_drift(observation)
            rows.append(
                [
                    time_detection(detect_drift_reference, observation),
                    time_detection(detect_drift, observation),
                ]
            )
    decisions, seconds = np.transpose(rows)
    print(f"{len(rows)} boxes of csrt on {len(names)} OTB targets\n")
    print("| Detector | ms a frame | Speed-up | Drift detected | Decisions that differ |")
    print("|---|---|---|---|---|")
    for name, drifted, elapsed in zip(("plain", "saliency_objectness"), decisions, seconds, strict=True):
        speed = f"{elapsed.mean() * 1000:.1f} | {seconds[0].sum() / elapsed.sum():.1f}"
        print(f"| {name} | {speed} | {drifted.sum():.0f} | {(drifted != decisions[0]).sum()} |")


if __name__ == "__main__":
    main()
