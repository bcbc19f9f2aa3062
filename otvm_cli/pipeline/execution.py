"""One run in one output directory: plan, infer into the cache, render, review and publish."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from otvm_cli.annotations.types import AnnotationSet
from otvm_cli.config import Listener, StageTimer
from otvm_cli.errors import OtvmError
from otvm_cli.pipeline import resume
from otvm_cli.pipeline.cutouts import CacheReadError
from otvm_cli.pipeline.fingerprints import get_cache_identity
from otvm_cli.pipeline.job import RenderJob
from otvm_cli.pipeline.matte_cache import MatteCache
from otvm_cli.pipeline.model import Model
from otvm_cli.pipeline.output_directory import OutputDirectory
from otvm_cli.pipeline.preflight import check_unfinished_work, plan_run
from otvm_cli.pipeline.propagation import Propagation
from otvm_cli.pipeline.publication import PublicationPlan, list_changed_keys
from otvm_cli.pipeline.record import CONTACT_SHEET_NAME, REPORT_NAME, VERSION_KEY, list_exports
from otvm_cli.pipeline.render import Renderer, split_segments
from otvm_cli.pipeline.report import Result, create_report, parse_flags
from otvm_cli.pipeline.request import Request, load_request, save_request
from otvm_cli.pipeline.review_store import ReviewStore
from otvm_cli.pipeline.staging import ExportTarget, create_targets
from otvm_cli.process import get_cpu_count
from otvm_cli.storage import read_json, write_atomic, write_json


class Execution:
    """`load_inference_inputs` is called only if the matte cache lacks a frame.

    The caller holds the directory's lock.
    """

    def __init__(
        self,
        job: RenderJob,
        request: Request,
        load_inference_inputs: Callable[[], tuple[AnnotationSet, Model]],
        listener: Listener,
        timer: StageTimer,
    ) -> None:
        self._start_time = time.perf_counter()
        self._job, self._listener, self._timer = job, listener, timer
        self._load_inference_inputs = load_inference_inputs
        self._note = partial(listener.note, job.name)
        self._directory = OutputDirectory(job.output)
        self._cache = MatteCache(self._directory.cache_directory)
        self._review = ReviewStore(self._directory.review_directory, self._cache)
        previous = load_request(self._directory.request_path)
        self._is_same_matte = previous is not None and previous.fingerprint == request.fingerprint
        if previous and self._is_same_matte and previous.is_inferred:
            request = replace(request, provenance=previous.provenance, is_inferred=True)
        self._request = request
        self._targets = create_targets(job, request)
        self._inferred_count = 0
        self._reported_count: int | None = None
        self._timings = dict.fromkeys(("load_seconds", "matte_seconds", "join_seconds"), 0.0)

    def publish(self) -> Result:
        """Bring the requested exports up to date."""
        plan = plan_run(self._job, self._request, self._targets)
        if plan.outputs:
            if plan.needs_overwrite:
                self._note(f"Once it is complete, this run will {plan.describe_changes()}.")
            staged_names = {REPORT_NAME, CONTACT_SHEET_NAME}
            while True:
                self._stage_outputs([t for t in self._targets if t.name in plan.outputs])
                staged_names.update(plan.outputs)
                # The user may have added, modified or deleted files during the run.
                plan = plan_run(self._job, self._request, self._targets)
                if staged_names.issuperset(plan.outputs):
                    break
            self._stage_report(plan)
            self._directory.publish(plan, self._note)
        elif self._is_same_matte:
            save_request(self._directory.request_path, self._request)
        elif changed_keys := list_changed_keys(plan.matte, self._request.fingerprint):
            self._note(
                f"otvm {plan.matte[VERSION_KEY]} made this result, and the default "
                f"{' and '.join(changed_keys)} changed since. Pass --overwrite to recompute it."
            )
        if not self._job.settings.cache and self._is_same_matte:
            self._directory.clear_cache()
        exports = {target.label: self._job.output / target.name for target in self._targets}
        flags = parse_flags(read_json(self._job.output / REPORT_NAME))
        return replace(self._create_result(not plan.outputs), exports=exports, flags=flags)

    def infer(self) -> Result:
        """Bring the matte cache and its review up to date, and leave published files alone."""
        check_unfinished_work(self._job, self._request)
        self._stage_outputs([])
        result = self._create_result(not self._inferred_count)
        return replace(result, flags=parse_flags(self._review.load_result()))

    def _create_result(self, is_up_to_date: bool) -> Result:
        job, seconds = self._job, time.perf_counter() - self._start_time
        frame_count = len(job.frame_range)
        return Result(job.output, {}, frame_count, (), is_up_to_date, seconds, self._inferred_count)

    def _stage_outputs(self, targets: Sequence[ExportTarget]) -> None:
        """Complete the cache, the review and the staged files of `targets`."""
        job, matte = self._job, self._request.fingerprint
        for target in targets:
            if target.subject is None:
                target.exporter.probe_encoders()
        segments = split_segments(job.frame_range)
        start_time = time.perf_counter()
        if not self._try_infer_and_render(targets) and not self._try_infer_and_render(targets):
            raise OtvmError(
                f"Files in {self._directory.state_directory} are lost or changed after they are "
                "written. Check the disk, and run the same command again."
            )
        join_time = time.perf_counter()
        self._timings["matte_seconds"] = join_time - start_time - self._timings["load_seconds"]
        with self._timer("join"), ThreadPoolExecutor(get_cpu_count(), "otvm-join") as pool:
            list(pool.map(lambda target: target.exporter.join_segments(segments), targets))
        self._timings["join_seconds"] = time.perf_counter() - join_time
        if not self._review.is_current(matte):
            with self._timer("review"):
                self._review.write_result(job.source, segments, matte)

    def _try_infer_and_render(self, targets: Sequence[ExportTarget]) -> bool:
        """Return False if a cached or staged file was damaged meanwhile. A retry redoes it."""
        job = self._job
        is_cached = self._request.is_inferred and self._cache.is_intact()
        inference = None if is_cached else self._prepare_inference()
        save_request(self._directory.request_path, self._request)
        review = None if self._review.is_current(self._request.fingerprint) else self._review
        try:
            with Renderer(job, self._cache, targets, review, self._timer) as renderer:
                if inference is None:
                    renderer.mark_final(job.frame_range)
                else:
                    self._run_inference(*inference, renderer)
                renderer.wait_until_finished(self._report_render_progress)
        except CacheReadError:
            return False
        segments = split_segments(job.frame_range)
        return all(target.has_segment(segment) for target in targets for segment in segments)

    def _prepare_inference(self) -> tuple[Propagation, Model]:
        job, directory = self._job, self._directory
        annotations, model = self._load_inference_inputs()
        for note in (*job.source.notes, *annotations.notes):
            self._note(note)
        identity = get_cache_identity(job.source, job.frame_range, self._request.fingerprint)
        propagation = resume.import_unfinished_job(
            directory.work_directory,
            Propagation(job.source, job.frame_range, annotations, identity, self._cache),
            self._request.fingerprint,
            job.exports,
            self._note,
        )
        if not self._is_same_matte:
            directory.clear_work()
        self._request, self._is_same_matte = replace(self._request, is_inferred=False), True
        return propagation, model

    def _run_inference(self, propagation: Propagation, model: Model, renderer: Renderer) -> None:
        job, start_time = self._job, time.perf_counter()

        def report_model(description: str) -> None:
            self._timings["load_seconds"] = time.perf_counter() - start_time
            runtime = {"device": str(model.runtime.device), "precision": model.runtime.precision}
            self._request = replace(
                self._request, provenance={**self._request.provenance, **runtime}
            )
            self._listener.model_loaded(job.name, description)

        def report_progress(done: int, total: int) -> None:
            if done < total or self._reported_count is not None:  # else the render's count is shown
                self._reported_count = done
                self._listener.advance(job.name, done, total)

        self._inferred_count += propagation.run(
            model,
            scratch=self._directory.state_directory,
            on_progress=report_progress,
            on_final=lambda index: renderer.mark_final([index]),
            on_note=self._note,
            on_model_loaded=report_model,
            timer=self._timer,
        )
        is_reusable = not resume.has_imported_frames(self._cache)
        self._request = replace(self._request, is_inferred=is_reusable)
        save_request(self._directory.request_path, self._request)

    def _report_render_progress(self, rendered_count: int) -> None:
        self._reported_count = max(self._reported_count or 0, rendered_count)
        self._listener.advance(self._job.name, self._reported_count, len(self._job.frame_range))

    def _stage_report(self, plan: PublicationPlan) -> None:
        staging_directory = self._directory.staging_directory
        fingerprints = [entry.fingerprint for entry in plan.kept.values()]
        exports = list_exports(fingerprints + [x.fingerprint for x in plan.outputs.values()])
        timings = self._timings | {
            "frames_matted": self._inferred_count,
            "frames_resumed": max(0, len(self._job.frame_range) - self._inferred_count),
        }
        review = self._review.load_result()
        report = create_report(self._job, self._request.provenance, exports, timings, review)
        write_json(staging_directory / REPORT_NAME, report)
        contact_sheet = self._review.contact_sheet_path.read_bytes()
        write_atomic(staging_directory / CONTACT_SHEET_NAME, contact_sheet)
