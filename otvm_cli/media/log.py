"""Capture FFmpeg's log, which PyAV disables. Some corruption is reported only there."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import av.logging

_LOCK = threading.Lock()  # FFmpeg's log settings are process-wide


@contextmanager
def capture_errors(enabled: bool = True) -> Iterator[list]:
    """Yield a list that collects the errors that FFmpeg logs on this thread."""
    if not enabled:
        yield []
        return
    with _LOCK, av.logging.Capture(local=False), av.logging.Capture() as errors:
        level, skip_repeated = av.logging.get_level(), av.logging.get_skip_repeated()
        av.logging.set_level(av.logging.ERROR)
        av.logging.set_skip_repeated(False)
        try:
            yield errors
        finally:
            av.logging.set_level(level)
            av.logging.set_skip_repeated(skip_repeated)
