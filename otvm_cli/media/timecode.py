"""SMPTE timecode: drop-frame arithmetic, and the timecode track of MOV and MP4 files."""

import re
import struct
from dataclasses import astuple, dataclass
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

from otvm_cli.media.decode.source import Source

TIMECODE = re.compile(r"(\d+):(\d\d):(\d\d)([:;.])(\d+)")
# A sample description box with one tmcd entry, up to the fields of TimecodeTrack.
TMCD_ENTRY = re.compile(rb"stsd\0{7}\x01.{4}tmcd.{12}", re.DOTALL)
TMCD_FIELDS = struct.Struct(">IIIB")
MAX_MOOV_BYTES = 1 << 28


@dataclass(frozen=True)
class Timecode:
    frame_count: int  # since 00:00:00:00
    nominal_rate: int
    is_drop_frame: bool = False

    @classmethod
    def parse(cls, text: str | None, rate: Fraction) -> "Timecode | None":
        """Return None if `text` is not a timecode, or `rate` rounds to 0."""
        match, nominal_rate = TIMECODE.fullmatch(text or ""), round(rate)
        if not match or not nominal_rate:
            return None
        hours, minutes, seconds, frames = (int(match[group]) for group in (1, 2, 3, 5))
        minutes += 60 * hours
        is_drop_frame = match[4] != ":"
        dropped = _count_dropped_labels(nominal_rate, is_drop_frame) * (minutes - minutes // 10)
        frame_count = (60 * minutes + seconds) * nominal_rate + frames - dropped
        return cls(frame_count, nominal_rate, is_drop_frame)

    def convert_rate(self, nominal_rate: int) -> "Timecode":
        """Return the frame at `nominal_rate` that contains the start of this one."""
        frame_count = self.frame_count * nominal_rate // self.nominal_rate
        return Timecode(frame_count, nominal_rate, self.is_drop_frame)

    def advance(self, frame_count: int) -> "Timecode":
        """Return the timecode `frame_count` frames later, modulo 24 hours."""
        dropped = _count_dropped_labels(self.nominal_rate, self.is_drop_frame)
        frames_per_day = 24 * (3600 * self.nominal_rate - 54 * dropped)
        frame_count = (self.frame_count + frame_count) % frames_per_day
        return Timecode(frame_count, self.nominal_rate, self.is_drop_frame)

    def __str__(self) -> str:
        dropped = _count_dropped_labels(self.nominal_rate, self.is_drop_frame)
        frames_per_minute = 60 * self.nominal_rate - dropped
        tens, remainder = divmod(self.frame_count, 10 * frames_per_minute + dropped)
        ones = max(remainder - dropped, 0) // frames_per_minute
        hours, minutes = divmod(10 * tens + ones, 60)
        seconds, frames = divmod(remainder - ones * frames_per_minute, self.nominal_rate)
        return f"{hours:02d}:{minutes:02d}:{seconds:02d}{';' if dropped else ':'}{frames:02d}"


def _count_dropped_labels(nominal_rate: int, is_drop_frame: bool) -> int:
    """Return how many labels are skipped at the start of each minute except every tenth."""
    return nominal_rate // 15 if is_drop_frame and nominal_rate % 30 == 0 else 0


def get_frame_timecode(source: Source, index: int) -> Timecode | None:
    """Return the timecode of frame `index`, counted at the frame rate of `source`."""
    start = Timecode.parse(source.timecode, source.timecode_rate or source.rate)
    if start is None or not round(source.rate):
        return None
    elapsed_frames = round(source.get_timestamp(index) * source.rate)
    return start.convert_rate(round(source.rate)).advance(elapsed_frames)


@dataclass(frozen=True)
class TimecodeTrack:
    """The sample description of a tmcd track. PyAV can neither read nor set these fields."""

    flags: int
    timescale: int
    frame_duration: int
    nominal_rate: int  # of the track's frame counter

    @property
    def rate(self) -> Fraction:
        """The rate of the label that FFmpeg reports. Some cameras count at half of it."""
        return Fraction(self.timescale, self.frame_duration)


def read_timecode_track(path: Path) -> TimecodeTrack | None:
    """Return the first timecode track of a MOV or MP4 file, or None for any other file."""
    with path.open("rb") as file:
        if not _seek_timecode_fields(file):
            return None
        fields = TMCD_FIELDS.unpack(file.read(TMCD_FIELDS.size))
    return TimecodeTrack(*fields) if all(fields[1:]) else None


def overwrite_timecode_track(path: Path, track: TimecodeTrack) -> None:
    """Replace the description that FFmpeg wrote, which always has the video's frame rate."""
    with path.open("r+b") as file:
        if _seek_timecode_fields(file):
            file.write(TMCD_FIELDS.pack(*astuple(track)))


def _seek_timecode_fields(file: BinaryIO) -> bool:
    """Position `file` at the tmcd fields within the top-level moov box, if they exist."""
    offset = 0
    while len(header := file.read(16)) == 16:
        size, box_type, extended_size = struct.unpack(">I4sQ", header)
        size = extended_size if size == 1 else size
        if size < 8 or not box_type.isalnum():
            return False
        if box_type == b"moov":
            file.seek(offset)
            moov = file.read(min(size, MAX_MOOV_BYTES))
            match = TMCD_ENTRY.search(moov, 0, len(moov) - TMCD_FIELDS.size)
            if match:
                file.seek(offset + match.end())
            return match is not None
        offset = file.seek(min(offset + size, file.seek(0, 2)))
    return False
