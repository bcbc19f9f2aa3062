"""A server of `otvm ui` on a thread of the test process, with an authenticated client."""

import io
import json
import threading
import time
from contextlib import ExitStack, closing

import httpx
import numpy as np
from PIL import Image

from otvm_cli import Session
from otvm_cli.web.security import Credentials
from otvm_cli.web.server import create_server, open_socket

RED_CENTER, BLUE_CENTER, BACKDROP_PIXEL = (26, 20), (77, 44), (5, 58)  # on frame 0
FRAME_COUNT = 12
TIMEOUT_SECONDS = 120


def wait_until(condition):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition is false after {TIMEOUT_SECONDS} s."
        time.sleep(0.02)
    return value


def get_pixel(image, point):
    return image[point[1], point[0]].tolist()


class RunningServer:
    def __init__(self, footage, output, settings=None):
        self._resources = resources = ExitStack()
        self.session = resources.enter_context(closing(Session(footage, output, settings)))
        self.socket = resources.enter_context(open_socket(0))
        self.credentials = Credentials(self.socket.getsockname()[1])
        self.origin = f"http://127.0.0.1:{self.credentials.port}"
        self.url = self.credentials.format_url(self.credentials.token)
        server = create_server(self.session, self.credentials)
        thread = threading.Thread(target=server.run, args=[[self.socket]])
        thread.start()
        resources.callback(thread.join)
        resources.callback(setattr, server, "should_exit", True)
        self.client = self.create_client()
        self.client.get(self.url).raise_for_status()

    def close(self):
        self._resources.close()

    def create_client(self):
        """Return a client that has no cookie."""
        client = httpx.Client(base_url=self.origin, trust_env=False, timeout=TIMEOUT_SECONDS)
        return self._resources.enter_context(client)

    def request_json(self, method, path, /, **body):
        response = self.client.request(method, f"/api/{path}", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def get_state(self):
        return self.client.get("/api/state").raise_for_status().json()

    def post_edit(self, operation, index=0, subject=None, **arguments):
        return self.request_json(
            "POST", "edits", operation=operation, index=index, subject=subject, **arguments
        )

    def update_settings(self, **values):
        return self.request_json("PATCH", "settings", **values)

    def upload_file(self, path, name=None):
        parameters = {"name": name or path.name}
        response = self.client.post("/api/uploads", params=parameters, content=path.read_bytes())
        return response.raise_for_status().json()["path"]

    def run_task(self, kind, **options):
        """Return the state once the task has ended."""
        self.request_json("POST", kind, **options)
        return self.wait_for_task()

    def wait_for_task(self):
        wait_until(lambda: self.get_state()["task"]["status"] != "running")
        return self.get_state()

    def read_frame(self, index, view, **parameters):
        """Return the pixels, and the `matte_status`."""
        parameters = {"view": view, "lossless": True} | parameters
        response = self.client.get(f"/api/frames/{index}", params=parameters).raise_for_status()
        pixels = np.asarray(Image.open(io.BytesIO(response.content)))
        return pixels, json.loads(response.headers["Frame-Info"])["matte_status"]

    def read_saved_entries(self):
        return json.loads(self.session.annotations_path.read_text())["annotations"]
