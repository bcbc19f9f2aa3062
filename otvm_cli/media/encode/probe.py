"""Check that a video export can be encoded and muxed, before any frame is matted."""

import tempfile
from pathlib import Path

import av
import numpy as np

from otvm_cli.errors import OtvmError
from otvm_cli.media.decode.source import Source
from otvm_cli.media.encode.codecs import select_codec
from otvm_cli.media.encode.exports import Export
from otvm_cli.media.encode.mux import encode_segment, mux_export

AUDIO_PACKET_COUNT = 16


def probe_export(
    export: Export, source: Source, frame_range: range, gpu_index: int | None = None
) -> None:
    """Write one black frame and the start of each audio track, or raise OtvmError."""
    if not export.is_video:
        return
    codec = select_codec(export, source, gpu_index)
    width, height = codec.size
    gray = np.zeros((height, width), np.uint8)
    color = gray if export.kind in ("alpha", "trimap") else np.zeros((height, width, 3), np.uint8)
    with tempfile.TemporaryDirectory(prefix="otvm-") as directory:
        target = Path(directory, export.name)
        segment_path, segment_range = target.with_stem("segment"), frame_range[:1]
        try:
            with encode_segment(segment_path, codec, source, segment_range) as write:
                write(color, gray if export.kind == "foreground" else None)
            segments = [(segment_path, segment_range)]
            mux_export(segments, target, source, export, frame_range, AUDIO_PACKET_COUNT)
        except (av.FFmpegError, av.codec.codec.UnknownCodecError) as error:
            cause = error.strerror if isinstance(error, av.FFmpegError) else "no such encoder"
            raise OtvmError(
                f"Cannot export {export} from {source.path.name} with {codec.name} at "
                f"{width}x{height} and {float(source.rate):g} fps: {cause}. Choose another format."
            ) from error
