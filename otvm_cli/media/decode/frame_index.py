"""Index a video's frames and keyframes, and decode an exact range of frames."""

from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from fractions import Fraction
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer

from otvm_cli.media.decode.demux import (
    PacketInfo,
    create_corruption_error,
    discard_other_streams,
    list_packets,
    open_container,
    select_video_stream,
    to_fraction,
)

ONE_FRAME_PER_PACKET = {"h264", "hevc", "av1", "vp9", "mpeg2video", "ffv1", "png", "gif", "qtrle"}
# HEVC is absent: its "non-reference" pictures may be references for higher temporal layers.
SKIPPING_DECODERS = {"h264", "mpeg2video"}
MAX_REORDER_DEPTH = 16
PROBE_FRAME_COUNT = 4
COMMON_RATES = [Fraction(rate * 1000, base) for rate in (24, 30, 60, 120) for base in (1000, 1001)]


class Keyframe(NamedTuple):
    frame_index: int
    label: int
    packet: PacketInfo


class Timing(NamedTuple):
    rate: Fraction
    time_base: Fraction
    ticks: Sequence[int]


class FrameIndex:
    """Maps frame indices to labels, which pass from packet to frame through the decoder as pts.

    Normally the label is the packet's own pts, and the packets determine the frames. If they do
    not (no timestamps, fields or invisible frames in separate packets, a start between keyframes),
    the label is the packet's index, and the video is decoded once to list its frames.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        packets = list_packets(path)
        self._has_keyframes = any(packet.is_keyframe for packet in packets)
        with open_container(path) as container:
            stream = select_video_stream(container, path)
            codec = stream.cctx.codec
            time_base = to_fraction(stream.time_base) or Fraction(1, 90000)
            rates = [
                to_fraction(rate) for rate in (stream.guessed_rate, stream.average_rate) if rate
            ]
            start_time = stream.start_time or 0
            lacks_pts = container.format.name == "avi" and stream.cctx.has_b_frames
            is_one_to_one = codec.intra_only or codec.canonical_name in ONE_FRAME_PER_PACKET
        self._uses_pts = is_one_to_one and not lacks_pts and _has_valid_timestamps(packets)
        if self._uses_pts:
            visible = sorted((p for p in packets if not p.is_hidden), key=lambda p: p.pts or 0)
            labels = [packet.pts or 0 for packet in visible]
            self._uses_pts = self._decode_labels(PROBE_FRAME_COUNT) == labels[:PROBE_FRAME_COUNT]
        if not self._uses_pts:
            labels = self._decode_labels(None)
            visible = [packets[label] for label in labels]
        if not labels:
            raise create_corruption_error(path, 0)
        self._labels = labels
        self._indices = {label: index for index, label in reversed(list(enumerate(labels)))}
        self._keyframes = self._list_keyframes(packets)
        times = [packet.pts for packet in visible if packet.pts is not None]
        if lacks_pts or len(times) < len(visible) or any(a >= b for a, b in pairwise(times)):
            self.origin = start_time * time_base
            self.timing = _create_constant_timing(rates[0] if rates else Fraction(25), len(visible))
        else:
            self.origin = times[0] * time_base
            times = [time - times[0] for time in times]
            self.timing = _fit_timing(times, visible[-1].duration, time_base, rates)

    def __len__(self) -> int:
        return len(self._labels)

    def get_keyframe_index(self, index: int) -> int:
        """Return the index of the frame at which decoding starts in order to reach `index`."""
        return max((key.frame_index for key in self._list_seek_points(index)), default=0)

    def decode(self, frame_range: range) -> Generator[av.VideoFrame, None, None]:
        """Yield exactly these frames, or raise an OtvmError that names the first missing one."""
        next_index = frame_range.start
        for keyframe in [*self._list_seek_points(frame_range.start), None]:
            with closing(self._decode_range(keyframe, frame_range)) as frames:
                for frame in frames:
                    yield frame
                    next_index += 1
            if next_index == frame_range.stop:
                return
            if next_index > frame_range.start:
                break
        raise create_corruption_error(self._path, next_index)

    def _list_seek_points(self, index: int) -> list[Keyframe]:
        """Return up to two keyframes, nearest first, since a keyframe flag can be wrong."""
        stop = bisect_right(self._keyframes, index, key=lambda keyframe: keyframe.frame_index)
        candidates = self._keyframes[max(stop - 2, 0) : stop]
        return [keyframe for keyframe in reversed(candidates) if keyframe.frame_index > 0]

    def _decode_range(
        self, keyframe: Keyframe | None, frame_range: range
    ) -> Generator[av.VideoFrame, None, None]:
        """Decode from `keyframe` until the end of `frame_range` or the first missing frame."""
        index = keyframe.frame_index if keyframe else 0
        skipped = range(index, frame_range.start - MAX_REORDER_DEPTH)
        try:
            with closing(self._decode_from(keyframe, skipped)) as frames:
                for frame in frames:
                    actual_index = self._indices.get(frame.pts or 0, -1)
                    if frame.pts != self._labels[index]:
                        if actual_index < index:  # leads an open GOP, or is outside the edit list
                            continue
                        if actual_index > frame_range.start or index >= frame_range.start:
                            return
                        index = actual_index
                    if frame.is_corrupt:
                        raise create_corruption_error(self._path, index)
                    if index >= frame_range.start:
                        yield frame
                    if (index := index + 1) == frame_range.stop:
                        return
        except av.FFmpegError as error:
            if keyframe is None or index > keyframe.frame_index:
                raise create_corruption_error(self._path, index) from error

    def _decode_from(
        self, keyframe: Keyframe | None, skipped: range = range(0)
    ) -> Generator[av.VideoFrame, None, None]:
        """Decode from `keyframe` or the start. Non-reference frames in `skipped` may be omitted."""
        for seek in (True, False) if keyframe else (False,):
            with open_container(self._path) as container:
                stream = select_video_stream(container, self._path)
                discard_other_streams(container, stream)
                packets = self._demux_from(container, stream, keyframe, seek)
                if (first_packet := next(packets, None)) is None:
                    continue
                decoder = stream.cctx
                if skipped:  # the caller is blocked until the preroll ends, so use the other cores
                    decoder.thread_count *= 2
                can_skip = skipped and self._uses_pts and decoder.name in SKIPPING_DECODERS
                for packet in chain([first_packet], packets):
                    if can_skip:
                        is_skipped = self._indices.get(packet.pts or 0, -1) in skipped
                        decoder.skip_frame = "NONREF" if is_skipped else "DEFAULT"
                    yield from decoder.decode(packet)
                yield from decoder.decode(None)
                return

    def _demux_from(
        self,
        container: InputContainer,
        stream: av.VideoStream,
        keyframe: Keyframe | None,
        seek: bool,
    ) -> Iterator[av.Packet]:
        """Yield labeled packets from `keyframe` on, or nothing if the seek misses it."""
        if keyframe and seek and not _seek_before(container, stream, keyframe.packet):
            return
        packets = enumerate(packet for packet in container.demux(stream) if packet.size)
        for packet_index, packet in packets:
            if keyframe is None:
                is_start = packet.is_keyframe or not self._has_keyframes
            elif self._uses_pts:
                is_start = packet.is_keyframe and packet.pts == keyframe.label
            elif seek:
                expected = keyframe.packet.byte_offset, keyframe.packet.size, keyframe.packet.dts
                is_start = (
                    packet.pos is not None and (packet.pos, packet.size, packet.dts) == expected
                )
            else:
                is_start = packet_index == keyframe.label
            if is_start:
                break
            if keyframe and seek and _is_after(packet, keyframe.packet):
                return
        else:
            return
        first_label = keyframe.label if keyframe else packet_index
        remaining = chain([packet], (packet for _, packet in packets))
        for label, packet in enumerate(remaining, first_label):
            if not self._uses_pts:
                packet.pts = label
            yield packet

    def _decode_labels(self, max_count: int | None) -> list[int]:
        labels: list[int] = []
        try:
            with closing(self._decode_from(None)) as frames:
                for frame in islice(frames, max_count):
                    if frame.is_corrupt:
                        raise create_corruption_error(self._path, len(labels))
                    labels.append(frame.pts or 0)
        except av.FFmpegError as error:
            raise create_corruption_error(self._path, len(labels)) from error
        return labels

    def _list_keyframes(self, packets: list[PacketInfo]) -> list[Keyframe]:
        if self._uses_pts:
            keyframes = [
                Keyframe(bisect_left(self._labels, packet.pts or 0), packet.pts or 0, packet)
                for packet in packets
                if packet.is_keyframe
            ]
        else:
            keyframes = [
                Keyframe(self._indices[label], label, packet)
                for label, packet in enumerate(packets)
                if packet.is_keyframe and label in self._indices
            ]
        return sorted(keyframes, key=lambda keyframe: keyframe[:2])


def _seek_before(container: InputContainer, stream: av.VideoStream, target: PacketInfo) -> bool:
    """Seek to `target` or an earlier packet, and return whether the demuxer supports that."""
    if (timestamp := target.dts if target.pts is None else target.pts) is None:
        return False
    # Demuxers without an index overshoot, and skipping two seconds of packets is cheap.
    margin_seconds = 0 if container.format.name.startswith(("mov", "matroska")) else 2
    try:
        container.seek(timestamp - int(margin_seconds / (stream.time_base or 1)), stream=stream)
    except av.FFmpegError:
        return False
    return True


def _is_after(packet: av.Packet, target: PacketInfo) -> bool:
    if packet.pos is None or target.byte_offset is None:
        return False
    return packet.pos > target.byte_offset


def _has_valid_timestamps(packets: list[PacketInfo]) -> bool:
    """Return whether every packet has a unique pts, and dts never decreases."""
    presentation_times = {packet.pts for packet in packets}
    decoding_times = [packet.dts for packet in packets if packet.dts is not None]
    is_monotonic = all(a <= b for a, b in pairwise(decoding_times))
    is_unique = None not in presentation_times and len(presentation_times) == len(packets)
    return is_monotonic and is_unique


def _create_constant_timing(rate: Fraction, frame_count: int) -> Timing:
    step = rate.denominator
    return Timing(rate, Fraction(1, rate.numerator), range(0, (frame_count + 1) * step, step))


def _fit_timing(
    times: list[int], last_duration: int, time_base: Fraction, declared_rates: list[Fraction]
) -> Timing:
    """Keep `times`, unless they are a constant rate rounded to `time_base`, as in Matroska."""
    tolerance = 1.0 if time_base <= Fraction(1, 1000) else 1e-3
    mean_rate = (len(times) - 1) / (times[-1] * time_base) if times[-1] else Fraction(25)
    rounded_rate = mean_rate.limit_denominator(1001)
    for rate in (*declared_rates, *COMMON_RATES, rounded_rate):
        step = float(1 / (rate * time_base)) if rate else 0
        if step and all(abs(time - index * step) <= tolerance for index, time in enumerate(times)):
            return _create_constant_timing(rate, len(times))
    rate = next((r for r in declared_rates if 0.75 < r / mean_rate < 1.33), rounded_rate)
    end_time = times[-1] + (last_duration or times[-1] - times[-2])
    return Timing(rate or mean_rate, time_base, [*times, end_time])
