"""Decoding of single image files."""

import os
import subprocess
import sys
from fractions import Fraction

import cv2
import Imath
import numpy as np
import OpenEXR
import pillow_heif
import pytest
from PIL import Image, ImageOps

from otvm_cli.errors import OtvmError
from otvm_cli.media import open_source, read_image
from tests.media.corpus import run_ffmpeg
from tests.media.images import (
    AP0,
    BT709_TO_AP0,
    BT709_TO_BT2020,
    HEIGHT,
    WIDTH,
    compute_max_error,
    create_window,
    draw_gradient,
    encode_pq,
    linearize,
    save_exr,
    save_png16,
    save_tiff,
    split_channels,
)

NOISE = np.random.default_rng(0).integers(0, 65536, (24, 34, 4), np.uint16)
RGB = draw_gradient()
LINEAR = linearize(RGB)
CHANNELS = split_channels(LINEAR)
ONES = np.ones((HEIGHT, WIDTH), np.float32)


def read_frame(path, **options):
    return open_source(path, **options).read_frame(0)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("p%03d.png", "-pix_fmt rgba64be"),
        ("lzw.tif", "-compression_algo lzw"),
        ("deflate.tiff", "-compression_algo deflate"),
        ("scan.dpx", ""),
    ],
)
def test_16_bit_samples_and_alpha_are_read_exactly(name, arguments, tmp_path):
    raw_input = "-f rawvideo -pix_fmt rgba64le -s 34x24 -i -"
    run_ffmpeg(f"{raw_input} {arguments} -update 1", tmp_path / name, NOISE.tobytes())
    image = read_image(tmp_path / name)
    assert np.array_equal(np.rint(np.dstack([image.rgb, image.alpha]) * 65535), NOISE)


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp", "tga", "ppm", "webp", "jp2"])
def test_8_bit_samples_are_read_exactly(suffix, tmp_path):
    Image.fromarray(RGB).save(tmp_path / f"image.{suffix}", lossless=True)
    assert np.array_equal(read_frame(tmp_path / f"image.{suffix}").rgb, RGB)


def test_interlaced_16_bit_png(tmp_path):
    path = save_png16(tmp_path / "interlaced.png", NOISE[..., :3], interlaced=True)
    assert np.array_equal(np.rint(read_image(path).rgb * 65535), NOISE[..., :3])


@pytest.mark.parametrize(
    ("samples", "photometric", "expected"),
    [
        (np.dstack([255 - RGB, 0 * RGB[..., 0]]).astype("<u2") * 257, 5, RGB),  # CMYK
        (RGB.astype("<u4") * 0x01010101, 2, RGB),
        (LINEAR, 2, RGB),
        (LINEAR.astype("<f2"), 2, RGB),
        (LINEAR[..., :1].astype("<f4"), 1, RGB[..., [0, 0, 0]]),
        (255 - RGB[..., :1], 0, RGB[..., [0, 0, 0]]),  # white is zero
        (~(RGB[..., :1].astype("<u2") * 257), 0, RGB[..., [0, 0, 0]]),
    ],
)
def test_tiff_sample_formats(samples, photometric, expected, tmp_path):
    frame = read_frame(save_tiff(tmp_path / "plate.tif", samples, photometric))
    assert compute_max_error(frame, expected) < 0.2


def test_a_32_bit_integer_mask_keeps_its_small_values(tmp_path):
    Image.fromarray(np.int32([[0, 1, 255]])).save(tmp_path / "mask.tif")
    assert np.rint(read_image(tmp_path / "mask.tif").rgb[0, :, 0] * 65535).tolist() == [0, 1, 255]


def test_an_integer_exr_mask_keeps_its_values(tmp_path):
    path = save_exr(tmp_path / "mask.exr", {"id": np.uint32([[0, 1, 255]])})
    assert read_image(path).linear[0, :, 0].tolist() == [0, 1, 255]


def test_a_float_tiff_keeps_values_above_one(tmp_path):
    linear_rgb = NOISE[..., :3] / np.float32(9000)
    image = read_image(save_tiff(tmp_path / "plate.tif", linear_rgb, 2))
    assert np.array_equal(image.linear, linear_rgb)
    assert image.rgb.max() == 1


@pytest.mark.parametrize(
    ("channels", "attributes"),
    [
        (CHANNELS | split_channels(LINEAR / 2, "diffuse."), {"compression": "DWAA"}),
        (CHANNELS | {"Z": ONES.astype(np.float16)}, {"compression": "DWAB"}),
        (CHANNELS | {"Z": ONES}, {"compression": "DWAA"}),
        (CHANNELS | {"A": ONES}, {}),
        (CHANNELS | {"id": ONES.astype(np.uint32)}, {"compression": "PIZ"}),
        (CHANNELS, {"compression": "HTJ2K256"}),
        (CHANNELS, {"lineOrder": OpenEXR.DECREASING_Y}),
        (CHANNELS, {"type": OpenEXR.tiledimage, "tiles": OpenEXR.TileDescription()}),
        (split_channels(LINEAR, "ViewLayer.Combined."), {}),
        (split_channels(LINEAR, "v.Combined.") | split_channels(LINEAR / 2, "v.AO."), {}),
        (split_channels(LINEAR, "render.") | {"Z": ONES}, {}),
        (split_channels(LINEAR @ BT709_TO_AP0.T), {"chromaticities": AP0}),
        (split_channels(LINEAR @ BT709_TO_AP0.T), {"acesImageContainerFlag": 1}),
        (split_channels(LINEAR @ BT709_TO_BT2020.T), {"colorInteropID": "lin_rec2020_scene"}),
        (
            split_channels(LINEAR[..., ::-1]),  # blue and red primaries are exchanged
            {"chromaticities": (0.15, 0.06, 0.3, 0.6, 0.64, 0.33, 0.3127, 0.329)},
        ),
        (CHANNELS, {"chromaticities": (0.0,) * 8, "colorInteropID": "unknown"}),
        (
            split_channels(np.pad(LINEAR, ((3, 4), (5, 6), (0, 0)))),
            {
                "dataWindow": create_window(11, -13, WIDTH + 11, HEIGHT + 7),
                "displayWindow": create_window(16, -10, WIDTH, HEIGHT),
            },
        ),
    ],
)
def test_exr_variants_give_the_same_image(channels, attributes, tmp_path):
    compression = getattr(OpenEXR, attributes.get("compression", "ZIP") + "_COMPRESSION")
    path = save_exr(tmp_path / "plate.exr", channels, **attributes | {"compression": compression})
    is_lossy = attributes.get("compression", "").startswith("DWA")
    assert compute_max_error(read_frame(path), RGB) < (4 if is_lossy else 0.5)


def test_exr_parts_and_layers_are_selected_by_name(tmp_path):
    parts = {"depth": {"Z": ONES}, "key": CHANNELS}
    path = tmp_path / "parts.exr"

    def save_parts():
        header = {"type": OpenEXR.scanlineimage}
        OpenEXR.File([OpenEXR.Part(dict(header), dict(parts[n]), n) for n in parts]).write(
            str(path)
        )

    save_parts()
    assert compute_max_error(read_frame(path), RGB) < 0.5
    parts["fill"] = split_channels(LINEAR[::-1], "fill.")
    save_parts()
    with pytest.raises(OtvmError, match=r"--layer.*'depth', 'key', 'fill'"):
        open_source(path)
    assert compute_max_error(read_frame(path, layer="fill"), RGB[::-1]) < 0.5
    assert open_source(path, layer="fill").decode_settings == {"layer": "fill"}
    with pytest.raises(OtvmError, match="no layer 'rim'"):
        open_source(path, layer="rim")


@pytest.mark.parametrize("name", ["A", "Y", "R", "mask", "Object_0.Y", "matte.alpha"])
def test_a_single_exr_channel_of_any_name_is_gray(name, tmp_path):
    image = read_image(save_exr(tmp_path / "mask.exr", {name: CHANNELS["G"]}))
    assert np.array_equal(image.linear, np.dstack([CHANNELS["G"]] * 3))
    assert image.alpha is None


def test_unsupported_exr_kinds_are_named(tmp_path):
    header, half = OpenEXR.Header(WIDTH, HEIGHT), Imath.PixelType(Imath.PixelType.HALF)
    samplings = {"Y": 1, "RY": 2, "BY": 2}
    header["channels"] = {name: Imath.Channel(half, step, step) for name, step in samplings.items()}
    file = OpenEXR.OutputFile(str(tmp_path / "chroma.exr"), header)
    file.writePixels({n: CHANNELS["R"][::step, ::step].tobytes() for n, step in samplings.items()})
    file.close()
    with pytest.raises(OtvmError, match="luminance-chroma"):
        open_source(tmp_path / "chroma.exr")
    samples = np.empty((2, 2), object)
    samples.fill(np.ones(2, np.float32))
    attributes = {"type": OpenEXR.deepscanline, "compression": OpenEXR.ZIPS_COMPRESSION}
    with pytest.raises(OtvmError, match="deep EXR"):
        open_source(save_exr(tmp_path / "deep.exr", {"Z": samples}, **attributes))


@pytest.mark.parametrize("bit_count", [8, 10])
def test_heic_is_read_upright_at_its_bit_depth(bit_count, tmp_path):
    samples, mode = (RGB, "RGB") if bit_count == 8 else (RGB.astype(np.uint16) * 257, "RGB;16")
    exif = Image.Exif()
    exif[0x0112] = 6
    heif_file = pillow_heif.from_bytes(mode, (WIDTH, HEIGHT), samples.tobytes())
    heif_file.save(tmp_path / "photo.heic", quality=-1, chroma=444, exif=exif.tobytes())
    source = open_source(tmp_path / "photo.heic")
    assert source.depth == ("uint8" if bit_count == 8 else "uint16")
    assert compute_max_error(source.read_frame(0), np.rot90(RGB, -1)) <= 2


def test_a_linear_png_is_converted_by_its_gamma_chunk(tmp_path):
    chunks = [(b"gAMA", (100000).to_bytes(4, "big"))]
    path = save_png16(tmp_path / "linear.png", np.rint(LINEAR * 65535), chunks)
    assert compute_max_error(read_frame(path), RGB) < 0.1


def test_pq_png_and_avif_are_converted_by_their_tags(tmp_path):
    signal = np.rint(encode_pq(LINEAR @ BT709_TO_BT2020.T) * 65535)
    png_path = save_png16(tmp_path / "pq.png", signal, [(b"cICP", bytes([9, 16, 0, 1]))])
    tags = "-color_primaries bt2020 -color_trc smpte2084 -colorspace bt2020nc -color_range pc"
    conversion = "-vf scale=out_color_matrix=bt2020:out_range=pc -pix_fmt yuv444p10le"
    run_ffmpeg(f"-i {png_path} {conversion} {tags} -crf 0 -cpu-used 8", tmp_path / "pq.avif")
    assert compute_max_error(read_frame(png_path), RGB) < 0.5
    assert compute_max_error(read_frame(tmp_path / "pq.avif"), RGB) < 6  # 8 bits would give 12
    assert "PQ" in open_source(tmp_path / "pq.avif").notes[0]
    assert compute_max_error(read_frame(png_path, colorspace="sRGB"), signal / 257) < 0.01


@pytest.mark.parametrize(("transfer", "expected_note"), [(1, "ADX10"), (3, "ADX10"), (2, "sRGB")])
def test_the_dpx_assumption_is_stated_with_its_override(transfer, expected_note, tmp_path):
    path = tmp_path / "scan.dpx"
    run_ffmpeg("-f lavfi -i color=0x787878:s=64x48 -frames:v 1 -pix_fmt gbrp10le", path)
    content = bytearray(path.read_bytes())
    content[801] = transfer
    path.write_bytes(content)
    source = open_source(path)
    assert expected_note in source.notes[0] and "--colorspace" in source.notes[0]
    assert source.timecode is None


@pytest.mark.parametrize("code", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif", "jpg", "webp", "avif"])
def test_exif_orientation_is_applied(code, suffix, tmp_path):
    exif, gray = Image.Exif(), Image.fromarray(RGB[..., 0] // 2 + RGB[..., 1] // 2)
    exif[0x0112] = code
    gray.save(tmp_path / "reference.png", exif=exif)
    with Image.open(tmp_path / "reference.png") as reference:
        expected = np.dstack([ImageOps.exif_transpose(reference)] * 3)
    images = [gray, Image.fromarray(np.asarray(gray) * np.uint16(257))]
    for image in images if suffix in ("png", "tif") else images[:1]:
        options = {} if suffix == "tif" else {"quality": 100, "speed": 10}
        image.save(tmp_path / f"rotated.{suffix}", exif=exif.tobytes(), **options)
        assert compute_max_error(read_frame(tmp_path / f"rotated.{suffix}"), expected) <= 3


@pytest.mark.parametrize("suffix", ["png", "gif"])
def test_a_palette_with_transparency(suffix, tmp_path):
    image = Image.fromarray(np.array([[0, 1]], np.uint8))
    image.putpalette([9, 8, 7, 1, 2, 3])
    image.save(tmp_path / f"cutout.{suffix}", transparency=0)
    actual = read_image(tmp_path / f"cutout.{suffix}")
    assert (actual.rgb.tolist(), actual.alpha.tolist()) == ([[[9, 8, 7], [1, 2, 3]]], [[0, 255]])


@pytest.mark.parametrize("mode", ["1", "L", "LA", "CMYK", "LAB"])
def test_tiff_color_models_match_pillow(mode, tmp_path):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / "image.tif")
    assert (
        compute_max_error(read_frame(tmp_path / "image.tif"), np.array(image.convert("RGB"))) <= 1
    )


@pytest.mark.parametrize(
    ("format_name", "name"),
    [
        ("JPEG", "a.png"),
        ("PNG", "a.jpg"),
        ("WEBP", "a.jpg"),
        ("AVIF", "a.jpg"),
        ("PNG", "a?b=1#.png"),
    ],
)
def test_the_content_decides_the_format(format_name, name, tmp_path):
    Image.fromarray(RGB).save(tmp_path / name, format_name, quality=100)
    assert compute_max_error(read_frame(tmp_path / name), RGB) < 10


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require Unicode file names")
def test_a_file_name_that_is_not_utf8(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.png")
    Image.fromarray(RGB).save(path)
    assert np.array_equal(read_frame(path).rgb, RGB)


@pytest.mark.parametrize("suffix", ["webp", "avif", "tif", "png"])
def test_every_frame_of_an_animation_is_read_with_its_timing(suffix, tmp_path):
    durations, images = [40, 40, 120, 40, 80], [draw_gradient(index) for index in range(5)]
    first, *rest = map(Image.fromarray, images)
    options = {"duration": durations, "lossless": True, "quality": 100} if suffix != "tif" else {}
    first.save(tmp_path / f"clip.{suffix}", save_all=True, append_images=rest, **options)
    source = open_source(tmp_path / f"clip.{suffix}", 50 if suffix == "tif" else None)
    expected_times = np.cumsum([0, *([20] * 5 if suffix == "tif" else durations)]).tolist()
    assert [source.get_timestamp(index) * 1000 for index in range(6)] == expected_times
    frames = [*source.read_frames(), *source.read_frames(range(1, 4), backwards=True)]
    assert [frame.index for frame in frames] == [0, 1, 2, 3, 4, 3, 2, 1]
    assert (
        max(compute_max_error(frame, images[frame.index]) for frame in frames) < 6
    )  # of 8 per frame


def test_rounded_durations_give_the_nominal_rate(tmp_path):
    first, *rest = (Image.fromarray(draw_gradient(index)) for index in range(6))
    first.save(tmp_path / "a.webp", save_all=True, append_images=rest, duration=[42, 41, 42] * 2)
    assert open_source(tmp_path / "a.webp").rate == Fraction(24)


@pytest.mark.parametrize("suffix", ["webp", "avif", "tif"])
@pytest.mark.parametrize("kept_fraction", [0.5, 0.6, 0.95])
def test_a_truncated_animation_is_rejected(suffix, kept_fraction, tmp_path):
    path = tmp_path / f"clip.{suffix}"
    first, *rest = (Image.fromarray(draw_gradient(index)) for index in range(4))
    first.save(path, save_all=True, append_images=rest)
    os.truncate(path, int(path.stat().st_size * kept_fraction))
    with pytest.raises(OtvmError, match=r"damaged or incomplete|not an image"):
        list(open_source(path).read_frames())


def test_a_tiff_thumbnail_is_not_a_frame(tmp_path):
    image = Image.fromarray(RGB)
    image.save(tmp_path / "photo.tif", save_all=True, append_images=[image.resize((16, 12))])
    assert open_source(tmp_path / "photo.tif").kind == "image"


@pytest.mark.parametrize("kept_fraction", [0.02, 0.5, 0.97])
@pytest.mark.parametrize(
    "suffix", ["png", "jpg", "tif", "bmp", "tga", "ppm", "webp", "avif", "heic", "exr", "dpx"]
)
def test_a_truncated_file_gives_one_error(suffix, kept_fraction, tmp_path, capfd):
    path, rgb = tmp_path / f"image.{suffix}", (NOISE[..., :3] >> 8).astype(np.uint8)
    if suffix == "exr":
        save_exr(path, split_channels(rgb / 255))
    elif suffix == "dpx":
        run_ffmpeg("-f rawvideo -pix_fmt rgb24 -s 34x24 -i -", path, rgb.tobytes())
    elif suffix == "heic":
        pillow_heif.from_pillow(Image.fromarray(rgb)).save(path)
    else:
        Image.fromarray(rgb).save(path)
    os.truncate(path, int(path.stat().st_size * kept_fraction))
    with pytest.raises(OtvmError, match=r"damaged or incomplete|not an image"):
        open_source(path)
    assert capfd.readouterr() == ("", "")


def test_padding_between_jpeg_markers_is_not_damage(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.jpg", quality=100)
    content = (tmp_path / "a.jpg").read_bytes()
    (tmp_path / "b.jpg").write_bytes(content.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1))
    assert np.array_equal(read_image(tmp_path / "b.jpg").rgb, read_image(tmp_path / "a.jpg").rgb)


@pytest.mark.parametrize("suffix", ["png", "exr", "jpg", "heic"])
def test_a_file_of_another_kind_is_not_called_damaged(suffix, tmp_path):
    (tmp_path / f"page.{suffix}").write_text("<html>Not found</html>" * 50)
    with pytest.raises(OtvmError, match="not an image"):
        open_source(tmp_path / f"page.{suffix}")


def test_a_zeroed_range_in_a_tiff_is_detected(tmp_path):
    cv2.imwrite(tmp_path / "plate.tif", NOISE[..., :3], [cv2.IMWRITE_TIFF_COMPRESSION, 8])
    content = (tmp_path / "plate.tif").read_bytes()
    (tmp_path / "plate.tif").write_bytes(content[:1000] + bytes(500) + content[1500:])
    with pytest.raises(OtvmError, match="damaged"):
        read_image(tmp_path / "plate.tif")


@pytest.mark.parametrize("size", [(16385, 1), (9000, 9000), (900000, 900000), (2000000, 2000000)])
def test_the_size_limit_is_checked_from_the_header(size, tmp_path):
    window = create_window(0, 0, *size)
    with pytest.raises(OtvmError, match="the limit is"):
        open_source(save_exr(tmp_path / "large.exr", CHANNELS, displayWindow=window))
    (tmp_path / "large.ppm").write_bytes(b"P6 %d %d 255\n" % size + bytes(100))
    with pytest.raises(OtvmError, match="the limit is"):
        open_source(tmp_path / "large.ppm")


def test_reading_a_video_imports_no_image_library(clip):
    script = (
        "import sys; from otvm_cli.media import open_source; open_source(sys.argv[1]).read_frame(0)"
        "; print(sorted({'OpenImageIO', 'imageio', 'pillow_heif'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, clip("clean").path]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "[]\n"
