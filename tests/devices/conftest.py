import pytest

from otvm_cli.inference import reidentification, segmenter
from otvm_cli.models.default import roi_tracking
from tests.default.conftest import tracker_file  # noqa: F401
from tests.training.conftest import photos  # noqa: F401


@pytest.fixture(autouse=True)
def _use_small_grids(monkeypatch, tracker_file):  # noqa: F811
    """The operators do not depend on the tracker's grid size."""
    monkeypatch.setattr(roi_tracking, "TOKEN_COUNT", 64)
    monkeypatch.setattr(segmenter, "TOKEN_COUNT", 64)
    monkeypatch.setattr(reidentification, "VIEW_SIZE", 128)
