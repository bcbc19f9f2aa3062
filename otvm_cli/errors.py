"""The exceptions that users see, and their translation from system errors."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager


class OtvmError(Exception):
    """An error that the user can correct. Its message is one line: the cause, then the remedy."""


class ModelLoadError(OtvmError):
    """The weights, device or precision cannot be used, so every clip of a batch would fail."""


class OverwriteRequiredError(OtvmError):
    """The run would replace files or discard unfinished work, and `overwrite` is not set."""


# torch and OpenCV raise RuntimeError or cv2.error for these, so only the message identifies them.
_GPU_OUT_OF_MEMORY = re.compile(r"(CUDA|MPS|HIP).{0,20}out of memory|CUBLAS_STATUS_ALLOC_FAILED")
_HOST_OUT_OF_MEMORY = re.compile(
    r"(can't|cannot) allocate memory|not enough memory|insufficient memory|bad_alloc"
    r"|can't start new thread",
    re.IGNORECASE,
)
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def translate_errors() -> Iterator[None]:
    """Raise OtvmError for out-of-memory and file system errors. Others keep their traceback."""
    try:
        yield
    except OtvmError:
        raise
    except Exception as error:
        if (message := _format_system_error(error)) is None:
            raise
        raise OtvmError(message) from error


def _format_system_error(error: Exception) -> str | None:
    if _GPU_OUT_OF_MEMORY.search(str(error)):
        return "The GPU ran out of memory. Close other programs that use it, or pass --device cpu."
    if isinstance(error, MemoryError) or _HOST_OUT_OF_MEMORY.search(str(error)):
        return "The computer ran out of memory. Close other programs, or scale the footage down."
    if not isinstance(error, OSError):
        return None
    if error.errno in _NO_SPACE_ERRNOS:
        return f"{error.strerror}. Free some disk space, and run the same command again."
    return f"{error.strerror}: {error.filename}." if error.filename else f"{error}."
