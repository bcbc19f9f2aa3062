"""Decide what a run must write, and reject one that would lose files or work. This only reads."""

from collections.abc import Sequence
from functools import partial

from otvm_cli.errors import OtvmError, OverwriteRequiredError
from otvm_cli.pipeline import resume
from otvm_cli.pipeline.job import RenderJob
from otvm_cli.pipeline.matte_cache import MatteCache
from otvm_cli.pipeline.output_directory import OutputDirectory
from otvm_cli.pipeline.publication import PublicationPlan, list_changed_keys, plan_publication
from otvm_cli.pipeline.record import REPORT_NAME, VERSION_KEY, Fingerprint
from otvm_cli.pipeline.request import Request, load_request
from otvm_cli.pipeline.staging import ExportTarget
from otvm_cli.storage import get_file_id, read_json


def plan_run(job: RenderJob, request: Request, targets: Sequence[ExportTarget]) -> PublicationPlan:
    _check_sequence_directories(job, targets)
    record = OutputDirectory(job.output).load_record()
    exports = {target.name: target.describe_output() for target in targets}
    plan_for = partial(plan_publication, job.output, record, exports, job.list_input_files())
    if (
        _is_only_upgraded(job, request, record.matte)
        and not (plan := plan_for(record.matte)).outputs
    ):
        return plan
    plan = plan_for(request.fingerprint)
    if plan.needs_overwrite and not job.settings.overwrite:
        changes = ", ".join(plan.changed_keys)
        content = f"another result (changed: {changes})" if changes else "modified files"
        raise OverwriteRequiredError(
            f"{job.output} holds {content}. This run would {plan.describe_changes()}. Pass "
            "--overwrite to do so, or choose another directory with -o."
        )
    if plan.outputs:
        check_unfinished_work(job, request)
    return plan


def check_unfinished_work(job: RenderJob, request: Request) -> None:
    """Reject discarding the inferred frames of other footage, unless `overwrite` is set."""
    directory, footage_fingerprint = OutputDirectory(job.output), request.fingerprint["input"]
    if job.settings.overwrite:
        return
    if (previous := load_request(directory.request_path)) is None:
        identity = resume.read_unfinished_identity(directory.work_directory) or {}
        is_other_input = identity.get("input") not in (None, footage_fingerprint)
    else:
        is_other_input = (
            previous.footage != request.footage
            and previous.fingerprint["input"] != footage_fingerprint
            and bool(MatteCache(directory.cache_directory).get_readable_ranges())
        )
    if is_other_input:
        raise OverwriteRequiredError(
            f"{job.output} holds unfinished work for "
            f"{previous.footage if previous else 'another input'}. Pass --overwrite to discard it, "
            "or choose another directory with -o."
        )


def _is_only_upgraded(job: RenderJob, request: Request, stored_matte: Fingerprint) -> bool:
    """Return whether a result of 0.6.0 or earlier differs only in defaults that releases change.

    Such a result stays up to date until `overwrite` is set.
    """
    if VERSION_KEY not in stored_matte or job.settings.overwrite:
        return False
    upgraded_keys = set()
    stored_weights = (read_json(job.output / REPORT_NAME) or {}).get("weights", {})
    if stored_weights.get("name") == request.provenance["weights"]["name"] == "default":
        upgraded_keys.add("weights")
    if job.settings.colorspace is None and job.settings.layer is None:
        upgraded_keys.add("decoding")
    return upgraded_keys.issuperset(list_changed_keys(stored_matte, request.fingerprint))


def _check_sequence_directories(job: RenderJob, targets: Sequence[ExportTarget]) -> None:
    """Reject an output among input images, where a later run would read it as further frames."""
    input_ids = set(map(get_file_id, {file.parent for file in job.list_input_files()}))
    directories = [job.output / target.name for target in targets]
    if job.source.path.is_dir() and job.output.is_dir():
        directories += [job.output] * (get_file_id(job.output) == get_file_id(job.source.path))
    for directory in directories:
        if directory.is_dir() and get_file_id(directory) in input_ids:
            raise OtvmError(
                f"{directory} holds this run's input. Choose another directory with -o."
            )
