"""Serve a session on the loopback interface."""

import os
import socket

import uvicorn

from otvm_cli.errors import OtvmError
from otvm_cli.pipeline.session import Session
from otvm_cli.web.app import create_app
from otvm_cli.web.security import HOST, Credentials

_SHUTDOWN_TIMEOUT_SECONDS = 5


def open_socket(port: int) -> socket.socket:
    """Listen on `port` of the loopback interface. Port 0 selects a free one."""
    try:
        server_socket = socket.create_server((HOST, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise OtvmError(
            f"Cannot listen on port {port}: {reason}. Choose another --port."
        ) from error
    # Connections inherit it. Without it, a small response waits 40 ms for a delayed ACK.
    server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return server_socket


def create_server(session: Session, credentials: Credentials) -> uvicorn.Server:
    """Return the server. Its `run([socket])` blocks until a signal, or `should_exit`."""
    config = uvicorn.Config(
        create_app(session, credentials),
        lifespan="off",
        ws="none",
        log_level="error",
        access_log=False,  # a URL can hold the token
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)
