"""The review of the cached matte, in DIR/.otvm/review: a summary per segment, and the result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from otvm_cli import media
from otvm_cli.pipeline.cutouts import read_cached_frame
from otvm_cli.pipeline.matte_cache import FrameMattes, MatteCache
from otvm_cli.pipeline.record import CONTACT_SHEET_NAME, Fingerprint
from otvm_cli.review import MattedFrame, is_summary_valid, open_summary_writer, review_clip
from otvm_cli.storage import read_json, write_atomic, write_json


class ReviewStore:
    """Summaries are keyed by the cache's content, so a correction keeps the unaffected ones."""

    def __init__(self, directory: Path, cache: MatteCache) -> None:
        self._directory, self._cache = directory, cache
        self._result_path = directory / "review.json"
        self.contact_sheet_path = directory / CONTACT_SHEET_NAME

    def load_result(self) -> dict[str, Any]:
        """Return `matte`, `flags` and `frames` of the latest review, or nothing."""
        return read_json(self._result_path) or {}

    def is_current(self, matte: Fingerprint) -> bool:
        return self.load_result().get("matte") == matte and self.contact_sheet_path.is_file()

    def has_summary(self, segment: range) -> bool:
        return is_summary_valid(self._get_summary_path(segment))

    @contextmanager
    def open_summary(self, segment: range) -> Iterator[Callable[[media.Frame, FrameMattes], None]]:
        # The key is known only once every frame of the segment is final.
        unkeyed_path = self._directory / f"{segment.start}.zip"
        with open_summary_writer(unkeyed_path) as writer:
            yield lambda frame, mattes: writer.write(_create_matted_frame(frame, mattes))
        unkeyed_path.replace(self._get_summary_path(segment))

    def write_result(
        self, source: media.Source, segments: Sequence[range], matte: Fingerprint
    ) -> None:
        """Review the summaries of `segments`, and delete all others."""

        def load_frame(index: int) -> MattedFrame:
            mattes = read_cached_frame(self._cache, source, index)
            return _create_matted_frame(source.read_frame(index), mattes)

        paths = [self._get_summary_path(segment) for segment in segments]
        timelines, cuts = self._cache.get_timelines(), self._cache.get_cuts()
        review = review_clip(paths, timelines, cuts, source.numbers, load_frame)
        for path in set(self._directory.iterdir()).difference(paths):
            path.unlink()
        write_atomic(self.contact_sheet_path, review.contact_sheet)
        flags = [flag.to_json() for flag in review.flags]
        write_json(self._result_path, {"matte": matte, "flags": flags, "frames": review.frames})

    def _get_summary_path(self, segment: range) -> Path:
        return self._directory / f"{segment.start}-{self._cache.get_frame_key(segment)}.zip"


def _create_matted_frame(frame: media.Frame, mattes: FrameMattes) -> MattedFrame:
    alphas = {name: matte.alpha for name, matte in mattes.subjects.items()}
    confidences = {name: matte.confidence for name, matte in mattes.subjects.items()}
    return MattedFrame(frame.index, frame.rgb, alphas, confidences)
