"""Listeners that print notes and draw progress bars."""

from rich.progress import TaskID

from otvm_cli.cli.console import create_progress, escape_control_characters, print_status
from otvm_cli.config import Listener


class ClipDisplay(Listener):
    """The bar starts at the first `advance`, so a download can draw its own bar first."""

    def __init__(self) -> None:
        self.bars = create_progress()
        self.tasks: dict[str, TaskID] = {}

    def note(self, clip: str, text: str) -> None:
        print_status(text)

    def advance(self, clip: str, done: int, total: int) -> None:
        if clip not in self.tasks:
            self.tasks[clip] = self.bars.add_task(
                escape_control_characters(clip), total=total, completed=done
            )
            self.bars.start()
        self.bars.update(self.tasks[clip], completed=done)

    def close(self) -> None:
        if self.bars.live.is_started:
            self.bars.stop()


class BatchDisplay(ClipDisplay):
    """Draws a bar for each running clip, and prints a numbered line for each finished one."""

    def __init__(self) -> None:
        super().__init__()
        self._clip_count = self._finished_count = 0
        self._fractions: dict[str, float] = {}
        self._model_descriptions: set[str] = set()
        self._overall_task = self.bars.add_task("All clips", unit="clips")

    def begin(self, clips: int) -> None:
        self._clip_count = clips
        self.bars.update(self._overall_task, total=clips)

    def note(self, clip: str, text: str) -> None:
        print_status(f"{clip}: {text}")

    def model_loaded(self, clip: str, description: str) -> None:
        if description not in self._model_descriptions:
            self._model_descriptions.add(description)
            print_status(description)

    def advance(self, clip: str, done: int, total: int) -> None:
        super().advance(clip, done, total)
        self._fractions[clip] = done / total
        self._update_overall_task()

    def finish(self, clip: str, status: str, error: str | None) -> None:
        if clip in self.tasks:
            self.bars.remove_task(self.tasks.pop(clip))
        self._fractions.pop(clip, None)
        self._finished_count += 1
        self._update_overall_task()
        outcome = f"{status}. {error}" if error else f"{status}."
        print_status(
            f"[{self._finished_count}/{self._clip_count}] {clip}: {outcome}",
            "red" if error else None,
        )

    def _update_overall_task(self) -> None:
        self.bars.update(
            self._overall_task, completed=self._finished_count + sum(self._fractions.values())
        )


def format_count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
