"""Select the encoder and its settings for each video export. docs/formats.md has measurements."""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache

import av
from av.container import OutputContainer

from otvm_cli.media.cicp import BT709_TAGS, ColorTags
from otvm_cli.media.decode.source import Source
from otvm_cli.media.encode.exports import Export
from otvm_cli.media.pixel_formats import set_color_tags
from otvm_cli.media.threads import get_thread_count

MUXERS = {"mp4": "mp4", "mov": "mov", "webm": "webm", "mkv": "matroska"}
NATIVE_FORMATS = ("mov", "mkv")
KEYFRAME_INTERVAL = "50"
PRORES_QUANTIZER = 2  # constant, because rate control takes several times as long
QP_TO_LAMBDA = 118  # FFmpeg's unit of global_quality
X264_OPTIONS = {"preset": "superfast", "x264-params": "stitchable=1:scenecut=0:weightp=0"}
NVENC_OPTIONS = {"preset": "p4", "rc": "constqp", "profile": "high"}


@dataclass(frozen=True)
class Codec:
    """An encoder configuration. None reorders frames, so packets are in presentation order."""

    name: str
    pixel_format: str
    options: dict[str, str]
    size: tuple[int, int]  # (width, height)
    pixel_aspect: Fraction = Fraction(1)
    color_tags: ColorTags = BT709_TAGS
    is_native: bool = False  # it takes the footage's own raster and code values
    fallback: "Codec | None" = None  # used if this encoder fails; has the same pixel format

    def add_stream(self, container: OutputContainer, rate: Fraction) -> av.VideoStream:
        """Add a stream whose timestamps count frames."""
        stream = container.add_stream(self.name, rate, time_base=1 / rate)
        assert isinstance(stream, av.VideoStream)
        self.configure(stream.cctx)
        return stream

    def configure(self, context: av.VideoCodecContext) -> None:
        (context.width, context.height), context.pix_fmt = self.size, self.pixel_format
        context.sample_aspect_ratio = self.pixel_aspect
        context.options = dict(self.options)
        # With a constant quantizer, prores_ks encodes a frame's slices on one thread.
        context.thread_type = "FRAME" if self.name == "prores_ks" else "SLICE"
        context.thread_count = get_thread_count(*self.size)
        set_color_tags(context, self.pixel_format, self.color_tags)


def select_codec(export: Export, source: Source, gpu_index: int | None = None) -> Codec:
    """`gpu_index` is the CUDA device on which to encode H.264, if that device has NVENC."""
    is_native = source.native and export.format in NATIVE_FORMATS
    size = source.stored_size if is_native else (source.width, source.height)
    is_gray, has_alpha = export.kind in ("alpha", "trimap"), export.kind == "foreground"
    quality = "10" if is_gray else "16"
    if export.format == "mp4":
        return _select_h264_codec(size, quality, gpu_index)
    if export.format == "webm":
        options = {"crf": quality, "b": "0", "g": KEYFRAME_INTERVAL, "lag-in-frames": "0"}
        options |= {"deadline": "realtime", "cpu-used": "7", "row-mt": "1"}
        return Codec("libvpx-vp9", "yuva420p" if has_alpha else "yuv420p", options, size)
    if export.format == "mov":
        options = {"global_quality": str(PRORES_QUANTIZER * QP_TO_LAMBDA), "vendor": "apl0"}
        options["profile"] = "4444" if has_alpha else "hq"
        codec = Codec("prores_ks", "yuva444p10le" if has_alpha else "yuv422p10le", options, size)
    else:
        if source.depth == "uint8" or export.kind == "trimap":
            pixel_format = "gray" if is_gray else "bgra" if has_alpha else "bgr0"
        else:
            pixel_format = "gray16le" if is_gray else "gbrap16le" if has_alpha else "gbrp16le"
        level = "3" if min(size) >= 16 else "1"  # level 3 has slices, which need 16 pixels
        codec = Codec("ffv1", pixel_format, {"g": "1", "level": level}, size)
    if not is_native:
        return codec
    # A matte is not color: with HDR tags, editors would tone-map its values.
    tags = BT709_TAGS if is_gray else source.color_tags
    return replace(codec, pixel_aspect=source.pixel_aspect, color_tags=tags, is_native=True)


def _select_h264_codec(size: tuple[int, int], quantizer: str, gpu_index: int | None) -> Codec:
    # H.264 supports an odd width or height only without chroma subsampling.
    pixel_format = "yuv444p" if size[0] % 2 or size[1] % 2 else "yuv420p"
    options = {"qp": quantizer, "bf": "0", "g": KEYFRAME_INTERVAL}
    x264 = Codec("libx264", pixel_format, options | X264_OPTIONS, size)
    if gpu_index is None or not can_open_nvenc(gpu_index, size, pixel_format):
        return x264
    nvenc = _create_nvenc_codec(gpu_index, size, pixel_format)
    return replace(nvenc, options=nvenc.options | options, fallback=x264)


def _create_nvenc_codec(gpu_index: int, size: tuple[int, int], pixel_format: str) -> Codec:
    return Codec("h264_nvenc", pixel_format, NVENC_OPTIONS | {"gpu": str(gpu_index)}, size)


@cache
def can_open_nvenc(gpu_index: int, size: tuple[int, int], pixel_format: str) -> bool:
    """FFmpeg lists NVENC without a GPU, and for GPUs such as the H100 that have no encoder."""
    codec = _create_nvenc_codec(gpu_index, size, pixel_format)
    try:
        context = av.CodecContext.create(codec.name, "w")
        assert isinstance(context, av.VideoCodecContext)
        codec.configure(context)
        context.time_base = Fraction(1, 25)
        context.open()
    except (av.FFmpegError, ValueError):
        return False
    return True
