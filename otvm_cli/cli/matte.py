"""`otvm matte`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import otvm_cli
from otvm_cli.cli import options
from otvm_cli.cli.progress import ClipDisplay
from otvm_cli.cli.summary import print_flags, print_result


def matte(
    context: Context,
    footage: Annotated[
        Path,
        Argument(
            metavar="INPUT",
            help="A video, a directory of frames, a pattern such as plate.####.exr, or one image.",
        ),
    ],
    trimaps: options.Trimaps = None,
    points: options.Points = None,
    excludes: options.Excludes = None,
    boxes: options.Boxes = None,
    annotations: options.AnnotationsFile = None,
    output: Annotated[
        Path | None,
        Option(
            "-o", "--output", metavar="DIR", help="The output directory. [default: <stem>_matte]"
        ),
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
    weights: options.Weights = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    start: options.Start = None,
    end: options.End = None,
    fps: options.Rate = None,
    colorspace: options.Colorspace = None,
    layer: options.Layer = None,
    first_frame_number: options.FirstFrameNumber = None,
    native: options.Native = False,
    overwrite: options.Overwrite = False,
    no_cache: options.NoCache = False,
) -> None:
    """Matte one clip from a trimap, a mask or clicks.

    FRAME and N count from 0 in a video, and are the numbers in the file names of a sequence. An
    annotation without @FRAME is for the first frame of the range, and NAME= names its subject.
    The same command resumes an interrupted run. With other exports, background or matte controls,
    it renders from the matte cache and loads no model.
    """
    with closing(ClipDisplay()) as display:
        result = otvm_cli.matte(
            footage,
            trimaps or (),
            output,
            clicks=options.parse_clicks(points, excludes, boxes),
            annotations=annotations,
            settings=options.create_settings(context.params),
            model=otvm_cli.Model(weights, device, precision),
            listener=display,
        )
    print_result(result)
    print_flags(result, footage)
