import numpy as np
import pytest

from tests.evaluation.sample_data import create_disc, create_texture, write_image


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    for index, name in enumerate(["ant", "bee", "cat"]):
        alpha = create_disc(4 * index)
        weight = alpha[..., None] / 255
        photo = create_texture(index) * weight + create_texture(index + 10) * (1 - weight)
        write_image(directory / "image" / f"{name}.png", photo.astype(np.uint8))
        write_image(directory / "alpha" / f"{name}.png", alpha)
    return directory
