import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otvm_cli.annotations import add_unknown_band, remove_small_components


@pytest.mark.parametrize(("height", "width"), [(100, 4), (1080, 13), (2160, 26)])
def test_the_band_scales_with_the_frame_and_omits_its_border(height, width):
    mask = np.zeros((height, height + 40), bool)
    mask[:, : height // 2] = True
    levels = add_unknown_band(mask)
    edge = height // 2
    row = [255] * (edge - width) + [128] * 2 * width + [0] * (height + 40 - edge - width)
    assert (levels == row).all()


def test_thin_limbs_and_small_subjects_keep_foreground_and_strands_do_not():
    mask = np.zeros((1080, 1200), bool)
    mask[100:500, 100:500] = mask[500:900, 200:208] = mask[700:706, 900:906] = True
    mask[300, 500:700] = True
    levels = add_unknown_band(mask)
    assert (levels[520:890, 204] == 255).all() and levels[703, 903] == 255
    assert (levels[300, 500:700] == 128).all()


@settings(max_examples=60)
@given(st.lists(st.tuples(*[st.integers(0, 59)] * 2, st.integers(0, 15)), min_size=1, max_size=4))
def test_some_foreground_is_kept_and_it_never_touches_background(discs):
    mask = np.zeros((60, 60), np.uint8)
    for x, y, radius in discs:
        cv2.circle(mask, (x, y), radius, 255, -1)
    levels = add_unknown_band(mask)
    assert (levels == 255).any()
    assert mask[levels == 255].all() and not mask[levels == 0].any()
    assert cv2.erode(levels, np.ones((5, 5), np.uint8))[levels == 255].all()


def test_small_components_are_removed_unless_they_were_clicked():
    mask = np.zeros((200, 200), bool)
    mask[:100, :100] = mask[150:170, :20] = mask[150:153, 150:153] = mask[20:23, 150:153] = True
    cleaned = remove_small_components(mask, [(151.5, 21), (120, 120)])
    assert np.argwhere(cleaned != mask).tolist() == [
        [y, x] for y in range(150, 153) for x in range(150, 153)
    ]
    assert not remove_small_components(np.zeros((9, 9), bool), [(3, 3)]).any()
