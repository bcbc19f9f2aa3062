"""`otvm render`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import otvm_cli
from otvm_cli.cli import options
from otvm_cli.cli.progress import ClipDisplay
from otvm_cli.cli.summary import print_result


def render(
    context: Context,
    output: Annotated[Path, Argument(metavar="DIR", help="An output directory of otvm matte.")],
    footage: Annotated[
        Path | None, Option("--footage", metavar="PATH", help="The footage, if it has moved.")
    ] = None,
    exports: options.Exports = None,
    background: options.Background = None,
    choke: options.Choke = None,
    feather: options.Feather = None,
    levels: options.Levels = None,
    garbage: options.Garbage = None,
    core: options.Core = None,
    despill: options.Despill = None,
    invert: options.Invert = False,
    fps: options.Rate = None,
    native: options.Native = False,
    overwrite: options.Overwrite = False,
    no_cache: options.NoCache = False,
) -> None:
    """Render exports from the matte cache, without loading a model.

    Without --export, the exports that DIR holds are rendered. Other omitted options take their
    values from the last otvm matte command for DIR. Any matte control replaces all of that
    command's controls, so --choke 0 removes them.
    """
    with closing(ClipDisplay()) as display:
        settings = options.create_settings(context.params)
        result = otvm_cli.render(output, footage=footage, settings=settings, listener=display)
    print_result(result)
