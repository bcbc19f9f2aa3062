import pytest


@pytest.fixture
def run_otvm(otvm):
    """Run a command that must succeed, and return its standard output."""

    def run_command(*arguments):
        result = otvm(*arguments)
        assert result.code == 0, result.stderr
        return result.stdout

    return run_command


@pytest.fixture
def get_error(otvm):
    """Run a command that must fail, and return its error line."""

    def run_command(*arguments):
        result = otvm(*arguments)
        line = result.stderr.splitlines()[-1]
        assert result.code == 1 and line.startswith("Error: "), result.stderr
        return line

    return run_command
