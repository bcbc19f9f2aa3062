"""Synthetic clips of a red and a blue disc, and readers for the results of matting them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
from PIL import Image

WIDTH, HEIGHT = 96, 64
RED, BLUE, GRAY = (220, 40, 40), (40, 40, 230), (120, 130, 120)
ROOT = Path(__file__).parents[2]
PNG = ("--export", "alpha:png")


def draw_disc(x, y, radius=11):
    rows, columns = np.mgrid[:HEIGHT, :WIDTH]
    return np.clip((radius - np.hypot(columns - x, rows - y)) / 4 + 0.5, 0, 1)


def draw_red_alpha(index):
    return draw_disc(26 + 9 * np.sin(index / 6), 20)


def draw_blue_alpha(index):
    return draw_disc(68 + 9 * np.cos(index / 7), 44)


def draw_frame(index, red=None, backdrop=GRAY):
    rgb = np.full((HEIGHT, WIDTH, 3), backdrop, float)
    for alpha, color in (
        (draw_red_alpha(index) if red is None else red, RED),
        (draw_blue_alpha(index), BLUE),
    ):
        rgb += alpha[..., None] * (np.array(color) - rgb)
    return rgb.round().astype(np.uint8)


def compute_trimap(alpha):
    return np.select([alpha == 1, alpha > 0], [255, 128], 0).astype(np.uint8)


def write_image(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return Path(path)


def write_trimap(path, alpha):
    return write_image(path, compute_trimap(alpha))


def write_frames(directory, count, first=0, make=draw_frame):
    for index in range(count):
        write_image(Path(directory, f"plate.{first + index:04d}.png"), make(index))
    return Path(directory)


def write_video(path, count, make=draw_frame):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(Path(path).absolute()), "w") as container:
        stream = container.add_stream("libx264", rate=25, options={"crf": "8", "g": "12"})
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = WIDTH, HEIGHT, "yuv444p"
        for index in range(count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(make(index), "rgb24")))
        container.mux(stream.encode())
    return Path(path)


def write_shot(path, count):
    """Write a video of the red disc, and its trimap under the same stem."""
    return write_video(path, count), write_trimap(Path(path).with_suffix(".png"), draw_red_alpha(0))


def read_alphas(directory):
    files = sorted(Path(directory, "alpha").glob("*.png"))
    return np.stack([np.asarray(Image.open(file)) for file in files])


def decode_video(path, pixel_format="rgb24"):
    with av.open(str(path)) as container:
        return np.stack(
            [frame.to_ndarray(format=pixel_format) for frame in container.decode(video=0)]
        )


def matches_ground_truth(alpha, ground_truth):
    return np.abs(alpha / 255 - ground_truth).sum() < 0.3 * ground_truth.sum()


def read_report(directory):
    return json.loads(Path(directory, "report.json").read_text())


def read_published_files(directory):
    """Return the content of every file outside .otvm, by path relative to `directory`."""
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in files
        if ".otvm" not in path.parts
    }


def assert_rejected(result, *substrings):
    errors = [line for line in result.stderr.splitlines() if line.startswith("Error: ")]
    assert result.code == 1 and len(errors) == 1 and "Traceback" not in result.stderr, result.stderr
    assert all(substring in errors[0] for substring in substrings), errors[0]


def create_environment(**faults):
    """Return the environment in which `launch.py` injects `faults`."""
    return os.environ | {
        "PYTHONPATH": str(ROOT),
        "OMP_NUM_THREADS": "1",
        "FAULTS": json.dumps(faults),
    }


def start_process(*arguments, **faults):
    """Start the command in a subprocess, with the fake model."""
    command = [sys.executable, ROOT / "tests/pipeline/launch.py", *arguments]
    return subprocess.Popen(
        list(map(str, command)), env=create_environment(**faults), stderr=subprocess.PIPE, text=True
    )


def wait_for_process(process):
    """Return the exit code and standard error. This also waits for child processes."""
    try:
        stderr = process.communicate(timeout=180)[1]
    finally:
        process.kill()
    return process.returncode, stderr
