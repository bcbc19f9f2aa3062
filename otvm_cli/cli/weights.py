"""`otvm weights`."""

from typing import Annotated

import typer
from rich.console import Console

from otvm_cli.cli.console import create_table, escape_control_characters, print_status

app = typer.Typer(
    help="List the models' weights, or download them for offline use.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command("list")
def list_weights() -> None:
    """Show each model, its licence, and whether it is on this machine."""
    from otvm_cli.checkpoints import NAMED, TRACKER, resolve_weights

    files = [(each.name, each.licence, each.path) for each in map(resolve_weights, NAMED)]
    tracker = TRACKER.cached()
    rows = [[name, licence, "yes" if path.is_file() else "no"] for name, licence, path in files]
    rows.insert(1, ["  its tracker", TRACKER.licence, "yes" if tracker else "no"])
    locations = {name: path for name, _, path in files} | {"tracker": tracker or TRACKER.repository}
    Console().print(create_table(["Weights", "Licence", "On this machine"], rows))
    for name, location in locations.items():
        typer.echo(escape_control_characters(f"{name}: {location}"))
    typer.echo(escape_control_characters(f"Without --weights, runs use: {resolve_weights().name}"))


@app.command("fetch")
def fetch_weights(
    name: Annotated[
        str | None, typer.Argument(help="default or paper. [default: $OTVM_WEIGHTS, or default]")
    ] = None,
) -> None:
    """Download all that a model needs, so that later runs need no network."""
    from otvm_cli.checkpoints import load_model, resolve_weights

    weights = resolve_weights(name)
    load_model(weights)  # also validates a manually copied file
    print_status(f"{weights.name} is ready ({weights.licence}): {weights.path}", "green")
