"""Encode one segment of a video export, and join the segments into the final file."""

import heapq
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Protocol

import av
from av.container import InputContainer, OutputContainer
from av.video.frame import PictureType
from numpy.typing import NDArray

from otvm_cli.errors import OtvmError
from otvm_cli.media import pixel_formats
from otvm_cli.media.decode.source import Source
from otvm_cli.media.encode.audio import add_audio_streams
from otvm_cli.media.encode.codecs import MUXERS, Codec, select_codec
from otvm_cli.media.encode.exports import Export
from otvm_cli.media.pixel_formats import FULL_FRAME, Region
from otvm_cli.media.spool import open_spool
from otvm_cli.media.threads import get_thread_count
from otvm_cli.media.timecode import (
    Timecode,
    TimecodeTrack,
    get_frame_timecode,
    overwrite_timecode_track,
    read_timecode_track,
)

MAX_PENDING_FRAMES = 4
MAX_TMCD_RATE = 255  # the track stores its nominal rate in one byte

Segment = tuple[Path, range]  # a file, and the indices of its frames
FrameSink = Callable[[av.VideoFrame], None]


class PixelSink(Protocol):
    def __call__(
        self, color: NDArray, alpha: NDArray | None = None, region: Region = FULL_FRAME
    ) -> None:
        """Take the arguments of `pack_frame`. The arrays must not be modified afterwards."""


class SegmentError(OtvmError):
    """An encoded segment is missing or corrupt, and must be written again."""

    def __init__(self, path: Path, frame_range: range) -> None:
        super().__init__(f"The segment {path} is missing or damaged. Run again to rewrite it.")
        self.path, self.frame_range = path, frame_range

    def __reduce__(self) -> tuple[type, tuple[Path, range]]:
        return type(self), (self.path, self.frame_range)


@contextmanager
def encode_segment(
    path: Path, codec: Codec, source: Source, frame_range: range
) -> Iterator[PixelSink]:
    """Yield a function that takes the frames of `frame_range` in order, and encode them to `path`.

    Pixel packing and encoding run on worker threads, so the caller can prepare the next frame.
    """
    indices = iter(frame_range)
    worker_count = min(get_thread_count(*codec.size), MAX_PENDING_FRAMES)
    pending: deque[Future[None]] = deque()
    open_encoder = _open_encoder_with_fallback if codec.fallback else _open_encoder
    with open_encoder(path, codec, source.rate) as encode, ThreadPoolExecutor(worker_count) as pool:

        def pack_and_encode(
            index: int,
            pixels: tuple[NDArray, NDArray | None],
            region: Region,
            previous: Future | None,
        ) -> None:
            frame = pixel_formats.pack_frame(*pixels, codec.pixel_format, region, codec.color_tags)
            if previous is not None:
                previous.result()
            for _ in range(_count_repeats(source, index)):
                encode(frame)

        def write(
            color: NDArray, alpha: NDArray | None = None, region: Region = FULL_FRAME
        ) -> None:
            if len(pending) == worker_count:
                pending.popleft().result()
            previous = pending[-1] if pending else None
            pending.append(
                pool.submit(pack_and_encode, next(indices), (color, alpha), region, previous)
            )

        yield write
        for future in pending:
            future.result()


def _count_repeats(source: Source, index: int) -> int:
    """Return how often frame `index` is encoded. A sequence's frame fills the gap after it."""
    if source.kind != "sequence":
        return 1
    return max(
        1, round((source.get_timestamp(index + 1) - source.get_timestamp(index)) * source.rate)
    )


@contextmanager
def _create_container(path: Path, **options: str) -> Iterator[OutputContainer]:
    container = av.open(str(path), "w", MUXERS[path.suffix[1:]], container_options=options)
    try:
        yield container
    except BaseException:
        with suppress(av.FFmpegError):  # a failure to close would mask the original error
            container.close()
        path.unlink(missing_ok=True)
        raise
    container.close()


@contextmanager
def _open_encoder(path: Path, codec: Codec, rate: Fraction) -> Iterator[FrameSink]:
    """Encode frames with consecutive timestamps. `join_segments` assigns the real ones."""
    with _create_container(path) as container:
        stream, frame_count = codec.add_stream(container, rate), 0

        def encode(frame: av.VideoFrame | None) -> None:
            nonlocal frame_count
            if frame is not None:
                frame.pts, frame.time_base = frame_count, 1 / rate
                frame_count += 1
            for packet in stream.encode(frame):
                packet.duration = round(1 / (rate * packet.time_base))
                container.mux(packet)

        yield encode
        encode(None)


@contextmanager
def _open_encoder_with_fallback(path: Path, codec: Codec, rate: Fraction) -> Iterator[FrameSink]:
    """Spool the frames too, and encode them with `codec.fallback` if `codec` fails at any point."""
    assert codec.fallback is not None
    with open_spool(path.parent) as spool, ExitStack() as primary:
        encode_primary: FrameSink | None = primary.enter_context(_open_encoder(path, codec, rate))

        def encode(frame: av.VideoFrame) -> None:
            nonlocal encode_primary
            spool.append(pixel_formats.get_planes(frame))
            try:
                if encode_primary is not None:
                    encode_primary(frame)
            except av.FFmpegError:
                encode_primary = None

        yield encode
        with suppress(av.FFmpegError):
            primary.close()
            if encode_primary is not None:
                return
        with _open_encoder(path, codec.fallback, rate) as encode_fallback:
            for index in range(len(spool)):
                frame = pixel_formats.create_frame(spool.read(index), codec.pixel_format)
                pixel_formats.set_color_tags(frame, codec.pixel_format, codec.color_tags)
                encode_fallback(frame)


def verify_segment(path: Path, source: Source, frame_range: range) -> None:
    """Raise SegmentError unless `path` has an intact packet for each frame. Nothing is decoded."""
    deque(_read_packets((path, frame_range), source), maxlen=0)


def join_segments(
    segments: Sequence[Segment], target: Path, source: Source, export: Export
) -> None:
    """Copy the segments' packets to `target`, with the timestamps and timecode of `source`.

    A foreground or composite export also gets the audio. The segments are kept.
    """
    _unify_headers(segments, select_codec(export, source), source.rate)
    frame_range = range(segments[0][1].start, segments[-1][1].stop)
    mux_export(segments, target, source, export, frame_range)


def mux_export(
    segments: Sequence[Segment],
    target: Path,
    source: Source,
    export: Export,
    audio_range: range,
    max_audio_packets: int | None = None,
) -> None:
    """Write `target` from segments with equal headers, and the audio of frames `audio_range`."""
    options = {"movflags": "+faststart"} if export.format == "mp4" else {}
    timecode, timecode_track = _select_timecode(source, segments[0][1].start, export)
    with _create_container(target, **options) as container, ExitStack() as stack:
        with _open_segment(segments[0]) as first_segment:
            template = first_segment.streams.video[0]
            stream = container.add_stream_from_template(template, opaque=True)
            stream.cctx.sample_aspect_ratio = select_codec(export, source).pixel_aspect
            if export.format == "mov":
                stream.cctx.codec_tag = template.cctx.codec_tag
            if any(key.lower() == "alpha_mode" for key in template.metadata):
                stream.metadata["alpha_mode"] = "1"
        stream.time_base, stream.cctx.framerate = source.time_base, source.rate
        if timecode is not None:
            stream.metadata["timecode"] = str(timecode)
        if source.reel_name:
            stream.metadata["reel_name"] = source.reel_name
        tracks = [_retime_packets(segments, stream, source)]
        if export.kind in ("foreground", "composite"):
            audio_tracks = add_audio_streams(container, source, audio_range, stack)
            tracks += [islice(track, max_audio_packets) for track in audio_tracks]
        for packet in heapq.merge(*tracks, key=lambda p: (p.pts or 0) * p.time_base):
            container.mux(packet)
    if timecode_track is not None:
        overwrite_timecode_track(target, timecode_track)


def _select_timecode(
    source: Source, index: int, export: Export
) -> tuple[Timecode | None, TimecodeTrack | None]:
    """Return the timecode for the muxer, and any track description that must replace FFmpeg's."""
    timecode = get_frame_timecode(source, index)
    if timecode is None or export.format not in ("mov", "mp4"):
        return timecode, None
    if timecode.nominal_rate > MAX_TMCD_RATE:
        return None, None
    track = read_timecode_track(source.path) if source.timecode_rate else None
    if track is None or track.nominal_rate == timecode.nominal_rate:
        return timecode, None
    # The muxer parses the label at the video's rate, and stores only the resulting frame count.
    frame_count = timecode.convert_rate(track.nominal_rate).frame_count
    return Timecode(frame_count, timecode.nominal_rate), track


def _unify_headers(segments: Sequence[Segment], codec: Codec, rate: Fraction) -> None:
    """Re-encode the segments if their parameter sets differ, as those of NVENC and x264 do.

    The joined file has one header, with which the other segments would decode incorrectly.
    """
    headers = set()
    for segment in segments:
        with _open_segment(segment) as container:
            headers.add(container.streams.video[0].cctx.extradata)
    for segment in segments if len(headers) > 1 else ():
        path = segment[0]
        temporary_path = path.with_stem(f"{path.stem}.reencoded")
        with (
            _open_segment(segment) as container,
            _open_encoder(temporary_path, codec, rate) as encode,
        ):
            for frame in container.decode(video=0):
                frame.pict_type = PictureType.NONE
                encode(frame)
        temporary_path.replace(path)


@contextmanager
def _open_segment(segment: Segment) -> Iterator[InputContainer]:
    try:
        container = av.open(segment[0])
    except av.FFmpegError as error:
        raise SegmentError(*segment) from error
    with container:
        if not container.streams.video:
            raise SegmentError(*segment)
        yield container


def _read_packets(segment: Segment, source: Source) -> Iterator[tuple[av.Packet, int, int]]:
    """Yield each packet with its frame index and its repeat index."""
    with _open_segment(segment) as container:
        packets = (packet for packet in container.demux(video=0) if packet.size)
        try:
            for index in segment[1]:
                for repeat_index in range(_count_repeats(source, index)):
                    if (packet := next(packets, None)) is None or packet.is_corrupt:
                        raise SegmentError(*segment)
                    yield packet, index, repeat_index
            if next(packets, None) is not None:
                raise SegmentError(*segment)
        except av.FFmpegError as error:
            raise SegmentError(*segment) from error


def _retime_packets(
    segments: Sequence[Segment], stream: av.VideoStream, source: Source
) -> Iterator[av.Packet]:
    ticks, first_index, last_index = source.ticks, segments[0][1].start, segments[-1][1][-1]
    for segment in segments:
        for packet, index, repeat_index in _read_packets(segment, source):
            if index == last_index and repeat_index:  # the gap after the range is not part of it
                continue
            duration = (ticks[index + 1] - ticks[index]) // _count_repeats(source, index)
            packet.stream, packet.time_base, packet.duration = stream, source.time_base, duration
            packet.pts = packet.dts = ticks[index] - ticks[first_index] + repeat_index * duration
            yield packet
