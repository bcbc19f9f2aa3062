"""Test images, and EXR access through the OpenEXR package, which is independent of OpenImageIO."""

import struct
import zlib

import numpy as np
import OpenEXR

WIDTH, HEIGHT = 64, 48
# From the ACES specification, with Bradford adaptation from D65.
BT709_TO_AP0 = np.array(
    [[0.43963, 0.38299, 0.17738], [0.08978, 0.81344, 0.09678], [0.01754, 0.11155, 0.87091]]
)
BT709_TO_AP1 = np.array(
    [[0.61310, 0.33952, 0.04738], [0.07019, 0.91636, 0.01345], [0.02062, 0.10957, 0.86981]]
)
BT709_TO_BT2020 = np.array(  # ITU-R BT.2087
    [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
)
AP0 = (0.7347, 0.2653, 0.0, 1.0, 0.0001, -0.077, 0.32168, 0.33767)
AP1 = (0.713, 0.293, 0.165, 0.83, 0.128, 0.044, 0.32168, 0.33767)


def draw_gradient(index=0, width=WIDTH, height=HEIGHT):
    """Return smooth uint8 sRGB in which every channel, row, column and `index` differs."""
    y, x = np.mgrid[:height, :width]
    channels = [40 + 120 * x / width + 8 * index, 60 + 130 * y / height, 210 - 150 * x / width]
    return np.dstack(channels).round().astype(np.uint8)


def linearize(rgb):
    values = rgb / 255
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def encode_pq(linear_rgb):
    """SMPTE ST 2084, with 1 at 203 nits."""
    power = (linear_rgb * 203 / 10000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def encode_acescct(linear_rgb):
    """Academy S-2016-001, from linear BT.709."""
    ap1 = linear_rgb @ BT709_TO_AP1.T
    toe = 10.5402377416545 * ap1 + 0.0729055341958355
    return np.where(ap1 <= 0.0078125, toe, (np.log2(np.maximum(ap1, 1e-9)) + 9.72) / 17.52)


def compute_max_error(frame, expected):
    """Return the largest difference between `frame.rgb` and uint8 `expected`, in 8-bit levels."""
    assert frame.rgb.shape == expected.shape
    scale = 1 if frame.rgb.dtype == np.uint8 else 255
    return np.abs(frame.rgb.astype(float) * scale - expected).max()


def split_channels(pixels, prefix="", dtype=np.float16):
    return {prefix + name: pixels[..., i].astype(dtype, order="C") for i, name in enumerate("RGB")}


def create_window(left, top, width, height):
    return np.int32([left, top]), np.int32([left + width - 1, top + height - 1])


def save_exr(path, channels, **attributes):
    header = {"type": OpenEXR.scanlineimage, "compression": OpenEXR.ZIP_COMPRESSION} | attributes
    OpenEXR.File(header, dict(channels)).write(str(path))
    return path


def load_exr(path, prefix=""):
    """Return the header, and the RGBA of the layer `prefix` in its stored type."""
    file = OpenEXR.File(str(path), separate_channels=True)
    channels = [file.channels()[prefix + name].pixels for name in "RGBA"]
    return dict(file.header()), np.dstack(channels)


def save_png16(path, samples, chunks=(), interlaced=False):
    """Write uint16 RGB `samples`, with further (type, data) `chunks`."""
    adam7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2)]
    passes = [*adam7, (0, 1, 1, 2)] if interlaced else [(0, 0, 1, 1)]
    rows = [row for x, y, x_step, y_step in passes for row in samples[y::y_step, x::x_step]]
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in rows))
    header = struct.pack(">IIBBBBB", samples.shape[1], samples.shape[0], 16, 2, 0, 0, interlaced)
    content = b"\x89PNG\r\n\x1a\n"
    for name, body in [(b"IHDR", header), *chunks, (b"IDAT", data), (b"IEND", b"")]:
        content += struct.pack(">I", len(body)) + name + body
        content += struct.pack(">I", zlib.crc32(name + body))
    path.write_bytes(content)
    return path


def save_tiff(path, samples, photometric):
    """Write (H, W, C) `samples` of any dtype, uncompressed. `photometric` is tag 262."""
    height, width, channel_count = samples.shape
    data, sample_format = samples.tobytes(), {"u": 1, "i": 2, "f": 3}[samples.dtype.kind]
    tags = {256: width, 257: height, 258: 8 * samples.itemsize, 259: 1, 262: photometric, 273: 8}
    tags |= {277: channel_count, 278: height, 279: len(data), 339: sample_format}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory)
    return path


def create_adobe_rgb_profile():
    """Return an ICC version 2 profile with the published primaries and gamma of Adobe RGB."""

    def pack_xyz(*xyz):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 65536) for value in xyz))

    curve = b"curv\0\0\0\0" + struct.pack(">IHH", 1, 563, 0)
    tags = {
        b"desc": b"desc\0\0\0\0" + struct.pack(">I", 10) + b"Adobe RGB\0" + bytes(78),
        b"wtpt": pack_xyz(0.9642, 1, 0.8249),
        b"rXYZ": pack_xyz(0.60974, 0.31111, 0.01947),
        b"gXYZ": pack_xyz(0.20528, 0.62567, 0.06087),
        b"bXYZ": pack_xyz(0.14919, 0.06322, 0.74457),
        **dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), curve),
    }
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, data in tags.items():
        table += name + struct.pack(">II", start + len(body), len(data))
        body += data
    header = struct.pack(">I", start + len(body)) + b"\0\0\0\0\x02\x10\0\0mntrRGB XYZ " + bytes(12)
    header = (header + b"acsp").ljust(68, b"\0") + pack_xyz(0.9642, 1, 0.8249)[8:]
    return header.ljust(128, b"\0") + table + body
