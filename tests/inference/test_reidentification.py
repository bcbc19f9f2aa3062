"""The color check within a shot, which needs no network."""

import numpy as np
import pytest

from otvm_cli.inference.reidentification import SubjectIdentifier, SubjectTemplate

RED, BLUE, GREEN = (200, 40, 30), (30, 50, 190), (40, 170, 60)


def create_frame(*colors, dtype=np.uint8):
    """Return a frame with one horizontal stripe for each color, and the stripes' mask."""
    rgb, mask = np.full((120, 160, 3), 128, np.uint8), np.zeros((120, 160), bool)
    for index, color in enumerate(colors):
        stripe = slice(20 + 30 * index, 50 + 30 * index), slice(40, 100)
        rgb[stripe], mask[stripe] = color, True
    return (rgb if dtype == np.uint8 else rgb / dtype(255)), mask


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_part_of_the_subject_is_accepted_and_another_object_is_not(dtype):
    template = SubjectTemplate.from_alpha(*create_frame(RED, BLUE, dtype=dtype))
    identifier = SubjectIdentifier(template, None)
    assert identifier.verify_mask(*create_frame(BLUE, dtype=dtype)).mask is not None
    match = identifier.verify_mask(*create_frame(GREEN, dtype=dtype))
    assert match.mask is None and match.absence_confidence > 0.9


def test_recent_colors_are_accepted():
    template, shaded = SubjectTemplate.from_alpha(*create_frame(RED)), create_frame((70, 15, 20))
    assert SubjectIdentifier(template, None).verify_mask(*shaded).mask is None
    identifier = SubjectIdentifier(template.add_colors(*shaded), None)
    assert identifier.verify_mask(*shaded).mask is not None
    assert identifier.verify_mask(*create_frame(RED)).mask is not None


def test_an_empty_alpha_has_no_template():
    assert SubjectTemplate.from_alpha(*create_frame()) is None
