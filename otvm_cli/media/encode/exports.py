"""The kinds and formats of exports, and the parser of KIND[:FORMAT]."""

from collections.abc import Sequence
from dataclasses import dataclass

from otvm_cli.errors import OtvmError
from otvm_cli.media.decode.source import Source

KINDS = ("alpha", "foreground", "composite", "trimap")
DEFAULT_KINDS = KINDS[:3]
VIDEO_FORMATS = ("mp4", "mov", "webm", "mkv")
FORMATS = (*VIDEO_FORMATS, "png", "png16", "exr")
DEFAULT_FORMATS = {"alpha": "mp4", "foreground": "mov", "composite": "mp4", "trimap": "png"}


@dataclass(frozen=True)
class Export:
    kind: str  # one of KINDS
    format: str  # one of FORMATS

    def __str__(self) -> str:
        return f"{self.kind}:{self.format}"

    @property
    def is_video(self) -> bool:
        return self.format in VIDEO_FORMATS

    @property
    def suffix(self) -> str:
        return "." + self.format.removesuffix("16")

    @property
    def name(self) -> str:
        """The video file, or the directory of images, within the output directory."""
        return self.kind + self.suffix if self.is_video else self.kind


def parse_exports(requests: Sequence[str], source: Source | None = None) -> tuple[Export, ...]:
    """Parse KIND[:FORMAT] `requests`, or return the default exports if there are none.

    If `source` is one image, the default format is PNG at its bit depth.
    """
    exports = tuple(
        dict.fromkeys(_parse_export(text, source) for text in requests or DEFAULT_KINDS)
    )
    exports_by_name: dict[str, Export] = {}
    for export in exports:
        if (other := exports_by_name.setdefault(export.name, export)) != export:
            raise OtvmError(
                f"{other} and {export} would both be written to the directory {export.name}. "
                "Request one image format of each kind."
            )
    return exports


def _parse_export(text: str, source: Source | None) -> Export:
    kind, _, format_name = text.strip().lower().partition(":")
    if kind not in KINDS:
        raise OtvmError(f"Cannot export {text!r}: the kinds are {', '.join(KINDS)}.")
    if not format_name and source is not None and source.kind == "image":
        format_name = "png" if source.depth == "uint8" or kind == "trimap" else "png16"
    format_name = format_name.removeprefix(".") or DEFAULT_FORMATS[kind]
    if format_name not in FORMATS:
        raise OtvmError(f"Cannot export {text!r}: the formats are {', '.join(FORMATS)}.")
    if (kind, format_name) == ("foreground", "mp4"):
        raise OtvmError(
            "mp4 cannot hold transparency. Use foreground:mov or foreground:webm, or composite:mp4."
        )
    return Export(kind, format_name)
