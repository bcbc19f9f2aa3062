"""`otvm trimap`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from otvm_cli.cli import options
from otvm_cli.cli.console import print_status


def trimap(
    context: Context,
    footage: Annotated[
        Path, Argument(metavar="INPUT", help="A video, an image sequence or one image.")
    ],
    frame: Annotated[
        int | None, Option("--frame", metavar="N", help="The frame number. [default: the first]")
    ] = None,
    mask: Annotated[
        str | None,
        Option("--mask", "--trimap", metavar="PATH", help="A mask, cut-out or trimap to read."),
    ] = None,
    points: options.Points = None,
    excludes: options.Excludes = None,
    boxes: options.Boxes = None,
    annotations: options.AnnotationsFile = None,
    subject: Annotated[
        str | None,
        Option("--subject", metavar="NAME", help="The subject, if several are annotated."),
    ] = None,
    candidate: Annotated[
        int | None,
        Option("--candidate", metavar="N", min=1, help="Another selection for the same clicks."),
    ] = None,
    band: Annotated[
        int | None,
        Option(
            "--band",
            metavar="PIXELS",
            min=1,
            max=500,
            help="Unknown pixels on each side of a mask's edge. [default: 1.2% of the short side]",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="PNG", help="The trimap. [default: <stem>_trimap.png]"),
    ] = None,
    overlay: Annotated[
        Path | None, Option("--overlay", metavar="IMAGE", help="Draw the trimap over its frame.")
    ] = None,
    show_candidates: Annotated[
        bool, Option("--show-candidates", help="Draw every candidate in the overlay, numbered.")
    ] = False,
    save_frame: Annotated[
        Path | None, Option("--save-frame", metavar="IMAGE", help="Save the frame, to paint on.")
    ] = None,
    colorspace: options.Colorspace = None,
    layer: options.Layer = None,
    first_frame_number: options.FirstFrameNumber = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace existing files, except inputs.")
    ] = False,
) -> None:
    """Create a trimap from clicks or a mask, or save a frame to paint on."""
    from otvm_cli.pipeline.trimap_export import OutputPaths, TrimapRequest, export_trimap

    clicks = options.parse_clicks(points, excludes, boxes)
    request = TrimapRequest(
        frame, mask, clicks, annotations, subject, candidate, show_candidates, band
    )
    paths = OutputPaths(output, overlay, save_frame)
    for line in export_trimap(footage, request, paths, options.create_settings(context.params)):
        print_status(line)
