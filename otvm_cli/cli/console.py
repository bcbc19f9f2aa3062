"""Messages, tables and progress bars. Text is printed literally, never parsed as markup."""

import re
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    Task,
    TextColumn,
    TimeRemainingColumn,
)
from rich.table import Column, Table
from rich.text import Text

console = Console(stderr=True, markup=False, emoji=False, highlight=False)
stdout_console = Console(markup=False, emoji=False, highlight=False)


def escape_control_characters(text: object) -> str:
    """Escape control characters, which a terminal would interpret, and undecodable bytes."""
    return re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], str(text))


def print_status(message: str, style: str | None = None) -> None:
    """Print one line to standard error, unwrapped so that paths and commands can be copied."""
    console.print(escape_control_characters(message), style=style, soft_wrap=True)


def create_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Return a table for `console.print`."""
    result = Table(*(Column(heading, overflow="fold") for heading in headings), box=None)
    for row in rows:
        result.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    return result


def create_progress(unit: str = "frames") -> Progress:
    """Return a display of count, rate and remaining time. Use it as a context manager."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        _RateColumn(unit),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        refresh_per_second=4,
        speed_estimate_period=120,  # the paper's model can take half a minute for a frame
    )


class _RateColumn(ProgressColumn):
    def __init__(self, unit: str) -> None:
        super().__init__()
        self._unit = unit

    def render(self, task: Task) -> Text:
        rate = task.finished_speed or task.speed
        unit = task.fields.get("unit", self._unit)
        text = f"{rate:.2f} {unit}/s" if rate and rate >= 0.1 else ""
        text = f"{1 / rate:.0f} s each" if rate and not text else text
        return Text(text, style="progress.data.speed")
