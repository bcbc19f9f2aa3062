import subprocess
import sys
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from otvm_cli.errors import OtvmError
from otvm_cli.media import (
    Cutout,
    Export,
    Exporter,
    Frame,
    open_background,
    open_source,
    parse_exports,
)
from tests.media.corpus import (
    X264,
    encode_frames,
    format_yuv_arguments,
    render_scene,
    run_ffmpeg,
    to_linear,
    to_uint8,
)
from tests.media.ffprobe import (
    create_cutout,
    create_disc_alpha,
    decode_video,
    probe_file,
    read_8bit_levels,
    write_export,
)

MAX_ERRORS = {"mp4": 2.0, "webm": 2.0, "mov": 1.2, "mkv": 0.3}  # mean, in 8-bit levels


def stack_alphas(source):
    return np.stack([create_disc_alpha(source, index) for index in range(len(source))])[..., None]


def compute_frame_errors(actual, expected_rgb):
    assert actual.shape[:3] == expected_rgb.shape[:3]
    return np.abs(actual - expected_rgb).mean((1, 2, 3))


@pytest.mark.parametrize("format_name", MAX_ERRORS)
@pytest.mark.parametrize("name", ["clean", "odd_size_444", "ten_bit"])
def test_videos_hold_the_right_frames_in_order(name, format_name, clip, tmp_path):
    source = clip(name)
    plate, alpha = read_8bit_levels(source), stack_alphas(source)
    composite = write_export(source, f"composite:{format_name}", tmp_path, background="white")
    expected_rgb = plate * alpha + 255 * (1 - alpha)
    assert (
        compute_frame_errors(decode_video(composite, source), expected_rgb).max()
        < MAX_ERRORS[format_name]
    )
    matte = decode_video(write_export(source, f"alpha:{format_name}", tmp_path), source)
    assert compute_frame_errors(matte, alpha * 255).max() < 0.7
    if format_name != "mp4":
        rgba = decode_video(
            write_export(source, f"foreground:{format_name}", tmp_path), source, "rgba"
        )
        assert compute_frame_errors(rgba[..., 3:], alpha * 255).max() < 0.5
        assert np.abs(rgba[..., :3] - plate)[alpha[..., 0] > 0].mean() < 2 * MAX_ERRORS[format_name]
    if format_name != "mkv":
        (stream,) = probe_file(composite)["video"]
        tags = [stream[f"color_{key}"] for key in ("space", "primaries", "transfer", "range")]
        assert tags == ["bt709", "bt709", "bt709", "tv"]


@pytest.mark.parametrize("format_name", MAX_ERRORS)
@pytest.mark.parametrize("name", ["vfr", "ntsc_29_97", "nonzero_start", "single_frame"])
def test_videos_keep_the_plate_s_timestamps(name, format_name, clip, expected, tmp_path):
    source = clip(name)
    actual = probe_file(write_export(source, f"trimap:{format_name}", tmp_path))
    tolerance = 6e-4 if format_name in ("webm", "mkv") else 2e-6
    assert actual["times"] == pytest.approx(expected["clips"][name]["timestamps"], abs=tolerance)
    length = float(source.get_timestamp(len(source)))
    assert float(actual["format"]["duration"]) == pytest.approx(length, abs=2e-3)
    if name != "vfr":
        assert Fraction(actual["video"][0]["avg_frame_rate"]) == source.rate


def test_prores_is_4444_with_solid_alpha_even_for_noise(tmp_path):
    noise = np.random.default_rng(0).integers(0, 2, (128, 256, 3), np.uint8) * 255
    Image.fromarray(noise).save(tmp_path / "noise.png")
    source = open_source(tmp_path / "noise.png")
    path = write_export(source, "foreground:mov", tmp_path)
    (stream,) = probe_file(path)["video"]
    assert (stream["codec_tag_string"], stream["pix_fmt"]) == ("ap4h", "yuva444p12le")
    actual, alpha = decode_video(path, source, "rgba")[0], create_disc_alpha(source, 0)
    assert set(actual[alpha == 1, 3]) == {255}
    assert set(actual[alpha == 0, 3]) == {0}
    assert np.abs(actual[alpha == 1, :3] - noise[alpha == 1].astype(int)).mean() < 1


@pytest.mark.parametrize(
    ("name", "format_name", "white_level"),
    [
        ("sequence_from_1001", "png", 255),
        ("sequence_from_1001", "mkv", 255),
        ("sequence_from_1001", "png16", 65535),
        ("png16_sequence", "png16", 65535),
        ("png16_sequence", "mkv", 65535),
    ],
)
def test_lossless_formats_hold_the_plate_s_own_pixels(
    name, format_name, white_level, clip, tmp_path
):
    source = clip(name)
    rgba, gray_format = ("rgba", "gray") if white_level == 255 else ("rgba64le", "gray16le")

    def export_last_frame(kind, pixel_format):
        path = write_export(source, f"{kind}:{format_name}", tmp_path, range(9, 12))
        return decode_video(
            path if format_name == "mkv" else path / source.files[11].name, source, pixel_format
        )[-1]

    alpha, actual = create_disc_alpha(source, 11), export_last_frame("foreground", rgba)
    plate = decode_video(
        source.files[11], source, "rgb24" if source.depth == "uint8" else "rgb48le"
    )[0]
    plate = plate.astype(int) * (white_level // np.iinfo(plate.dtype).max)
    assert np.array_equal(actual[alpha == 1, :3], plate[alpha == 1])
    assert not actual[alpha == 0].any()
    assert np.abs(actual[..., 3] - alpha.astype(float) * white_level).max() <= 0.505
    assert np.array_equal(export_last_frame("alpha", gray_format)[..., 0], actual[..., 3])


def test_images_of_a_video_are_numbered_and_gray(clip, tmp_path):
    source = clip("clean")
    directory = write_export(source, "trimap", tmp_path, range(3, 5))
    assert sorted(path.name for path in directory.iterdir()) == ["000003.png", "000004.png"]
    with Image.open(directory / "000004.png") as image:
        assert np.array_equal(image, create_cutout(source, source.read_frame(4)).trimap)


@pytest.mark.parametrize("format_name", ["half", "float"])
def test_exr_is_premultiplied_and_keeps_highlights(format_name, tmp_path):
    linear_rgb = to_linear(render_scene(frames=1)[0][0]).astype("<f4")
    linear_rgb[50:60, 40:60] = 37.1
    raw = "-f rawvideo -pix_fmt gbrpf32le -s 192x128 -i -"
    data = linear_rgb.transpose(2, 0, 1)[[1, 2, 0]].tobytes()
    run_ffmpeg(f"{raw} -format {format_name}", tmp_path / "plate.1001.exr", data)
    source = open_source(tmp_path / "plate.1001.exr")
    plate, alpha = source.read_frame(0).plate.pixels, create_disc_alpha(source, 0)[..., None]
    assert np.allclose(plate, linear_rgb, rtol=2e-3)

    def export_exr(kind):
        directory = write_export(source, f"{kind}:exr", tmp_path, background="white")
        return decode_video(directory / "plate.1001.exr", source, "gbrapf32le")[0]

    actual, solid = export_exr("foreground"), alpha[..., 0] == 1
    assert np.array_equal(actual[solid, :3], plate[solid])
    assert actual.max() > 37
    assert np.allclose(actual, np.dstack([plate * alpha, alpha]), atol=3e-3, rtol=2e-3)
    assert np.allclose(export_exr("alpha"), alpha, atol=3e-4)
    assert np.allclose(
        export_exr("composite")[..., :3], plate * alpha + 1 - alpha, atol=3e-3, rtol=2e-3
    )


def test_bt709_video_is_linearized_for_exr_by_bt1886(clip, tmp_path):
    source = clip("single_frame")
    actual = decode_video(
        write_export(source, "foreground:exr", tmp_path) / "000000.exr", source, "gbrapf32le"
    )
    assert np.allclose(
        actual[..., :3], (read_8bit_levels(source) / 255) ** 2.4 * stack_alphas(source), atol=2e-3
    )


@pytest.mark.parametrize("request_text", ["composite:mp4", "foreground:mov", "foreground:webm"])
def test_a_subject_shot_on_green_has_no_green_fringe(request_text, clip, tmp_path):
    source, subject = clip("single_frame"), np.array([200, 120, 90])
    alpha = create_disc_alpha(source, 0)[..., None]
    plate = np.rint(alpha * subject + (1 - alpha) * [0, 255, 0]).astype(np.uint8)
    unmixed = np.where(alpha > 0, subject, plate).astype(np.uint8)
    cutout = Cutout(Frame(0, plate), alpha[..., 0], unmixed)
    path = write_export(
        source, request_text, tmp_path, background="white", cutout_factory=lambda *_: cutout
    )
    rgba = decode_video(path, source, "rgba")[0].astype(float)
    over_white = 255 + (rgba[..., :3] - 255) * rgba[..., 3:] / 255
    edge = (alpha[..., 0] > 0) & (alpha[..., 0] < 1)
    assert np.abs(over_white - (255 + (subject - 255) * alpha))[edge].mean() < 2


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32), st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_compositing_follows_the_equation(seed, height, width, is_float):
    rng = np.random.default_rng(seed)
    alpha = np.clip(rng.normal(rng.uniform(-2, 2), 1, (height, width)), 0, 1).round(2)
    plate, foreground, background = rng.random((3, height, width, 3), np.float32)
    if not is_float:
        plate, foreground, background = to_uint8(plate), to_uint8(foreground), to_uint8(background)
    cutout, weight = Cutout(Frame(0, plate), alpha.astype(np.float32), foreground), alpha[..., None]
    color = np.where(weight == 1, plate, foreground) * (weight > 0)
    assert np.array_equal(cutout.compute_straight_color(), color)
    recolored = rng.random((height, width)) < 0.5
    adjusted = replace(cutout, recolored=recolored, color_filter=lambda rgb: rgb[..., ::-1].copy())
    adjusted_color = np.where(recolored[..., None] & (weight > 0), foreground, color)[..., ::-1]
    assert np.array_equal(adjusted.compute_straight_color(), adjusted_color)
    error = np.abs(cutout.composite_over(background) - (weight * color + (1 - weight) * background))
    assert error.max() < (1e-6 if is_float else 0.501)


def test_an_empty_matte_and_a_tiny_frame(tmp_path):
    Image.new("RGB", (3, 1), "red").save(tmp_path / "dot.png")
    source = open_source(tmp_path / "dot.png")
    empty = Cutout(source.read_frame(0), np.zeros((1, 3), np.float32), source.read_frame(0).rgb)
    for format_name in ("mov", "webm", "mkv", "png", "exr"):
        path = write_export(
            source,
            f"foreground:{format_name}",
            tmp_path / format_name,
            cutout_factory=lambda *_: empty,
        )
        assert not decode_video(
            path / f"dot.{format_name}" if path.is_dir() else path, source, "rgba"
        )[..., 3].any()


class TestBackgrounds:
    @staticmethod
    def export_composite(source, directory, background, **options):
        return decode_video(
            write_export(source, "composite:mkv", directory, background=background, **options),
            source,
        )

    @pytest.mark.parametrize("text", ["teal", "#008080", "008080", "0, 128, 128"])
    def test_color_syntaxes(self, text):
        assert open_background(text).description == "#008080"

    @pytest.mark.parametrize("text", ["", "tael", "300,0,0", "missing.png", "#00000080"])
    def test_invalid_backgrounds_are_rejected(self, text):
        with pytest.raises(OtvmError, match="not a file, 'blur', or a color"):
            open_background(text)

    def test_an_image_covers_the_frame_without_stretching(self, clip, tmp_path):
        image = Image.new("RGB", (300, 64), "red")
        image.paste("blue", (100, 0, 200, 64))
        image.save(tmp_path / "wide.png")
        source = clip("single_frame")
        actual = self.export_composite(source, tmp_path, str(tmp_path / "wide.png"))[0]
        assert (actual[create_disc_alpha(source, 0) == 0] == [0, 0, 255]).all()

    @pytest.mark.parametrize(
        ("rate", "expected_indices"),
        [
            ("25/2", [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 0, 0]),
            ("50", [0, 2, 4, 1, 3, 0, 2, 4, 1, 3, 0, 2]),
        ],
    )
    def test_a_video_keeps_its_speed_and_loops(self, rate, expected_indices, clip, tmp_path):
        gray_frames = np.broadcast_to(np.arange(5)[:, None, None, None] / 5, (5, 32, 32, 3))
        encode_frames(
            gray_frames, f"{format_yuv_arguments()} {X264}", tmp_path / "background.mp4", rate
        )
        actual = self.export_composite(clip("clean"), tmp_path, str(tmp_path / "background.mp4"))
        assert np.rint(actual[:, 0, 0, 0] / 51).tolist() == expected_indices

    def test_blur_hides_detail_and_leaves_no_halo(self, clip, tmp_path):
        source = clip("single_frame")
        alpha = create_disc_alpha(source, 0)
        plate = np.zeros((128, 192, 3), np.uint8)
        plate[:, ::2, 2], plate[alpha > 0.5] = 200, (255, 0, 0)
        cutout = Cutout(Frame(0, plate), alpha, plate)
        background = self.export_composite(
            source, tmp_path, "blur", cutout_factory=lambda *_: cutout
        )[0][alpha == 0]
        assert background[:, 0].max() <= 1
        assert background[:, 2].std() < 10 < background[:, 2].mean()


def test_export_requests_are_parsed(clip, corpus):
    def parse_requests(*requests, source=None):
        return " ".join(str(export) for export in parse_exports(requests, source))

    assert parse_requests(source=clip("png_sequence")) == "alpha:mp4 foreground:mov composite:mp4"
    assert parse_requests("ALPHA:PNG", "alpha", "alpha:mp4") == "alpha:png alpha:mp4"
    assert parse_requests("alpha", source=open_source(corpus / "trimaps/rgb.png")) == "alpha:png"
    assert (
        parse_requests("alpha", source=open_source(clip("png16_sequence").files[0]))
        == "alpha:png16"
    )
    for requests, cause in (
        (["foreground:mp4"], "transparency"),
        (["alpha:png", "alpha:exr"], "one image format"),
        (["matte"], "kinds are"),
        (["alpha:gif"], "formats are"),
    ):
        with pytest.raises(OtvmError, match=cause):
            parse_exports(requests)


@pytest.mark.parametrize("format_name", MAX_ERRORS)
def test_segments_that_are_incomplete_or_truncated_are_rejected(format_name, clip, tmp_path):
    source = clip("clean")
    exporter = Exporter(Export("alpha", format_name), source, range(12), tmp_path)
    with (
        pytest.raises(ValueError, match="ended without"),
        exporter.open_segment(range(2)) as writer,
    ):
        writer.write(create_cutout(source, source.read_frame(0)))
    assert not list(tmp_path.iterdir())
    result = write_export(source, f"alpha:{format_name}", tmp_path)
    segment_path = tmp_path / f"alpha.000005-000009.{format_name}"
    segment_path.write_bytes(segment_path.read_bytes()[: segment_path.stat().st_size // 2])
    with pytest.raises(OtvmError, match="missing or damaged"):
        exporter.join_segments([range(5), range(5, 10), range(10, 12)])
    assert not result.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_a_full_disk_raises_otvm_error(clip, tmp_path, pytestconfig):
    script = """
import resource, sys
from pathlib import Path
from otvm_cli.errors import OtvmError
from otvm_cli.media import FORMATS, open_source
from tests.media.ffprobe import write_export
source, directory = open_source(sys.argv[1]), Path(sys.argv[2])
for name in FORMATS:
    path = write_export(source, f"composite:{name}", directory / name, range(1))
    size = (next(path.iterdir()) if path.is_dir() else path).stat().st_size
    for limit in (500, size - 3):  # the last buffer is written only when the file is closed
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        try:
            write_export(source, f"composite:{name}", directory / name, range(1))
        except OtvmError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
"""
    command = [sys.executable, "-B", "-c", script, clip("clean").path, tmp_path]
    process = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert (process.stdout.count("Cannot write to"), process.stderr) == (14, "")


def test_4k(tmp_path):
    arguments = "-f lavfi -i color=teal:s=3840x2160:d=0.08 -c:v libx264 -preset ultrafast"
    run_ffmpeg(arguments, tmp_path / "clip.mp4")
    source = open_source(tmp_path / "clip.mp4")
    rgba = decode_video(write_export(source, "foreground:mov", tmp_path), source, "rgba")
    assert np.abs(rgba[1, ..., 3] - create_disc_alpha(source, 1) * 255).max() < 1.5
    assert rgba[1, 970, 950, :3] == pytest.approx(source.read_frame(1).rgb[0, 0].astype(int), abs=1)
