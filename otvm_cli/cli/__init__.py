"""The `otvm` command. Each command imports its dependencies when it runs, so --help is fast."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from otvm_cli.cli import batch, benchmark, evaluate, matte, render, train, trimap, ui, weights
from otvm_cli.cli.console import print_status
from otvm_cli.errors import OtvmError, translate_errors
from otvm_cli.process import configure_process

EXIT_FAILURE, EXIT_INTERRUPTED = 1, 130


class _CommandGroup(TyperGroup):
    """Converts an error to a one-line message and an exit code, for every command."""

    def invoke(self, ctx: Any) -> Any:
        try:
            with translate_errors():
                return super().invoke(ctx)
        except OtvmError as error:
            print_status(f"Error: {error}", "red")
            raise typer.Exit(EXIT_FAILURE) from error
        except KeyboardInterrupt as error:
            print_status("Interrupted.", "yellow")
            raise typer.Exit(EXIT_INTERRUPTED) from error


app = typer.Typer(
    cls=_CommandGroup,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"otvm {version('otvm')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Video matting from one trimap: alpha, foreground and composite for a whole shot."""


app.command()(matte.matte)
app.command()(render.render)
app.command("ui")(ui.serve_ui)
app.command()(batch.batch)
app.command()(trimap.trimap)
app.command()(evaluate.evaluate)
app.command()(train.train)
app.command()(benchmark.benchmark)
app.add_typer(weights.app, name="weights")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit."""
    configure_process()
    app(arguments, prog_name="otvm")
