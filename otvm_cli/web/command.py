"""The `otvm matte` command that gives a session's exports."""

import os
import shlex
from dataclasses import asdict

from otvm_cli.config import Controls, Settings
from otvm_cli.pipeline.session import Session


def format_command(session: Session) -> str:
    """Return the command quoted for a POSIX shell, or on Windows for PowerShell."""
    arguments = ["otvm", *_list_arguments(session)]
    return join_for_powershell(arguments) if os.name == "nt" else shlex.join(arguments)


def join_for_powershell(arguments: list[str]) -> str:
    # PowerShell also ends a string at a typographic single quote.
    escapes = {ord(quote): quote * 2 for quote in "'\u2018\u2019\u201a\u201b"}
    quoted = (
        text if text.replace("-", "").isalpha() else f"'{text.translate(escapes)}'"
        for text in arguments
    )
    return " ".join(quoted)


def _list_arguments(session: Session) -> list[str]:
    """Every path is absolute, so none is read as an option, and any directory can run it."""
    arguments = ["matte", str(session.footage_path)]
    arguments += ["--annotations", str(session.annotations_path), "-o", str(session.directory)]
    values, model = asdict(session.settings.run_settings), session.model
    for export in values.pop("exports"):
        arguments += ["--export", export]
    values |= values.pop("controls")
    values |= {"weights": model.spec.weights if model.spec else None, "precision": model.precision}
    defaults = asdict(Settings()) | asdict(Controls()) | {"weights": None, "precision": "auto"}
    if "OTVM_WEIGHTS" not in os.environ:
        defaults["weights"] = "default"
    for name, value in values.items():
        if value != defaults[name]:
            arguments.append(f"--{name.replace('_', '-')}")
            arguments += [] if value is True else [_format_value(value)]
    return arguments


def _format_value(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_format_value, value))
    return f"{value:.15f}".rstrip("0").rstrip(".") if isinstance(value, float) else str(value)
