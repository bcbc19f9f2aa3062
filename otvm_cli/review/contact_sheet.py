"""Draw the contact sheet: thumbnails of the clip, then a 100% crop of each flagged region."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby

import cv2
import numpy as np
from numpy.typing import NDArray

from otvm_cli.media.color import convert_dtype
from otvm_cli.review.detection import SubjectTimeline
from otvm_cli.review.flags import Flag, FlagBox, get_severity_rank, select_top_flags
from otvm_cli.review.frame_summaries import MattedFrame, SummaryReader, fit_size

_THUMBNAIL_COUNT, _MAX_FLAG_COUNT = 20, 10
_THUMBNAIL_SIDE = 320
_MIN_CROP_SIDE, _MAX_CROP_SIDE, _CROP_MARGIN = 192, 800, 32
_MIN_TILE_WIDTH = 240  # for the caption of a portrait thumbnail
_MAX_SHEET_WIDTH = 1620  # five thumbnails, or the largest crop beside its plate
_CAPTION_HEIGHT, _PADDING = 22, 2
# Colors are BGR.
_SHEET_COLOR, _TEXT_COLOR, _FLAG_COLOR = (24, 24, 24), (230, 230, 230), (60, 160, 255)
_BACKGROUND_COLOR = (64, 177, 0)
_BACKGROUND_OPACITY = 0.85  # the plate stays faintly visible, which shows a lost subject


def draw_contact_sheet(
    reader: SummaryReader,
    subjects: Mapping[str | None, SubjectTimeline],
    flags: Sequence[Flag],
    numbers: Sequence[int],
    load_frame: Callable[[int], MattedFrame],
) -> bytes:
    """Return a JPEG. `flags` are by frame index, in ascending order."""
    thumbnails = _draw_thumbnails(reader, subjects, flags, numbers)
    crops = []
    local_flags = select_top_flags((flag for flag in flags if flag.box), _MAX_FLAG_COUNT)
    for index, group in groupby(local_flags, lambda flag: flag.frame):
        frame = load_frame(index)
        for flag in group:
            caption = f"{numbers[index]}  {flag.describe()}  (100%)"
            crops.append(_add_caption(_draw_crop(frame, flag), caption, _FLAG_COLOR))
    rows = [*_pack_rows(thumbnails), *_pack_rows(crops)]
    width = max(row.shape[1] for row in rows)
    sheet = np.vstack([_pad(row, width, row.shape[0]) for row in rows])
    return cv2.imencode(".jpg", sheet)[1].tobytes()


def _draw_thumbnails(
    reader: SummaryReader,
    subjects: Mapping[str | None, SubjectTimeline],
    flags: Sequence[Flag],
    numbers: Sequence[int],
) -> list[NDArray]:
    """Draw the first anchor, the most severe flags and evenly spaced frames, in frame order."""
    top_flags = sorted(select_top_flags(flags, _MAX_FLAG_COUNT), key=get_severity_rank)
    flags_by_index = {flag.frame: flag for flag in reversed(top_flags)}  # the most severe wins
    anchor = min(timeline.anchor for timeline in subjects.values())
    spaced_count = _THUMBNAIL_COUNT - len(flags_by_index) - 1
    spaced = np.linspace(reader.frame_range[0], reader.frame_range[-1], spaced_count).round()
    indices = sorted({anchor, *flags_by_index, *map(int, spaced)})
    size = fit_size(reader.frame_size, _THUMBNAIL_SIDE)
    tiles = []
    for index, summary in zip(indices, reader.read_frames(indices, list(subjects)), strict=True):
        thumbnail = cv2.resize(_composite(*summary), size, interpolation=cv2.INTER_AREA)
        is_annotated = any(index in timeline.annotated for timeline in subjects.values())
        label, color = "annotated" if is_annotated else "", _TEXT_COLOR
        if flag := flags_by_index.get(index):
            label, color = flag.describe(), _FLAG_COLOR
            if flag.box:
                _draw_box(thumbnail, flag.box, size[0] / reader.frame_size[0])
        tiles.append(_add_caption(thumbnail, f"{numbers[index]}  {label}", color))
    return tiles


def _draw_crop(frame: MattedFrame, flag: Flag) -> NDArray:
    """Return the plate beside the composite, centered on the flag's box and not resampled."""
    assert flag.box
    start, stop = np.reshape(flag.box, (2, 2))
    frame_size = np.array(frame.rgb.shape[1::-1])
    size = np.clip(stop - start + 2 * _CROP_MARGIN, _MIN_CROP_SIDE, _MAX_CROP_SIDE)
    size = np.minimum(size, frame_size)
    x, y = np.clip((start + stop - size) // 2, 0, frame_size - size)
    rgb, alpha = (
        convert_dtype(np.ascontiguousarray(array[y : y + size[1], x : x + size[0]]), np.uint8)
        for array in (frame.rgb, frame.alphas[flag.subject])
    )
    plate = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
    composite = _composite(plate, alpha)
    _draw_box(plate, flag.box, 1, (x, y))
    return np.hstack([plate, composite])


def _composite(bgr: NDArray, alpha: NDArray) -> NDArray:
    opacity = (1 - convert_dtype(alpha, np.float32)) * np.float32(_BACKGROUND_OPACITY)
    return cv2.blendLinear(bgr, np.full_like(bgr, _BACKGROUND_COLOR), 1 - opacity, opacity)


def _draw_box(image: NDArray, box: FlagBox, scale: float, origin: Sequence[int] = (0, 0)) -> None:
    x0, y0, x1, y1 = (round((value - origin[i % 2]) * scale) for i, value in enumerate(box))
    cv2.rectangle(image, (x0 - 1, y0 - 1), (x1, y1), _FLAG_COLOR)


def _add_caption(image: NDArray, caption: str, color: Sequence[int]) -> NDArray:
    height, width = image.shape[:2]
    tile = _pad(image, max(width, _MIN_TILE_WIDTH), height + _CAPTION_HEIGHT)
    origin = (4, tile.shape[0] - 7)
    cv2.putText(tile, caption, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.45, color, 1, cv2.LINE_AA)
    return cv2.copyMakeBorder(
        tile, _PADDING, 0, _PADDING, _PADDING, cv2.BORDER_CONSTANT, value=_SHEET_COLOR
    )


def _pack_rows(tiles: Sequence[NDArray]) -> Iterator[NDArray]:
    """Join tiles from left to right, in rows no wider than the sheet."""
    rows: list[list[NDArray]] = []
    for tile in tiles:
        if not rows or sum(other.shape[1] for other in (*rows[-1], tile)) > _MAX_SHEET_WIDTH:
            rows.append([])
        rows[-1].append(tile)
    for row in rows:
        height = max(tile.shape[0] for tile in row)
        yield np.hstack([_pad(tile, tile.shape[1], height) for tile in row])


def _pad(image: NDArray, width: int, height: int) -> NDArray:
    bottom, right = height - image.shape[0], width - image.shape[1]
    return cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=_SHEET_COLOR)
