"""`otvm ui`."""

import threading
import webbrowser
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import otvm_cli
from otvm_cli.cli import options
from otvm_cli.cli.console import print_status


def serve_ui(
    context: Context,
    footage: Annotated[
        Path, Argument(metavar="INPUT", help="A video, an image sequence or one image.")
    ],
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="DIR", help="Output directory. [default: <stem>_matte]"),
    ] = None,
    port: Annotated[
        int,
        Option(
            "--port",
            metavar="N",
            min=0,
            max=65535,
            show_default=False,
            help="The port on 127.0.0.1. [default: a free one]",
        ),
    ] = 0,
    no_browser: Annotated[
        bool, Option("--no-browser", help="Print the address without opening a browser.")
    ] = False,
    background: options.Background = None,
    garbage: options.Garbage = None,
    core: options.Core = None,
    weights: options.Weights = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    fps: options.Rate = None,
    colorspace: options.Colorspace = None,
    layer: options.Layer = None,
    first_frame_number: options.FirstFrameNumber = None,
    native: options.Native = False,
) -> None:
    """Select, review, correct and export in a browser.

    Every edit is saved to DIR/annotations.json. Press Ctrl+C to stop the server.
    """
    from otvm_cli.web.security import Credentials
    from otvm_cli.web.server import create_server, open_socket

    settings = options.create_settings(context.params)
    model = otvm_cli.Model(weights, device, precision)
    with (
        open_socket(port) as server_socket,
        closing(otvm_cli.Session(footage, output, settings, model)) as session,
        suppress(KeyboardInterrupt),
    ):
        credentials = Credentials(server_socket.getsockname()[1])
        server = create_server(session, credentials)
        print_status(f"Open {credentials.format_url(credentials.token)}", "green")
        print_status(f"Edits are saved to {session.annotations_path}. Press Ctrl+C to stop.")
        if not no_browser:
            # A terminal browser blocks its caller until it exits.
            launch_url = credentials.format_url(credentials.launch_token)
            threading.Thread(target=webbrowser.open, args=[launch_url], daemon=True).start()
        server.run([server_socket])
