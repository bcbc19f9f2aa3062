"""The routes of `otvm ui`. Each is one call of a Session, and returns its state or a frame."""

import json
import mimetypes
import re
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException as StarletteHTTPException
from starlette.requests import ClientDisconnect

from otvm_cli.errors import OtvmError, translate_errors
from otvm_cli.pipeline.frame_cache import encode_image, encode_jpeg
from otvm_cli.pipeline.session import Session
from otvm_cli.web.responses import (
    AsciiJsonResponse,
    describe_error,
    describe_footage,
    describe_state,
)
from otvm_cli.web.schemas import Edit, SettingsUpdate, SubjectRename, SubjectSelection, TaskOptions
from otvm_cli.web.security import AccessControlMiddleware, Credentials
from otvm_cli.web.uploads import MAX_UPLOAD_BYTES, check_upload_path, save_upload
from otvm_cli.web.views import View, assign_subject_colors, draw_view

MAX_REQUEST_BYTES = 2**20
ASSET_DIRECTORY = Path(__file__).with_name("assets")
_BUILT_IN_BACKGROUND = re.compile(r"blur|#[0-9a-f]{6}")


async def _get_session(request: Request) -> AsyncIterator[Session]:
    with translate_errors():
        yield request.app.state.session


_Session = Annotated[Session, Depends(_get_session, scope="function")]
router = APIRouter()


def create_app(session: Session, credentials: Credentials) -> FastAPI:
    # The Windows registry can map .js to text/plain, which browsers reject for a module.
    mimetypes.add_type("text/javascript", ".js")
    app = FastAPI(
        openapi_url=None,
        max_body_size=MAX_REQUEST_BYTES,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )
    app.state.session = session
    app.state.output_files = StaticFiles(directory=session.directory)
    app.include_router(router)
    app.mount("/assets", StaticFiles(directory=ASSET_DIRECTORY))
    app.add_middleware(AccessControlMiddleware, credentials)
    # Only the handler of Exception also prints a traceback.
    expected_types = OtvmError, RequestValidationError, StarletteHTTPException, ClientDisconnect
    for error_type in (*expected_types, Exception):
        app.add_exception_handler(error_type, _create_error_response)
    return app


def _create_error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, StarletteHTTPException):
        return PlainTextResponse(error.detail, error.status_code)
    if isinstance(error, RequestValidationError):
        details = error.errors()[0]
        message, status_code = f"{'.'.join(map(str, details['loc']))}: {details['msg']}.", 422
    else:
        message, status_code = describe_error(error), 400 if isinstance(error, OtvmError) else 500
    return PlainTextResponse(message.encode(errors="backslashreplace"), status_code)


def _check_index(session: Session, index: int) -> None:
    if not 0 <= index < len(session.source):
        raise HTTPException(404, f"index must be from 0 to {len(session.source) - 1}, not {index}.")


@router.get("/")
def get_page() -> Response:
    return FileResponse(ASSET_DIRECTORY / "index.html")


@router.get("/files/{name:path}")
async def download_file(request: Request, name: str) -> Response:
    """Serve a file of the output directory, as a download, so that it never runs as a page."""
    files: StaticFiles = request.app.state.output_files
    response = await files.get_response(name, request.scope)
    response.headers["Content-Disposition"] = "attachment"
    response.headers["Content-Type"] = "application/octet-stream"
    return response


@router.get("/api/footage")
def get_footage(session: _Session) -> Response:
    return describe_footage(session)


@router.get("/api/state")
def get_state(session: _Session) -> Response:
    session.refresh_status()
    return describe_state(session)


@router.get("/api/frames/{index}")
def get_frame(
    session: _Session,
    index: int,
    view: View = "plate",
    solo: str | None = None,
    lossless: bool = False,
) -> Response:
    """Return a JPEG draft, or a PNG if `lossless`. `solo` names the only subject to show."""
    _check_index(session, index)
    info: dict[str, Any] = {"matte_status": "missing", "error": None}
    with session.frames.suspend_proxy():
        if view != "plate":
            colors = assign_subject_colors(session.list_subjects())
            colors = {solo: colors[solo]} if solo in colors else colors
            frame = session.read_frame(index, lossless, view in ("overlay", "trimap"))
            info = {"matte_status": frame.matte_status, "error": frame.error}
            image = draw_view(session, frame, view, colors)
            content = encode_image(image, ".png") if lossless else encode_jpeg(image)
        elif lossless:
            content = encode_image(session.frames.read_exact(index).rgb, ".png")
        else:
            content = session.frames.read_jpeg(index)
    media_type = "image/png" if lossless else "image/jpeg"
    return Response(content, headers={"Frame-Info": json.dumps(info)}, media_type=media_type)


@router.post("/api/frames/{index}/features", status_code=204)
def prepare_frame(session: _Session, index: int) -> None:
    _check_index(session, index)
    session.prepare_frame(index)


@router.post("/api/edits")
def edit_annotation(session: _Session, edit: Edit) -> Response:
    _check_index(session, edit.index)
    arguments = dict(edit)
    operation = arguments.pop("operation")
    if "path" in arguments:
        arguments["path"] = check_upload_path(session.directory, arguments["path"])
    if operation == "cycle_candidate":
        session.cycle_candidate(**arguments)
    else:
        with session.edit_annotations() as editor:
            getattr(editor, operation)(**arguments)
    return describe_state(session)


@router.post("/api/undo")
def undo_edit(session: _Session) -> Response:
    with session.edit_annotations() as editor:
        editor.undo_edit()
    return describe_state(session)


@router.post("/api/redo")
def redo_edit(session: _Session) -> Response:
    with session.edit_annotations() as editor:
        editor.redo_edit()
    return describe_state(session)


@router.post("/api/subjects/add")
def add_subject(session: _Session) -> Response:
    with session.edit_annotations() as editor:
        editor.add_subject()
    return describe_state(session)


@router.post("/api/subjects/rename")
def rename_subject(session: _Session, body: SubjectRename) -> Response:
    with session.edit_annotations() as editor:
        editor.rename_subject(body.subject, body.name)
    return describe_state(session)


@router.post("/api/subjects/remove")
def remove_subject(session: _Session, body: SubjectSelection) -> Response:
    with session.edit_annotations() as editor:
        editor.remove_subject(body.subject)
    return describe_state(session)


@router.patch("/api/settings")
def update_settings(session: _Session, update: SettingsUpdate) -> Response:
    changes = update.model_dump(exclude_unset=True)
    for name in ("background", "garbage", "core"):
        value = changes.get(name)
        is_built_in = name == "background" and _BUILT_IN_BACKGROUND.fullmatch(value or "")
        if value is not None and not is_built_in:
            check_upload_path(session.directory, value)
    if changes.keys() & {"low", "high"}:
        low, high = session.settings.controls.levels
        changes["levels"] = changes.pop("low", low), changes.pop("high", high)
    if changes.get("exports") == []:
        raise OtvmError("At least one export must be selected.")
    session.update_settings(**changes)
    return describe_state(session)


@router.post("/api/uploads", max_body_size=MAX_UPLOAD_BYTES)
async def upload_file(
    session: _Session, request: Request, name: Annotated[str, Query(min_length=1, max_length=255)]
) -> Response:
    return AsciiJsonResponse({"path": await save_upload(session.directory, name, request.stream())})


@router.post("/api/run")
def start_run(session: _Session, options: TaskOptions) -> Response:
    session.start_task("run", options.overwrite)
    return describe_state(session)


@router.post("/api/export")
def start_export(session: _Session, options: TaskOptions) -> Response:
    session.start_task("export", options.overwrite)
    return describe_state(session)


@router.post("/api/cancel")
def cancel_task(session: _Session) -> Response:
    session.cancel_task()
    return describe_state(session)
