from tests.default.conftest import model, tracker_file  # noqa: F401
