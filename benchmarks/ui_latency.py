"""Measure the latency of clicks and seeks in `otvm ui` at 1080p, and its memory by clip length.

    python benchmarks/ui_latency.py [--frames 250 3000]

Each clip repeats examples/dog.mp4, forwards and backwards, as H.264 with a keyframe every 250
frames. The times are HTTP round trips of the requests that the page makes, so they exclude the
browser's JPEG decoding. The server's CPU time is given too, for use on a loaded machine.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import median

import httpx
import psutil

EXAMPLE_PATH = Path(__file__).parents[1] / "examples/dog.mp4"
KEYFRAME_INTERVAL = 250
SEEK_COUNT = 12
CLICK_FRAME_COUNT = 3
CLICKS = [
    ("add_point", (820, 420)),
    ("add_point", (785, 765)),
    ("add_exclude", (420, 660)),
    ("add_point", (900, 820)),
]


def write_clip(path: Path, frame_count: int) -> None:
    """Encode one group of pictures, and copy it as often as needed."""
    group_path, ffmpeg = path.with_name("group.mp4"), ["ffmpeg", "-v", "error"]
    if not group_path.exists():
        graph = "split[a][b];[b]reverse[c];[a][c]concat,loop=-1:80,setpts=N/30/TB"
        options = f"-r 30 -frames:v {KEYFRAME_INTERVAL} -preset veryfast -crf 18 -sc_threshold 0"
        command = [*ffmpeg, "-i", EXAMPLE_PATH, "-filter_complex", graph, *options.split()]
        subprocess.run([*command, "-g", str(KEYFRAME_INTERVAL), group_path], check=True)
    loop_count = str((frame_count - 1) // KEYFRAME_INTERVAL)
    command = [*ffmpeg, "-stream_loop", loop_count, "-i", group_path, "-c", "copy", path]
    subprocess.run(command, check=True)


class LatencyMeter:
    def __init__(self, client: httpx.Client, server: psutil.Process) -> None:
        self._client, self._server = client, server

    def get_frame(self, index: int, lossless: bool = False) -> None:
        parameters = {"view": "overlay", "lossless": lossless}
        self._client.get(f"/api/frames/{index}", params=parameters).raise_for_status()

    def post_click(self, index: int, operation: str, point: tuple[int, int]) -> None:
        edit = {"operation": operation, "subject": None, "index": index, "point": point}
        self._client.post("/api/edits", json=edit).raise_for_status()
        self.get_frame(index)

    def measure_call(self, function: Callable[[], None]) -> tuple[float, float]:
        """Return the wall time and the server's CPU time."""
        start_time, start_cpu_time = time.perf_counter(), sum(self._server.cpu_times()[:2])
        function()
        return time.perf_counter() - start_time, sum(self._server.cpu_times()[:2]) - start_cpu_time

    def measure_seeks(self, label: str, indices: list[int], lossless: bool = False) -> None:
        calls = (partial(self.get_frame, index, lossless) for index in indices)
        print_latencies(label, map(self.measure_call, calls))

    def measure_clicks(self, indices: list[int]) -> None:
        samples = []
        for index in indices:
            self.get_frame(index, lossless=True)  # as the page does when the playhead rests
            calls = [partial(self.post_click, index, *click) for click in CLICKS]
            samples.append([self.measure_call(call) for call in calls])
            self._client.post("/api/subjects/remove", json={"subject": None}).raise_for_status()
        print_latencies("First click, features not prepared", [row[0] for row in samples])
        print_latencies("Further click", [sample for row in samples for sample in row[1:]])


def print_latencies(label: str, samples: Iterable[tuple[float, float]]) -> None:
    wall_times, cpu_times = zip(*samples, strict=True)
    print(
        f"  {label:36} median {median(wall_times):.3f} s, max {max(wall_times):.3f} s"
        f"   CPU: median {median(cpu_times):.2f} s, max {max(cpu_times):.2f} s",
        flush=True,
    )


def measure_clip(path: Path) -> None:
    command = [sys.executable, "-m", "otvm_cli", "ui", path, "-o", path.with_suffix("")]
    start_time = time.perf_counter()
    with psutil.Popen([*command, "--no-browser"], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = httpx.URL(server.stderr.readline().split()[1])
            client = httpx.Client(base_url=url.join("/"), trust_env=False, timeout=None)
            client.get(url).raise_for_status()
            meter = LatencyMeter(client, server)
            frame_count = len(client.get("/api/footage").json()["numbers"])
            print(
                f"{frame_count} frames: the page opens at {time.perf_counter() - start_time:.1f} s"
            )
            client.post("/api/frames/0/features").raise_for_status()  # waits for the model
            print(f"  The model is loaded at {time.perf_counter() - start_time:.1f} s")
            indices = random.Random(0).sample(range(frame_count // 2, frame_count), SEEK_COUNT)
            meter.measure_seeks("Seek before the proxy", indices)
            while client.get("/api/state").json()["proxy_frame_count"] < frame_count:
                time.sleep(0.5)
            print(f"  The proxy is complete at {time.perf_counter() - start_time:.1f} s")
            indices = random.Random(1).sample(range(frame_count), SEEK_COUNT)
            meter.measure_seeks("Seek", indices)
            meter.measure_seeks("Lossless image after a seek", indices, lossless=True)
            meter.measure_clicks(indices[:CLICK_FRAME_COUNT])
            print(f"  Resident memory {server.memory_info().rss / 2**20:.0f} MiB")
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--frames", type=int, nargs="+", default=[250, 3000])
    with tempfile.TemporaryDirectory() as directory:
        for frame_count in parser.parse_args().frames:
            write_clip(path := Path(directory, f"{frame_count}.mp4"), frame_count)
            measure_clip(path)


if __name__ == "__main__":
    main()
