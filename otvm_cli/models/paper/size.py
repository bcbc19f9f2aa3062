"""The width and depth of the networks."""

from dataclasses import dataclass

HIDDEN_CHANNELS = 16  # channels of the refinement's hidden features


@dataclass(frozen=True)
class ModelSize:
    """Every channel count is a multiple of `width`."""

    width: int  # the channel count of the ResNet stems
    block_counts: tuple[int, int, int, int]  # for each ResNet stage


PUBLISHED_SIZE = ModelSize(64, (3, 4, 6, 3))
SMALL_SIZE = ModelSize(8, (1, 1, 2, 1))
