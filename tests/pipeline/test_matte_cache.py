"""The cache's encoding is lossless, and a corrupt file is never read as a matte."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from otvm_cli.pipeline.matte_cache import Manifest, MatteCache, SubjectEntry, group_ranges
from otvm_cli.pipeline.matte_codec import CachedMatte, FrameInfo, decode_matte, encode_matte
from otvm_cli.pipeline.run_store import FrameAddress
from otvm_cli.review import SubjectTimeline

INFO = FrameInfo(0.75, "tracked")
ADDRESS = FrameAddress("abc", 3)


def create_arrays(seed, height, width, dtype=np.uint8, soft_fraction=0.5):
    rng = np.random.default_rng(seed)
    alpha = rng.random((height, width), np.float32)
    alpha = np.where(rng.random(alpha.shape) < soft_fraction, alpha, alpha.round())
    colors = rng.random((2, height, width, 3), np.float32)
    foreground, rgb = colors if dtype == np.float32 else (colors * 256).astype(np.uint8)
    return alpha, foreground, rgb, rng.integers(0, 3, (-(-height // 4), -(-width // 4)), np.uint8)


@pytest.fixture
def cache():
    """A complete cache whose only frame is at ADDRESS."""
    cache = MatteCache(Path("cache"))
    alpha, foreground, _, labels = create_arrays(0, 12, 16)
    cache.store.write_matte(ADDRESS, CachedMatte.from_arrays(alpha, foreground, labels, INFO))
    entry = SubjectEntry({3: "abc"}, SubjectTimeline(3, [3], []), {}, "fingerprint")
    cache.write_manifest(Manifest(range(3, 4), {None: entry}, []))
    assert cache.is_intact() and cache.read_frame(3).union.confidence == 0.75
    return cache


@given(
    st.integers(0, 99),
    st.integers(1, 19),
    st.integers(1, 19),
    st.sampled_from([np.uint8, np.float32]),
    st.sampled_from([0, 0.5, 1]),
)
def test_round_trip_is_exact_to_16_bits(seed, height, width, dtype, soft_fraction):
    alpha, foreground, rgb, labels = create_arrays(seed, height, width, dtype, soft_fraction)
    payload = encode_matte(CachedMatte.from_arrays(alpha, foreground, labels, INFO))
    matte = decode_matte(payload, INFO)
    assert np.abs(matte.alpha.astype(float) - alpha).max() <= 0.51 / 65535
    assert np.array_equal(matte.alpha[alpha % 1 == 0], alpha[alpha % 1 == 0])
    assert np.array_equal(matte.labels, labels)
    is_soft = (matte.alpha > 0) & (matte.alpha < 1)
    actual, expected = matte.create_foreground(rgb), np.where(is_soft[..., None], foreground, rgb)
    assert actual.dtype == dtype and np.abs(actual.astype(float) - expected).max() <= 0.51 / 65535


def test_trimap_has_the_frame_size_and_three_levels():
    labels = np.array([[0, 1, 2]], np.uint8)
    alpha, foreground, _, _ = create_arrays(0, 2, 6)
    trimap = CachedMatte.from_arrays(alpha, foreground, labels, INFO).trimap
    assert trimap.tolist() == [[0, 0, 128, 128, 255, 255]] * 2


def test_1080p_frame_with_150000_incompressible_soft_pixels_is_under_1_mb():
    rng = np.random.default_rng(0)
    alpha = np.zeros((1080, 1920), np.float32)
    alpha[40:1040, 500:1400] = rng.random((1000, 900))
    alpha[40:1040, 575:1325] = 1
    foreground = rng.integers(0, 256, (1080, 1920, 3), np.uint8)
    labels = np.ceil(alpha[::4, ::4]).astype(np.uint8)
    assert len(encode_matte(CachedMatte.from_arrays(alpha, foreground, labels, INFO))) < 800_000


@pytest.mark.parametrize("name", ["runs/abc/000003.matte", "manifest.json"])
def test_truncated_or_changed_file_reads_as_missing(cache, name):
    path = cache.directory / name
    data = path.read_bytes()
    for offset in range(0, len(data), 7):
        changed = data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]
        for corrupt in (data[:offset], changed):
            path.write_bytes(corrupt)
            assert cache.read_frame(3) is None and not cache.is_intact()


def test_matte_under_another_frames_name_is_invalid(cache):
    Path("cache/runs/abc/000003.matte").rename("cache/runs/abc/000004.matte")
    assert cache.store.read_matte(FrameAddress("abc", 4)) is None


def test_other_cache_version_reads_as_empty(cache):
    path = Path("cache/manifest.json")
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    assert cache.read_manifest() == Manifest()


def test_reading_a_missing_cache_creates_nothing():
    cache = MatteCache(Path("cache"))
    assert cache.read_frame(0, allow_stale=True) is None and not cache.get_readable_ranges()
    assert not cache.is_intact() and not Path("cache").exists()


def test_another_process_reads_without_torch(cache):
    code = (
        "import sys, pathlib, otvm_cli.pipeline.propagation as module\n"
        f"cache = module.MatteCache(pathlib.Path({str(cache.directory.absolute())!r}))\n"
        "print(cache.read_frame(3).union.alpha.shape, 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2])
    assert output.strip() == b"(12, 16) False"


def test_group_ranges_merges_consecutive_indices():
    assert group_ranges({7, 0, 1, 2, 5, 8}) == [range(3), range(5, 6), range(7, 9)]
