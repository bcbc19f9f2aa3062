"""Discovery and reading of each dataset layout."""

import av
import numpy as np
import pytest

from otvm_cli.datasets.discovery import find_clips
from otvm_cli.errors import OtvmError
from tests.evaluation.sample_data import (
    HEIGHT,
    WIDTH,
    create_disc,
    create_texture,
    write_clip,
    write_image,
    write_video_matting_108,
)


def list_clips(root, **options):
    return [(clip.name, len(clip), clip.is_cutout) for clip in find_clips(root, **options)]


def write_video(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as file:
        stream = file.add_stream("ffv1", 24, width=WIDTH, height=HEIGHT, pix_fmt="bgr0")
        for rgb in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))
        file.mux(stream.encode())


def test_dissimilar_numbered_images_are_stills(tmp_path):
    for number in (1, 2, 10):
        write_image(tmp_path / "image" / f"GT{number}.jpg", create_texture(number))
        write_image(tmp_path / "alpha" / f"GT{number}.png", create_disc(number).astype("u2") * 257)
    trimap = write_image(tmp_path / "trimap" / "GT2.png", create_disc())
    (tmp_path / "image" / "._GT1.jpg").write_bytes(b"metadata")
    assert list_clips(tmp_path) == [("GT1", 1, False), ("GT2", 1, False), ("GT10", 1, False)]
    clips = find_clips(tmp_path)
    assert [clip.trimaps for clip in clips] == [{}, {0: trimap}, {}]
    np.testing.assert_allclose(clips[2].read_sample(0).alpha, create_disc(10) / 255, atol=1e-6)
    assert list_clips(tmp_path, as_clips=True) == [(tmp_path.name, 3, False)]


def test_several_layouts_under_one_root(tmp_path):
    write_clip(tmp_path / "a")
    write_clip(tmp_path / "b", 3, "fgr/one", "pha/one")
    for index in range(2):
        write_image(
            tmp_path / "c" / f"shot.{index}.png", np.dstack([create_texture(0), create_disc(index)])
        )
        write_image(
            tmp_path / "d" / f"{index}.png",
            np.dstack([create_texture(index), create_disc(30 * index)]),
        )
        write_image(tmp_path / "backgrounds" / f"{index}.png", create_texture(index))
    (tmp_path / "c" / "up").symlink_to(tmp_path)
    assert list_clips(tmp_path) == [
        ("a", 4, False),
        ("b/one", 3, True),
        ("c", 2, True),
        ("d/0", 1, True),
        ("d/1", 1, True),
    ]
    sample = find_clips(tmp_path)[2].read_sample(1)
    assert np.array_equal(sample.color, create_texture(0))
    assert np.array_equal(sample.alpha, create_disc(1) / np.float32(255))


def test_video_is_paired_with_sibling_alpha(tmp_path):
    write_video(tmp_path / "take.mkv", map(create_texture, range(3)))
    for index in range(3):
        write_image(tmp_path / "alpha" / f"{index + 1}.png", create_disc(index))
    trimap = write_image(tmp_path / "trimap.png", create_disc())
    (clip,) = find_clips(tmp_path)
    assert (len(clip), clip.is_cutout, clip.trimaps) == (3, False, {0: trimap})
    assert np.array_equal(clip.read_sample(2).color, create_texture(2))
    assert np.array_equal(clip.read_sample(2).alpha, create_disc(2) / np.float32(255))
    (tmp_path / "alpha" / "3.png").unlink()
    with pytest.raises(OtvmError, match="has 2 frames; expected 3"):
        find_clips(tmp_path)


def test_videos_pair_with_videos(tmp_path):
    write_video(tmp_path / "fgr" / "0001.mkv", map(create_texture, range(2)))
    write_video(tmp_path / "pha" / "0001.mkv", (np.dstack([create_disc(n)] * 3) for n in range(2)))
    assert list_clips(tmp_path) == [("0001", 2, True)]
    assert np.array_equal(
        find_clips(tmp_path)[0].read_sample(1).alpha, create_disc(1) / np.float32(255)
    )


def test_video_matting_108_has_splits_and_backgrounds(tmp_path):
    write_video_matting_108(tmp_path)
    assert list_clips(tmp_path) == [("Batch_1/cat", 3, True), ("Batch_2/dog", 3, True)]
    (clip,) = find_clips(tmp_path, "val")
    assert clip.name == "Batch_2/dog"
    assert np.array_equal(clip.read_sample(2).background, create_texture(12))
    (tmp_path / "val_videos.txt").write_text("Batch_9/owl")
    with pytest.raises(OtvmError, match="no frames of the clip Batch_9/owl"):
        find_clips(tmp_path, "val")


def test_split_selects_its_subdirectory(tmp_path):
    write_clip(tmp_path / "train" / "a")
    write_clip(tmp_path / "val" / "b")
    assert list_clips(tmp_path, split="train") == [("a", 4, False)]


def test_errors_name_the_cause(tmp_path):
    with pytest.raises(OtvmError, match="no footage with alpha"):
        find_clips(tmp_path)
    write_clip(tmp_path)
    write_image(tmp_path / "alpha" / "001.png", create_disc()[:10])
    with pytest.raises(OtvmError, match="is 96x64, and its alpha is 96x10"):
        find_clips(tmp_path)[0].read_sample(1)
    (tmp_path / "alpha" / "001.png").unlink()
    with pytest.raises(OtvmError, match="no file has the stem '001'"):
        find_clips(tmp_path)
