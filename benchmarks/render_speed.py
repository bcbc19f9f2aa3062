"""Time a first run and renders from its matte cache, each as a whole command.

    python benchmarks/render_speed.py CLIP TRIMAP [--baseline OTHER_OTVM] [MATTE_OPTION...]

`--baseline` names the `otvm` executable of another release, whose first run is timed as well.
"""

import argparse
import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OTVM = (sys.executable, "-m", "otvm_cli")


def time_command(*command):
    """Return the wall time and the CPU time (user + system) of `command`, in seconds."""
    before, start_time = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    wall_seconds = time.perf_counter() - start_time
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return wall_seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip")
    parser.add_argument("trimap")
    parser.add_argument("--baseline")
    arguments, options = parser.parse_known_args()
    matte = ("matte", arguments.clip, "--trimap", arguments.trimap, *options)
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "output")
        timings = {"first run": time_command(*OTVM, *matte, "-o", output)}
        frame_count = len(json.loads((output / "report.json").read_text())["frames"])
        cache_bytes = sum(p.stat().st_size for p in (output / ".otvm").rglob("*") if p.is_file())
        render = (*OTVM, "render", output, "--overwrite")
        timings["new background"] = time_command(*render, "--background", "white")
        for path in output.glob("*.m*"):
            path.unlink()
        timings["all exports"] = time_command(*render)
        timings["choke and feather"] = time_command(*render, "--choke", -2, "--feather", 3)
        if arguments.baseline:
            shutil.rmtree(output)
            timings["baseline first run"] = time_command(arguments.baseline, *matte, "-o", output)
    print(f"{frame_count} frames; .otvm holds {cache_bytes / frame_count / 1e6:.2f} MB a frame")
    first_wall, first_cpu = timings["first run"]
    for name, (wall, cpu) in timings.items():
        print(
            f"{name:20} wall {wall:6.1f} s ({wall / first_wall:4.0%})   "
            f"CPU {cpu:6.1f} s ({cpu / first_cpu:4.0%}), {1000 * cpu / frame_count:.0f} ms a frame"
        )


if __name__ == "__main__":
    main()
