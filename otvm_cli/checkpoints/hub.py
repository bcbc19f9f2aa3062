"""Files on Hugging Face, each at a pinned revision."""

from dataclasses import dataclass
from pathlib import Path

from otvm_cli.errors import OtvmError

_FILE_NAME = "model.safetensors"


@dataclass(frozen=True)
class HubFile:
    """The weights of one repository."""

    repository: str
    revision: str
    licence: str

    def cached(self) -> Path | None:
        """Return the cached file, or None. This makes no network request."""
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self.repository, _FILE_NAME, revision=self.revision)
        return Path(path) if isinstance(path, str) else None

    def fetch(self) -> Path:
        """Return the file, downloading it with a progress bar the first time."""
        return self.cached() or self._download()

    def _download(self) -> Path:
        from huggingface_hub import constants, hf_hub_download

        try:
            return Path(hf_hub_download(self.repository, _FILE_NAME, revision=self.revision))
        except Exception as error:  # its HTTP and Xet clients share no base class of errors
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise OtvmError(
                f"{self.repository} is not on this machine, and downloading it failed ({cause}). "
                "Connect to the internet once, or run `hf download "
                f"{self.repository} {_FILE_NAME} --revision {self.revision}` on another machine "
                f"and copy its Hugging Face cache to {constants.HF_HUB_CACHE}."
            ) from error


TRACKER = HubFile(
    "facebook/sam2.1-hiera-tiny", "de431c4043854a71d8101e17995dfe596bf101a5", "Apache-2.0"
)
IMAGENET = {
    "resnet18": HubFile(
        "timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf", "Apache-2.0"
    ),
    "resnet50": HubFile(
        "timm/resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef", "Apache-2.0"
    ),
}
