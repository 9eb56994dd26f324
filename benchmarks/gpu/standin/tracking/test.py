"""The stand-in's test script. As in OSTrack's, each of `--threads` processes loads a network per sequence."""

import argparse
import multiprocessing
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import cv2
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from lib.test.evaluation.local import local_env_settings


def track_sequence(name: str, parameters: str, directory: Path) -> None:
    """Run the tracker `name` with `parameters` on the sequence in `directory`, and write its boxes."""
    params = import_module(f"lib.test.parameter.{name}").parameters(parameters)
    tracker = import_module(f"lib.test.tracker.{name}").get_tracker_class()(params)
    frames: Any = (cv2.imread(str(path)) for path in sorted(directory.glob("*.jpg")))
    images = (cv2.cvtColor(frame, cv2.COLOR_BGR2RGB) for frame in frames)
    boxes = [np.loadtxt(directory / "groundtruth.txt", delimiter=",")[0].tolist()]
    tracker.initialize(next(images), {"init_bbox": boxes[0]})
    boxes += [tracker.track(image, {})["target_bbox"] for image in images]
    (results := Path(local_env_settings().results_path)).mkdir(exist_ok=True)
    np.savetxt(results / f"{directory.name}.txt", boxes, "%d", "\t")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("name", "parameters", "--dataset_name", "--threads", "--num_gpus"):
        parser.add_argument(argument)
    options = parser.parse_args()
    directories = sorted(Path(local_env_settings().got10k_path).glob("val/*/"))
    with multiprocessing.get_context("spawn").Pool(int(options.threads)) as pool:
        pool.starmap(track_sequence, [(options.name, options.parameters, path) for path in directories], 1)


if __name__ == "__main__":
    main()
