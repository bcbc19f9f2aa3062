"""Write one export in segments, in any order, and then join them."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

from otvm_cli.media.backgrounds import Background, BackgroundRenderer, open_background
from otvm_cli.media.compositing import Cutout
from otvm_cli.media.decode.source import Source
from otvm_cli.media.encode import mux
from otvm_cli.media.encode.codecs import select_codec
from otvm_cli.media.encode.exports import Export
from otvm_cli.media.encode.image import RenderedImage, write_exr, write_png
from otvm_cli.media.encode.probe import probe_export
from otvm_cli.media.encode.targets import Target
from otvm_cli.media.spool import translate_write_errors
from otvm_cli.media.threads import get_thread_count

CutoutSink = Callable[[Cutout, BackgroundRenderer | None], None]


class SegmentWriter:
    def __init__(
        self,
        frame_range: range,
        backgrounds: Iterator[BackgroundRenderer],
        sink: CutoutSink,
        path: Path,
    ) -> None:
        self._remaining_range, self._backgrounds = frame_range, backgrounds
        self._sink, self._path = sink, path

    def write(self, cutout: Cutout) -> None:
        """Write the segment's next frame."""
        if cutout.frame.index not in self._remaining_range[:1]:
            raise ValueError(f"frame {cutout.frame.index} is not next in {self._remaining_range}")
        with translate_write_errors(self._path):
            self._sink(cutout, next(self._backgrounds, None))
        self._remaining_range = self._remaining_range[1:]

    def check_complete(self) -> None:
        if self._remaining_range:
            raise ValueError(f"the segment ended without the frames {self._remaining_range}")


@dataclass(frozen=True)
class Exporter:
    """One export. It holds no state between segments, so another process can resume it.

    Exporters may share `directory` and run on one thread each. A failed write raises OtvmError.
    """

    export: Export
    source: Source
    frame_range: range  # the frame indices of the complete export
    directory: Path  # for staged files; it must exist
    background: Background | None = None  # for a composite; green if None
    gpu_index: int | None = None  # the CUDA device for NVENC

    def probe_encoders(self) -> None:
        """Raise OtvmError if the export's encoder or muxer rejects this source."""
        probe_export(self.export, self.source, self.frame_range, self.gpu_index)

    def list_files(self) -> list[Path]:
        """Return the files of the complete export, relative to `directory`."""
        if self.export.is_video:
            return [Path(self.export.name)]
        return self.list_segment_files(self.frame_range)

    def list_segment_files(self, frame_range: range) -> list[Path]:
        """Return the staged files of one segment, relative to `directory`."""
        if self.export.is_video:
            return [Path(self._get_segment_path(frame_range).name)]
        return [self._get_image_name(index) for index in frame_range]

    def has_segment(self, frame_range: range) -> bool:
        """Return whether the segment's images exist, or its video has all of its packets."""
        if not self.export.is_video:
            return all((self.directory / n).is_file() for n in self.list_segment_files(frame_range))
        try:
            mux.verify_segment(self._get_segment_path(frame_range), self.source, frame_range)
        except mux.SegmentError:
            return False
        return True

    @contextmanager
    def open_segment(self, frame_range: range) -> Iterator[SegmentWriter]:
        """Write the frames of `frame_range` in ascending order.

        The segment is complete and flushed to disk when the block exits without an exception.
        """
        sink_context = (
            self._open_video_sink(frame_range) if self.export.is_video else self._open_image_sink()
        )
        backgrounds = (self.background or open_background()).generate_images(
            self.source, frame_range, self._target.convert_background
        )
        with translate_write_errors(self._path), closing(backgrounds), sink_context as sink:
            renderers = backgrounds if self.export.kind == "composite" else iter(())
            writer = SegmentWriter(frame_range, renderers, sink, self._path)
            yield writer
            writer.check_complete()

    def join_segments(self, frame_ranges: Sequence[range]) -> Path:
        """Return the complete export, a video or a directory of images, within `directory`.

        `frame_ranges` are the written segments in any order. A video's segment files are kept, so
        the call can be repeated.
        """
        frame_ranges = sorted(frame_ranges, key=lambda frame_range: frame_range.start)
        if list(chain.from_iterable(frame_ranges)) != list(self.frame_range):
            raise ValueError(f"{frame_ranges} do not partition {self.frame_range}")
        if self.export.is_video:
            segments = [(self._get_segment_path(indices), indices) for indices in frame_ranges]
            with translate_write_errors(self._path):
                self._path.unlink(missing_ok=True)
                mux.join_segments(segments, self._path, self.source, self.export)
                _flush_to_disk(self._path)
            return self._path
        for frame_range in frame_ranges:
            if not self.has_segment(frame_range):
                raise mux.SegmentError(self._path, frame_range)
        return self._path

    @cached_property
    def _target(self) -> Target:
        return Target.select(self.export, self.source)

    @property
    def _path(self) -> Path:
        return self.directory.absolute() / self.export.name

    def _get_segment_path(self, frame_range: range) -> Path:
        return self._path.with_stem(
            f"{self.export.kind}.{frame_range[0]:06d}-{frame_range[-1]:06d}"
        )

    def _get_image_name(self, index: int) -> Path:
        return Path(self.export.name, self.source.get_stem(index) + self.export.suffix)

    @contextmanager
    def _open_video_sink(self, frame_range: range) -> Iterator[CutoutSink]:
        path = self._get_segment_path(frame_range)
        codec = select_codec(self.export, self.source, self.gpu_index)
        with mux.encode_segment(path, codec, self.source, frame_range) as encode:
            yield lambda cutout, background: encode(*self._render(cutout, background))
        _flush_to_disk(path)

    @contextmanager
    def _open_image_sink(self) -> Iterator[CutoutSink]:
        """Image encoders use one core each, so several frames are encoded concurrently."""
        self._path.mkdir(exist_ok=True)
        thread_count = get_thread_count(self.source.width, self.source.height)
        pending: deque[Future[None]] = deque()
        with ThreadPoolExecutor(thread_count) as pool:

            def write(cutout: Cutout, background: BackgroundRenderer | None) -> None:
                pending.append(pool.submit(self._write_image, cutout, background))
                if len(pending) * (1 + len(cutout.layers)) >= thread_count:  # layers take memory
                    pending.popleft().result()

            yield write
            for future in pending:
                future.result()

    def _write_image(self, cutout: Cutout, background: BackgroundRenderer | None) -> None:
        path = self.directory / self._get_image_name(cutout.frame.index)
        cutout = self._target.select_raster(cutout)
        if self.export.format != "exr":
            write_png(path, self._render(cutout, background), self._target)
        else:
            cutouts = {"": cutout, **(cutout.layers if self.export.kind == "foreground" else {})}
            layers = {name: self._render(cutouts[name], background) for name in cutouts}
            write_exr(path, layers, cutout.frame, self._target)
        _flush_to_disk(path)

    def _render(self, cutout: Cutout, background: BackgroundRenderer | None) -> RenderedImage:
        if self.export.kind in ("alpha", "trimap"):
            matte = cutout.alpha if self.export.kind == "alpha" else cutout.trimap
            if matte is None:
                raise ValueError("the trimap export requires cutout.trimap")
            return RenderedImage(self._target.convert_matte(matte, cutout.frame))
        cutout = self._target.convert_cutout(cutout)
        if background is not None:
            image = self._target.extend_background(background(cutout), cutout.frame)
            return RenderedImage(cutout.composite_over(image))
        if self.export.format == "webm":
            return RenderedImage(cutout.compute_extended_color(), cutout.alpha)
        is_exr = self.export.format == "exr"
        color = cutout.compute_premultiplied_color() if is_exr else cutout.compute_straight_color()
        return RenderedImage(color, cutout.alpha, cutout.bounding_box)


def _flush_to_disk(path: Path) -> None:
    """A segment that a job records as complete must survive a power failure."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
