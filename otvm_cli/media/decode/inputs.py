"""Select the reader for a path."""

from fractions import Fraction
from pathlib import Path

from otvm_cli.errors import OtvmError
from otvm_cli.media.color_spaces import ColorSpace, load_color_space
from otvm_cli.media.decode.animation import Animation, MultiPageTiff, list_tiff_pages
from otvm_cli.media.decode.frame_names import is_sequence_pattern
from otvm_cli.media.decode.frame_rate import parse_rate
from otvm_cli.media.decode.image import IMAGE_SUFFIXES
from otvm_cli.media.decode.image_header import (
    open_pillow_image,
    read_header,
    translate_decode_errors,
)
from otvm_cli.media.decode.sequence import ImageSequence
from otvm_cli.media.decode.source import Source, check_file
from otvm_cli.media.decode.video import Video

# For finding clips in a directory. A file that is named explicitly may have any suffix.
VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".dv", ".flv", ".gif", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg"}
    | {".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv", ".y4m"}
)


def open_source(
    path: Path | str,
    fps: Fraction | float | str | None = None,
    *,
    colorspace: str | None = None,
    layer: str | None = None,
    first_frame_number: int | None = None,
    native: bool = False,
) -> Source:
    """Open and validate a video, an image, a directory of frames or a pattern like a.%04d.exr.

    `fps` is the frame rate of a sequence: 23.976 and "24000/1001" are equivalent. `colorspace` is
    an OpenColorIO name that overrides the color tags. `layer` selects an EXR layer or part.
    `first_frame_number` renumbers the frames. With `native`, mov, mkv and exr exports keep the
    color encoding and the pixel aspect of a video.
    """
    path = Path(path).absolute()  # FFmpeg parses a relative name with a colon as a protocol
    rate = None if fps is None else parse_rate(fps)
    color_space = None if colorspace is None else load_color_space(colorspace)
    if path.is_dir() or is_sequence_pattern(path):
        source: Source = ImageSequence(path, rate, color_space, layer, native)
    else:
        source = _open_file(path, rate, color_space, layer, native)
    if layer is not None:
        if source.files[0].suffix.lower() != ".exr":
            raise OtvmError(f"--layer is for EXR footage, and {path.name} is not.")
        source.decode_settings = {**source.decode_settings, "layer": layer}
    if color_space is not None:
        source.decode_settings = {**source.decode_settings, "colorspace": color_space.describe()}
    if rate not in (None, source.rate):
        source.notes += ("--fps is for sequences: a video keeps its own timing.",)
    if first_frame_number is not None:
        offset = first_frame_number - source.numbers[0]
        source.numbers = [number + offset for number in source.numbers]
    return source


def _open_file(
    path: Path,
    rate: Fraction | None,
    color_space: ColorSpace | None,
    layer_name: str | None,
    native: bool,
) -> Source:
    check_file(path)
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        return Video(path, color_space, native)
    header = read_header(path, layer_name)
    if header.format_name in ("png", "gif", "webp", "avif") and _is_animated(path):
        if header.format_name in ("png", "gif"):
            return Video(path, color_space, native)
        return Animation(path, header, color_space, native)
    if header.format_name == "tiff" and len(page_indices := list_tiff_pages(path, header)) > 1:
        return MultiPageTiff(path, header, page_indices, rate, color_space, native)
    return ImageSequence(path, rate, color_space, layer_name, native)


def _is_animated(path: Path) -> bool:
    with translate_decode_errors(path), open_pillow_image(path) as image:
        return getattr(image, "is_animated", False)
