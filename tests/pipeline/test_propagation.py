"""Inference computes only what the cache lacks, and gives the result of a fresh run."""

import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from otvm_cli import Point
from otvm_cli.pipeline import schedule
from tests.pipeline import part_scenes as scenes
from tests.pipeline.part_scenes import BLUE, RED, draw_disc, find_covering_frames

FRAME_COUNT = 30


def draw_red(index):
    return draw_disc(20 + index, 22)


def draw_blue(index):
    return draw_disc(100 - index, 58)


@pytest.fixture
def clip(part_model):
    parts = ([(RED, draw_red(i)), (BLUE, draw_blue(i))] for i in range(FRAME_COUNT))
    for index in range(FRAME_COUNT):
        scenes.write_trimap(f"red{index}.png", draw_red(index))
        scenes.write_trimap(f"blue{index}.png", draw_blue(index))
    scenes.write_trimap("black.png", draw_red(0) * 0)
    return scenes.CachedClip(scenes.write_clip(map(scenes.compose_frame, parts)))


def list_files(pattern):
    return sorted(Path("cache").rglob(pattern), key=lambda path: path.name)


def cancel_after(frame_count):
    calls = iter(range(frame_count))

    def report_progress(done, total):
        if next(calls, None) is None:
            raise KeyboardInterrupt

    return report_progress


def test_propagates_both_ways_and_reports_each_frame_once(clip):
    progress = []
    assert clip.infer("red12.png@12", on_progress=lambda *counts: progress.append(counts)) == 30
    alphas = clip.read_alphas()
    assert max(np.abs(alphas[i] - draw_red(i)).mean() for i in range(FRAME_COUNT)) < 0.003
    assert sorted(clip.final_indices) == list(range(FRAME_COUNT))
    assert progress == sorted(progress) and (progress[0], progress[-1]) == ((0, 30), (30, 30))


def test_complete_cache_runs_no_step(clip, part_model):
    clip.infer("red0.png")
    part_model.steps = 0
    assert clip.infer("red0.png") == 0 and clip.final_indices == list(range(FRAME_COUNT))
    assert part_model.steps == 0 and clip.infer("red0.png", identity={"weights": "other"}) == 30


def test_later_trimap_recomputes_only_from_its_frame(clip):
    clip.infer("red0.png")
    assert clip.infer("red0.png", "blue24.png@24") == 6
    assert find_covering_frames(clip.read_alphas(), draw_blue) == list(range(24, 30))
    assert np.array_equal(clip.read_alphas(), clip.infer_fresh("red0.png", "blue24.png@24"))
    assert len(list_files("*.matte")) == FRAME_COUNT


def test_changed_trimap_keeps_the_frames_of_later_trimaps(clip):
    clip.infer("red0.png", "blue10.png@10")
    assert clip.infer("blue0.png", "blue10.png@10") == 10


@pytest.mark.parametrize(
    ("patterns", "expected_count"),
    [
        (["000013.matte"], 6),  # from the state after frame 7
        (["000013.matte", "000007.state"], 14),
        (["000003.matte", "000025.matte"], 4 + 2),
        (["000007.state", "manifest.json"], 0),
    ],
)
def test_corrupt_file_recomputes_only_its_segment(clip, patterns, expected_count):
    clip.infer("red0.png")
    expected = clip.read_alphas()
    for pattern in patterns:
        (path,) = list_files(pattern)
        path.write_bytes(path.read_bytes()[:-1])
    assert clip.infer("red0.png") == expected_count
    assert any("corrupt" in note for note in clip.notes) == bool(expected_count)
    assert np.array_equal(clip.read_alphas(), expected)


def test_state_of_another_dtype_is_not_restored(clip):
    clip.infer("red0.png")
    address = schedule.FrameAddress(list_files("*.state")[0].parent.name, 7)
    store = clip.cache.store
    store.write_state(address, store.read_state(address)._replace(dtype="bfloat16"))
    list_files("000009.matte")[0].unlink()
    assert clip.infer("red0.png") == 10


@pytest.mark.parametrize("frame_count", [5, 21])
def test_cancellation_loses_no_frame(clip, frame_count):
    with pytest.raises(KeyboardInterrupt):
        clip.infer("red12.png@12", on_progress=cancel_after(frame_count))
    assert sum(map(len, clip.cache.get_readable_ranges())) == frame_count
    assert clip.infer("red12.png@12") == FRAME_COUNT - frame_count
    assert clip.notes == [f"Resuming: {frame_count} of 30 frames are done."]
    assert np.array_equal(clip.read_alphas(), clip.infer_fresh("red12.png@12"))
    assert [path.stem for path in list_files("*.state")] == ["000004", "000019", "000027"]


def test_previous_mattes_stay_readable_as_stale_until_replaced(clip):
    clip.infer("red0.png")
    previous = clip.read_alphas()
    with pytest.raises(KeyboardInterrupt):
        clip.infer("blue0.png", on_progress=cancel_after(4))
    assert clip.create_propagation("blue0.png").get_final_ranges() == [range(4)]
    assert clip.cache.get_readable_ranges() == [range(FRAME_COUNT)]
    assert clip.cache.read_frame(9) is None
    assert np.array_equal(clip.cache.read_frame(9, allow_stale=True).union.alpha, previous[9])
    assert clip.cache.read_frame(2, allow_stale=True).union.alpha[58, 98] == 1


def test_mattes_of_other_footage_are_not_readable_as_stale(clip):
    clip.infer("red0.png", identity={"input": "other"})
    with pytest.raises(KeyboardInterrupt):
        clip.infer("red0.png", on_progress=cancel_after(4))
    assert clip.cache.get_readable_ranges() == [range(4)]


def test_final_frame_is_readable_from_another_thread_and_never_changes(clip):
    actual = {}

    def read_final_frame(index):
        thread = threading.Thread(target=lambda: actual.update({index: cache.read_frame(index)}))
        thread.start()
        thread.join()

    cache = clip.cache
    propagation = clip.create_propagation("red0.png", "red15.png@15", points=[Point(78, 58, 22)])
    propagation.run(scenes.Model(), on_final=read_final_frame)
    assert np.array_equal([actual[i].union.alpha for i in range(FRAME_COUNT)], clip.read_alphas())


def test_frame_key_changes_only_with_its_frames(clip):
    clip.infer("red0.png")
    before = [clip.cache.get_frame_key(frames) for frames in (range(20), range(20, 30))]
    clip.infer("red0.png", "blue24.png@24")
    assert clip.cache.get_frame_key(range(20)) == before[0]
    assert clip.cache.get_frame_key(range(20, 30)) != before[1]


def create_command(kinds):
    """Return (trimaps, clicks) for a mapping from frame index to a kind of annotation."""
    kinds = {**kinds, 12: "red"}
    names = {"red": "red{}.png", "blue": "blue{}.png", "black": "black.png"}
    trimaps = [f"{names[kind].format(i)}@{i}" for i, kind in kinds.items() if kind in names]
    return trimaps, {
        "points": [Point(100 - i, 58, i) for i, kind in kinds.items() if kind == "point"],
        "excludes": [Point(20 + i, 22, i) for i, kind in kinds.items() if kind == "exclude"],
    }


ANNOTATIONS = st.dictionaries(
    st.integers(0, FRAME_COUNT - 1),
    st.sampled_from(["red", "blue", "black", "point", "exclude"]),
    max_size=3,
)


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(ANNOTATIONS, ANNOTATIONS, ANNOTATIONS)
def test_result_is_independent_of_the_caches_history(clip, common, removed, added):
    shutil.rmtree("cache", ignore_errors=True)
    for kinds in (common | removed, common | added):
        trimaps, clicks = create_command(kinds)
        clip.infer(*trimaps, **clicks)
    assert np.array_equal(clip.read_alphas(), clip.infer_fresh(*trimaps, **clicks))
