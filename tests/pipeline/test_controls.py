"""Each matte control in exported files, against values from SciPy or from arithmetic."""

from pathlib import Path

import cv2
import numpy as np
import OpenImageIO
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from scipy import ndimage

from otvm_cli import Controls, media
from otvm_cli.media.controls import apply_controls
from tests.pipeline import scenes
from tests.pipeline.scenes import HEIGHT, PNG, WIDTH, assert_rejected, read_alphas, write_image

SUBJECT, BACKGROUND = np.array([200, 230, 60]) / 255, np.array([20, 40, 220]) / 255
ALPHA = scenes.draw_disc(12, 30, 18)  # the left edge of the frame cuts it
ROWS, COLUMNS = np.mgrid[:HEIGHT, :WIDTH]
GARBAGE = np.clip((ROWS - 34) / 5, 0, 1)
CORE = np.clip((30 - COLUMNS) / 5, 0, 1) * (abs(ROWS - 42) < 6)


def erode(alpha, radius):
    offsets = np.arange(-radius, radius + 1)
    disk = np.hypot(offsets, offsets[:, None]) <= radius
    return ndimage.minimum_filter(alpha, footprint=disk, mode="nearest")


def dilate(alpha, radius):
    return 1 - erode(1 - alpha, radius)


def blur(alpha, radius):
    return ndimage.gaussian_filter(alpha, radius / 2, mode="nearest", radius=radius)


def apply_all_controls(alpha):
    leveled = np.clip((blur(erode(alpha, 2), 3) - 0.1) / 0.7, 0, 1)
    return 1 - np.maximum(leveled * (1 - GARBAGE), CORE)


def decode_srgb(values):
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def read_pixels(path):
    config = OpenImageIO.ImageSpec()
    config["oiio:UnassociatedAlpha"] = 1
    return OpenImageIO.ImageBuf(str(path), 0, 0, config).get_pixels()


class ExportCase:
    """A plate of SUBJECT over BACKGROUND with its exact matte, exported in its own format."""

    def __init__(self, file_format, linear_plate=None):
        self.format, self.is_linear = file_format, file_format == "exr"
        self.alpha_tolerance, self.color_tolerance = {
            "png": (0.51 / 255, 1.01 / 255),
            "png16": (0.7 / 65535, 1e-4),
            "exr": (1e-5, 2e-3),
        }[file_format]
        self.plate = BACKGROUND + ALPHA[..., None] * (SUBJECT - BACKGROUND)
        if self.is_linear:
            pixels = np.float32(decode_srgb(self.plate) if linear_plate is None else linear_plate)
            assert OpenImageIO.ImageBuf(pixels).write(path := "plate.exr", "float")
        else:
            dtype = np.uint8 if file_format == "png" else np.uint16
            pixels = np.rint(self.plate[..., ::-1] * np.iinfo(dtype).max).astype(dtype)
            cv2.imwrite(path := "plate.png", pixels)
        self._source = media.open_source(path)

    def export(self, controls):
        """Return the exported alpha and the foreground's color, which is premultiplied in EXR."""
        frame = self._source.read_frame(0)
        foreground = frame.rgb.copy()
        foreground[ALPHA > 0] = np.rint(SUBJECT * 255) if self.format == "png" else SUBJECT
        cutout = apply_controls(
            media.Cutout(frame, ALPHA.astype(np.float32), foreground),
            controls,
            GARBAGE.astype(np.float32) if controls.garbage else None,
            CORE.astype(np.float32) if controls.core else None,
        )
        images = []
        for kind in ("alpha", "foreground"):
            export = media.Export(kind, self.format)
            exporter = media.Exporter(export, self._source, range(1), Path.cwd())
            with exporter.open_segment(range(1)) as writer:
                writer.write(cutout)
            images.append(read_pixels(exporter.list_files()[0]))
        assert np.array_equal(images[0][..., 0], images[1][..., 3])
        return images[0][..., 0], images[1][..., :3]

    def assert_color(self, controls, expected, region=True, tolerance_factor=1):
        alpha, actual = self.export(controls)
        expected = decode_srgb(expected) * alpha[..., None] if self.is_linear else expected
        errors = np.abs(actual - expected)[(alpha > 0) & region]
        assert errors.size and errors.max() <= tolerance_factor * self.color_tolerance


@pytest.fixture(params=["png", "png16", "exr"])
def case(request):
    return ExportCase(request.param)


ALL_CONTROLS = Controls(2, 3, (0.1, 0.8), "garbage.png", "core.png", "green", True)


@pytest.mark.parametrize(
    ("controls", "expected"),
    [
        (Controls(choke=3), erode(ALPHA, 3)),
        (Controls(choke=-5), dilate(ALPHA, 5)),
        (Controls(choke=1.25), 0.75 * erode(ALPHA, 1) + 0.25 * erode(ALPHA, 2)),
        (Controls(choke=100), np.zeros_like(ALPHA)),
        (Controls(feather=4), blur(ALPHA, 4)),
        (Controls(levels=(0.25, 0.75)), np.interp(ALPHA, [0.25, 0.75], [0, 1])),
        (Controls(garbage="garbage.png"), ALPHA - ALPHA * GARBAGE),
        (Controls(core="core.png"), np.where(CORE > ALPHA, CORE, ALPHA)),
        (Controls(despill="green"), ALPHA),
        (Controls(invert=True), 1 - ALPHA),
        (ALL_CONTROLS, apply_all_controls(ALPHA)),
    ],
)
def test_exported_alpha(case, controls, expected):
    assert np.abs(case.export(controls)[0] - expected).max() <= case.alpha_tolerance


@pytest.mark.parametrize(
    "controls", [Controls(choke=-6), Controls(feather=5), Controls(levels=(0, 0.3))]
)
def test_pixels_that_become_visible_have_the_subjects_color(case, controls):
    case.assert_color(controls, SUBJECT)


def test_dilation_does_not_restore_the_highlights_of_an_hdr_background():
    background = np.where(abs(ROWS - 30) < 1, 8, 0.18)  # too few highlights to change the exposure
    plate = np.where(ALPHA[..., None] > 0, decode_srgb(SUBJECT), background[..., None])
    case = ExportCase("exr", linear_plate=plate)
    alpha, color = case.export(Controls(choke=-4))
    is_new = (alpha == 1) & (ALPHA == 0)
    assert is_new.any() and np.abs(color[is_new] - decode_srgb(SUBJECT)).max() < 0.01


def test_core_restores_the_plate(case):
    case.assert_color(Controls(core="core.png"), case.plate, CORE == 1)


def test_invert_shows_the_background_without_the_subjects_color(case):
    case.assert_color(Controls(invert=True), BACKGROUND, ALPHA < 0.7, tolerance_factor=3)


def test_despill_limits_only_a_dominant_screen_channel(case):
    case.assert_color(Controls(despill="green"), np.array([200, 200, 60]) / 255)
    case.assert_color(Controls(despill="blue"), SUBJECT)
    is_restored = (CORE == 1) & (ALPHA == 0)
    controls = Controls(core="core.png", despill="blue")
    case.assert_color(controls, np.array([20, 40, 40]) / 255, is_restored)


@hypothesis_settings(max_examples=40)
@given(st.integers(1, 20), st.integers(1, 20), st.integers(-9, 9), st.integers(0, 2**16))
def test_choke_equals_scipy_for_any_size_and_radius(height, width, radius, seed):
    alpha = np.random.default_rng(seed).uniform(-3, 1.5, (height, width)).clip(0, 1)
    alpha = (1 - alpha if radius > 0 else alpha).astype(np.float32)
    rgb = np.zeros((height, width, 3), np.uint8)
    cutout = apply_controls(media.Cutout(media.Frame(0, rgb), alpha, rgb), Controls(choke=radius))
    expected = erode(alpha, radius) if radius > 0 else dilate(alpha, -radius)
    assert np.allclose(cutout.alpha, expected, atol=1e-6)


def test_command_applies_the_controls_in_order_without_the_model(matte, otvm, fake_model):
    matte("--export", "alpha:png16")
    original = read_alphas("out")[4] / 65535
    write_image("garbage.png", np.rint(GARBAGE * 255).astype(np.uint8))
    write_image("core.png", np.rint(CORE * 255).astype(np.uint8))
    options = ("--invert", "--despill", "green", "--core", "core.png", "--garbage", "garbage.png")
    options += ("--levels", ".1,0.8", "--feather", 3, "--choke", 2, "--overwrite")
    assert otvm("render", "out", *options).code == 0 and fake_model.loads == 1
    assert np.abs(read_alphas("out")[4] - 65535 * apply_all_controls(original)).max() < 1
    assert Controls(**scenes.read_report("out")["settings"]["controls"]) == ALL_CONTROLS
    write_image("core.png", np.zeros((HEIGHT, WIDTH), np.uint8))
    assert_rejected(otvm("render", "out", *options[:-1]), "changed: core")


def draw_bar(index):
    """Return a mask that identifies frame `index`, away from both discs."""
    return np.uint8(255) * ((index == COLUMNS // 16) & (ROWS >= 60))


def write_mask_video(path, indices):
    scenes.write_video(path, len(indices), lambda i: np.dstack([draw_bar(indices[i])] * 3))


@pytest.mark.parametrize(
    ("path", "write_mask"),
    [
        ("mask.mp4", lambda path: write_mask_video(path, range(6))),
        ("mask.mp4", lambda path: write_mask_video(path, range(2, 5))),
        ("mask", lambda path: scenes.write_frames(path, 5, 1, lambda i: draw_bar(i + 1))),
        ("mask", lambda path: scenes.write_frames(path, 6, 1001, draw_bar)),
    ],
)
def test_moving_mask_is_aligned_with_the_range(matte, path, write_mask):
    write_mask(path)
    scenes.write_trimap("shot.png", scenes.draw_red_alpha(2))
    assert matte(*PNG, "--start", 2, "--end", 4, "--core", path).code == 0
    expected = np.stack([draw_bar(index)[61:] for index in (2, 3, 4)])
    assert np.abs(read_alphas("out")[:, 61:].astype(int) - expected).max() <= 8
    assert np.mean(read_alphas("out")[:, 61:] == expected) > 0.98


@pytest.mark.parametrize(
    "pixels",
    [
        np.dstack([np.full_like(draw_bar(1), 255)] * 3 + [draw_bar(1)]),
        np.dstack([np.zeros_like(draw_bar(1))] * 3 + [draw_bar(1)]),
        np.dstack([draw_bar(1)] * 3 + [draw_bar(1) | draw_bar(2)]),
        np.dstack([draw_bar(1), 0 * draw_bar(1), 0 * draw_bar(1)]),
        draw_bar(1).astype(np.uint16) * 257,
        draw_bar(1).repeat(2, 0).repeat(2, 1),
    ],
)
def test_mask_image_as_editors_save_it(matte, pixels):
    assert matte(*PNG, "--core", write_image("mask.png", pixels)).code == 0
    assert np.array_equal(read_alphas("out")[5, 60:], draw_bar(1)[60:])


@pytest.mark.parametrize("channel", [0, 3])
def test_exr_mask_is_read_as_data_from_color_or_alpha(matte, channel):
    pixels = np.zeros((HEIGHT, WIDTH, 4), np.float32)
    pixels[60:, :, channel] = 0.4
    assert OpenImageIO.ImageBuf(pixels).write("mask.exr", "float")
    assert matte(*PNG, "--core", "mask.exr").code == 0
    assert (read_alphas("out")[:, 60:] == 102).all()


def test_mask_of_another_length_or_aspect_ratio_is_rejected(matte, fake_model):
    write_mask_video("short.mp4", range(4))
    assert_rejected(matte("--garbage", "short.mp4"), "--garbage", "has 4 frames", "(6)")
    assert_rejected(matte("--core", write_image("square.png", draw_bar(0)[:, :64])), "64x64")
    assert fake_model.loads == 0


def test_core_is_solid_in_the_union_and_in_the_nearest_subject_only(otvm, fake_model):
    write_image("still.png", scenes.draw_frame(0))
    scenes.write_trimap("red.png", scenes.draw_red_alpha(0))
    scenes.write_trimap("blue.png", scenes.draw_blue_alpha(0))
    write_image("core.png", draw_bar(0) | draw_bar(5))
    trimaps = ("--trimap", "red=red.png", "--trimap", "blue=blue.png")
    assert otvm("matte", "still.png", *trimaps, *PNG, "--core", "core.png", "-o", "out").code == 0
    for name, expected in (("red", [255, 0]), ("blue", [0, 255]), (".", [255, 255])):
        assert read_alphas(f"out/{name}")[0, 62, [4, 90]].tolist() == expected
