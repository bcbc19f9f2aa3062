"""Download of the authors' checkpoint from Google Drive."""

import tempfile
from collections.abc import Callable
from pathlib import Path, PurePath

from platformdirs import user_cache_path

from otvm_cli.checkpoints.header import WeightsFileError
from otvm_cli.errors import OtvmError

FILE_NAME = "s4_OTVM.pth"
DRIVE_URL = "https://drive.google.com/drive/folders/1La53_oYZjhmcd2pfPPlnibLBPE12mc6b"
AUTHORS_LICENCE = "CC BY-NC-SA 4.0, non-commercial use only"
_TIMEOUT_SECONDS = 30


def get_authors_path() -> Path:
    """Return the file that `--weights paper` loads."""
    return user_cache_path("otvm", appauthor=False) / FILE_NAME


def download_authors_checkpoint(validate: Callable[[Path], object]) -> None:
    """Download to a temporary file, and rename it only if `validate` accepts it."""
    from filelock import FileLock

    target = get_authors_path()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            FileLock(target.with_suffix(".lock")),
            tempfile.TemporaryDirectory(dir=target.parent) as directory,
        ):
            if not target.is_file():  # the previous holder of the lock may have downloaded it
                temporary_path = Path(directory, FILE_NAME)
                _download_from_drive(temporary_path)
                validate(temporary_path)
                temporary_path.replace(target)
    except WeightsFileError as error:
        raise _create_download_error(f"the response {error.cause}") from error
    except OSError as error:  # also the base class of the errors of requests
        raise _create_download_error(error.strerror or type(error).__name__) from error


def _download_from_drive(output_path: Path) -> None:
    import gdown

    notice = f"Downloading the authors' weights (about 296 MB). Licence: {AUTHORS_LICENCE}.\n"
    try:
        listing: list = gdown.download_folder(
            DRIVE_URL, quiet=True, use_cookies=False, skip_download=True, timeout=_TIMEOUT_SECONDS
        )
        file_ids = [file.id for file in listing if PurePath(file.path).name == FILE_NAME]
        if not file_ids:
            raise _create_download_error("the authors' Drive folder does not list it")
        gdown.download(
            id=file_ids[0],
            output=str(output_path),
            use_cookies=False,
            timeout=_TIMEOUT_SECONDS,
            retries=3,
            log_messages={"start": notice, "output": ""},
        )
    except gdown.DownloadError as error:
        raise _create_download_error("Google Drive rejected or aborted the request") from error


def _create_download_error(cause: str) -> OtvmError:
    return OtvmError(
        f"Could not download {FILE_NAME} ({cause}). Get it with a browser from {DRIVE_URL} and "
        f"save it as {get_authors_path()}. Its licence is {AUTHORS_LICENCE}."
    )
