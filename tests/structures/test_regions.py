import cv2
import numpy as np
import pytest

import sotlab
from sotlab.formats.trajectories import encode_binary, read_binary
from sotlab.geometry.overlap import compute_overlaps
from sotlab.structures.region_files import read_regions
from sotlab.structures.regions import Region, Regions
from tests.support import write_lines


def make_random_masks(seed, count=40):
    rng = np.random.default_rng(seed)
    return [rng.random((30, 50)) < rng.choice([0, 0.002, 0.5, 0.99, 1]) for _ in range(count)]


def test_masks_round_trip_through_every_format(tmp_path):
    first, second = make_random_masks(0), make_random_masks(1)
    first_regions, second_regions = (Regions.of([*map(Region.from_mask, masks)]) for masks in (first, second))
    (tmp_path / "a.bin").write_bytes(encode_binary(list(first_regions)))
    text = write_lines(tmp_path / "a.txt", *(region.to_text() for region in first_regions))
    for regions in (first_regions, read_regions(text).regions, read_binary(tmp_path / "a.bin").regions):
        for region, pixels in zip(regions, first, strict=True):
            assert (region.pixels(pixels.shape) == pixels).all()
            assert tuple(np.nan_to_num(region.box)) == cv2.boundingRect(pixels.view(np.uint8))
        expected = [(a & b).sum() / max((a | b).sum(), 1) for a, b in zip(first, second, strict=True)]
        assert compute_overlaps(regions, second_regions, "pixels") == pytest.approx(expected)


def test_toolkit_reads_binary_files_with_long_run_lengths(tmp_path):
    pixels = np.ones((400, 500), dtype=bool)
    pixels[5:300] = False
    rows = [
        1,
        Region.from_mask(pixels, -3, 7),
        Region.from_polygon([1, 1, 9, 1, 5, 8]),
        Region.from_box([1, 2, 3, 4]),
    ]
    (tmp_path / "a.bin").write_bytes(encode_binary(rows))
    code, mask, polygon, box = pytest.importorskip("vot.region.io").read_trajectory(str(tmp_path / "a.bin"))
    assert (code.code, mask.offset, polygon.size, str(box)) == (1, (-3, 7), 3, "1.0,2.0,3.0,4.0")
    assert (mask.mask == pixels).all()


def test_rasterized_polygon_has_the_expected_area():
    diamond = Region.from_polygon([(50, 10), (90, 50), (50, 90), (10, 50)])
    assert diamond.pixels((100, 100)).sum() == pytest.approx(3200, abs=80)
    assert (diamond.pixels((20, 30), 40, 5) == diamond.pixels((100, 100))[5:25, 40:70]).all()


def test_corrupt_files_are_read_or_rejected(tmp_path):
    rng = np.random.default_rng(0)
    regions = [Region.from_mask(pixels[:6, :9]) for pixels in make_random_masks(2, 6)]
    rows = [1, *regions, Region.from_polygon([1, 1, 9, 1, 5, 8, 2, 7])]
    contents = {
        read_binary: encode_binary(rows),
        read_regions: "\n".join(r.to_text() for r in regions).encode(),
    }
    rejected_count = 0
    for read, original in list(contents.items()) * 300:
        content = np.frombuffer(original, np.uint8).copy()
        content[rng.integers(len(content), size=2)] = rng.choice(list(b"\x00\x03\xff-,9m\n"), 2)
        (tmp_path / "a").write_bytes(content[: rng.choice([len(content), rng.integers(len(content))])])
        try:
            parsed = read(tmp_path / "a").regions
        except sotlab.InputError:
            rejected_count += 1
        else:
            assert set(compute_overlaps(parsed, parsed, "pixels")) <= {0, 1}
    assert 100 < rejected_count < 600


def test_polygon_fully_overlaps_its_rasterization():
    rng = np.random.default_rng(0)
    corners = [rng.uniform(-20, 70, (rng.integers(3, 9), 2)).round(rng.integers(2)) for _ in range(300)]
    polygons = [Region.from_polygon(points) for points in corners]
    rasterized = [region.pixels((40, 50)) for region in polygons]
    masks = Regions.of([Region.from_mask(pixels) for pixels in rasterized])
    overlaps = compute_overlaps(Regions.of(polygons), masks, "pixels", (50, 40))
    assert overlaps.tolist() == [pixels.any() for pixels in rasterized]


def test_float_scores_are_rejected_as_a_mask():
    assert Region.from_mask([[-5, 5, -5]]).box.tolist() == [1, 0, 1, 1]
    with pytest.raises(ValueError, match="float64"):
        Region.from_mask([[0.01, 0.99]])


@pytest.mark.filterwarnings("error")
def test_polygon_with_extreme_corners_is_clipped():
    pixels = Region.from_polygon([2, 0, 1e308, 0, 1e308, 4, 2, 4]).pixels((8, 10))
    assert pixels.sum() == pixels[:4, 2:].size == pixels[:4, 2:].sum()
