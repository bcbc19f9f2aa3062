from typing import NamedTuple

import pytest
from hypothesis import settings

from otvm_cli.cli import main
from otvm_cli.cli.console import console
from tests.media.corpus import corpus, expected  # noqa: F401

settings.register_profile("otvm", derandomize=True, deadline=None, database=None)
settings.load_profile("otvm")


class CliResult(NamedTuple):
    code: int
    stderr: str
    stdout: str


@pytest.fixture(autouse=True)
def _unset_weights_variable(monkeypatch):
    monkeypatch.delenv("OTVM_WEIGHTS", raising=False)


@pytest.fixture
def fake_model(monkeypatch):
    """Replace every model with a fast color keyer, and return it."""
    from tests.fake_model import install

    # A batch's worker process would load the real model.
    monkeypatch.setattr("otvm_cli.batching.runner.should_run_in_process", lambda model: True)
    return install(monkeypatch.setattr)


@pytest.fixture
def otvm(capfd, monkeypatch, tmp_path):
    """Run the command line in this process, in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(console, "_width", 200)

    def run_command(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        stdout, stderr = capfd.readouterr()
        return CliResult(exit_info.value.code, stderr, stdout)

    return run_command
