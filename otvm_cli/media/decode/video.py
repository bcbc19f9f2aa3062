"""Read a video file as a player shows it."""

import math
import struct
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from otvm_cli.errors import OtvmError
from otvm_cli.media import cicp, pixel_formats
from otvm_cli.media.cicp import ColorTags
from otvm_cli.media.color import convert_dtype
from otvm_cli.media.color_spaces import ColorSpace, convert_to_display
from otvm_cli.media.decode.deinterlace import deinterlace, is_interlaced
from otvm_cli.media.decode.demux import open_container, select_video_stream, to_fraction
from otvm_cli.media.decode.frame_index import FrameIndex
from otvm_cli.media.decode.orientation import Orientation
from otvm_cli.media.decode.source import Frame, Plate, Source, check_size
from otvm_cli.media.spool import open_spool
from otvm_cli.media.threads import get_thread_count, map_concurrently
from otvm_cli.media.timecode import read_timecode_track

MIN_CHUNK_FRAMES = 32  # of a backward read, in which each chunk costs a seek
MAX_CHUNK_BYTES = 5 << 29
MAX_GOP_PASSES = 8  # overrides MAX_CHUNK_BYTES, so that a backward read takes linear time
MAX_CONVERSION_THREADS = 4
UNTAGGED_MATRICES = (0, 2, 3)  # H.273 matrix codes that do not define a YUV conversion

UnpackedFrame = tuple[int, NDArray, ColorTags]  # index, code values of the stored raster, tags

_thread_state = threading.local()


class Video(Source):
    kind = "video"

    def __init__(
        self, path: Path, color_space: ColorSpace | None = None, native: bool = False
    ) -> None:
        self.path, self.files, self.native = path, (path,), native
        self._index = FrameIndex(path)
        self.numbers = range(len(self._index))
        self.rate, self.time_base, self.ticks = self._index.timing
        self.origin = self._index.origin
        with open_container(path) as container:
            stream = select_video_stream(container, path)
            declared_aspect = stream.sample_aspect_ratio or stream.cctx.sample_aspect_ratio
            aspect = to_fraction(declared_aspect) or Fraction(1)
            cropping = stream.cctx.coded_side_data.get("frame_cropping", bytes(16))
            self._container_codes = _get_codes(stream.cctx)
            self._read_timecode(container, stream)
            self._list_audio_tracks(container)
        (first_frame,) = self._index.decode(range(1))
        self._set_geometry(first_frame, aspect, cropping)
        self._color_space_override = color_space
        self._select_color_space(first_frame)
        self._normalize_exposure(self._read_plate)

    def count_preroll_frames(self, index: int) -> int:
        return index - self._index.get_keyframe_index(index)

    def _read_timecode(self, container: InputContainer, stream: av.VideoStream) -> None:
        self.timecode = _find_tag(container, stream, "timecode")
        self.reel_name = _find_tag(container, stream, "reel_name")
        if self.timecode and (track := read_timecode_track(self.path)):
            self.timecode_rate = track.rate

    def _list_audio_tracks(self, container: InputContainer) -> None:
        for number, track in enumerate(container.streams.audio, 1):
            if track.cctx is not None and track.cctx.sample_rate and track.cctx.channels:
                self.audio_tracks += (track.index,)
            else:
                self.notes += (f"Audio track {number} cannot be decoded, and is omitted.",)

    def _set_geometry(self, frame: av.VideoFrame, aspect: Fraction, cropping: bytes) -> None:
        """`cropping` is the container's side data: a MOV clean aperture or a Matroska crop."""
        self._coded_size = frame.width, frame.height
        top, bottom, left, right = struct.unpack_from("<4I", cropping)
        if left + right >= frame.width or top + bottom >= frame.height:
            top = bottom = left = right = 0
        self._crop = slice(top, frame.height - bottom), slice(left, frame.width - right)
        width, height = frame.width - left - right, frame.height - top - bottom
        if (width, height) != self._coded_size:
            self.notes += (f"The video is cropped to its clean aperture, {width}x{height}.",)
        self._orientation = Orientation.from_frame(frame)
        axis_order = -1 if self._orientation.transposed else 1
        self.stored_size = self.width, self.height = (width, height)[::axis_order]
        if abs(width * aspect - width) >= 2:
            self.pixel_aspect = aspect**axis_order
            self.width, self.height = (max(2, 2 * round(width * aspect / 2)), height)[::axis_order]
            self.notes += (
                f"The pixels are not square ({aspect.numerator}:{aspect.denominator}): frames are "
                f"resampled to {self.width}x{self.height}{self._describe_native_exports()}.",
            )
        check_size(self.path, self.width, self.height)
        if is_interlaced(frame):
            self.notes += ("The video is interlaced: it is deinterlaced, at the same frame rate.",)

    def _select_color_space(self, frame: av.VideoFrame) -> None:
        self.color_tags = tags = self._get_color_tags(frame)
        self._set_color_space(self._color_space_override or tags)
        is_8_bit = self.color_space.is_display_referred and pixel_formats.get_bit_depth(frame) <= 8
        self.depth = "uint8" if is_8_bit else "uint16"
        if self._color_space_override is None and not tags.is_display_referred:
            kind = "HDR" if tags.is_hdr else "not BT.709"
            action = "tone-mapped to SDR" if tags.is_hdr else "converted"
            self.notes += (
                f"The video is {kind} ({tags.describe()}): it is {action}"
                f"{self._describe_native_exports()}.",
            )

    def _describe_native_exports(self) -> str:
        if self.native:
            return ", except in mov, mkv and exr exports"
        return " (--native prevents this in mov, mkv and exr exports)"

    def _get_color_tags(self, frame: av.VideoFrame) -> ColorTags:
        """Return the encoding of the RGB that swscale produces from `frame`."""
        # The frame headers of a ProRes file are often untagged while its container is tagged.
        primaries, transfer, matrix = (
            container_code if code == cicp.UNSPECIFIED else code
            for code, container_code in zip(_get_codes(frame), self._container_codes, strict=True)
        )
        if frame.format.name.startswith("xyz"):  # swscale converts it to gamma 2.2 RGB
            return ColorTags(transfer=cicp.GAMMA_22)
        if pixel_formats.is_rgb(frame):
            is_untagged = transfer == cicp.UNSPECIFIED and primaries != cicp.DCI_P3
            return ColorTags(primaries, cicp.SRGB if is_untagged else transfer, matrix)
        if matrix in UNTAGGED_MATRICES:
            # FFmpeg assumes BT.601 at any size, whereas players decide by the size.
            width, height = self._coded_size
            matrix = cicp.BT709 if width >= 1280 or height > 576 else cicp.BT601
            if primaries == cicp.BT2020 or transfer in (cicp.PQ, cicp.HLG):
                matrix = cicp.BT2020
        return ColorTags(primaries, transfer, matrix)

    def _read(
        self, frame_range: range, backwards: bool, scratch: Path | None
    ) -> Generator[Frame, None, None]:
        if backwards:
            return self._map_in_threads(
                lambda item: self._create_frame(*item), self._read_backwards(frame_range, scratch)
            )
        return self._map_in_threads(
            lambda item: self._create_frame(*self._unpack(item)), self._decode(frame_range)
        )

    def _map_in_threads[T, R](
        self, function: Callable[[T], R], items: Generator[T, None, None]
    ) -> Generator[R, None, None]:
        """Color conversion takes as long as decoding, so it must not run on the same thread."""
        count = min(get_thread_count(self.width, self.height), MAX_CONVERSION_THREADS)
        with closing(items):
            yield from (
                map_concurrently(function, items, count) if count > 1 else map(function, items)
            )

    def _read_backwards(
        self, frame_range: range, scratch: Path | None
    ) -> Generator[UnpackedFrame, None, None]:
        with open_spool(scratch) as spool:
            for chunk in self._plan_chunks(frame_range):
                keys = []
                for index, pixels, tags in self._map_in_threads(self._unpack, self._decode(chunk)):
                    spool.append([pixels])
                    keys.append((index, tags))
                for index, tags in reversed(keys):
                    yield index, spool.pop()[0], tags

    def _plan_chunks(self, frame_range: range) -> Iterator[range]:
        """Split `frame_range`, last chunk first, at keyframes where a GOP fits in the spool."""
        frame_bytes = 3 * np.dtype(self.depth).itemsize * self.stored_size[0] * self.stored_size[1]
        max_length, stop = max(MAX_CHUNK_BYTES // frame_bytes, 1), frame_range.stop
        length, previous_keyframe = max_length, None
        while stop > frame_range.start:
            keyframe = self._index.get_keyframe_index(
                max(stop - min(MIN_CHUNK_FRAMES, max_length), frame_range.start)
            )
            if keyframe != previous_keyframe:
                length = max(max_length, math.ceil((stop - keyframe) / MAX_GOP_PASSES))
            start = max(keyframe, stop - length, frame_range.start)
            yield range(start, stop)
            stop, previous_keyframe = start, keyframe

    def _decode(self, frame_range: range) -> Generator[tuple[int, av.VideoFrame], None, None]:
        """Yield progressive frames with their indices.

        Deinterlacing reads both neighbors. Decoding is lazy, so the frame after `frame_range`, like
        the one before it, is decoded only if its neighbor is interlaced.
        """
        stop = min(frame_range.stop + 1, len(self))
        for margin in (0, 1):
            with closing(self._index.decode(range(frame_range.start - margin, stop))) as decoded:
                first_frame = next(decoded)
                if not margin and frame_range.start and is_interlaced(first_frame):
                    continue
                frames = islice(deinterlace(chain([first_frame], decoded)), margin, None)
                yield from zip(frame_range, frames, strict=False)
                return

    def _unpack(self, item: tuple[int, av.VideoFrame]) -> UnpackedFrame:
        index, frame = item
        tags = self._get_color_tags(frame)
        if not pixel_formats.is_rgb(frame):
            frame.colorspace = tags.matrix
        if not hasattr(_thread_state, "reformatter"):
            _thread_state.reformatter = VideoReformatter()
        try:
            pixels = pixel_formats.unpack_rgb(
                frame, _thread_state.reformatter, self._coded_size, self.depth != "uint8"
            )
        except av.FFmpegError as error:
            raise OtvmError(
                f"The pixels of {self.path.name} cannot be converted to RGB: {error.strerror}. "
                "Export it as ProRes or H.264."
            ) from error
        return index, np.ascontiguousarray(self._orientation.apply(pixels[self._crop])), tags

    def _read_plate(self, index: int) -> Plate:
        (item,) = self._decode(range(index, index + 1))
        return Plate(self._unpack(item)[1])

    def _create_frame(self, index: int, pixels: NDArray, tags: ColorTags) -> Frame:
        """`tags` are the frame's own, which differ from `color_space` in a spliced stream."""
        dtype = np.uint8 if self.depth == "uint8" else np.float32
        rgb = pixels
        if self.pixel_aspect != 1:
            is_enlarged = self.width * self.height > pixels.shape[0] * pixels.shape[1]
            interpolation = cv2.INTER_CUBIC if is_enlarged else cv2.INTER_AREA
            rgb = cv2.resize(pixels, (self.width, self.height), interpolation=interpolation)
        color_space = tags if self._color_space_override is None else self.model_color_space
        rgb = convert_dtype(convert_to_display(color_space, rgb), dtype)
        if not self.native and self.exposure_gain == 1:
            return Frame(index, rgb)
        if color_space.describe() != self.color_space.describe():
            pixels = self.color_space.from_display(color_space.to_display(pixels))
        return Frame(index, rgb, plate=Plate(convert_dtype(pixels, dtype)))


def _get_codes(owner: av.VideoFrame | av.VideoCodecContext) -> tuple[int, int, int]:
    return owner.color_primaries, owner.color_trc, owner.colorspace


def _find_tag(container: InputContainer, stream: av.VideoStream, name: str) -> str | None:
    """Return a metadata value of the video stream, a data stream or the container."""
    data_metadata = [data_stream.metadata for data_stream in container.streams.data]
    for metadata in (stream.metadata, *data_metadata, container.metadata):
        for key, value in metadata.items():
            if key.lower() == name:  # PyAV escapes bytes that are not UTF-8 as surrogates
                return value.encode(errors="surrogateescape").decode(errors="replace")
    return None
