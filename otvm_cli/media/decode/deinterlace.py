"""Deinterlace the frames that are flagged as interlaced, and pass the others through."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby

import av
import av.filter

MIN_SIDE = 8  # bwdif rejects smaller frames


def is_interlaced(frame: av.VideoFrame) -> bool:
    return frame.interlaced_frame and min(frame.width, frame.height) >= MIN_SIDE


def deinterlace(frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Yield one frame for each. An interlaced frame's output depends on its two neighbors."""
    for parameters, run in groupby(frames, key=_format_buffer_parameters):
        if parameters is None:
            yield from run
        else:
            yield from _apply_bwdif(run, parameters)


def _format_buffer_parameters(frame: av.VideoFrame) -> str | None:
    """Return the arguments of a buffer filter for `frame`, or None if it is progressive."""
    if not is_interlaced(frame):
        return None
    return (
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/25"
        f":colorspace={frame.colorspace}:range={frame.color_range}"
    )


def _apply_bwdif(frames: Iterable[av.VideoFrame], parameters: str) -> Iterator[av.VideoFrame]:
    graph = av.filter.Graph()
    graph.threads = 1
    nodes = graph.add("buffer", parameters), graph.add("bwdif", "mode=send_frame")
    graph.link_nodes(*nodes, graph.add("buffersink")).configure()
    for index, frame in enumerate(chain(frames, [None])):
        if frame is not None:
            frame.pts = index
        graph.vpush(frame)
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                yield graph.vpull()
