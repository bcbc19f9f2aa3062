"""Time each interface of otvm on the same frames, from launch to exit.

    python benchmarks/interfaces.py CLIP TRIMAP [FRAMES]

CLIP is a video, and TRIMAP is for its first frame. The first FRAMES (24) are extracted with ffmpeg.
"""

import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FILE_API_SCRIPT = "import otvm_cli; otvm_cli.matte('clips/clip.mp4', 'clips/clip.png')"
ARRAY_API_SCRIPT = """
import av, cv2, otvm_cli
matter, trimap = otvm_cli.Matter(), cv2.imread('clips/clip.png', 0)
for index, frame in enumerate(av.open('clips/clip.mp4').decode(video=0)):
    matter.step(frame.to_ndarray(format='rgb24'), None if index else trimap)
"""


def list_commands(last_index):
    """Return Python's arguments for each interface. Later ones read what earlier ones wrote."""
    video = "-m otvm_cli matte clips/clip.mp4 --trimap clips/clip.png"
    commands = {
        "otvm matte": f"{video} -o plain",
        "backwards": f"-m otvm_cli matte reversed.mp4 --trimap clips/clip.png@{last_index}",
        "from PNGs": "-m otvm_cli matte frames --trimap clips/clip.png",
        "otvm batch": "-m otvm_cli batch clips -o batch",
        "otvm render": "-m otvm_cli render plain --export alpha:mov",
        "otvm_cli.matte": f"-c {shlex.quote(FILE_API_SCRIPT)}",
        "Matter.step, no files": f"-c {shlex.quote(ARRAY_API_SCRIPT)}",
    }
    for file_format in ("mov", "webm", "mkv", "png", "png16", "exr"):
        kinds = (f"--export {kind}:{file_format}" for kind in ("alpha", "foreground", "composite"))
        commands[f"all three as {file_format}"] = f"{video} -o {file_format} {' '.join(kinds)}"
    return commands | {
        "otvm evaluate, saved mattes": "-m otvm_cli evaluate png16/alpha --mattes plain --clips",
        "one still": "-m otvm_cli matte frames/00001.png --trimap clips/clip.png",
        "otvm --help": "-m otvm_cli --help",
    }


def main(clip, trimap, frame_count="24"):
    with tempfile.TemporaryDirectory() as directory:
        for name in ("clips", "frames"):
            Path(directory, name).mkdir()
        shutil.copy(trimap, Path(directory, "clips/clip.png"))
        for source, options in (
            (Path(clip).resolve(), f"-frames:v {int(frame_count)} -crf 16 clips/clip.mp4"),
            ("clips/clip.mp4", "-vf reverse -crf 16 reversed.mp4"),
            ("clips/clip.mp4", "frames/%05d.png"),
        ):
            convert = ["ffmpeg", "-v", "error", "-i", source, *options.split()]
            subprocess.run(convert, cwd=directory, check=True)
        for name, arguments in list_commands(
            len(list(Path(directory, "frames").iterdir())) - 1
        ).items():
            start_time = time.perf_counter()
            command = [sys.executable, *shlex.split(arguments)]
            process = subprocess.run(
                command, cwd=directory, capture_output=True, text=True, check=False
            )
            if process.returncode:
                raise SystemExit(f"{name}: {process.stderr}")
            print(f"{name:28} {time.perf_counter() - start_time:6.2f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
