import pytest

from otvm_cli.media import open_source


@pytest.fixture(scope="session")
def clip(corpus, expected):
    """Open one of the corpus's inputs by name."""
    return lambda name: open_source(corpus / expected["clips"][name]["input"])
