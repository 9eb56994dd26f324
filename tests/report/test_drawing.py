"""Drawing on YUV planes, against OpenCV's operations on BGR images."""

import cv2
import numpy as np
import pytest

from sotlab.report.drawing import MASK_OPACITY, Layer, draw_overlay, resize_to_i420
from sotlab.structures.regions import Mask, Region

RED, BACKGROUND = (43, 0, 228), (90, 140, 60)


def convert_to_bgr(planes):
    return cv2.cvtColor(planes, cv2.COLOR_YUV2BGR_I420)


@pytest.mark.parametrize("size", [(75, 51), (160, 90), (240, 135), (321, 181), (480, 270), (1001, 563)])
def test_resized_frame_matches_area_averaging(size):
    pattern = np.random.default_rng(0).integers(40, 216, (9, 16, 3), dtype=np.uint8)
    image = cv2.resize(pattern, size, interpolation=cv2.INTER_CUBIC)
    interpolation = cv2.INTER_AREA if size[0] > 160 else cv2.INTER_LINEAR
    expected = cv2.cvtColor(cv2.resize(image, (160, 90), interpolation=interpolation), cv2.COLOR_BGR2YUV_I420)
    actual = resize_to_i420(image, 160, 90)
    assert cv2.PSNR(actual[:90], expected[:90]) > 45  # luma
    assert cv2.PSNR(actual[90:], expected[90:]) > 35  # chroma, whose samples are up to half a pixel apart


def test_fine_detail_does_not_alias():
    stripes = np.tile(np.array([0, 255], np.uint8)[:, None], (360, 320, 3))
    assert np.ptp(resize_to_i420(stripes, 212, 120)[:120]) <= 1


@pytest.mark.parametrize("left", [100, 102])  # an even and an odd column of the output
def test_regions_keep_their_position_and_colour(left):
    image, mask = (
        np.full((400, 640, 3), BACKGROUND, np.uint8),
        Mask.from_pixels(np.ones((100, 100), bool), 400, 200),
    )
    regions = Region.from_box([left, 200, 100, 100]), Region(mask.get_box(), mask=mask)
    overlay = convert_to_bgr(
        draw_overlay(image, 320, None, "clip", [Layer(r, False, RED, "a") for r in regions])
    )
    tinted = MASK_OPACITY * np.array(RED) + (1 - MASK_OPACITY) * np.array(BACKGROUND)
    expected = {left // 2 + offset: RED for offset in (-1, 0, 1)} | {75: BACKGROUND, 200: RED, 225: tinted}
    np.testing.assert_allclose(overlay[125, list(expected)], list(expected.values()), atol=3)
    assert (image == BACKGROUND).all()
