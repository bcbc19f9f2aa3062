import pytest

from otvm_cli import Model
from otvm_cli.checkpoints.hub import TRACKER
from otvm_cli.errors import OtvmError


@pytest.fixture(scope="session")
def tracker_file():
    try:
        return TRACKER.fetch()
    except OtvmError as error:
        pytest.skip(f"The tracker could not be downloaded: {error}")


@pytest.fixture(scope="session")
def model(tracker_file):
    return Model("default", "cpu")
