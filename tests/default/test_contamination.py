import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from otvm_cli.models.default.contamination import remove_contaminated_foreground
from otvm_cli.models.default.trimap_decoder import classify_known_blocks

GAP = (..., slice(10, 16), slice(24, 28))  # in the outer foreground, with the background's color


def create_scene(subject_level=0.1, background_noise=0.0):
    """Return an image and class probabilities. From the left: background, unknown, subject."""
    noise = torch.randn(1, 3, 40, 60, generator=torch.Generator().manual_seed(0))
    image = 0.8 + noise * background_noise
    image[..., 22:] = subject_level
    image[GAP] = 0.8
    probabilities = torch.zeros(1, 2, 40, 60)
    probabilities[:, 0, :, :18] = 1
    probabilities[:, 1, :, 24:32], probabilities[:, 1, :, 32:] = 0.96, 1
    return image, probabilities


def find_removed_blocks(image, probabilities):
    known = classify_known_blocks(probabilities)
    result = remove_contaminated_foreground(image, known, probabilities[:, 1:])
    assert result[:, 0].equal(known[:, 0]) and (result <= known).all()
    return result[:, 1:] < known[:, 1:]


def test_only_the_gap_and_its_border_become_unknown():
    is_removed = find_removed_blocks(*create_scene())
    assert is_removed[GAP].all()
    is_removed[..., 9:17, 23:29] = False
    assert not is_removed.any()


@pytest.mark.parametrize("scene", [{"subject_level": 0.6}, {"background_noise": 0.1}])
def test_foreground_is_kept_where_color_is_ambiguous(scene):
    assert not find_removed_blocks(*create_scene(**scene)).any()


@given(st.integers(0, 2**16), st.integers(8, 40), st.integers(8, 40))
def test_interior_is_never_removed(seed, height, width):
    generator = torch.Generator().manual_seed(seed)
    image, probabilities = (x[..., :height, -width - 20 :] for x in create_scene())
    image[..., -28:] = torch.rand(1, 1, height, 28, generator=generator).round() * 0.8
    assert not find_removed_blocks(image, probabilities)[..., -28:].any()
