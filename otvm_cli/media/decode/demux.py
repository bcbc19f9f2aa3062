"""Open a video container, list its packets, and verify that it is complete."""

import re
from fractions import Fraction
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream

from otvm_cli.errors import OtvmError
from otvm_cli.media.decode.source import MAX_PIXELS, check_size
from otvm_cli.media.log import capture_errors
from otvm_cli.media.threads import get_thread_count

# FFmpeg renders text files as video, and follows playlists to other files.
REJECTED_DEMUXERS = {"tty", "bin", "xbin", "adf", "idf", "hls", "dash", "concat"}
CONCEALING_DECODERS = {"h264", "mpeg2video"}  # they conceal errors and flag the frame as corrupt
LENIENT_DECODERS = {"hevc", "mjpeg"}  # they report errors only with err_detect=explode
DECODER_OPTIONS = {"max_pixels": str(MAX_PIXELS)}


class PacketInfo(NamedTuple):
    pts: int | None
    dts: int | None
    duration: int
    byte_offset: int | None
    size: int
    is_keyframe: bool
    is_hidden: bool  # by an edit list


def to_fraction(value: av.AVRational) -> Fraction:
    """Convert PyAV's rational type. An unset value becomes 0."""
    return Fraction(value.numerator, value.denominator) if value else Fraction(0)


def open_container(path: Path) -> InputContainer:
    try:
        container = av.open(
            path, options=DECODER_OPTIONS, container_options={"protocol_whitelist": "file"}
        )
    except av.FFmpegError as error:
        raise _create_open_error(path, error) from error
    if container.format.name in REJECTED_DEMUXERS:
        container.close()
        raise _create_format_error(path)
    return container


def discard_other_streams(container: InputContainer, selected: Stream) -> None:
    """Let the demuxer skip the bytes of every stream except `selected`."""
    for stream in container.streams:
        if stream.index != selected.index:
            stream.discard = Discard.all


def select_video_stream(container: InputContainer, path: Path) -> av.VideoStream:
    """Return the stream that a player shows, with its decoder configured."""
    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not streams:
        detail = ", only audio" if container.streams.audio else ""
        raise OtvmError(f"{path.name} has no video{detail}.")
    streams = [stream for stream in streams if stream.cctx is not None]
    if not streams:
        raise OtvmError(f"{path.name} uses an unsupported video codec. Export it as ProRes.")
    stream = max(
        streams,
        key=lambda s: (bool(s.disposition & Disposition.default), s.cctx.width * s.cctx.height),
    )
    context = stream.cctx
    size = (context.width, context.height) if context.width else _read_rejected_size(path)
    check_size(path, *size)
    context.options = {**DECODER_OPTIONS}
    if context.name in LENIENT_DECODERS:
        context.options["err_detect"] = "explode"
    context.thread_type = "AUTO"
    context.thread_count = get_thread_count(context.width or 1, context.height or 1)
    return stream


def _read_rejected_size(path: Path) -> tuple[int, int]:
    """Return the size of a frame over max_pixels, which the decoder reports only in the log."""
    with capture_errors() as errors:
        open_container(path).close()
    match = re.search(r"Picture size (\d+)x(\d+)", str(errors))
    return (int(match[1]), int(match[2])) if match else (0, 0)


def create_corruption_error(path: Path, frame_index: int) -> OtvmError:
    return OtvmError(
        f"{path.name} is damaged or incomplete at frame {frame_index}. Copy or export it again."
    )


def list_packets(path: Path) -> list[PacketInfo]:
    """List the video packets without decoding them. Raise OtvmError if any are missing."""
    packets: list[PacketInfo] = []
    with open_container(path) as container:
        stream = select_video_stream(container, path)
        if indexed_packets := _read_sample_table(container, stream, path):
            return indexed_packets
        # The Matroska demuxer reports corruption and truncation only in the log.
        with capture_errors("matroska" in container.format.name) as errors:
            try:
                is_complete = _collect_packets(container, stream, packets, errors)
            except av.FFmpegError:
                is_complete = False
        if container.format.name.startswith(("mov", "avi")):
            # Their index lists every packet. stream.frames also counts those outside an edit list.
            sizes = [entry.size for entry in stream.index_entries if entry.size]
            if len(packets) < len(sizes):
                matching = takewhile(
                    lambda pair: pair[0].size == pair[1], zip(packets, sizes, strict=False)
                )
                packets, is_complete = [packet for packet, _ in matching], False
        if not (is_complete and packets and _has_valid_end(container, stream, packets, path)):
            raise create_corruption_error(path, sum(not packet.is_hidden for packet in packets))
    return packets


def _read_sample_table(
    container: InputContainer, stream: av.VideoStream, path: Path
) -> list[PacketInfo] | None:
    """List an intra-only MOV's packets from its index, which avoids reading gigabytes of ProRes.

    Return None unless the index covers the whole stream, in presentation order, within the file.
    """
    if not (container.format.name.startswith("mov") and stream.cctx.codec.intra_only):
        return None
    entries, file_size = list(stream.index_entries), path.stat().st_size
    if len(entries) < 2 or len(entries) != stream.frames or stream.start_time is None:
        return None
    times = [entry.timestamp for entry in entries] + [stream.start_time + (stream.duration or 0)]
    durations = [end - start for start, end in pairwise(times)]
    if times[0] != stream.start_time or not 0 < durations[-1] <= max(durations[:-1]):
        return None
    if any(e.is_discard or not e.size or e.pos + e.size > file_size for e in entries):
        return None
    return [
        PacketInfo(entry.timestamp, entry.timestamp, duration, entry.pos, entry.size, True, False)
        for entry, duration in zip(entries, durations, strict=True)
    ]


def _collect_packets(
    container: InputContainer, stream: av.VideoStream, packets: list[PacketInfo], errors: list
) -> bool:
    """Append to `packets` up to the first error, and return whether the stream is complete."""
    end_seconds = 0.0
    # Concatenated recordings have a continuity error at the joint. These decoders detect real loss.
    ignore_flag = container.format.name == "mpegts" and stream.cctx.name in CONCEALING_DECODERS
    for packet in container.demux():
        duration = packet.duration or 0
        if packet.pts is not None and packet.time_base:
            end_seconds = max(end_seconds, (packet.pts + duration) * float(packet.time_base))
        if packet.stream_index != stream.index or not packet.size:
            continue
        if errors or (packet.is_corrupt and not ignore_flag):
            return False
        flags = packet.is_keyframe, packet.is_discard
        packets.append(
            PacketInfo(packet.pts, packet.dts, duration, packet.pos, packet.size, *flags)
        )
    if container.format.name in ("mxf", "flv") and container.duration:
        tolerance = 0.5 + 1 / float(stream.guessed_rate or 1)
        return not errors and end_seconds > container.duration / av.time_base - tolerance
    return not errors


def _has_valid_end(
    container: InputContainer, stream: av.VideoStream, packets: list[PacketInfo], path: Path
) -> bool:
    demuxer, file_size = container.format.name, path.stat().st_size
    if demuxer == "avi":  # frames that repeat the previous one are declared but have no packet
        declared_size = int.from_bytes(_read_bytes(path, 4, 4), "little") + 8
        end_tick = (packets[-1].dts or 0) + max(packets[-1].duration, 1)
        return end_tick >= stream.frames or declared_size in (file_size, file_size + 1)
    if demuxer == "mpegts":
        return any(file_size % packet_size == 0 for packet_size in (188, 192, 204))
    if demuxer == "gif":
        return _read_bytes(path, max(file_size - 64, 0), 64).rstrip(b"\0\r\n ").endswith(b"\0;")
    return True


def _read_bytes(path: Path, offset: int, count: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(count)


def _create_open_error(path: Path, error: av.FFmpegError) -> OtvmError:
    if isinstance(error, PermissionError | FileNotFoundError):
        return OtvmError(f"Cannot read {path}: {error.strerror}.")
    magic = _read_bytes(path, 0, 8)
    if magic[4:] in (b"ftyp", b"mdat", b"moov", b"wide") or magic.startswith(b"\x1a\x45\xdf\xa3"):
        return OtvmError(
            f"{path.name} is incomplete or damaged: its index is missing, so frame 0 cannot be "
            "read. Copy or export it again."
        )
    return _create_format_error(path)


def _create_format_error(path: Path) -> OtvmError:
    return OtvmError(f"{path.name} is not a video or an image in a supported format.")
