"""An EXR plate's overscan is matted, and annotations and other exports use the display window."""

from pathlib import Path

import cv2
import numpy as np
import OpenEXR
import pytest

from tests.media.images import create_window, linearize, load_exr, save_exr, split_channels
from tests.pipeline import part_scenes as scenes
from tests.pipeline.part_scenes import BLUE, HEIGHT, RED, WIDTH, draw_disc

FRAME_COUNT = 3
LEFT, TOP, DISPLAY_WIDTH, DISPLAY_HEIGHT = 16, 20, 100, 48
DISPLAY = np.s_[TOP : TOP + DISPLAY_HEIGHT, LEFT : LEFT + DISPLAY_WIDTH]
EXR_OPTIONS = ("--export", "foreground:exr", "--colorspace", "lin_rec709")


def draw_red(index):
    """A disc whose upper part is in the overscan, with background above it."""
    return draw_disc(40 + 2 * index, TOP + 2)


def draw_blue(index):
    """A disc that crosses the right edge of the display window."""
    return draw_disc(LEFT + DISPLAY_WIDTH - 3, 44 + index)


def write_plate(pixel_aspect=1.0, first_row=lambda index: 0):
    Path("plate").mkdir()
    for index in range(FRAME_COUNT):
        rgb = scenes.compose_frame([(RED, draw_red(index)), (BLUE, draw_blue(index))])
        row = first_row(index)
        save_exr(
            f"plate/{index}.exr",
            split_channels(linearize(rgb[row:])),
            dataWindow=create_window(-LEFT, row - TOP, WIDTH, HEIGHT - row),
            displayWindow=create_window(0, 0, DISPLAY_WIDTH, DISPLAY_HEIGHT),
            pixelAspectRatio=pixel_aspect,
        )
    scenes.write_trimap("red.png", draw_red(0)[DISPLAY])


def load_exr_color(path):
    return OpenEXR.File(path).channels()["RGB"].pixels


def read_foreground(index, layer=""):
    return load_exr(f"plate_matte/foreground/{index}.exr", layer)[1]


def assert_matte_matches(alpha, expected):
    assert alpha[expected == 1].min() > 0.95
    assert alpha[cv2.dilate(expected, np.ones((3, 3), np.uint8)) == 0].max() < 0.01


@pytest.fixture
def run_matte(otvm, part_model):
    def run_command(*arguments):
        result = otvm("matte", "plate", *EXR_OPTIONS, *arguments)
        assert result[0] == 0, result

    return run_command


@pytest.mark.parametrize("pixel_aspect", [1.0, 2.0])
def test_the_matte_follows_the_subject_into_the_overscan(run_matte, pixel_aspect):
    write_plate(pixel_aspect)
    run_matte("--trimap", "red.png", "--export", "alpha:png")
    for index in range(FRAME_COUNT):
        rgba, plate = read_foreground(index), load_exr_color(f"plate/{index}.exr")
        assert_matte_matches(rgba[..., 3], draw_red(index))
        is_solid = rgba[..., 3] == 1
        assert is_solid[:TOP].any() and rgba[is_solid, :3].tobytes() == plate[is_solid].tobytes()
        alpha = cv2.imread(f"plate_matte/alpha/{index}.png", cv2.IMREAD_UNCHANGED) / 255
        assert np.allclose(alpha, rgba[DISPLAY][..., 3], atol=1 / 255)


def test_each_frame_keeps_its_own_data_window(run_matte):
    write_plate(first_row=lambda index: 8 - 4 * index)
    run_matte("--trimap", "red.png")
    for index in range(FRAME_COUNT):
        assert_matte_matches(read_foreground(index)[..., 3], draw_red(index)[8 - 4 * index :])


def test_clicks_in_display_coordinates_add_and_remove_parts_in_the_overscan(run_matte):
    write_plate()
    point, exclude = f"{DISPLAY_WIDTH - 4},{45 - TOP}@1", f"{42 - LEFT},4@1"
    run_matte("--trimap", "red.png", "--point", point, "--exclude", exclude)
    for index in (1, 2):
        assert_matte_matches(read_foreground(index)[..., 3], draw_blue(index))


def test_each_subject_s_layer_includes_the_overscan(run_matte):
    write_plate()
    run_matte("--trimap", "red=red.png", "--point", f"blue={DISPLAY_WIDTH - 4},{44 - TOP}")
    assert_matte_matches(read_foreground(2, "red.")[..., 3], draw_red(2))
    assert_matte_matches(read_foreground(2, "blue.")[..., 3], draw_blue(2))


def test_a_core_mask_at_the_edge_does_not_make_the_overscan_solid(run_matte):
    write_plate()
    core = np.zeros((HEIGHT, WIDTH))
    core[TOP : TOP + 8, 70:80] = 1
    scenes.write_trimap("core.png", core[DISPLAY])
    run_matte("--trimap", "red.png", "--core", "core.png")
    assert_matte_matches(read_foreground(0)[..., 3], np.maximum(draw_red(0), core))
