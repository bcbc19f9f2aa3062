"""Frame summaries, review flags and the contact sheet.

A review depends on the footage and the unmodified matte, not on exports or matte controls.
"""

from otvm_cli.review.detection import SubjectTimeline
from otvm_cli.review.flags import Flag, select_top_flags
from otvm_cli.review.frame_summaries import MattedFrame, is_summary_valid, open_summary_writer
from otvm_cli.review.runner import Review, review_clip

__all__ = [
    "Flag",
    "MattedFrame",
    "Review",
    "SubjectTimeline",
    "is_summary_valid",
    "open_summary_writer",
    "review_clip",
    "select_top_flags",
]
