"""The round trip of a plate's raster, color space and metadata."""

import io
from dataclasses import replace
from fractions import Fraction

import numpy as np
import OpenEXR
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from otvm_cli.errors import OtvmError
from otvm_cli.media import Cutout, open_source
from tests.media.corpus import run_ffmpeg
from tests.media.ffprobe import (
    add_transparent_overscan,
    create_cutout,
    create_disc_alpha,
    decode_video,
    probe_file,
    run_command,
    write_export,
)
from tests.media.images import (
    AP1,
    BT709_TO_AP1,
    BT709_TO_BT2020,
    HEIGHT,
    WIDTH,
    compute_max_error,
    create_adobe_rgb_profile,
    create_window,
    draw_gradient,
    encode_acescct,
    linearize,
    load_exr,
    save_exr,
    save_png16,
    split_channels,
)

RGB = draw_gradient()
LINEAR = linearize(RGB)
DISPLAY_WINDOW = np.s_[4:-4, 6:-6]  # within the data window of `aces_plate`


def export_frame(source, request, directory, **options):
    """Return the header and RGBA of an EXR export's first frame, or the pixels of a PNG's."""
    suffix = ".exr" if request.endswith("exr") else ".png"
    path = min(write_export(source, request, directory, **options).glob("*" + suffix))
    if suffix == ".exr":
        return load_exr(path)
    with Image.open(path) as image:
        return image.info, np.array(image)


@pytest.fixture(scope="module")
def aces_plate(tmp_path_factory):
    """An ACEScg sequence with overscan, a pixel aspect of 2, and values that sRGB cannot hold."""
    directory = tmp_path_factory.mktemp("aces")
    pixels = np.pad(LINEAR @ BT709_TO_AP1.T, ((4, 4), (6, 6), (0, 0)), "edge")
    pixels[24, 14], pixels[25, 14] = (37.1, 900, 2), (-0.02, 0.7, 1e-7)
    pixels[4, -7] = np.nan, np.inf, 0
    for index in range(2):
        timecode = OpenEXR.TimeCode()
        timecode.hours, timecode.seconds, timecode.frame = 14, 59, 23 + index
        save_exr(
            directory / f"plate.{1001 + index}.exr",
            split_channels(pixels) | {"A": np.ones(pixels.shape[:2], np.float16)},
            dataWindow=create_window(4, -2, WIDTH + 12, HEIGHT + 8),
            displayWindow=create_window(10, 2, WIDTH, HEIGHT),
            chromaticities=AP1,
            pixelAspectRatio=2.0,
            timeCode=timecode,
            framesPerSecond=Fraction(25),
            reelName="A001C003",
            owner="studio",
            **{"lens/serial": 77},
        )
    return open_source(directory / "plate.####.exr")


@pytest.mark.parametrize("kind", ["foreground", "composite", "alpha"])
def test_an_exr_export_has_the_plate_s_header_and_solid_pixels(kind, aces_plate, tmp_path):
    directory = write_export(aces_plate, f"{kind}:exr", tmp_path)
    for path in aces_plate.files:
        (expected_header, plate), (header, rgba) = load_exr(path), load_exr(directory / path.name)
        expected_header["compression"] = OpenEXR.RLE_COMPRESSION
        assert {key: str(value) for key, value in header.items()} == {
            key: str(value) for key, value in expected_header.items()
        }
        alpha = create_disc_alpha(aces_plate, aces_plate.files.index(path))
        alpha = alpha.reshape(HEIGHT, WIDTH, 2).mean(2)
        rgba, plate, solid = rgba[DISPLAY_WINDOW], plate[DISPLAY_WINDOW], alpha == 1
        assert rgba.dtype == np.float16 and solid[20:22, 8].all() and np.isfinite(rgba).all()
        assert np.allclose(rgba[..., 3], 1 if kind == "composite" else alpha, atol=5e-4)
        if kind != "alpha":
            assert rgba[solid, :3].tobytes() == plate[solid, :3].tobytes()


def test_soft_pixels_and_the_background_are_in_the_plate_s_color_space(aces_plate, tmp_path):
    def create_orange_cutout(source, frame):
        cutout = create_cutout(source, frame)
        foreground = np.broadcast_to(np.float32([0.8, 0.4, 0.2]), frame.rgb.shape).copy()
        cutout = replace(cutout, alpha=np.minimum(cutout.alpha, 0.9), foreground=foreground)
        return add_transparent_overscan(cutout)

    options = {"cutout_factory": create_orange_cutout, "background": "0,0,255"}
    rgba = export_frame(aces_plate, "foreground:exr", tmp_path, **options)[1][26:].astype(float)
    composite = export_frame(aces_plate, "composite:exr", tmp_path, **options)[1][26:, :, :3]
    expected = rgba[..., 3:] * (BT709_TO_AP1 @ linearize(np.array([204, 102, 51])))
    assert np.allclose(rgba[..., :3], expected, atol=1e-3)
    assert np.allclose(composite, expected + (1 - rgba[..., 3:]) * BT709_TO_AP1[:, 2], atol=2e-3)


def test_display_exports_of_an_aces_plate(aces_plate, tmp_path):
    assert (aces_plate.width, aces_plate.height) == (2 * WIDTH, HEIGHT)
    path = write_export(aces_plate, "composite:mp4", tmp_path, background="white")
    (stream,) = probe_file(path)["video"]
    assert (stream["width"], stream["sample_aspect_ratio"]) == (2 * WIDTH, "1:1")
    assert (stream["tags"]["timecode"], stream["avg_frame_rate"]) == ("14:00:59:23", "25/1")
    alpha = create_disc_alpha(aces_plate, 0)[..., None]
    expected = np.repeat(RGB, 2, axis=1) * alpha + 255 * (1 - alpha)
    assert np.abs(decode_video(path, aces_plate)[0] - expected)[alpha[..., 0] > 0].mean() < 4
    info, rgba = export_frame(aces_plate, "foreground:png", tmp_path)
    assert (rgba.shape[:2], info["aspect"][1] / info["aspect"][0]) == ((HEIGHT, WIDTH), 2)
    visible = rgba[22:, :, 3] > 0
    assert np.abs(rgba[22:, :, :3].astype(int) - RGB[22:])[visible].max() <= 2


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 2**32), st.integers(1, 6), st.integers(1, 6), st.sampled_from([1.0, 0.5, 2.0])
)
def test_any_opaque_half_values_return_bit_for_bit(tmp_path_factory, seed, width, height, aspect):
    rng, directory = np.random.default_rng(seed), tmp_path_factory.mktemp("bits")
    pixels = rng.integers(0, 2**16, (height, width, 3), np.uint16).view(np.float16)
    pixels[np.isnan(pixels)] = rng.choice([np.inf, -np.inf, -0.0])
    windows = {"dataWindow": create_window(*rng.integers(-8, 8, 2), width, height)}
    windows["displayWindow"] = create_window(*rng.integers(-3, 3, 2), *rng.integers(1, 9, 2))
    attributes = {"chromaticities": AP1, "pixelAspectRatio": aspect, **windows}
    source = open_source(save_exr(directory / "a.exr", split_channels(pixels), **attributes))
    frame = source.read_frame(0)
    assert frame.rgb.min() >= 0 and frame.rgb.max() <= 1
    full_frame = frame.overscan or frame
    cutout = Cutout(full_frame, np.ones(full_frame.rgb.shape[:2], np.float32), full_frame.rgb)
    cutout = replace(cutout, overscan=cutout)
    header, rgba = export_frame(
        source, "foreground:exr", directory, cutout_factory=lambda *_: cutout
    )
    assert rgba[..., :3].tobytes() == pixels.tobytes() and (rgba[..., 3] == 1).all()
    assert all(
        np.array_equal(header[name], attributes[name]) for name in [*windows, "pixelAspectRatio"]
    )


def test_a_mask_at_the_stored_raster_is_conformed(aces_plate):
    assert np.array_equal(aces_plate.conform_image(RGB), np.repeat(RGB, 2, axis=1))
    with_overscan = np.pad(RGB, ((4, 4), (6, 6), (0, 0)))
    assert np.array_equal(aces_plate.conform_image(with_overscan), np.repeat(RGB, 2, axis=1))
    assert aces_plate.conform_image(RGB[:-1]).shape == RGB[:-1].shape


def test_a_small_data_window_is_kept_but_a_composite_fills_the_frame(tmp_path):
    windows = {"dataWindow": create_window(8, 12, 30, 20)}
    windows["displayWindow"] = create_window(0, 0, WIDTH, HEIGHT)
    path = save_exr(tmp_path / "render.exr", split_channels(LINEAR[12:32, 8:38]), **windows)
    source = open_source(path)
    assert (
        compute_max_error(
            source.read_frame(0), np.pad(RGB[12:32, 8:38], ((12, 16), (8, 26), (0, 0)))
        )
        < 0.5
    )
    header, rgba = export_frame(source, "alpha:exr", tmp_path)
    assert np.array_equal(header["dataWindow"], windows["dataWindow"])
    assert np.allclose(rgba[..., 3], create_disc_alpha(source, 0)[12:32, 8:38], atol=5e-4)
    header, rgba = export_frame(source, "composite:exr", tmp_path, background="white")
    assert np.array_equal(header["dataWindow"], windows["displayWindow"])
    assert rgba[-1, -1].tolist() == [1, 1, 1, 1]


def test_each_subject_has_a_layer_in_the_foreground_exr(aces_plate, tmp_path):
    def create_layered_cutout(source, frame):
        union = create_cutout(source, frame)
        left = replace(union, alpha=union.alpha * (np.arange(source.width) < 20))
        right = replace(union, alpha=union.alpha - left.alpha)
        return add_transparent_overscan(replace(union, layers={"dog": left, "ball": right}))

    path = min(
        write_export(
            aces_plate, "foreground:exr", tmp_path, cutout_factory=create_layered_cutout
        ).iterdir()
    )
    union, dog, ball = (load_exr(path, prefix)[1] for prefix in ("", "dog.", "ball."))
    assert dog.any() and ball.any() and not dog[:, 16:].any()
    assert np.array_equal(dog + ball, union)


def test_colorspace_overrides_the_tags_and_is_written_to_the_export(tmp_path):
    wrong_tags = {"colorInteropID": "lin_rec709_scene"}
    path = save_exr(tmp_path / "plate.exr", split_channels(LINEAR @ BT709_TO_AP1.T), **wrong_tags)
    source = open_source(path, colorspace="acescg")
    assert compute_max_error(source.read_frame(0), RGB) < 0.5
    assert source.decode_settings == {"colorspace": "ACEScg"}
    header, _ = export_frame(source, "foreground:exr", tmp_path)
    assert header["colorInteropID"] == "lin_ap1_scene"
    assert header["chromaticities"] == pytest.approx(AP1)
    with pytest.raises(OtvmError, match=r"'logc3' is not in .* 'ARRI LogC3 \(EI800\)'"):
        open_source(path, colorspace="logc3")


def test_colorspace_names_come_from_the_ocio_variable(tmp_path, monkeypatch):
    (tmp_path / "show.ocio").write_text(
        "ocio_profile_version: 2\nroles: {default: working, scene_linear: working}\n"
        "displays: {monitor: [!<View> {name: raw, colorspace: working}]}\ncolorspaces:\n"
        "  - !<ColorSpace> {name: working}\n"
        "  - !<ColorSpace> {name: show, to_scene_reference: !<ExponentTransform> {value: 3}}\n"
    )
    path = save_png16(tmp_path / "plate.png", np.rint(np.cbrt(LINEAR) * 65535))
    monkeypatch.setenv("OCIO", str(tmp_path / "show.ocio"))
    assert compute_max_error(open_source(path, colorspace="show").read_frame(0), RGB) < 0.5
    monkeypatch.setenv("OCIO", str(tmp_path / "missing.ocio"))
    with pytest.raises(OtvmError, match=r"missing\.ocio.*\$OCIO"):
        open_source(path, colorspace="show")


def test_a_log_plate_is_shown_as_srgb_and_returned_as_log(tmp_path):
    codes = np.rint(encode_acescct(LINEAR) * 65535)
    source = open_source(save_png16(tmp_path / "log.png", codes), colorspace="ACEScct")
    assert compute_max_error(source.read_frame(0), RGB) < 0.5
    header, rgba = export_frame(source, "foreground:exr", tmp_path)
    assert header["colorInteropID"] == "ocio:acescct_ap1_scene"
    assert np.allclose(rgba[..., :3], codes / 65535 * rgba[..., 3:], atol=1e-3)
    rgba = export_frame(source, "foreground:png", tmp_path)[1]
    assert np.array_equal(rgba[rgba[..., 3] > 0, :3], RGB[rgba[..., 3] > 0])


@pytest.mark.parametrize("stops", [-7, -4, 5])
def test_exposure_is_normalized_for_the_model_only(stops, tmp_path):
    for index, fade in enumerate([0, 0.1, 1, 1, 0.5]):
        save_exr(tmp_path / f"{index}.exr", split_channels(LINEAR * fade * 2.0**stops, dtype="f"))
    source = open_source(tmp_path)
    assert abs(np.log2(source.exposure_gain) + stops) <= 1
    assert source.decode_settings == {"exposure": f"{np.log2(source.exposure_gain):+.0f}"}
    for index, fade in ((1, 0.1), (3, 1)):  # the gain does not depend on the frame
        expected = np.minimum(LINEAR * fade * 2.0**stops * source.exposure_gain, 1)
        assert np.allclose(linearize(source.read_frame(index).rgb * 255), expected, atol=1e-4)
    options = {"frame_range": range(3, 4), "background": "white"}
    rgba = export_frame(source, "foreground:exr", tmp_path / "exr", **options)[1]
    assert np.allclose(
        rgba[..., :3], LINEAR * 2.0**stops * rgba[..., 3:], rtol=0.3 if stops > 0 else 5e-3
    )
    rgb = decode_video(write_export(source, "composite:mkv", tmp_path / "mkv", **options), source)[
        0
    ]
    alpha = create_disc_alpha(source, 3)
    expected = np.minimum(LINEAR * 2.0**stops, 1)
    assert np.allclose(linearize(rgb)[alpha == 1], expected[alpha == 1], atol=2e-3)
    assert (rgb[alpha == 0] == 255).all()


def test_a_bright_background_leaves_no_halo_and_a_highlight_fades_with_its_edge(tmp_path):
    source = open_source(
        save_exr(tmp_path / "a.exr", split_channels(np.float32([[[3] * 3] * 2 + [[0.4] * 3] * 40])))
    )
    frame, alpha = source.read_frame(0), np.full((1, 42), 0.5, np.float32)
    foreground = frame.rgb.copy()
    foreground[0, 0] = 0
    cutout = Cutout(frame, alpha, foreground)
    rgba = export_frame(source, "foreground:exr", tmp_path, cutout_factory=lambda *_: cutout)[1]
    assert rgba[0, :2, 0].tolist() == [0, 0.5 * (1 + 0.5 * 2)]
    cutout = replace(
        cutout, plate_coverage=0 * alpha
    )  # a control grew the matte over the highlight
    rgba = export_frame(source, "foreground:exr", tmp_path, cutout_factory=lambda *_: cutout)[1]
    assert rgba[0, :2, 0].tolist() == [0, 0.5]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_an_icc_profile_is_kept_in_png_and_applied_for_video(suffix, tmp_path):
    profile, exif = create_adobe_rgb_profile(), Image.Exif()
    exif.get_ifd(0x8825)[1] = "N"
    path = tmp_path / f"photo.{suffix}"
    Image.fromarray(RGB).save(
        path, icc_profile=profile, **({"exif": exif} if suffix == "jpg" else {})
    )
    with Image.open(path) as image:
        stored = np.array(image)
        srgb = ImageCms.createProfile("sRGB")
        expected = np.array(ImageCms.profileToProfile(image, io.BytesIO(profile), srgb))
    source = open_source(path)
    assert (
        compute_max_error(source.read_frame(0), expected)
        <= 1
        < np.abs(expected - 1.0 * stored).mean()
    )
    solid = create_disc_alpha(source, 0) == 1
    with Image.open(write_export(source, "foreground:png", tmp_path) / "photo.png") as image:
        assert (image.info["icc_profile"], dict(image.getexif())) == (profile, {})
        assert np.array_equal(np.array(image)[solid, :3], stored[solid])
    rgb = decode_video(write_export(source, "composite:mkv", tmp_path), source)[0]
    assert np.abs(rgb[solid].astype(int) - expected[solid]).max() <= 1


def test_an_srgb_profile_changes_no_pixel(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(RGB).save(tmp_path / "photo.png", icc_profile=profile)
    source = open_source(tmp_path / "photo.png")
    assert source.notes == () and np.array_equal(source.read_frame(0).rgb, RGB)
    assert export_frame(source, "composite:png", tmp_path)[0]["icc_profile"] == profile


@pytest.mark.parametrize("request_text", ["foreground:exr", "foreground:png", "alpha:png16"])
def test_image_exports_hold_no_time_of_writing(request_text, tmp_path):
    source = open_source(save_exr(tmp_path / "plate.exr", split_channels(LINEAR)))
    content = min(write_export(source, request_text, tmp_path).iterdir()).read_bytes()
    assert b"capDate" not in content and b"tIME" not in content


def encode_prores(path, signal, options):
    """Encode two frames of float R'G'B' `signal` with the BT.2020 matrix."""
    data = np.rint(np.stack([signal] * 2) * 65535).astype("<u2").tobytes()
    conversion = "scale=out_color_matrix=bt2020:flags=accurate_rnd+full_chroma_int,setsar=2"
    raw_input = f"-f rawvideo -pix_fmt rgb48le -s {WIDTH}x{HEIGHT} -r 25 -i -"
    codec = "-c:v prores_ks -profile:v 4444 -pix_fmt yuv444p10le -colorspace bt2020nc"
    run_ffmpeg(f"{raw_input} -vf {conversion} {codec} {options}", path, data)
    return path


def decode_yuv(path):
    command = (
        "ffmpeg",
        "-v",
        "error",
        "-i",
        path,
        "-pix_fmt",
        "yuva444p10le",
        "-f",
        "rawvideo",
        "-",
    )
    return np.frombuffer(run_command(*command), "<u2").reshape(-1, 4, HEIGHT, WIDTH)[0].astype(int)


def test_native_returns_hlg_prores_at_its_own_raster(tmp_path):
    scene = LINEAR @ BT709_TO_BT2020.T  # ITU-R BT.2100; reference white is at 0.265
    upper_branch = 0.17883 * np.log(np.maximum(12 * scene - 0.28467, 1e-6)) + 0.55991
    signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper_branch)
    tags = "-color_primaries bt2020 -color_trc arib-std-b67 -timecode 01:02:03:04"
    path = encode_prores(tmp_path / "hlg.mov", signal, tags)
    source, display_source = open_source(path, native=True), open_source(path)
    assert np.array_equal(source.read_frame(1).rgb, display_source.read_frame(1).rgb)
    export_path = write_export(source, "foreground:mov", tmp_path)
    (stream,) = probe_file(export_path)["video"]
    assert (stream["codec_name"], stream["width"]) == ("prores", WIDTH)
    assert stream["sample_aspect_ratio"] == "2:1"
    actual_tags = [stream[f"color_{key}"] for key in ("primaries", "transfer", "space")]
    assert actual_tags == ["bt2020", "arib-std-b67", "bt2020nc"]
    yuva, plate = decode_yuv(export_path), decode_yuv(path)
    assert np.abs(yuva - plate)[:3, yuva[3] == 1023].max() <= 4
    assert np.abs(yuva - plate)[:3, yuva[3] > 0].mean() < 4

    header, rgba = export_frame(source, "foreground:exr", tmp_path)
    assert header["pixelAspectRatio"] == 2 and header["chromaticities"][:2] == pytest.approx(
        (0.708, 0.292)
    )
    assert str(header["timeCode"]).startswith("(1, 2, 3, 4,")
    expected_linear = scene * (scene @ [0.2627, 0.678, 0.0593])[..., None] ** 0.2 * 1000 / 203
    solid = rgba[..., 3] == 1
    assert np.allclose(rgba[solid, :3], expected_linear[solid], rtol=0.05)
    assert rgba[solid, :3].max() > 1

    (stream,) = probe_file(write_export(source, "composite:mp4", tmp_path))["video"]
    assert (stream["width"], stream["color_transfer"]) == (2 * WIDTH, "bt709")


def test_colorspace_applies_to_a_log_video(tmp_path):
    tags = "-color_primaries bt709 -color_trc bt709"
    path = encode_prores(tmp_path / "log.mov", encode_acescct(LINEAR / 16), tags)
    source = open_source(path, colorspace="ACEScct", native=True)
    assert source.exposure_gain == 16
    assert np.abs(source.read_frame(0).rgb[:, ::2] * 255 - RGB).mean() < 2
    yuva = decode_yuv(write_export(source, "foreground:mov", tmp_path))
    assert np.abs(yuva - decode_yuv(path))[:3, yuva[3] > 0].mean() < 2
    source = open_source(path, colorspace="ACEScct")
    rgba = export_frame(source, "foreground:exr", tmp_path)[1][:, ::2]
    assert np.allclose(rgba[..., :3], LINEAR / 16 * rgba[..., 3:], atol=2e-3)
