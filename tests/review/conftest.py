from tests.pipeline.conftest import (  # noqa: F401
    _use_tmp_path_and_check_threads_joined,
    short_segments,
)
