"""Overlaps compared with the VOT and GOT-10k toolkits."""

import numpy as np
import pytest

from sotlab.boxes import get_bounding_boxes, make_centred_boxes
from sotlab.formats.trajectories import read_binary
from sotlab.geometry.overlap import compute_overlaps
from sotlab.measures.rules import get_rules
from sotlab.structures.region_files import read_regions
from sotlab.structures.regions import Regions
from sotlab.structures.runs import RESET
from tests import toolkit

KINDS = ("box", "polygon", "mask")


@pytest.mark.parametrize("suffix", ["txt", "bin"])
@pytest.mark.parametrize("has_ignored", [False, True])
def test_overlaps_of_random_regions_match_the_toolkit(tmp_path, suffix, has_ignored, monkeypatch):
    rng, read = np.random.default_rng(0), pytest.importorskip("vot.region.io").read_trajectory
    # Numba would take over a minute to compile it for every combination of region types.
    raster = pytest.importorskip("vot.region.raster")
    monkeypatch.setattr(raster, "_calculate_overlap", raster._calculate_overlap.py_func)
    centres = rng.uniform(-10, 130, (3000, 2))

    def write_random_regions(name):
        sizes = [None if rng.random() < 0.8 else rng.integers(1, 3, 2) for _ in centres]
        regions = [
            toolkit.make_random_region(rng, rng.choice(KINDS), centre + rng.normal(0, 3, 2), size)
            if rng.random() < 0.95
            else [toolkit.make_empty_mask(), toolkit.import_region_module().Special(0)][rng.integers(2)]
            for centre, size in zip(centres, sizes, strict=True)
        ]
        path = toolkit.write_regions(tmp_path / f"{name}.{suffix}", regions)
        parsed = read_binary(path) if suffix == "bin" else read_regions(path, any_polygon=True)
        return read(str(path)), parsed.regions

    (toolkit_first, first), (toolkit_second, second) = map(write_random_regions, "ab")
    toolkit_ignored, ignored = write_random_regions("c") if has_ignored else (None, None)
    calculate_overlaps = toolkit.import_region_module().calculate_overlaps
    expected = calculate_overlaps(toolkit_first, toolkit_second, toolkit.SIZE, toolkit_ignored)
    assert 0.05 < np.mean(expected) < 0.5
    actual = compute_overlaps(first, second, "toolkit", toolkit.SIZE, ignored)
    assert actual == pytest.approx(expected, abs=1e-12)


def test_overlaps_of_real_masks_match_the_toolkit(reference_root):
    read = pytest.importorskip("vot.region.io").read_trajectory
    for path in (reference_root / "data/vot_masks").glob("*/groundtruth.txt"):
        reference, parsed = read(str(path)), read_regions(path).regions
        expected = toolkit.import_region_module().calculate_overlaps(
            reference[1:], reference[:-1], (640, 480)
        )
        actual = compute_overlaps(parsed.take(slice(1, None)), parsed.take(slice(-1)), "toolkit", (640, 480))
        assert actual == pytest.approx(expected, abs=1e-12), path


def make_rotated_and_aligned_boxes(count=150):
    rng = np.random.default_rng(0)
    centre, size = rng.uniform(20, 180, (count, 1, 2)), rng.uniform(30, 90, (count, 1, 2))
    rotations = np.exp(2j * rng.random((count, 1)))
    offsets = ([[-1, -1], [1, -1], [1, 1], [-1, 1]] * size / 2) @ [1, 1j] * rotations
    polygons = (centre + np.stack([offsets.real, offsets.imag], axis=2)).reshape(count, 8)
    boxes = make_centred_boxes(centre[:, 0] + rng.normal(0, 9, (count, 2)), 50)
    return Regions(get_bounding_boxes(polygons), polygons), Regions(boxes)


@pytest.mark.parametrize(("rules", "expected"), [("vot", 0.375), ("vot_toolkit", 1 / 3), ("exact", 1 / 3)])
def test_overlap_of_two_boxes_under_each_rule(rules, expected):
    first, second = (Regions(np.array([[x, 10.0, 10, 10]])) for x in (10, 15))
    assert compute_overlaps(first, second, get_rules(rules, RESET).overlap) == pytest.approx([expected])


def test_exact_overlap_matches_got10k():
    poly_iou = pytest.importorskip("got10k.utils.metrics").poly_iou
    ground_truth, boxes = make_rotated_and_aligned_boxes()
    actual = compute_overlaps(ground_truth, boxes, get_rules("exact", RESET).overlap)
    assert actual == pytest.approx(poly_iou(ground_truth.polygons, boxes.boxes), abs=1e-4)


def test_pixel_overlap_matches_the_vot_toolkit():
    region = pytest.importorskip("vot.region")
    ground_truth, boxes = make_rotated_and_aligned_boxes()
    polygons = [
        region.Polygon([tuple(point) for point in row.reshape(4, 2)]) for row in ground_truth.polygons
    ]
    expected = region.calculate_overlaps(
        polygons, [region.Rectangle(*box) for box in boxes.boxes], (200, 190)
    )
    actual = compute_overlaps(ground_truth, boxes, get_rules("vot_toolkit", RESET).overlap, (200, 190))
    assert actual == pytest.approx(expected, abs=1e-9)
