"""Prefetching changes neither the mattes nor, afterward, the thread count."""

import threading
from contextlib import closing

import numpy as np
import pytest
import torch

from otvm_cli.evaluation.synthetic import create_synthetic_clip
from otvm_cli.inference.predictor import VideoPredictor
from otvm_cli.inference.prefetch import Prefetcher
from tests.default.scenes import (
    composite_layers,
    compute_trimap,
    create_background,
    create_dog_cutout,
)


@pytest.fixture
def two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


def test_prefetching_gives_the_same_mattes_and_restores_the_thread_count(model, two_threads):
    dog, background = create_dog_cutout(90), create_background((1280, 720))
    frames = [
        composite_layers(background, (dog, 300 + 45 * i, 200)) for i in range(6)
    ]  # the window has to move
    trimaps = {0: compute_trimap(frames[0][1]), 3: compute_trimap(frames[3][1])}
    frames = [frame for frame, _ in frames]
    reference = VideoPredictor(model.runtime)
    expected = [reference.step(frame, trimaps.get(i)).alpha for i, frame in enumerate(frames)]
    with closing(VideoPredictor(model.runtime)) as predictor:
        for i, (frame, upcoming) in enumerate(zip(frames, [*frames[1:], None], strict=True)):
            alpha = predictor.step(frame, trimaps.get(i), upcoming=upcoming).alpha
            assert np.abs(alpha - expected[i]).sum() < 0.005 * expected[i].sum()
        assert any(thread.name.startswith("otvm-prefetch") for thread in threading.enumerate())
    assert torch.get_num_threads() == 2
    assert not any(thread.name.startswith("otvm-prefetch") for thread in threading.enumerate())


def test_small_frame_is_not_prefetched(model, two_threads):
    frames = list(create_synthetic_clip((170, 100), 3))
    with closing(VideoPredictor(model.runtime)) as predictor:
        predictor.step(*frames[0])
        predictor.step(frames[1][0], upcoming=frames[2][0])
        assert torch.get_num_threads() == 2


def test_overlapping_prefetchers_restore_the_thread_count(two_threads):
    first = Prefetcher()
    first.submit_task(torch.get_num_threads)
    second = Prefetcher()
    second.submit_task(torch.get_num_threads)
    first.close()
    assert torch.get_num_threads() == second.get_result() == 1
    second.close()
    assert torch.get_num_threads() == 2
