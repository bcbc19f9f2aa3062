"""Every case of the corpus through `otvm matte`, with the fake model."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from tests.media.corpus import INVALID_CLIPS, TRIMAPS, VALID_CLIPS
from tests.media.ffprobe import decode_video, probe_file

pytestmark = pytest.mark.usefixtures("fake_model")
OUTPUT_DIRECTORY = Path("out")


def assert_rejected(result, properties):
    assert result.code != 0
    assert any(word in result.stderr.lower() for word in properties["mentions"]), result.stderr
    assert "Traceback" not in result.stderr
    assert not list(OUTPUT_DIRECTORY.rglob("*"))


@pytest.mark.parametrize("name", VALID_CLIPS)
def test_exports_match_input_geometry_and_timing(name, otvm, corpus, expected):
    properties = expected["clips"][name]
    exports = ("--export", "foreground", "--export", "composite", "--export", "alpha:png")
    result = otvm(
        "matte",
        corpus / properties["input"],
        "--trimap",
        corpus / properties["trimap"],
        "-o",
        OUTPUT_DIRECTORY,
        *exports,
    )
    assert result.code == 0, result.stderr
    assert ("HDR" in result.stderr) == ("hdr" in properties)

    count = properties["frames"]
    stems = [
        Path(file).stem for file in properties.get("order", [f"{i:06d}" for i in range(count)])
    ]
    assert {path.stem for path in (OUTPUT_DIRECTORY / "alpha").iterdir()} == set(stems)
    for file in ("foreground.mov", "composite.mp4"):
        actual = probe_file(OUTPUT_DIRECTORY / file)
        (stream,) = actual["video"]
        assert (stream["width"], stream["height"]) == (properties["width"], properties["height"])
        times = properties["timestamps"] or [index / 24 for index in range(count)]
        assert actual["times"] == pytest.approx(times, abs=1e-5)
        assert len(actual["audio"]) == properties.get("audio_tracks", 0)
        assert stream["tags"].get("timecode") == properties.get("timecode")

    trimap = np.asarray(Image.open(corpus / properties["trimap"]))
    displayed = np.asarray(Image.open(corpus / "clips" / name / "shown.png"), float)
    rgba = decode_video(OUTPUT_DIRECTORY / "foreground.mov", SimpleNamespace(**properties), "rgba")[
        0
    ]
    assert np.array_equal(rgba[trimap != 128, 3], trimap[trimap != 128])
    assert np.abs(rgba[..., :3] - displayed)[trimap == 255].mean() < (5 if name == "gif" else 3)
    assert (
        np.abs(
            rgba[..., 3]
            - np.asarray(Image.open(OUTPUT_DIRECTORY / "alpha" / f"{stems[0]}.png"), int)
        ).max()
        <= 1
    )


@pytest.mark.parametrize("name", INVALID_CLIPS)
def test_invalid_footage_writes_no_output(name, otvm, corpus, expected):
    properties = expected["clips"][name]
    result = otvm(
        "matte",
        corpus / properties["input"],
        "--trimap",
        corpus / properties["trimap"],
        "-o",
        OUTPUT_DIRECTORY,
    )
    assert_rejected(result, properties)


@pytest.mark.parametrize("name", TRIMAPS)
def test_trimap_encodings_give_equal_labels(name, otvm, corpus, expected, fake_model):
    fake_model.apply_annotation = Mock(wraps=fake_model.apply_annotation)
    properties, clean = expected["trimaps"][name], expected["clips"]["clean"]
    options = ("-o", OUTPUT_DIRECTORY, "--end", 1, "--export", "alpha:png")
    result = otvm(
        "matte", corpus / clean["input"], "--trimap", corpus / properties["trimap"], *options
    )
    if "reject" in properties:
        assert_rejected(result, properties)
        return
    assert result.code == 0, result.stderr
    _, annotation = fake_model.apply_annotation.call_args.args
    read = np.array([0, 128, 255])[annotation.labels[0, 0].numpy()]
    if "needs" in properties:
        mask = np.asarray(Image.open(corpus / properties["trimap"]))
        assert set(np.unique(read)) == {0, 128, 255}
        assert np.array_equal(read[read != 128], mask[read != 128])
    else:
        assert (read == np.asarray(Image.open(corpus / clean["trimap"]))).mean() >= properties[
            "agreement"
        ]
