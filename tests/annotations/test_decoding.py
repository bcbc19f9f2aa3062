from pathlib import Path

import cv2
import numpy as np
import OpenImageIO as oiio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from otvm_cli.annotations import decode_trimap
from otvm_cli.annotations.loading import read_trimap
from otvm_cli.errors import OtvmError
from tests.media.corpus import SIZE, TRIMAPS, draw_trimap, render_scene, to_uint8

(IMAGE,), (ALPHA,) = render_scene(frames=1)
PHOTO, LEVELS = to_uint8(IMAGE), draw_trimap(ALPHA)
BLACK, GRAY, WHITE = (0, 0, 0), (128, 128, 128), (255, 255, 255)
RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def paint_trimap(background, unknown, foreground, dtype=np.uint8):
    return np.array([background, unknown, foreground], dtype)[LEVELS // 127]


def compress_as_jpeg(pixels, quality=75):
    return cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], -1)


def assert_mask_with_band(trimap):
    assert trimap.from_mask
    assert (ALPHA[trimap.levels == 255] > 0.8).all() and (ALPHA[trimap.levels == 0] < 0.2).all()
    assert trimap.has_foreground and (trimap.levels == 128).mean() < 0.15


@pytest.mark.parametrize("name", TRIMAPS)
def test_the_corpus(otvm, fake_model, corpus, expected, name):
    case = expected["trimaps"][name]
    clip, path = corpus / expected["clips"]["clean"]["input"], corpus / case["trimap"]
    result = otvm("matte", clip, "--trimap", path, "--end", 1, "--export", "alpha:png")
    if "reject" in case:
        assert result.code == 1 and fake_model.loads == 0
        assert all(word in result.stderr for word in case["mentions"])
        return
    assert result.code == 0 and result.stderr.count(f"{path.name} is read as") == 1
    trimap = read_trimap(path, SIZE)
    if "needs" in case:
        assert_mask_with_band(trimap)
    else:
        assert not trimap.from_mask and (trimap.levels == LEVELS).mean() >= case["agreement"]


@settings(max_examples=40)
@given(st.integers(0, 20), st.integers(35, 220), st.integers(235, 255))
def test_any_three_levels_are_a_trimap(black, gray, white):
    assert np.array_equal(decode_trimap(paint_trimap(black, gray, white), SIZE).levels, LEVELS)


@pytest.mark.parametrize(
    "pixels",
    [
        paint_trimap(0, 1, 2),
        paint_trimap(0, 1, 2, np.int64),
        paint_trimap(0, 128, 255, np.uint16),
        paint_trimap(0, 0.5, 1, np.float32),
        paint_trimap(0, 0.216, 1, np.float32),
        paint_trimap(0, 128, 255, np.float64),
        paint_trimap(BLACK, BLUE, WHITE),
        paint_trimap(RED, BLUE, GREEN),
        paint_trimap(BLUE, GREEN, RED),
        paint_trimap(WHITE, GRAY, RED),
        paint_trimap((3, 0, 5), (120, 128, 135), (255, 250, 245)),
    ],
)
def test_other_encodings_of_a_trimap(pixels):
    trimap = decode_trimap(pixels, SIZE)
    assert np.array_equal(trimap.levels, LEVELS) and not trimap.from_mask


@pytest.mark.parametrize(
    "pixels",
    [
        compress_as_jpeg(LEVELS, 40),
        compress_as_jpeg(paint_trimap(BLACK, RED, GREEN)),
        cv2.GaussianBlur(paint_trimap(BLACK, RED, GREEN), (0, 0), 0.7),
        cv2.GaussianBlur(LEVELS, (0, 0), 1.5),
        np.where((LEVELS == 128) & (np.arange(SIZE[0]) > 60), 190, LEVELS).astype(np.uint8),
    ],
)
def test_compression_soft_brushes_and_two_grays(pixels):
    levels = decode_trimap(pixels, SIZE).levels
    assert (levels == LEVELS).mean() > 0.95
    assert (ALPHA[levels == 255] > 0.9).all() and (ALPHA[levels == 0] < 0.1).all()


@pytest.mark.parametrize(
    "layer",
    [
        paint_trimap((*WHITE, 0), (*GRAY, 255), (*WHITE, 255)),
        paint_trimap((*BLACK, 0), (*RED, 255), (*GREEN, 255)),
        paint_trimap((*BLACK, 255), (*BLACK, 0), (*WHITE, 255)),
        np.dstack([PHOTO, LEVELS]),
    ],
)
def test_a_trimap_with_transparency(layer, tmp_path):
    Image.fromarray(layer).save(tmp_path / "layer.png")
    assert np.array_equal(read_trimap(tmp_path / "layer.png", SIZE).levels, LEVELS)


@pytest.mark.parametrize("black_opacity", [255, 150])
@pytest.mark.parametrize("outline_radius", [32, 45])
def test_only_white_is_the_subject_on_a_partly_transparent_layer(outline_radius, black_opacity):
    distance = np.hypot(*(np.mgrid[:120, :160] - 60))
    white = distance < 28
    opacity = np.select([white, distance < outline_radius], [255, black_opacity]).astype(np.uint8)
    levels = decode_trimap(white * np.uint8(255), (160, 120), opacity).levels
    assert (levels[distance < 23] == 255).all() and not levels[distance > 33].any()


@pytest.mark.parametrize("channel", ["A", "Object_0.Y"])
def test_an_exr_with_one_channel_of_any_name_is_a_mask(channel):
    image = oiio.ImageBuf(ALPHA[..., None].astype(np.float32))
    image.specmod().channelnames = [channel]
    assert image.write("mask.exr", "half")
    assert_mask_with_band(read_trimap(Path("mask.exr"), SIZE))


def test_an_exr_with_an_empty_alpha_channel_is_read_by_its_color():
    pixels = np.dstack([ALPHA] * 3 + [0 * ALPHA]).astype(np.float32)
    assert oiio.ImageBuf(pixels).write("mask.exr", "half")
    assert_mask_with_band(read_trimap(Path("mask.exr"), SIZE))


@pytest.mark.parametrize(
    "mask",
    [
        ALPHA > 0.5,
        (ALPHA > 0.5).astype(np.uint8),
        to_uint8(ALPHA),
        compress_as_jpeg(to_uint8(ALPHA > 0.5)),
        cv2.GaussianBlur(to_uint8(ALPHA > 0.5), (0, 0), 0.7),
        np.where(ALPHA > 0.5, 235, 16).astype(np.uint8),
        np.array([BLACK, (128, 0, 0)], np.uint8)[(ALPHA > 0.5) * 1],
        np.array([WHITE, BLUE], np.uint8)[(ALPHA > 0.5) * 1],
        np.array([BLACK, (128, 0, 0), (0, 128, 0)], np.uint8)[
            (ALPHA > 0.5) * (1 + (np.arange(SIZE[0]) > 60))
        ],
        to_uint8(ALPHA > 0.5)[::2, ::2],
        ((ALPHA > 0.5) * (3 + (np.arange(SIZE[0]) > 60))).astype(np.uint8),
    ],
)
def test_encodings_of_a_mask(mask):
    assert_mask_with_band(decode_trimap(mask, SIZE))


@pytest.mark.parametrize("colors", [PHOTO, 0 * PHOTO, 0 * PHOTO + 255, PHOTO[..., [0, 0, 0]]])
def test_a_cut_out_is_read_by_its_alpha(colors):
    trimap = decode_trimap(colors, SIZE, to_uint8(ALPHA))
    assert_mask_with_band(trimap)
    assert "cut-out" in trimap.description


@pytest.mark.parametrize(
    "pixels",
    [
        PHOTO,
        PHOTO[..., 1],
        np.where(LEVELS[..., None] > 0, LEVELS[..., None], PHOTO),
        np.where(LEVELS[..., None] > 0, PHOTO, 0),
    ],
)
def test_a_photograph_is_rejected(pixels):
    with pytest.raises(OtvmError, match="photograph"):
        decode_trimap(pixels, SIZE)


def test_1080_rows_are_resized_to_1088_and_another_aspect_ratio_is_rejected():
    full = cv2.resize(LEVELS, (1920, 1080), interpolation=cv2.INTER_NEAREST)
    trimap = decode_trimap(full, (1920, 1088))
    assert trimap.levels.shape == (1088, 1920) and "1920x1080 to 1920x1088" in trimap.description
    assert np.unique(trimap.levels).tolist() == [0, 128, 255]
    with pytest.raises(OtvmError, match=r"1920x1080.*1080x1920"):
        decode_trimap(full, (1080, 1920))


def test_a_subject_that_covers_the_border_gets_a_warning():
    assert "inverted" in decode_trimap(255 - LEVELS, SIZE).description
    assert "inverted" not in decode_trimap(LEVELS, SIZE).description


@settings(max_examples=150)
@given(st.integers(0, 2**32 - 1), st.integers(1, 12), st.integers(1, 5), st.booleans())
def test_any_image_is_decoded_or_rejected(seed, size, count, has_alpha):
    random = np.random.default_rng(seed)
    palette = random.choice(np.array([0, 1, 30, 128, 200, 255], np.uint8), (count, 4))
    pixels = palette[random.integers(count, size=(size, size))].repeat(3, 0).repeat(3, 1)
    try:
        trimap = decode_trimap(pixels[..., :3], (20, 20), pixels[..., 3] if has_alpha else None)
    except OtvmError:
        return
    assert trimap.levels.shape == (20, 20) and np.isin(trimap.levels, (0, 128, 255)).all()
