"""Video levels, transfer functions and primaries, against values from the standards."""

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from otvm_cli.media import open_source
from otvm_cli.media.cicp import CURVES, GAMUTS, HLG, PQ, ColorTags
from otvm_cli.media.pixel_formats import get_bit_depth, get_planes
from tests.media.corpus import (
    X264,
    encode_frames,
    format_yuv_arguments,
    render_scene,
    to_hlg,
    to_linear,
    to_pq,
)
from tests.media.ffprobe import read_8bit_levels

RGB = render_scene((96, 64), 1)[0]
BT709_TO_DISPLAY_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
BT709_TO_DCI_P3 = np.array(  # with Bradford adaptation
    [[0.8686, 0.1289, 0.0025], [0.0345, 0.9618, 0.0036], [0.0168, 0.0710, 0.9122]]
)


@pytest.mark.parametrize(
    ("pixel_format", "is_full_range"),
    [
        *[(name, True) for name in ("gray10le", "gray12le", "gray16le", "gbrp10le", "gbrp16le")],
        *[(name, True) for name in ("gbrap12le", "yuv420p10le", "yuv444p12le", "yuv444p16le")],
        *[(name, False) for name in ("yuv422p10le", "yuv444p12le", "yuv444p16le")],
    ],
)
def test_white_level_follows_the_pixel_format(pixel_format, is_full_range, tmp_path):
    frame = av.VideoFrame(64, 16, pixel_format)
    bits = get_bit_depth(frame)
    black, white = (0, 2**bits - 1) if is_full_range else (16 << (bits - 8), 235 << (bits - 8))
    codes = np.rint(np.linspace(black, white, 64))
    codes[-2] = white - 1
    for index, plane in enumerate(get_planes(frame)):
        plane[...] = 2 ** (bits - 1) if index and "yuv" in pixel_format else codes
    with av.open(tmp_path / "clip.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25, width=64, height=16, pix_fmt=pixel_format)
        stream.cctx.color_range = frame.color_range = 2 if is_full_range else 1
        container.mux([*stream.encode(frame), *stream.encode(None)])
    row = open_source(tmp_path / "clip.mkv").read_frame(0).rgb[8, :, 1]
    assert row == pytest.approx((codes - black) / (white - black), abs=6e-5)
    assert (row[0], row[-1]) == (0, 1)


@pytest.mark.parametrize(
    ("primaries", "transfer", "stored"),
    [
        ("bt709", "linear", to_linear(RGB)),
        ("smpte432", "bt709", (RGB**2.4 @ BT709_TO_DISPLAY_P3.T) ** (1 / 2.4)),
        ("smpte432", "linear", to_linear(RGB) @ BT709_TO_DISPLAY_P3.T),
        ("smpte431", "unknown", (to_linear(RGB) @ BT709_TO_DCI_P3.T) ** (1 / 2.6)),
        ("smpte431", "smpte428", (to_linear(RGB) @ BT709_TO_DCI_P3.T * 48 / 52.37) ** (1 / 2.6)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tagged_video_is_converted_for_display(primaries, transfer, stored, tmp_path):
    tags = f"setparams=color_primaries={primaries}:color_trc={transfer}"
    arguments = format_yuv_arguments(pixel_format="yuv444p12le", extra_filter=tags)
    encode_frames(stored, f"{arguments} -c:v ffv1", tmp_path / "clip.mkv")
    source = open_source(tmp_path / "clip.mkv")
    assert np.abs(read_8bit_levels(source) - RGB * 255).mean() < 0.6
    assert any("converted" in note for note in source.notes)


def test_color_tags_are_read_by_frame(tmp_path):
    hlg_arguments = format_yuv_arguments("bt2020nc", transfer="arib-std-b67")
    encode_frames(RGB.repeat(4, 0), f"{format_yuv_arguments()} {X264}", tmp_path / "sdr.ts")
    encode_frames(to_hlg(RGB).repeat(4, 0), f"{hlg_arguments} {X264}", tmp_path / "hlg.ts")
    data = (tmp_path / "sdr.ts").read_bytes() + (tmp_path / "hlg.ts").read_bytes()
    (tmp_path / "spliced.ts").write_bytes(data)
    errors = np.abs(read_8bit_levels(open_source(tmp_path / "spliced.ts")) - RGB * 255)
    assert errors.mean((1, 2, 3)).max() < 4.5


@pytest.mark.parametrize(
    ("transfer", "signal", "expected"),
    [(1, 0.5, 0.5**2.4), (6, 0.5, 0.5**2.4), (13, 0.5, 0.21404), (PQ, 0.5807, 1), (HLG, 0.75, 1)],
)
def test_linearization_uses_the_tagged_curve(transfer, signal, expected):
    linear = ColorTags(9, transfer).to_linear(np.full((1, 1, 3), signal, np.float32))
    assert linear == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize(("transfer", "encode_hdr"), [(HLG, to_hlg), (PQ, to_pq)])
def test_graphics_white_is_reference_white(transfer, encode_hdr):
    rgb = np.float32([[1, 1, 1], [0, 0.7, 0.25]])
    actual = ColorTags(9, transfer).from_display(rgb, expand_highlights=False)
    assert actual == pytest.approx(encode_hdr(rgb), abs=1e-3)


@given(
    st.sampled_from(sorted(GAMUTS)),
    st.sampled_from(sorted(CURVES)),
    arrays(
        np.float32,
        st.sampled_from([(0, 3), (4, 3), (2, 2, 3)]),
        elements=st.floats(0.375, 0.875, width=32),
    ),
)
def test_from_display_inverts_to_display(primaries, transfer, rgb):
    tags = ColorTags(primaries, transfer)
    assert tags.to_display(tags.from_display(rgb)) == pytest.approx(rgb, abs=2e-3)


def test_native_frames_keep_the_stored_raster_and_code_values(tmp_path):
    arguments = format_yuv_arguments(
        "bt2020nc", "yuv444p12le", transfer="arib-std-b67", extra_filter="setsar=2"
    )
    encode_frames(to_hlg(RGB), f"{arguments} -c:v ffv1", tmp_path / "clip.mkv")
    source = open_source(tmp_path / "clip.mkv", native=True)
    frame = source.read_frame(0)
    assert (source.stored_size, source.pixel_aspect, source.width) == ((96, 64), 2, 192)
    assert source.color_space == ColorTags(9, HLG, 9)
    assert frame.plate.pixels == pytest.approx(to_hlg(RGB)[0], abs=5e-3)
    assert np.array_equal(frame.rgb, open_source(source.path).read_frame(0).rgb)
