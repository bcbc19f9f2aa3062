"""Print the result of `otvm matte` or `otvm render`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from otvm_cli.cli.console import print_status
from otvm_cli.cli.progress import format_count

if TYPE_CHECKING:
    from otvm_cli.pipeline.report import Result
    from otvm_cli.review import Flag

_MAX_PRINTED_FLAGS = 5


def print_result(result: Result) -> None:
    names = ", ".join(
        path.relative_to(result.folder).as_posix() + "/" * path.is_dir()
        for path in result.exports.values()
    )
    if result.up_to_date:
        print_status(f"{result.folder} is up to date: {names}", "green")
        return
    frames = format_count(result.frames, "frame")
    if not result.frames_inferred:
        action = f"Rendered {frames} from the cache"
    elif (cached_count := result.frames - result.frames_inferred) > 0:
        action = f"Matted {frames} ({cached_count} from the cache)"
    else:
        action = f"Matted {frames}"
    print_status(f"{action} in {result.seconds:.1f} s, to {result.folder}: {names}", "green")


def print_flags(result: Result, footage: Path) -> None:
    from otvm_cli.review import select_top_flags

    if not (flags := select_top_flags(result.flags, _MAX_PRINTED_FLAGS)):
        return
    omitted_count = len(result.flags) - len(flags)
    omitted = f" ({omitted_count} more in report.json)" if omitted_count else ""
    print_status(f"Frames to check in contact-sheet.jpg{omitted}:")
    for flag in flags:
        correction = shlex.join(_suggest_correction(flag))
        print_status(
            f"  frame {flag.frame}: {flag.describe()}. Correct it with {correction}", "yellow"
        )
    command = shlex.join(["otvm", "trimap", str(footage), "--frame", str(flags[0].frame)])
    print_status(f"To export a frame to paint on: {command}")
    print_status("Then run this command again, with the correction and --overwrite.")


def _suggest_correction(flag: Flag) -> tuple[str, str]:
    from otvm_cli.review.flags import PART_APPEARS, PART_VANISHES

    prefix = f"{flag.subject}=" if flag.subject else ""
    option = {PART_VANISHES: "--point", PART_APPEARS: "--exclude"}.get(flag.reason)
    if option is None or flag.point is None:
        return "--trimap", f"{prefix}fix{flag.frame}.png@{flag.frame}"
    x, y = flag.point
    return option, f"{prefix}{x},{y}@{flag.frame}"
