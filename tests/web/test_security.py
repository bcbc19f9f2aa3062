"""The guards of the server, tested against its own socket on the loopback interface."""

import http.client
import json
from contextlib import closing
from pathlib import Path

from otvm_cli.web.app import MAX_REQUEST_BYTES, router
from otvm_cli.web.uploads import MAX_UPLOAD_BYTES
from tests.pipeline.scenes import draw_frame, write_image
from tests.web.harness import RED_CENTER

CLICK = {"operation": "add_point", "subject": None, "index": 0, "point": RED_CENTER}
ENDPOINTS = [
    ("GET", "/assets/main.js"),
    *(
        (method, route.path_format.format(index=0, name=".otvm/ui.json"))
        for route in router.routes
        for method in route.methods
    ),
]


def collect_status_codes(client, **options):
    return {client.request(method, path, **options).status_code for method, path in ENDPOINTS}


def send_raw_request(server, method, path, **headers):
    """Send `path` without normalizing it, and no body. Return the status code and content."""
    credentials = server.credentials
    headers["Cookie"] = f"{credentials.cookie_name}={credentials.token}"
    with closing(http.client.HTTPConnection("127.0.0.1", credentials.port)) as connection:
        connection.request(
            method, path, headers={name.replace("_", "-"): value for name, value in headers.items()}
        )
        response = connection.getresponse()
        return response.status, response.read()


def test_server_listens_on_loopback_with_a_token_of_its_own(start_server):
    first, second = start_server(), start_server(output="other")
    assert first.socket.getsockname()[0] == "127.0.0.1"
    assert first.create_client().get(f"/?token={second.credentials.token}").status_code == 401


def test_every_endpoint_requires_the_token_or_its_cookie(server):
    client, credentials = server.create_client(), server.credentials
    assert len(ENDPOINTS) > 15
    assert collect_status_codes(client) == {401}
    for token in ("", "é", credentials.token[:-1]):
        assert collect_status_codes(client, params={"token": token}) == {401}
    assert collect_status_codes(client, headers={"Cookie": f"{credentials.cookie_name}=x"}) == {401}

    response = client.get(server.url)
    assert "HttpOnly; SameSite=Strict" in response.headers["Set-Cookie"]
    assert "default-src 'self'" in response.headers["Content-Security-Policy"]
    assert client.get("/api/state").status_code == 200


def test_launch_token_works_once(server):
    url = server.credentials.format_url(server.credentials.launch_token)
    browser = server.create_client()
    assert browser.get(url).status_code == 200
    assert server.create_client().get(url).status_code == 401
    assert browser.get("/api/state").status_code == 200


def test_foreign_host_or_origin_is_rejected_despite_the_cookie(server):
    port = server.credentials.port
    for headers in (
        {"Host": f"example.test:{port}"},
        {"Host": f"127.0.0.1.example.test:{port}"},
        {"Host": f"127.0.0.1:{port + 1}"},
        {"Origin": "http://example.test"},
        {"Origin": f"http://127.0.0.1:{port + 1}"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        headers["Cookie"] = f"{server.credentials.cookie_name}={server.credentials.token}"
        assert collect_status_codes(server.client, headers=headers, json=CLICK) == {403}, headers
    assert server.client.get(server.url, headers={"Host": "example.test"}).status_code == 403
    assert not server.session.annotations_path.exists()

    own_headers = {"Host": f"localhost:{port}", "Origin": f"http://localhost:{port}"}
    assert send_raw_request(server, "GET", "/api/state", **own_headers)[0] == 200


def test_request_size_is_limited_with_or_without_a_declared_length(server):
    headers = {"Content-Type": "application/json"}
    body = json.dumps(CLICK).encode().ljust(MAX_REQUEST_BYTES)
    for content in (body + b" ", iter([body, b" "])):
        assert server.client.post("/api/edits", content=content, headers=headers).status_code == 413
    assert not server.session.annotations_path.exists()
    assert server.client.post("/api/edits", content=body, headers=headers).status_code == 200


def test_upload_has_its_own_size_limit(server):
    length = str(MAX_UPLOAD_BYTES + 1)
    assert send_raw_request(server, "POST", "/api/uploads?name=a", Content_Length=length)[0] == 413
    assert not list(Path("out/uploads").iterdir())
    Path("large").write_bytes(content := bytes(MAX_REQUEST_BYTES + 1))
    assert Path(server.upload_file(Path("large"))).read_bytes() == content


def test_only_the_assets_and_the_output_directory_are_served(server):
    Path("private.txt").write_text("private")
    Path("out/link.txt").symlink_to(Path("private.txt").absolute())
    Path("out/page.html").write_text("<p>")
    for path in (
        "/files/../private.txt",
        "/files/%2e%2e/private.txt",
        f"/files/{Path('private.txt').absolute()}",
        "/files/link.txt",
        "/assets/../app.py",
        "/docs",
        "/openapi.json",
    ):
        assert send_raw_request(server, "GET", path)[0] == 404, path
    response = server.client.get("/files/page.html")
    assert (response.text, response.headers["Content-Disposition"]) == ("<p>", "attachment")


def test_page_cannot_name_a_file_that_it_did_not_upload(server):
    image = write_image("private.png", draw_frame(0)).absolute()
    for path in (
        str(image),
        "private.png",
        f"{server.session.directory}/uploads/../../private.png",
    ):
        trimap_edit = {"operation": "set_trimap", "subject": None, "index": 0, "path": path}
        responses = [server.client.post("/api/edits", json=trimap_edit)] + [
            server.client.patch("/api/settings", json={name: path})
            for name in ("background", "garbage", "core")
        ]
        assert all(r.status_code == 400 and "Choose the file" in r.text for r in responses)


def test_upload_name_cannot_leave_its_directory(server):
    image = write_image("image.png", draw_frame(0))
    for name in ("../../x.png", "..", "/x.png", "a\\b.png"):
        path = Path(server.upload_file(image, name)).resolve()
        assert path.is_file() and path.parents[1] == Path("out/uploads").resolve()


def test_malformed_requests_are_client_errors(server):
    for changes in ({"index": 12}, {"index": -1}, {"operation": "__init__"}, {"point": [1]}):
        assert server.client.post("/api/edits", json=CLICK | changes).status_code in (404, 422)
    assert server.client.get("/api/frames/0?view=other").status_code == 422
    assert server.client.patch("/api/settings", json={"colorspace": "x"}).status_code == 422
