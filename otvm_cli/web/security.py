"""Authentication, the Host and Origin checks, and the security headers of every response."""

import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

HOST = "127.0.0.1"

_RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Credentials:
    """The secrets of the server on `port`."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.token = secrets.token_urlsafe(32)
        # Other users can read a browser's command line, so the token given there works only once.
        self.launch_token: str | None = secrets.token_urlsafe(32)
        # Browsers do not separate cookies by port.
        self.cookie_name = f"otvm-{port}"

    def format_url(self, token: str | None) -> str:
        return f"http://{HOST}:{self.port}/?token={token}"

    def redeem_token(self, token: str | None) -> bool:
        """Return whether `token` is valid, and invalidate it if it is the launch token."""
        if _compare_secrets(token, self.launch_token):
            self.launch_token = None
            return True
        return _compare_secrets(token, self.token)


class AccessControlMiddleware:
    """Answers 403 to a foreign Host or Origin, and 401 without the token or its cookie."""

    def __init__(self, app: ASGIApp, credentials: Credentials) -> None:
        self._app, self._credentials = app, credentials
        port_suffix = "" if credentials.port == 80 else f":{credentials.port}"
        self._allowed_hosts = {f"{name}{port_suffix}" for name in (HOST, "localhost")}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        credentials, request = self._credentials, HTTPConnection(scope)
        host = request.headers.get("host")
        app, has_token = self._app, False
        if host not in self._allowed_hosts:
            app = PlainTextResponse("The Host header does not name this server.", 403)
        elif request.headers.get("origin") not in (None, f"http://{host}"):
            app = PlainTextResponse("The Origin header does not name this server.", 403)
        elif credentials.redeem_token(request.query_params.get("token")):
            has_token = True
        elif not _compare_secrets(request.cookies.get(credentials.cookie_name), credentials.token):
            app = PlainTextResponse("Open the address that otvm ui printed, with its token.", 401)
        elif request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
            # A page on another local port sends the cookie, and no Origin with a GET.
            app = PlainTextResponse("The request comes from another origin.", 403)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_RESPONSE_HEADERS)
                if has_token:
                    cookie = f"{credentials.cookie_name}={credentials.token}"
                    headers.append("Set-Cookie", f"{cookie}; Path=/; HttpOnly; SameSite=Strict")
            await send(message)

        await app(scope, receive, send_with_headers)


def _compare_secrets(actual: str | None, expected: str | None) -> bool:
    if actual is None or expected is None:
        return False
    return secrets.compare_digest(actual.encode(errors="replace"), expected.encode())
