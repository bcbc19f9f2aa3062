"""Plot each metric by frame."""

import io
import warnings
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from otvm_cli.evaluation.metrics import METRIC_SCALES, REGIONS
from otvm_cli.evaluation.scoring import ClipScores, collect_series, list_frame_scores

_MAX_LABEL_COUNT = 30
_MAX_LABEL_LENGTH = 24


def plot_scores(clips: Sequence[ClipScores]) -> bytes:
    """Return a PNG with a panel for each metric and region. The clips are concatenated."""
    series = collect_series(list_frame_scores(clips))
    panels = [
        (region, name) for name in METRIC_SCALES for region in REGIONS if name in series[region]
    ]
    row_count = max(1, -(-len(panels) // 2))
    figure = Figure(figsize=(13, 1 + 1.7 * row_count))
    figure.subplots_adjust(0.06, 1 / (1 + 1.7 * row_count), 0.98, 1 - 0.2 / row_count, 0.14, 0.45)
    starts = np.cumsum([0, *(len(clip.frames) for clip in clips)])
    # NaN breaks the line between clips.
    frames = np.insert(np.arange(starts[-1], dtype=float), starts[1:-1], np.nan)
    for index, (region, name) in enumerate(panels):
        axes = figure.add_subplot(row_count, 2, index + 1)
        values = np.insert(np.array(series[region][name], float), starts[1:-1], np.nan)
        axes.plot(frames, values, marker=".", markersize=3, linewidth=1)
        axes.set_title(f"{name}, {REGIONS[region].lower()} ({METRIC_SCALES[name]})", fontsize=10)
        axes.set_xlim(-0.5, starts[-1] - 0.5)
        axes.grid(alpha=0.3)
        is_bottom_row = index >= len(panels) - 2
        if 1 < len(clips) <= _MAX_LABEL_COUNT:
            names = [clip.name[-_MAX_LABEL_LENGTH:] * is_bottom_row for clip in clips]
            names = [text.encode(errors="replace").decode() for text in names]
            axes.set_xticks(starts[:-1], names, rotation=30, ha="right", parse_math=False)
        elif is_bottom_row:
            axes.set_xlabel("frame")
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about glyphs that the font lacks
        figure.savefig(buffer, format="png", dpi=90)
    return buffer.getvalue()
