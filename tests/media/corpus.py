"""A corpus of unusual but valid inputs, with their expected properties.

Needs numpy, pillow and the ffmpeg command (5.1 or later, with libx264, libx265, libvpx, libopus).
Each clips/NAME directory holds an input, trimap.png (drawn on the first frame as a player shows it)
and shown.png (that frame, in sRGB). trimaps/ holds other trimaps for clips/clean, and truth/ the
true alpha of that clip. expected.json has the expected values. Its paths are relative to
the corpus; its timestamps are seconds from the first frame, and null for image sequences. "reject"
is the cause of a rejection, and "mentions" lists lowercase words of which its message needs one.
"""

import atexit
import json
import shlex
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray
from PIL import Image, ImageFilter

Array = NDArray[Any]
Entry = dict[str, Any]

SIZE = (192, 128)
FRAMES = 12
X264 = "-c:v libx264 -crf 12 -g 4 -sc_threshold 0"
VFR_MS = (0, 40, 80, 100, 120, 200, 240, 400, 433, 466, 500, 540)
BT709_TO_BT2020 = np.array(
    [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
)
split_words = str.split
# Tests are collected before the corpus is made, so they take its names from here.
VALID_CLIPS = split_words("""
    clean rotated_90 rotated_180 rotated_270 mirrored odd_size odd_size_444 anamorphic
    interlaced size_change vfr ntsc_29_97 nonzero_start single_frame edit_list bt601_tagged
    bt709_tagged untagged_sd untagged_hd full_range full_range_10bit ten_bit hlg pq grayscale
    prores_pcm_timecode aac_audio two_audio_tracks mkv webm mpeg_ts avi_mjpeg gif cover_art
    upper_case_extension awkward_name png_sequence jpeg_sequence png16_sequence tiff16_sequence
    exr_sequence unpadded_sequence sequence_from_1001 sequence_with_litter exif_rotated_sequence
""")
INVALID_CLIPS = split_words("""
    truncated_no_index truncated_faststart truncated_mkv empty empty_directory audio_only
    audio_with_cover not_a_video text_file
""")
TRIMAPS = split_words("""
    gray_128 gray_127 gray_102 rgb rgba palette sixteen_bit red_green antialiased jpeg_saved
    half_size binary_mask no_foreground all_background wrong_aspect
""")


def render_scene(size: tuple[int, int] = SIZE, frames: int = FRAMES) -> tuple[Array, Array]:
    """Return sRGB frames (T, H, W, 3) and alpha (T, H, W) in 0..1. It has no symmetry."""
    t, y, x = np.meshgrid(
        np.arange(frames), np.linspace(0, 1, size[1]), np.linspace(0, 1.5, size[0]), indexing="ij"
    )
    u, v = x - 0.45 - 0.04 * t, y - 0.42 - 0.008 * t
    radius = np.hypot(u / 0.27, v / 0.30) + 0.05 * np.sin(5 * np.arctan2(v, u))
    alpha = np.clip((1.1 - radius) / 0.2, 0, 1)
    texture, tiles = np.sin(40 * u) * np.sin(34 * v), np.sin(22 * x + 3 * y) * np.cos(19 * y)
    subject = np.stack([0.82 + 0.1 * texture, 0.3 + 0.15 * texture + 0.3 * v, 0.2 + 0.3 * u], -1)
    background = np.stack([0.1 + 0.15 * x, 0.55 + 0.15 * tiles, 0.35 + 0.4 * y + 0.1 * tiles], -1)
    a = alpha[..., None]
    return np.clip(a * subject + (1 - a) * background, 0, 1), alpha


def to_uint8(values: Array) -> Array:
    return np.asarray(np.rint(values * 255), np.uint8)


def to_linear(rgb: Array) -> Array:
    return np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)


def to_hlg(rgb: Array) -> Array:
    """Encode as BT.2100 HLG, with white at 203 nits of a 1000-nit display."""
    light = to_linear(rgb) @ BT709_TO_BT2020.T * 0.203
    luma = np.maximum(light @ np.array([0.2627, 0.6780, 0.0593]), 1e-9)[..., None]
    e = light * luma ** (-0.2 / 1.2)
    upper = 0.17883277 * np.log(np.maximum(12 * e - 0.28466892, 1e-9)) + 0.55991073
    return np.asarray(np.where(e <= 1 / 12, np.sqrt(3 * e), upper))


def to_pq(rgb: Array) -> Array:
    """Encode as BT.2100 PQ, with white at 203 nits."""
    p = (to_linear(rgb) @ BT709_TO_BT2020.T * 0.0203) ** 0.1593017578125
    return np.asarray(((0.8359375 + 18.8515625 * p) / (1 + 18.6875 * p)) ** 78.84375)


def draw_trimap(alpha: Array) -> Array:
    """Return 0, 128 and 255, with the unknown band a little wider than the soft edge."""
    inside = Image.fromarray(to_uint8(alpha >= 1)).filter(ImageFilter.MinFilter(7))
    near = Image.fromarray(to_uint8(alpha > 0)).filter(ImageFilter.MaxFilter(7))
    return np.where(np.array(inside), 255, np.where(np.array(near), 128, 0)).astype(np.uint8)


def run_ffmpeg(arguments: str, target: Path, data: bytes = b"") -> None:
    """Run in the target's directory, so that the corpus's own path is never read as a pattern."""
    command = ["ffmpeg", "-v", "error", "-y", *shlex.split(arguments), "-threads", "1"]
    subprocess.run([*command, f"file:{target.name}"], input=data, cwd=target.parent, check=True)


def encode_frames(
    rgb: Array, arguments: str, target: Path, rate: str = "25", linear: bool = False
) -> None:
    if linear:
        pixel_format, data = (
            "gbrpf32le",
            np.moveaxis(to_linear(rgb)[..., [1, 2, 0]], -1, 1).astype("<f4"),
        )
    else:
        pixel_format, data = "rgb48le", np.rint(rgb * 65535).astype("<u2")
    source = (
        f"-f rawvideo -pix_fmt {pixel_format} -s {rgb.shape[2]}x{rgb.shape[1]} -framerate {rate}"
    )
    run_ffmpeg(f"{source} -i - {arguments}", target, data.tobytes())


def format_yuv_arguments(
    matrix: str = "bt709",
    pixel_format: str = "yuv420p",
    color_range: str = "tv",
    transfer: str = "",
    tagged: bool = True,
    extra_filter: str = "null",
) -> str:
    """Return the arguments that convert RGB with this matrix and range, then tag it or not."""
    tags = (matrix, matrix.removesuffix("nc"), transfer or matrix, color_range)
    space, primaries, curve, range_tag = tags if tagged else ("unknown",) * 4
    return (
        f'-vf "scale=out_color_matrix={tags[1]}:out_range={color_range}'
        f":flags=bicubic+accurate_rnd+full_chroma_inp,format={pixel_format},setparams=range={range_tag}"
        f':colorspace={space}:color_primaries={primaries}:color_trc={curve},{extra_filter}"'
    )


def format_tone_input(hertz: int = 440) -> str:
    return f"-f lavfi -i sine={hertz}:sample_rate=48000:duration={FRAMES / 25}"


def set_display_matrix(path: Path, a: int, b: int, builder: int, d: int) -> None:
    """Patch the MP4 track header, because ffmpeg's option for this differs between versions."""
    data = bytearray(path.read_bytes())
    matrix = (a << 16, b << 16, 0, builder << 16, d << 16, 0, 0, 0, 1 << 30)
    struct.pack_into(">9i", data, data.rindex(b"tkhd") + 44, *matrix)
    path.write_bytes(data)


class CorpusBuilder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.rgb, self.alpha = render_scene()
        self.clips: dict[str, Entry] = {}

    def add(self, name: str, file: str, displayed: tuple[Array, Array] | None = None) -> Path:
        """Create a clip's directory, trimap and first frame, and return the input's path."""
        rgb, alpha = displayed or (self.rgb, self.alpha)
        directory = self.root / "clips" / name
        directory.mkdir(parents=True)
        Image.fromarray(draw_trimap(alpha[0])).save(directory / "trimap.png")
        Image.fromarray(to_uint8(rgb[0])).save(directory / "shown.png")
        self.clips[name] = {
            "input": f"clips/{name}/{file}",
            "trimap": f"clips/{name}/trimap.png",
            "width": rgb.shape[2],
            "height": rgb.shape[1],
            "frames": len(rgb),
            "timestamps": None,
            "has_audio": False,
        }
        return directory / file

    def add_video(
        self,
        name: str,
        arguments: str = f"{format_yuv_arguments()} {X264}",
        file: str = "clip.mp4",
        rate: str = "25",
        displayed: tuple[Array, Array] | None = None,
        stored: Array | None = None,
        **properties: Any,
    ) -> Path:
        """Add a clip. `stored` is its pixels, where they differ from what a player shows."""
        path = self.add(name, file, displayed)
        rgb = displayed[0] if displayed else self.rgb
        encode_frames(rgb if stored is None else stored, arguments, path, rate)
        times = [round(float(i / Fraction(rate)), 6) for i in range(len(rgb))]
        self.clips[name] |= {"timestamps": times, **properties}
        return path

    def add_sequence(self, name: str, pattern: str, start: int = 1, arguments: str = "") -> Path:
        directory = self.add(name, "frames")
        directory.mkdir()
        arguments += f" -start_number {start}"
        encode_frames(self.rgb, arguments, directory / pattern, linear=pattern.endswith(".exr"))
        self.clips[name]["order"] = [pattern % (start + i) for i in range(FRAMES)]
        return directory

    def add_invalid(self, name: str, file: str, cause: str, mentions: Sequence[str]) -> Path:
        path = self.add(name, file)
        paths = {key: self.clips[name][key] for key in ("input", "trimap")}
        self.clips[name] = {**paths, "reject": cause, "mentions": mentions}
        return path


def add_geometry_cases(builder: CorpusBuilder) -> None:
    for turns, matrix in {1: (0, -1, 1, 0), 2: (-1, 0, 0, -1), 3: (0, 1, -1, 0)}.items():
        stored = np.rot90(builder.rgb, -turns, (1, 2))
        path = builder.add_video(f"rotated_{90 * turns}", stored=stored, rotation_ccw=90 * turns)
        set_display_matrix(path, *matrix)
    set_display_matrix(
        builder.add_video("mirrored", stored=builder.rgb[:, :, ::-1], mirrored=True), -1, 0, 0, 1
    )
    builder.add_video(
        "odd_size",
        f"{format_yuv_arguments()} -c:v libvpx-vp9 -crf 8",
        "clip.webm",
        displayed=render_scene((191, 127)),
    )
    builder.add_video(
        "odd_size_444",
        f"{format_yuv_arguments(pixel_format='yuv444p')} {X264}",
        displayed=render_scene((191, 127)),
    )
    anamorphic_rgb = render_scene((144, 128))[0]
    builder.add_video(
        "anamorphic",
        f"{format_yuv_arguments(extra_filter='setsar=4/3')} {X264}",
        stored=anamorphic_rgb,
        sample_aspect="4:3",
    )
    builder.add_video(
        "interlaced",
        f"{format_yuv_arguments(extra_filter='setfield=tff')} {X264} -flags +ildct+ilme",
        interlaced=True,
    )
    no_reorder = f"{format_yuv_arguments()} {X264} -bf 0"
    path = builder.add_video(
        "size_change", no_reorder, "clip.ts", stored=builder.rgb[:6], size_changes_at_frame=6
    )
    second_part = path.with_name("rest.ts")
    later = "-output_ts_offset 0.24 -mpegts_flags initial_discontinuity"
    encode_frames(render_scene((96, 64))[0][6:], f"{no_reorder} {later}", second_part)
    path.write_bytes(path.read_bytes() + second_part.read_bytes())
    second_part.unlink()


def add_timing_cases(builder: CorpusBuilder) -> None:
    steps = "+".join(f"eq(N,{i})*{ms}" for i, ms in enumerate(VFR_MS))
    retime = format_yuv_arguments(extra_filter=f"settb=1/1000,setpts='{steps}'")
    keep = "-fps_mode passthrough -enc_time_base 1/1000"
    builder.add_video(
        "vfr", f"{retime} {X264} -bf 0 {keep}", timestamps=[ms / 1000 for ms in VFR_MS]
    )
    builder.add_video("ntsc_29_97", rate="30000/1001")
    builder.add_video(
        "nonzero_start", f"{format_yuv_arguments()} {X264} -output_ts_offset 10", start_time=10.0
    )
    builder.add_video("single_frame", displayed=render_scene(frames=1))
    # A trim without re-encoding: the file keeps 15 frames and an edit list hides the first 3.
    path = builder.add_video("edit_list", stored=np.concatenate([1 - builder.rgb[:3], builder.rgb]))
    full = path.rename(path.with_name("whole.mp4"))
    run_ffmpeg("-ss 0.12 -i whole.mp4 -c copy", path)
    full.unlink()


def add_color_cases(builder: CorpusBuilder) -> None:
    hd = render_scene((1280, 720), FRAMES)
    builder.add_video("bt601_tagged", f"{format_yuv_arguments('smpte170m')} {X264}", matrix="bt601")
    builder.add_video("bt709_tagged", matrix="bt709")
    builder.add_video(
        "untagged_sd", f"{format_yuv_arguments('smpte170m', tagged=False)} {X264}", matrix="bt601"
    )
    builder.add_video(
        "untagged_hd",
        f"{format_yuv_arguments(tagged=False)} {X264} -preset veryfast",
        displayed=hd,
        matrix="bt709",
    )
    builder.add_video("full_range", f"{format_yuv_arguments(color_range='pc')} {X264}")
    builder.add_video(
        "full_range_10bit",
        f"{format_yuv_arguments(pixel_format='yuv420p10le', color_range='pc')} {X264}",
    )
    builder.add_video("ten_bit", f"{format_yuv_arguments(pixel_format='yuv420p10le')} {X264}")
    x265 = "-c:v libx265 -crf 10 -tag:v hvc1 -x265-params log-level=none:pools=none"
    for name, curve, convert in (("hlg", "arib-std-b67", to_hlg), ("pq", "smpte2084", to_pq)):
        arguments = f"{format_yuv_arguments('bt2020nc', 'yuv420p10le', transfer=curve)} {x265}"
        builder.add_video(name, arguments, "clip.mov", stored=convert(builder.rgb), hdr=name)
    gray = np.repeat(builder.rgb @ np.array([[0.299], [0.587], [0.114]]), 3, -1)
    builder.add_video(
        "grayscale", "-pix_fmt gray -c:v ffv1", "clip.mkv", displayed=(gray, builder.alpha)
    )


def add_container_cases(builder: CorpusBuilder) -> None:
    h264 = f"{format_yuv_arguments()} {X264}"
    prores = format_yuv_arguments(pixel_format="yuv422p10le")
    prores += " -c:v prores_ks -profile:v 2 -timecode 01:02:03:04"
    audio: Entry = {"has_audio": True, "audio_tracks": 1}
    pcm = f"{format_tone_input()} {prores} -c:a pcm_s24le"
    builder.add_video("prores_pcm_timecode", pcm, "clip.mov", timecode="01:02:03:04", **audio)
    builder.add_video("aac_audio", f"{format_tone_input()} {h264} -c:a aac", **audio)
    both = f"{format_tone_input()} {format_tone_input(880)} -map 0 -map 1 -map 2 {h264} -c:a aac"
    builder.add_video("two_audio_tracks", both, has_audio=True, audio_tracks=2)
    builder.add_video("mkv", file="clip.mkv")
    builder.add_video(
        "webm",
        f"{format_tone_input()} {format_yuv_arguments()} -c:v libvpx-vp9 -crf 8 -c:a libopus",
        "clip.webm",
        **audio,
    )
    builder.add_video("mpeg_ts", f"{format_tone_input()} {h264} -c:a aac", "clip.ts", **audio)
    jpeg = f"{format_yuv_arguments('smpte170m', 'yuvj422p', 'pc')} -c:v mjpeg -q:v 2"
    builder.add_video("avi_mjpeg", jpeg, "clip.avi")
    builder.add_video("gif", "-vf split[a][b];[a]palettegen[p];[b][p]paletteuse", "clip.gif")
    cover = "-map 0 -map 1 -c copy -disposition:v:1 attached_pic"
    path = builder.add("cover_art", "clip.mp4")
    run_ffmpeg(f"-i ../clean/clip.mp4 -i trimap.png {cover}", path)
    builder.clips["cover_art"]["timestamps"] = builder.clips["clean"]["timestamps"]
    builder.add_video("upper_case_extension", file="CLIP.MOV")
    builder.add_video("awkward_name", file="my clip é 日本語 100% [v2] %03d.mp4")


def add_sequence_cases(builder: CorpusBuilder) -> None:
    builder.add_sequence("png_sequence", "%04d.png", 0, "-pix_fmt rgb24")
    builder.add_sequence("jpeg_sequence", "IMG_%04d.JPG", 1, "-pix_fmt yuvj444p -q:v 2")
    builder.add_sequence("png16_sequence", "%04d.png", 1, "-pix_fmt rgb48be")
    builder.add_sequence("tiff16_sequence", "%04d.tif", 1, "-pix_fmt rgb48le")
    builder.add_sequence("exr_sequence", "plate.%04d.exr", 1001, "-format half -compression zip16")
    builder.clips["exr_sequence"]["linear_light"] = True
    builder.add_sequence("unpadded_sequence", "frame%d.png", 1, "-pix_fmt rgb24")
    builder.add_sequence("sequence_from_1001", "sh010_v2.%04d.png", 1001, "-pix_fmt rgb24")
    directory = builder.add_sequence("sequence_with_litter", "%04d.png", 1, "-pix_fmt rgb24")
    for name in (".DS_Store", "._0001.png", "._0002.png", "Thumbs.db"):
        (directory / name).write_bytes(b"\0\5\26\7" + bytes(60))
    directory = builder.add_sequence("exif_rotated_sequence", "%04d.jpg")
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate 90 degrees clockwise to show.
    for path, rgb in zip(sorted(directory.iterdir()), builder.rgb, strict=True):
        Image.fromarray(to_uint8(np.rot90(rgb))).save(path, quality=95, exif=exif)


def add_invalid_cases(builder: CorpusBuilder) -> None:
    corruption_words = ("truncated", "incomplete", "damaged")
    for name, file, flags, cause in (
        ("truncated_no_index", "clip.mp4", "", "the file is truncated and has no index"),
        ("truncated_faststart", "clip.mp4", "-movflags +faststart", "the file is truncated"),
        ("truncated_mkv", "clip.mkv", "", "the file is truncated"),
    ):
        path = builder.add_invalid(name, file, cause, corruption_words)
        encode_frames(builder.rgb, f"{format_yuv_arguments()} {X264} {flags}", path)
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    builder.add_invalid("empty", "clip.mp4", "the file is empty", ["empty"]).touch()
    builder.add_invalid(
        "empty_directory", "frames", "the directory has no images", ["no images", "empty"]
    ).mkdir()
    no_video_words = ("no video", "only audio")
    run_ffmpeg(
        format_tone_input(),
        builder.add_invalid("audio_only", "clip.mp4", "there is no video stream", no_video_words),
    )
    path = builder.add_invalid(
        "audio_with_cover", "song.m4a", "the only image is cover art", no_video_words
    )
    run_ffmpeg(
        f"{format_tone_input()} -i shown.png -map 0 -map 1 -c:v copy -disposition:v attached_pic",
        path,
    )
    for name, file in (("not_a_video", "clip.mp4"), ("text_file", "notes.txt")):
        path = builder.add_invalid(name, file, "the file is not a video", ["not a video"])
        path.write_text("These are notes about the shoot.\n" * 200)


def add_trimaps(builder: CorpusBuilder) -> dict[str, Entry]:
    """Write trimaps for the clean clip. "agreement" is the minimum fraction of equal labels."""
    directory = builder.root / "trimaps"
    directory.mkdir()
    entries: dict[str, Entry] = {}
    trimap = draw_trimap(builder.alpha[0])
    reference, label = Image.fromarray(trimap), trimap // 127

    def paint(*colors: Any) -> Image.Image:
        """Paint background, unknown and foreground in these colors."""
        return Image.fromarray(np.array(colors, np.uint8)[label])

    def save(file: str, image: Image.Image, **properties: Any) -> None:
        image.save(directory / file)
        entries[Path(file).stem] = {
            "trimap": f"trimaps/{file}",
            **(properties or {"agreement": 1.0}),
        }

    for gray in (128, 127, 102):
        save(f"gray_{gray}.png", paint(0, gray, 255))
    save("rgb.png", reference.convert("RGB"))
    save("rgba.png", reference.convert("RGBA"))
    palette = paint(2, 0, 1)
    palette.putpalette([128] * 3 + [255] * 3 + [0] * 3)
    save("palette.png", palette)
    save("sixteen_bit.png", Image.fromarray(np.array([0, 32768, 65535], np.uint16)[label]))
    save("red_green.png", paint((0, 0, 0), (255, 0, 0), (0, 255, 0)))
    save("antialiased.png", reference.filter(ImageFilter.GaussianBlur(0.7)), agreement=0.95)
    save("jpeg_saved.jpg", reference, agreement=0.95)
    save("half_size.png", reference.resize((96, 64), Image.Resampling.NEAREST), agreement=0.95)
    mask = Image.fromarray(to_uint8(builder.alpha[0] > 0.5))
    save("binary_mask.png", mask, needs="an unknown band made around the mask's edge")
    cause = "nothing is marked as foreground"
    save("no_foreground.png", paint(0, 128, 128), reject=cause, mentions=["foreground"])
    save("all_background.png", paint(0, 0, 0), reject=cause, mentions=["foreground"])
    cause = "the trimap is 128x128 and the frames are 192x128"
    save("wrong_aspect.png", reference.crop((0, 0, 128, 128)), reject=cause, mentions=["128x128"])
    return entries


@cache
def build_corpus() -> Path:
    """Make the corpus, once for the process however many conftest files import the fixture."""
    root = Path(tempfile.mkdtemp(prefix="otvm-corpus-"))
    atexit.register(shutil.rmtree, root)
    builder = CorpusBuilder(root)
    builder.add_video("clean")
    for add in (
        add_geometry_cases,
        add_timing_cases,
        add_color_cases,
        add_container_cases,
        add_sequence_cases,
        add_invalid_cases,
    ):
        add(builder)
    (root / "truth").mkdir()
    for index, alpha in enumerate(builder.alpha):
        Image.fromarray(to_uint8(alpha)).save(root / "truth" / f"{index:04d}.png")
    expectations = {"clips": builder.clips, "trimaps": add_trimaps(builder)}
    text = json.dumps(expectations, indent=1, ensure_ascii=False)
    (root / "expected.json").write_text(text + "\n", encoding="utf-8")
    return root


@pytest.fixture(scope="session")
def corpus() -> Path:
    """The corpus directory. It is shared, so tests must not modify it."""
    return build_corpus()


@pytest.fixture(scope="session")
def expected(corpus: Path) -> dict[str, dict[str, Entry]]:
    """The expected values, under "clips" and "trimaps", by name."""
    return json.loads((corpus / "expected.json").read_text(encoding="utf-8"))
