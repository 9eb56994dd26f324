"""DAVIS scores compared with J and F computed on full frames from their definitions."""

import numpy as np
import PIL.Image
import pytest
from scipy.ndimage import distance_transform_edt, gaussian_filter

import sotlab
from tests.support import write_images, write_lines


def compute_j(ground_truth, mask):
    return (ground_truth & mask).sum() / (ground_truth | mask).sum() if (ground_truth | mask).any() else 1


def find_boundary(mask):
    boundary = np.zeros_like(mask)
    boundary[:, :-1] |= mask[:, :-1] != mask[:, 1:]
    boundary[:-1] |= mask[:-1] != mask[1:]
    boundary[:-1, :-1] |= mask[:-1, :-1] != mask[1:, 1:]
    return boundary


def compute_f(ground_truth, mask):
    first, second = find_boundary(ground_truth), find_boundary(mask)
    radius = np.ceil(0.008 * np.hypot(*ground_truth.shape))
    if not first.any() or not second.any():
        return float(first.any() == second.any())
    recall, precision = (
        (distance_transform_edt(~b)[a] <= radius).mean() for a, b in ((first, second), (second, first))
    )
    return 2 * recall * precision / (recall + precision) if recall + precision else 0


def write_label_images(directory, frames):
    directory.mkdir(parents=True)
    for number, labels in enumerate(frames):
        image = PIL.Image.fromarray(labels.astype(np.uint8))
        image.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
        image.save(directory / f"{number:05d}.png")


def make_label_images(rng, count):
    fields = gaussian_filter(rng.normal(size=(count, 120, 200)), (2, 14, 14))
    return np.digitize(fields / fields.std(), [0.6, 1.3])


@pytest.fixture
def two_objects(tmp_path):
    ground_truth = make_label_images(np.random.default_rng(0), 8)
    results = np.roll(ground_truth, (2, 3), axis=(1, 2))
    ground_truth[3], results[3:5] = 0, 0
    write_label_images(tmp_path / "r/T/pair", results)
    with_void = ground_truth.copy()
    with_void[:, 0][ground_truth[:, 0] == 0] = 255
    write_label_images(tmp_path / "davis/Annotations/480p/pair", with_void)
    write_images(tmp_path / "davis/JPEGImages/480p/pair", [f"{n:05d}.jpg" for n in range(8)], (200, 120))
    write_lines(tmp_path / "davis/ImageSets/2017/val.txt", "pair", "missing")
    return ground_truth, results


def test_each_object_is_a_sequence(tmp_path, two_objects):
    scores = sotlab.evaluate("davis", data_root=tmp_path, results=tmp_path / "r")
    assert str(scores.basis) == "DAVIS 2017 val, 2 of 61 sequences, protocol ope, rules davis, mask overlap"
    for number, row in enumerate(scores.per_sequence(), 1):
        pairs = [
            (ground_truth == number, mask == number) for ground_truth, mask in zip(*two_objects, strict=True)
        ]
        j, f = (np.mean([compute(*pair) for pair in pairs[1:-1]]) for compute in (compute_j, compute_f))
        aor = np.mean([1, *(compute_j(*pair) for pair in pairs[1:] if pair[0].any())])
        assert 0.2 < f < 0.9
        assert [row[name] for name in ("sequence", "j", "f", "jf", "aor")] == pytest.approx(
            [f"pair_{number}", j, f, (j + f) / 2, aor]
        )


def test_davis_2016_merges_the_objects(tmp_path, two_objects):
    write_lines(
        tmp_path / "davis/ImageSets/480p/val.txt",
        "/JPEGImages/480p/pair/00000.jpg /Annotations/480p/pair/00000.png",
    )
    dataset = sotlab.create("dataset", "davis", data_root=tmp_path, year=2016)
    assert dataset.names() == ["pair"]
    assert (dataset.load("pair").regions[0].pixels((120, 200)) == (two_objects[0][0] > 0)).all()


def test_mismatched_results_are_rejected(tmp_path, two_objects):
    first = tmp_path / "r/T/pair/00000.png"
    PIL.Image.open(first).convert("RGB").save(first)
    with pytest.raises(sotlab.InputError, match="indexed PNG"):
        sotlab.evaluate("davis", data_root=tmp_path, results=tmp_path / "r")
    PIL.Image.fromarray(two_objects[1][0] > 0).save(first)
    with pytest.raises(sotlab.InputError, match=r"00000\.png: black and white.*several objects"):
        sotlab.evaluate("davis", data_root=tmp_path, results=tmp_path / "r")
    first.unlink()
    with pytest.raises(sotlab.InputError, match="7 masks for 8 frames"):
        sotlab.evaluate("davis", data_root=tmp_path, results=tmp_path / "r")


def test_box_tracker_is_scored_on_masks(tmp_path, two_objects):
    settings = {"data_root": tmp_path, "sequences": "pair_1", "store": tmp_path / "store"}
    scores = sotlab.evaluate("davis", "mosse", **settings)
    (run,) = scores.runs.of("mosse", "pair_1")
    ground_truth = two_objects[0] == 1
    pairs = [
        (mask, region.pixels(mask.shape)) for mask, region in zip(ground_truth, run.regions, strict=True)
    ][1:-1]
    expected = [np.mean([compute(*pair) for pair in pairs]) for compute in (compute_j, compute_f)]
    assert [scores.totals[name][0] for name in ("j", "f")] == pytest.approx(expected)
    boxes = sotlab.evaluate("davis", results=tmp_path / "store", rules="boxes", **settings)
    assert str(boxes.basis).endswith("box overlap") and boxes.totals["aor"] > scores.totals["aor"]
