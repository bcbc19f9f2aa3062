"""Stage each export in the work directory by segments, and verify the segments to resume."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from otvm_cli import media
from otvm_cli.pipeline.fingerprints import compute_export_fingerprints
from otvm_cli.pipeline.job import RenderJob
from otvm_cli.pipeline.output_directory import OutputDirectory
from otvm_cli.pipeline.publication import Output
from otvm_cli.pipeline.record import Fingerprint
from otvm_cli.pipeline.request import Request
from otvm_cli.storage import hash_json, read_json, write_json


@dataclass(frozen=True)
class ExportTarget:
    """One export of one named subject, or of the union or unnamed subject (None)."""

    subject: str | None
    export: media.Export
    fingerprint: Fingerprint
    exporter: media.Exporter
    staging_directory: Path  # of the exporter
    marker_directory: Path  # specific to the matte, `subject` and `fingerprint`

    @property
    def name(self) -> str:
        """The video file or image directory, relative to the output directory."""
        return self._prefix_subject(self.export.name)

    @property
    def label(self) -> str:
        """[NAME/]KIND:FORMAT"""
        return self._prefix_subject(str(self.export))

    def describe_output(self) -> Output:
        files = [self._prefix_subject(file.as_posix()) for file in self.exporter.list_files()]
        return Output(self.fingerprint, files)

    def has_segment(self, segment: range) -> bool:
        """Return whether `segment` was completed, and its files are unchanged since."""
        marker = read_json(self._get_marker_path(segment))
        return (
            marker is not None
            and self.exporter.has_segment(segment)
            and marker.get("files") == self._stat_segment_files(segment)
        )

    @contextmanager
    def open_segment(self, segment: range) -> Iterator[Callable[[media.Cutout], None]]:
        self.staging_directory.mkdir(parents=True, exist_ok=True)
        self._get_marker_path(segment).unlink(missing_ok=True)
        with self.exporter.open_segment(segment) as writer:
            yield writer.write
        write_json(self._get_marker_path(segment), {"files": self._stat_segment_files(segment)})

    def _get_marker_path(self, segment: range) -> Path:
        return self.marker_directory / f"{segment.start}-{segment.stop}.json"

    def _stat_segment_files(self, segment: range) -> list[list[int]]:
        files = self.exporter.list_segment_files(segment)
        stats = [(self.staging_directory / file).stat() for file in files]
        return [[stat.st_size, stat.st_mtime_ns] for stat in stats]

    def _prefix_subject(self, name: str) -> str:
        return str(PurePosixPath(self.subject or "", name))


def create_targets(job: RenderJob, request: Request) -> Sequence[ExportTarget]:
    """Return each export for the union and for every named subject. Nothing is written."""
    directory, targets = OutputDirectory(job.output), []
    fingerprints = compute_export_fingerprints(job)
    spec = request.model_spec
    gpu_index = _select_nvenc_device(spec.device if spec else request.provenance["device"])
    for subject in (None, *request.subjects):
        staging_directory = directory.staging_directory / (subject or "")
        for export, fingerprint in fingerprints.items():
            exporter = media.Exporter(
                export, job.source, job.frame_range, staging_directory, job.background, gpu_index
            )
            key = hash_json([request.fingerprint, subject, fingerprint])[:24]
            marker_directory = directory.work_directory / "segments" / key
            targets.append(
                ExportTarget(
                    subject, export, fingerprint, exporter, staging_directory, marker_directory
                )
            )
    return targets


def _select_nvenc_device(device: str) -> int | None:
    """Return a CUDA index without importing torch. Where NVENC does not open, x264 encodes."""
    kind, _, index = device.split(",")[0].partition(":")
    return int(index or 0) if kind in ("auto", "cuda") else None
