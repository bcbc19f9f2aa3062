"""Add the footage's audio to an export: copied if that is exact, otherwise trimmed and encoded."""

import io
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from fractions import Fraction
from itertools import chain, groupby

import av
import av.filter
from av.container import OutputContainer

from otvm_cli.media.decode.demux import discard_other_streams, open_container, to_fraction
from otvm_cli.media.decode.source import Source

PCM_CODECS = {"pcm_s16le", "pcm_s16be", "pcm_s24le", "pcm_s24be", "pcm_s32le", "pcm_f32le"}
COPYABLE_CODECS = {  # by muxer: those that editors and players support, a subset of the valid ones
    "mp4": {"aac", "mp3", "ac3", "eac3"},
    "mov": {"aac", "alac", "ac3", *PCM_CODECS},
    "webm": {"opus", "vorbis"},
    "matroska": {"aac", "mp3", "ac3", "eac3", "flac", "opus", "vorbis", *PCM_CODECS},
}
LOSSY_ENCODERS = {"mp4": "aac", "webm": "libopus"}
CHANNEL_LAYOUTS = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}
BIT_RATE_PER_CHANNEL = 96_000
PREROLL_SECONDS = Fraction(1, 2)  # a decoder needs the packets before the first audible one
OPUS_DELAY_SECONDS = 0.007


def add_audio_streams(
    container: OutputContainer, source: Source, frame_range: range, stack: ExitStack
) -> list[Iterator[av.Packet]]:
    """Add a stream for each audio track, and return its packets, timed from `frame_range.start`."""
    tracks = []
    start = source.origin + source.get_timestamp(frame_range.start)
    duration = source.origin + source.get_timestamp(frame_range.stop) - start
    for stream_index in source.audio_tracks:
        reader = stack.enter_context(open_container(source.path))
        track = reader.streams[stream_index]
        assert isinstance(track, av.AudioStream)
        discard_other_streams(reader, track)
        packets = _select_packets(reader.demux(track), start, duration)
        if (first_packet := next(packets, None)) is None:
            continue
        packets = chain([first_packet], packets)
        if len(frame_range) == len(source) and _can_copy(
            track, first_packet, container.format.name
        ):
            stream = container.add_stream_from_template(track)
            tracks.append(_copy_packets(packets, stream))
        else:
            stream = _add_encoder(container, track.cctx)
            tracks.append(_encode_frames(_decode_packets(packets, track), stream, duration))
        if track.language:
            stream.metadata["language"] = track.language
    return tracks


def _select_packets(
    packets: Iterable[av.Packet], start: Fraction, duration: Fraction
) -> Iterator[av.Packet]:
    """Yield the packets of an interval and its preroll, with increasing times from `start`."""
    previous_pts, next_pts, offset = None, 0, 0
    for packet in packets:
        if not packet.size:
            continue
        time_base = to_fraction(packet.time_base)
        pts = next_pts if packet.pts is None else packet.pts + offset
        if previous_pts is not None and pts <= previous_pts:  # concatenated recordings
            offset, pts = offset + next_pts - pts, next_pts
        previous_pts, next_pts = pts, pts + (packet.duration or 1)
        packet.pts = packet.dts = pts - round(start / time_base)
        if pts * time_base >= start + duration:
            return
        if next_pts * time_base > start - PREROLL_SECONDS:
            yield packet


def _can_copy(track: av.AudioStream, first_packet: av.Packet, muxer: str) -> bool:
    codec_name = track.cctx.codec.canonical_name
    # Matroska has no edit list to hide audio before the first frame, except for Opus's own delay.
    lead_seconds = -(first_packet.pts or 0) * first_packet.time_base
    max_lead_seconds = OPUS_DELAY_SECONDS if codec_name == "opus" else 0
    is_aligned = muxer in ("mp4", "mov") or lead_seconds <= max_lead_seconds
    return (
        codec_name in COPYABLE_CODECS[muxer] and is_aligned and _can_mux(track, first_packet, muxer)
    )


def _can_mux(track: av.AudioStream, packet: av.Packet, muxer: str) -> bool:
    """Try in memory, since a muxer may reject parameters: MP4 takes no MP3 below 16 kHz."""
    try:
        with av.open(io.BytesIO(), "w", muxer) as container:
            copy: av.Packet = av.Packet(bytes(packet))
            copy.stream = container.add_stream_from_template(track)
            copy.time_base, copy.pts, copy.dts = packet.time_base, 0, 0
            container.mux(copy)
    except av.FFmpegError:
        return False
    return True


def _copy_packets(packets: Iterable[av.Packet], stream: av.AudioStream) -> Iterator[av.Packet]:
    for packet in packets:
        packet.stream = stream
        yield packet


def _add_encoder(container: OutputContainer, decoder: av.AudioCodecContext) -> av.AudioStream:
    name = LOSSY_ENCODERS.get(container.format.name, "pcm_s24le")
    is_lossy = name in LOSSY_ENCODERS.values()
    layout = CHANNEL_LAYOUTS.get(decoder.channels, "stereo" if is_lossy else decoder.layout.name)
    keeps_rate = not is_lossy or (name == "aac" and decoder.rate in (32000, 44100))
    rate = decoder.rate if keeps_rate else 48000
    stream = container.add_stream(name, rate, layout=layout, time_base=Fraction(1, rate))
    assert isinstance(stream, av.AudioStream)
    if is_lossy:
        stream.cctx.bit_rate = BIT_RATE_PER_CHANNEL * stream.cctx.channels
    return stream


def _decode_packets(packets: Iterable[av.Packet], track: av.AudioStream) -> Iterator[av.AudioFrame]:
    for packet in chain(packets, [None]):
        with suppress(av.FFmpegError):  # a corrupt packet becomes silence, as in a player
            for frame in track.cctx.decode(packet):
                if frame.pts is not None and track.time_base:
                    frame.pts = round(frame.pts * track.time_base * frame.rate)
                frame.time_base = Fraction(1, frame.rate)
                yield frame


def _encode_frames(
    frames: Iterable[av.AudioFrame], stream: av.AudioStream, duration: Fraction
) -> Iterator[av.Packet]:
    sample_count, rate = 0, stream.cctx.rate
    # A broadcast may change its format midway, and a filter graph accepts only one.
    for _, run in groupby(frames, key=lambda f: (f.format.name, f.layout.name, f.rate)):
        for frame in _resample_frames(run, stream.cctx, sample_count, round(duration * rate)):
            frame.pts, frame.time_base = sample_count, Fraction(1, rate)
            sample_count += frame.samples
            yield from stream.encode(frame)
    yield from stream.encode(None)


def _resample_frames(
    frames: Iterator[av.AudioFrame], encoder: av.AudioCodecContext, start: int, stop: int
) -> Iterator[av.AudioFrame]:
    """Yield samples `start` to `stop` in the encoder's format, with silence for any gap."""
    assert encoder.format is not None
    first = next(frames)
    filters = [("atrim", "start_pts=0")]
    if first.layout.nb_channels > 8 >= encoder.channels:  # FFmpeg has no downmix matrix for these
        filters.append(("pan", "stereo|c0=c0|c1=c1"))
    first_pts = round(start * first.rate / encoder.rate)
    filters += [
        ("aresample", f"{encoder.rate}:async=1:first_pts={first_pts}"),
        ("aformat", f"f={encoder.format.name}:r={encoder.rate}:cl={encoder.layout.name}"),
        ("atrim", f"end_pts={stop}"),
    ]
    graph = av.filter.Graph()
    buffer = graph.add_abuffer(
        sample_rate=first.rate, format=first.format, layout=first.layout, time_base=first.time_base
    )
    nodes = [graph.add(*arguments) for arguments in filters]
    graph.link_nodes(buffer, *nodes, graph.add("abuffersink")).configure()
    with suppress(av.EOFError):
        for frame in chain([first], frames, [None]):
            graph.push(frame)
            with suppress(av.BlockingIOError):
                while isinstance(resampled := graph.pull(), av.AudioFrame):
                    yield resampled
