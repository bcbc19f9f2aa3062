"""Decoding of footage and encoding of exports. Nothing in this package imports torch.

Read with `open_source` and `Source.read_frames`. Write with one `Exporter` for each `Export`: pass
it a `Cutout` for each frame, one segment at a time, and then join the segments.
"""

from otvm_cli.media.backgrounds import Background, open_background
from otvm_cli.media.compositing import SOLID_ALPHA, Cutout
from otvm_cli.media.decode.frame_names import is_sequence_pattern, list_images
from otvm_cli.media.decode.image import IMAGE_SUFFIXES, Image, read_image
from otvm_cli.media.decode.inputs import VIDEO_SUFFIXES, open_source
from otvm_cli.media.decode.source import MAX_PIXELS, Frame, Source
from otvm_cli.media.encode.exporter import Exporter, SegmentWriter
from otvm_cli.media.encode.exports import FORMATS, KINDS, Export, parse_exports

__all__ = [
    "FORMATS",
    "IMAGE_SUFFIXES",
    "KINDS",
    "MAX_PIXELS",
    "SOLID_ALPHA",
    "VIDEO_SUFFIXES",
    "Background",
    "Cutout",
    "Export",
    "Exporter",
    "Frame",
    "Image",
    "SegmentWriter",
    "Source",
    "is_sequence_pattern",
    "list_images",
    "open_background",
    "open_source",
    "parse_exports",
    "read_image",
]
