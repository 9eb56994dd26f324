"""The same work through sotlab and through its peers, on the reference data."""

import contextlib
import io
from collections.abc import Callable
from pathlib import Path
from time import process_time
from typing import Any

import cv2
import numpy as np

import sotlab
from benchmarks.timing import REFERENCE_ROOT, Row, create_empty_store, measure_min_seconds
from sotlab.boxes import is_valid_box
from sotlab.utils.files import write_text
from sotlab.utils.names import SequenceNameIndex

HEADER = ("Work", "sotlab", "Peer", "The peer takes", "Ratio")

# Each file's path, delimiter and sequence.
Files = list[tuple[Path, str | None, str]]


def measure_rows(directory: Path) -> list[Row]:
    """Return the rows of this table, with temporary files in `directory`."""
    return [*_measure_otb_scoring(directory), *_measure_vot_scoring(directory), *_measure_tracking(directory)]


def _format_row(description: str, seconds: float, peer: str, peer_seconds: float) -> Row:
    return description, f"{seconds:.2f} s", peer, f"{peer_seconds:.2f} s", f"{peer_seconds / seconds:.2f}x"


def _detect_delimiter(path: Path) -> str | None:
    return "," if "," in path.read_text()[:200] else None


def _measure_otb_scoring(directory: Path) -> list[Row]:
    from got10k.experiments import ExperimentOTB

    dataset = sotlab.create("dataset", "otb", data_root=REFERENCE_ROOT / "data")
    results, names = REFERENCE_ROOT / "results/otb_txt", SequenceNameIndex(dataset.names())
    options = {"protocol": sotlab.create("protocol", "ope"), "published": False}
    measures = {name: sotlab.create("measure", name) for name in ("auc", "precision")}
    experiment = object.__new__(ExperimentOTB)
    experiment.nbins_iou, experiment.nbins_ce = 21, 51
    # got10k cannot match these names or separators itself, so that is done for it, outside the timing.
    files = [
        (path, _detect_delimiter(path), name)
        for path in results.glob("*/*.txt")
        if (name := names.find_name(path.stem))
    ]

    annotation_files = [
        (path, _detect_delimiter(path), name)
        for path in dataset.root.glob("*/groundtruth_rect*.txt")
        if path.stat().st_size and (name := names.find_name(path.parent.name + "".join(path.suffixes[:-1])))
    ]

    def run_got10k() -> None:
        annotations = _read_annotations(annotation_files)
        for path, delimiter, name in files:
            ground_truth = annotations[name]
            boxes = np.loadtxt(path, delimiter=delimiter)[-len(ground_truth) :]
            experiment._calc_curves(*experiment._calc_metrics(boxes, ground_truth[: len(boxes)]))

    def run_sotlab(workers: int) -> None:
        store = create_empty_store(directory)
        sotlab.evaluate(dataset, results=results, measures=measures, workers=workers, store=store, **options)

    run_report = _prepare_got10k_report(experiment, directory, annotation_files, files)
    two_workers, one_worker, loop_seconds, report_seconds = measure_min_seconds(
        lambda: run_sotlab(2), lambda: run_sotlab(1), run_got10k, run_report, repeats=7
    )
    return [
        _format_row(
            "Read and score 9 trackers on OTB-100, on one core",
            one_worker,
            "got10k's `report`",
            report_seconds,
        ),
        _format_row("The same", one_worker, "got10k's functions in a lean loop", loop_seconds),
        _format_row(
            "The same, on both cores", two_workers, "got10k's functions in a lean loop", loop_seconds
        ),
    ]


def _prepare_got10k_report(
    experiment: Any, directory: Path, annotation_files: Files, files: Files
) -> Callable[[], None]:
    """Return a call of got10k's `report`, without plots and frame checks, on copies that it can parse."""

    class Annotations:
        seq_names = tuple(name for *_, name in annotation_files)

        def __len__(self) -> int:
            return len(annotation_files)

        def __getitem__(self, index: int) -> tuple[None, np.ndarray]:
            return None, _read_annotation(*annotation_files[index])

    annotations = _read_annotations(annotation_files)
    for path, delimiter, name in files:
        boxes = np.loadtxt(path, delimiter=delimiter, dtype=str)[-len(annotations[name]) :]
        write_text(directory / "results" / path.parent.name / f"{name}.txt", "\n".join(map(",".join, boxes)))
    experiment.dataset, experiment.plot_curves = Annotations(), lambda _: None
    experiment.result_dir, experiment.report_dir = directory / "results", directory / "reports"

    def run_report() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            experiment.report([path.name for path in experiment.result_dir.iterdir()])

    return run_report


def _read_annotations(annotation_files: Files) -> dict[str, np.ndarray]:
    return {name: _read_annotation(path, delimiter, name) for path, delimiter, name in annotation_files}


def _read_annotation(path: Path, delimiter: str | None, name: str) -> np.ndarray:
    return np.loadtxt(path, delimiter=delimiter)[5 * (name == "Tiger1") :]


def _measure_vot_scoring(directory: Path) -> list[Row]:
    from vot.region import calculate_overlaps
    from vot.region.io import read_trajectory

    data, results = REFERENCE_ROOT / "data/vot2018", REFERENCE_ROOT / "results/vot2018"
    dataset = sotlab.create("dataset", "vot", root=data)

    def run_vot_toolkit() -> None:
        for name in dataset.names():
            ground_truth = read_trajectory(str(data / name / "groundtruth.txt"))
            for path in results.glob(f"*/baseline/{name}/*_00?.txt"):
                calculate_overlaps(read_trajectory(str(path)), ground_truth, (1920, 1080))

    (seconds,) = measure_min_seconds(
        lambda: sotlab.evaluate(
            dataset, results=results, published=False, workers=1, store=create_empty_store(directory)
        ),
        repeats=4,
        clock=process_time,
    )
    (peer_seconds,) = measure_min_seconds(
        run_vot_toolkit, repeats=2, clock=process_time
    )  # its first run ever compiles
    return [
        _format_row(
            "Read and score 10 trackers on VOT2018, with EAO (CPU time)",
            seconds,
            "vot-toolkit, overlaps alone",
            peer_seconds,
        )
    ]


def _measure_tracking(directory: Path) -> list[Row]:
    from got10k.trackers import Tracker

    cv2.setNumThreads(1)
    dataset = sotlab.create("dataset", "otb", data_root=REFERENCE_ROOT / "data")
    sequences = [
        sequence
        for sequence in map(dataset.load, dataset.names())
        if sequence.frames and is_valid_box(sequence.boxes[0])
    ]
    videos = [
        ([str(path) for path in sequence.frames.get_key_parts()], sequence.boxes[0].astype(int).tolist())
        for sequence in sequences
    ]

    def run_opencv_loop() -> None:
        for paths, box in videos:
            tracker: Any = cv2.TrackerCSRT.create()  # type: ignore[attr-defined]
            tracker.init(cv2.imread(paths[0]), box)
            for path in paths[1:]:
                tracker.update(cv2.imread(path))

    class Got10kCSRT(Tracker):
        def init(self, image: object, box: list[int]) -> None:
            self.tracker = cv2.TrackerCSRT.create()  # type: ignore[attr-defined]
            self.tracker.init(cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2BGR), box)

        def update(self, image: object) -> object:
            return self.tracker.update(cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2BGR))[1]

    def run_got10k() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            for paths, box in videos:
                Got10kCSRT("csrt").track(paths, box)

    def run_sotlab(workers: int) -> None:
        sotlab.evaluate(
            dataset, "csrt", workers=workers, store=directory / f"store{workers}", published=False
        )

    opencv_seconds, one_worker, two_workers, peer_seconds = measure_min_seconds(
        run_opencv_loop, lambda: run_sotlab(1), lambda: run_sotlab(2), run_got10k, repeats=1
    )
    description = f"Track {sum(map(len, sequences))} OTB frames with CSRT, store and score"
    return [
        _format_row(f"{description}: one worker", one_worker, "a bare OpenCV loop", opencv_seconds),
        _format_row("The same: two workers", two_workers, "one worker", one_worker),
        _format_row("The same: two workers", two_workers, "got10k's loop", peer_seconds),
    ]
