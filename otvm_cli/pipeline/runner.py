"""The public functions that process one clip: `matte`, `infer` and `render`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial

from otvm_cli.annotations.resolution import load_annotations
from otvm_cli.annotations.types import AnnotationSet
from otvm_cli.config import AnyPath, Clicks, Listener, Settings, StageTimer, Trimaps
from otvm_cli.errors import OtvmError, translate_errors
from otvm_cli.pipeline.execution import Execution
from otvm_cli.pipeline.fingerprints import (
    compute_footage_fingerprint,
    compute_footage_sample,
    compute_matte_fingerprint,
    is_hashed_by_content,
)
from otvm_cli.pipeline.job import (
    Job,
    RenderJob,
    check_input_exists,
    create_job,
    create_render_job,
    has_composite,
)
from otvm_cli.pipeline.matte_cache import MatteCache
from otvm_cli.pipeline.model import Model
from otvm_cli.pipeline.output_directory import OutputDirectory
from otvm_cli.pipeline.preflight import plan_run
from otvm_cli.pipeline.record import REPORT_NAME, list_exports
from otvm_cli.pipeline.report import Result, describe_provenance, parse_flags
from otvm_cli.pipeline.request import Request, load_request
from otvm_cli.pipeline.review_store import ReviewStore
from otvm_cli.pipeline.staging import create_targets
from otvm_cli.review import Flag
from otvm_cli.storage import read_json, to_absolute_path

# The fields of Settings that select and interpret the frames, which a render cannot change.
_FOOTAGE_FIELDS = ("start", "end", "colorspace", "layer", "first_frame_number")


def matte(
    footage: AnyPath,
    trimaps: Trimaps = (),
    output: AnyPath | None = None,
    *,
    clicks: Clicks | None = None,
    annotations: AnyPath | None = None,
    settings: Settings | None = None,
    model: Model | None = None,
    listener: Listener | None = None,
    timer: StageTimer = nullcontext,
) -> Result:
    """Matte a video, an image sequence or one image into the directory `output`.

    This is `otvm matte`. It infers only the frames that the matte cache lacks, and renders only
    the exports that are not up to date. An error that the caller can correct raises OtvmError.
    """
    with translate_errors():
        model = model or Model()
        job = create_job(
            footage, trimaps, clicks or Clicks(), output, settings or Settings(), annotations
        )
        return run_job(job, model, listener or Listener(), timer)


def infer(
    footage: AnyPath,
    trimaps: Trimaps = (),
    output: AnyPath | None = None,
    *,
    clicks: Clicks | None = None,
    annotations: AnyPath | None = None,
    settings: Settings | None = None,
    model: Model | None = None,
    listener: Listener | None = None,
    timer: StageTimer = nullcontext,
) -> Result:
    """Fill and review the matte cache as `matte` does, but write no export. `render` does that."""
    with translate_errors():
        model = model or Model()
        job = create_job(
            footage, trimaps, clicks or Clicks(), output, settings or Settings(), annotations
        )
        with _start_execution(job, model, listener or Listener(), timer) as execution:
            return execution.infer()


def render(
    output: AnyPath,
    *,
    footage: AnyPath | None = None,
    settings: Settings | None = None,
    model: Model | None = None,
    listener: Listener | None = None,
    timer: StageTimer = nullcontext,
) -> Result:
    """Render exports from the matte cache in `output`, with the inputs that it records.

    This is `otvm render`. `footage` replaces the recorded path. `model` is used only if cached
    frames are missing, and defaults to the recorded one.
    """
    listener = listener or Listener()
    with translate_errors():
        directory = OutputDirectory(to_absolute_path(output))
        _load_required_request(directory)  # before the lock would create the directory
        with directory.acquire_lock(partial(listener.note, directory.path.name)):
            request = _load_required_request(directory)
            settings = _merge_settings(directory, request.settings, settings or Settings())
            job, request = _open_recorded_footage(directory, request, footage, settings)
            load_inputs = cache(partial(_load_recorded_inputs, job, request, model))
            return Execution(job, request, load_inputs, listener, timer).publish()


def run_job(job: Job, model: Model, listener: Listener, timer: StageTimer = nullcontext) -> Result:
    with _start_execution(job, model, listener, timer) as execution:
        return execution.publish()


def is_finished(job: Job, model: Model) -> bool:
    """Return whether `run_job` would have nothing to do, or raise its error. Nothing is written."""
    if not job.output.exists():
        return False
    request = _create_request(job, model)
    return not plan_run(job, request, create_targets(job, request)).outputs


def read_flags(output: AnyPath) -> tuple[Flag, ...]:
    """Return the review flags of the latest complete inference in `output`, published or not."""
    directory = OutputDirectory(to_absolute_path(output))
    review = ReviewStore(directory.review_directory, MatteCache(directory.cache_directory))
    return parse_flags(review.load_result() or read_json(directory.path / REPORT_NAME))


@contextmanager
def _start_execution(
    job: Job, model: Model, listener: Listener, timer: StageTimer
) -> Iterator[Execution]:
    with OutputDirectory(job.output).acquire_lock(partial(listener.note, job.name)):
        request = _create_request(job, model)
        yield Execution(job, request, lambda: (job.annotations, model), listener, timer)


def _create_request(job: Job, model: Model) -> Request:
    fingerprint = compute_matte_fingerprint(job, model)
    return Request(
        footage=str(job.source.path),
        footage_fingerprint=fingerprint["input"],
        footage_sample=compute_footage_sample(job),
        settings=job.settings,
        annotation_arguments=job.annotation_arguments,
        model_spec=model.spec,
        fingerprint=fingerprint,
        subjects=[name for name in job.annotations.subjects if name is not None],
        provenance=describe_provenance(job, model),
    )


def _load_required_request(directory: OutputDirectory) -> Request:
    if (request := load_request(directory.request_path)) is not None:
        return request
    if directory.load_record().entries:
        raise OtvmError(
            f"The result in {directory.path} has no record of its inputs, as from otvm 0.6.0 or "
            "earlier. Run otvm matte with the footage and annotations instead."
        )
    raise OtvmError(f"{directory.path} is not an output directory of otvm matte.")


def _merge_settings(directory: OutputDirectory, recorded: Settings, given: Settings) -> Settings:
    """Return `given`, with the recorded value for each field that it leaves unset."""
    for name in _FOOTAGE_FIELDS:
        if getattr(given, name) not in (None, getattr(recorded, name)):
            raise OtvmError(f"render cannot change {name}, as the matte depends on it. Use matte.")
    published = list_exports(e.fingerprint for e in directory.load_record().entries.values())
    exports = [given.exports] if isinstance(given.exports, str) else given.exports
    exports = exports or published or recorded.exports
    recorded_background = recorded.background if has_composite(exports) else None
    return replace(
        recorded,
        exports=exports,
        background=recorded_background if given.background is None else given.background,
        controls=recorded.controls if given.controls is None else given.controls,
        fps=recorded.fps if given.fps is None else given.fps,
        native=given.native or recorded.native,
        overwrite=given.overwrite,
        cache=given.cache,
    )


def _open_recorded_footage(
    directory: OutputDirectory, request: Request, footage: AnyPath | None, settings: Settings
) -> tuple[RenderJob, Request]:
    """Return the job, and `request` with the verified footage's path and fingerprint."""
    remedy = "Give its new path with --footage."
    path = check_input_exists(
        request.footage if footage is None else footage, "The footage", remedy
    )
    job = create_render_job(path, directory.path, settings)
    fingerprint = compute_footage_fingerprint(job.source, job.frame_range)
    # A copy of large footage has new modification times, so it is recognized by its sample.
    may_be_copy = footage is not None and not is_hashed_by_content(job)
    if fingerprint != request.footage_fingerprint and not (
        may_be_copy and compute_footage_sample(job) == request.footage_sample
    ):
        raise OtvmError(
            f"{path} is not the footage that {directory.path} was matted from. Give that footage "
            "with --footage, or run otvm matte."
        )
    if (dict(job.source.decode_settings) or None) != request.fingerprint["decoding"]:
        raise OtvmError(
            f"{path} is now decoded with other color settings than {directory.path} was matted "
            "with. Restore $OCIO, or run otvm matte."
        )
    return job, replace(request, footage=str(path), footage_fingerprint=fingerprint)


def _load_recorded_inputs(
    job: RenderJob, request: Request, model: Model | None
) -> tuple[AnnotationSet, Model]:
    try:
        annotations = load_annotations(job.source, job.frame_range, *request.annotation_arguments)
        if annotations.fingerprint != request.fingerprint["guidance"]:
            raise OtvmError("The annotations have changed.")
        if model is None and (spec := request.model_spec):
            # The directory may be on another machine now, without the recorded GPU.
            model = Model(spec.weights, "cpu" if spec.device == "cpu" else "auto", spec.precision)
        expected = request.fingerprint["weights"], request.fingerprint["precision"]
        if model is None or (model.fingerprint, model.precision) != expected:
            raise OtvmError("The weights or the precision have changed.")
    except OtvmError as error:
        raise OtvmError(
            f"The matte cache in {job.output} is incomplete and cannot be recomputed. {error} Run "
            "otvm matte with the current inputs."
        ) from error
    return annotations, model
