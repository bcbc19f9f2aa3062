"""Pack the GPU tests, and run them on a Linux x86-64 machine that has torch but no network.

    python tests/gpu/bundle.py pack BUNDLE --python-version 3.12 --exclude numpy pillow
    python BUNDLE/bundle.py run [PYTEST_ARGUMENT]...

BUNDLE holds this script and one archive in numbered parts: the committed source, wheels of the
dependencies, and the tracker in float16. `run` unpacks and installs into BUNDLE/unpacked only.
"""

import argparse
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

PIP = [sys.executable, "-m", "pip", "--quiet"]
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 36))]


def normalize_name(requirement):
    return re.sub(r"[-_.]", "_", re.match(r"[\w.-]+", requirement)[0]).lower()


def download_wheels(repository, directory, python_version, excluded):
    project = tomllib.loads((repository / "pyproject.toml").read_text())["project"]
    excluded = {"torch", *map(normalize_name, excluded)}
    requirements = [*project["dependencies"], "pytest", "hypothesis", "setuptools"]
    command = [*PIP, "download", "--only-binary=:all:", "--dest", directory]
    command += ["--python-version", python_version, *(f"--platform={x}" for x in PLATFORMS)]
    command += [name for name in map(normalize_name, requirements) if name not in excluded]
    subprocess.run(command, check=True)
    for wheel in directory.iterdir():
        if normalize_name(wheel.name.split("-")[0]) in excluded:
            wheel.unlink()


def convert_tracker(source, target, dtype):
    from safetensors.numpy import load_file, save_file

    target.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: x.astype(dtype) for key, x in load_file(source).items()}, target)


def pack_bundle(arguments):
    from otvm_cli.checkpoints import TRACKER

    repository, tracker_path = Path(__file__).resolve().parents[2], TRACKER.fetch()
    arguments.bundle.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as name:
        staging = Path(name)
        subprocess.run(["git", "clone", "--quiet", repository, staging / "source"], check=True)
        shutil.rmtree(staging / "source/.git")
        download_wheels(repository, staging / "wheels", arguments.python_version, arguments.exclude)
        cached_path = staging.joinpath("hub", *tracker_path.parts[-4:])
        convert_tracker(tracker_path, cached_path, "float16")
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
            tar.add(staging, ".")
    data, part_size = archive.getbuffer(), arguments.part_megabytes * 10**6
    for index, offset in enumerate(range(0, len(data), part_size)):
        (arguments.bundle / f"part{index:03}").write_bytes(data[offset : offset + part_size])
    shutil.copy(__file__, arguments.bundle)


def run_bundle(pytest_arguments):
    bundle = Path(__file__).resolve().parent
    root = bundle / "unpacked"
    if not (root / "site").exists():
        data = b"".join(part.read_bytes() for part in sorted(bundle.glob("part*")))
        with tarfile.open(fileobj=io.BytesIO(data)) as tar:
            tar.extractall(root, filter="data")
        command = [*PIP, "install", "--no-index", "--no-deps", "--no-compile"]
        command += ["--no-build-isolation", "--ignore-requires-python", "--target", root / "site"]
        subprocess.run([*command, *root.glob("wheels/*.whl"), root / "source"], check=True)
        (tracker_path,) = root.glob("hub/*/snapshots/*/*.safetensors")
        convert_tracker(tracker_path, tracker_path, "float32")
    environment = {"PYTHONPATH": root / "site", "HF_HUB_CACHE": root / "hub", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "tests/gpu", *pytest_arguments]
    return subprocess.run(command, cwd=root / "source", env=os.environ | environment).returncode


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run")
    pack = commands.add_parser("pack")
    pack.add_argument("bundle", type=Path, help="a new directory")
    pack.add_argument("--python-version", default="3.15", help="of the target machine")
    pack.add_argument("--exclude", nargs="*", default=(), help="packages that the target has")
    pack.add_argument("--part-megabytes", type=int, default=50)
    arguments, pytest_arguments = parser.parse_known_args()
    if arguments.command == "run":
        sys.exit(run_bundle(pytest_arguments))
    pack_bundle(parser.parse_args())


if __name__ == "__main__":
    main()
