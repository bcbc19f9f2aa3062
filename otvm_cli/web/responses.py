"""The JSON that the page reads. assets/types.js documents each field."""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from starlette.responses import JSONResponse

from otvm_cli import media
from otvm_cli.errors import OtvmError, OverwriteRequiredError
from otvm_cli.pipeline.model_thread import Task
from otvm_cli.pipeline.session import Session
from otvm_cli.web.command import format_command
from otvm_cli.web.uploads import MAX_UPLOAD_BYTES
from otvm_cli.web.views import assign_subject_colors


class AsciiJsonResponse(JSONResponse):
    """Escapes non-ASCII text, since an undecodable file name has no UTF-8 form."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, default=str).encode()


def describe_footage(session: Session) -> AsciiJsonResponse:
    source = session.source
    export_formats: dict[str, list[str]] = {kind: [] for kind in media.KINDS}
    for kind, formats in export_formats.items():
        for file_format in media.FORMATS:
            with suppress(OtvmError):
                media.parse_exports([f"{kind}:{file_format}"], source)
                formats.append(file_format)
    return AsciiJsonResponse(
        {
            "name": session.footage_path.name or source.name,
            "width": source.width,
            "height": source.height,
            "rate": float(source.rate),
            "numbers": list(source.numbers),
            "durations": [float((b - a) * source.time_base) for a, b in pairwise(source.ticks)],
            "export_formats": export_formats,
            "max_upload_bytes": MAX_UPLOAD_BYTES,
        }
    )


def describe_state(session: Session) -> AsciiJsonResponse:
    status = session.get_status()
    source, settings = session.source, status.settings
    controls = asdict(settings.controls)
    controls["low"], controls["high"] = controls.pop("levels")
    return AsciiJsonResponse(
        {
            "server_pid": os.getpid(),
            "revision": status.revision,
            "subjects": [
                {"name": name, "color": color}
                for name, color in assign_subject_colors(status.subjects).items()
            ],
            "annotations": [
                item.entry.model_dump(exclude={"frame", "edit", "absent", "strokes"})
                | {
                    "index": item.frame_index,
                    "role": item.role,
                    "strokes": [stroke.label for stroke in item.entry.strokes],
                    "candidate_count": item.candidate_count,
                }
                for item in status.entries
            ],
            "annotation_error": status.annotation_error,
            "can_undo": status.can_undo,
            "can_redo": status.can_redo,
            "settings": {
                "exports": settings.exports,
                "background": settings.background_description,
                "start": settings.settings.start,
                "end": settings.settings.end,
                **controls,
            },
            "current_ranges": [[item.start, item.stop] for item in status.current_ranges],
            "readable_ranges": [
                [item.start, item.stop] for item in status.directory.readable_ranges
            ],
            "proxy_frame_count": session.frames.proxy_frame_count,
            "cuts": status.directory.cuts,
            "flags": [
                {
                    "index": source.get_index(flag.frame),
                    "reason": flag.reason,
                    "box": flag.box,
                    "subject": flag.subject,
                }
                for flag in status.directory.flags
            ],
            "task": status.task and _describe_task(status.task),
            "exported_files": [
                {"name": name, "is_directory": (session.directory / name).is_dir()}
                for name in status.directory.published_names
            ],
            "command": format_command(session),
            "notes": status.notes,
        }
    )


def describe_error(error: Exception) -> str:
    """Return the line that the command line prints for `error`."""
    if isinstance(error, OtvmError):
        return str(error)
    return f"Internal error: {type(error).__name__}. The terminal has the traceback."


def _describe_task(task: Task) -> dict[str, Any]:
    names = ("kind", "status", "done", "total", "seconds", "frames_inferred")
    return {name: getattr(task, name) for name in names} | {
        "id": task.identifier,
        "error": task.error and describe_error(task.error),
        "needs_overwrite": isinstance(task.error, OverwriteRequiredError),
    }
