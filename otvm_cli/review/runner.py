"""Review a clip from its frame summaries."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from otvm_cli.review.contact_sheet import draw_contact_sheet
from otvm_cli.review.detection import SubjectTimeline, detect_flags
from otvm_cli.review.flags import Flag
from otvm_cli.review.frame_summaries import MattedFrame, SummaryReader


class Review(NamedTuple):
    flags: tuple[Flag, ...]  # by ascending frame number
    frames: list[dict[str, Any]]  # each frame's number, coverage and confidence
    contact_sheet: bytes  # JPEG


def review_clip(
    summary_paths: Sequence[Path],
    subjects: Mapping[str | None, SubjectTimeline],
    cuts: Collection[int],
    numbers: Sequence[int],
    load_frame: Callable[[int], MattedFrame],
) -> Review:
    """Detect flags and draw the contact sheet.

    `cuts` has the first frame index of each new shot, and `numbers` maps indices to frame numbers.
    `load_frame` returns a full-size frame. It is called in ascending order, once for each frame
    that has a crop on the sheet.
    """
    reader = SummaryReader(summary_paths)
    flags = detect_flags(reader, subjects, cuts)
    frames = [
        {
            "frame": numbers[index],
            "coverage": round(sum(row.coverage for row in rows.values()), 6),
            "confidence": round(min(row.confidence for row in rows.values()), 4),
        }
        for index, rows in sorted(reader.statistics.items())
    ]
    return Review(
        tuple(_convert_to_numbers(flag, numbers) for flag in flags),
        frames,
        draw_contact_sheet(reader, subjects, flags, numbers, load_frame),
    )


def _convert_to_numbers(flag: Flag, numbers: Sequence[int]) -> Flag:
    frame, last_frame = numbers[flag.frame], numbers[flag.last_frame]
    return Flag(frame, flag.reason, flag.box, flag.subject, last_frame, flag.point)
