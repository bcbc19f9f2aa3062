"""Files that release 0.6.0 wrote.

In the two weights files, each tensor is filled with the CRC-32 of its key, modulo 1000.
`dog_alpha.png` is that release's float32 matte of every fourth pixel of the example's first frame.
"""

import lzma
import zlib
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from otvm_cli import Matter, Model
from otvm_cli.checkpoints import load_model, resolve_weights

RELEASE_DIRECTORY = Path(__file__).with_name("release_0.6.0")
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("family", ["default", "paper"])
def test_every_stored_tensor_loads_under_its_key(family, tmp_path):
    path = tmp_path / "weights.safetensors"
    path.write_bytes(lzma.decompress((RELEASE_DIRECTORY / f"{family}.safetensors.xz").read_bytes()))
    weights = resolve_weights(path)
    assert (weights.family, weights.licence) == (family, "test terms")
    state = load_model(weights, with_tracker=False).state_dict()
    assert len(state) > 100
    for key, tensor in state.items():
        assert (tensor == zlib.crc32(key.encode()) % 1000).all(), key


def test_the_default_weights_give_the_released_matte():
    with av.open(EXAMPLES / "dog.mp4") as container:
        rgb = next(container.decode(video=0)).to_ndarray(format="rgb24")[::4, ::4]
    trimap = np.asarray(Image.open(EXAMPLES / "dog-trimap.png").convert("L"))[::4, ::4]
    actual = Matter(Model("default", "cpu", "float32")).step(rgb, trimap).alpha
    expected = np.asarray(Image.open(RELEASE_DIRECTORY / "dog_alpha.png")) / 65535
    assert np.abs(actual - expected).mean() < 1e-4
