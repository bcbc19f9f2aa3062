from pathlib import Path

import numpy as np
import pytest
import torch

from tests.paper.seeded import create_seeded_checkpoint


@pytest.fixture(scope="session")
def authors_file(tmp_path_factory):
    """A checkpoint with the names and shapes of the authors' own."""
    path = tmp_path_factory.mktemp("authors") / "s4_OTVM.pth"
    torch.save(create_seeded_checkpoint(), path)
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def expected():
    """The output of the authors' program with that checkpoint."""
    with np.load(Path(__file__).with_name("expected.npz")) as arrays:
        return dict(arrays)
