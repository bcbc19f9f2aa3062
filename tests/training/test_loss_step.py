from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import distributed

from otvm_cli.checkpoints import load_model, resolve_weights
from otvm_cli.datasets.discovery import find_clips
from otvm_cli.training.batches import synthesize_batch
from otvm_cli.training.loss_step import StageTrainer
from otvm_cli.training.recipes import DEFAULT
from otvm_cli.training.synthesis.assets import AssetStore
from otvm_cli.training.training_model import create_training_model


@pytest.fixture(params=["single process", "distributed"])
def process_group(request):
    if request.param == "distributed":
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        request.addfinalizer(distributed.destroy_process_group)


def test_blocks_only_step_leaves_the_tile_refiner_unchanged(photos, tmp_path, process_group):
    store, rng = AssetStore(find_clips(photos), tmp_path), np.random.default_rng(0)
    frames = synthesize_batch(store, DEFAULT.synthesis, rng, 2, (64, 64), "GR")
    model = create_training_model(load_model(resolve_weights("default"), with_tracker=False))
    stage_trainer = StageTrainer(model, DEFAULT.phases[-1], DEFAULT.optimizer, torch.float32)

    def list_updated_modules(batch):
        before = {name: x.clone() for name, x in model.named_parameters()}
        stage_trainer.train_batch(batch, 1e-3)
        return {n.split(".")[0] for n, x in model.named_parameters() if not x.equal(before[n])}

    block_modules = {"context", "cell_refiner", "memory_encoder"}
    assert list_updated_modules(frames) == block_modules | {
        "tile_refiner"
    }  # which now has momentum
    assert (
        list_updated_modules([replace(frame, blocks_only=True) for frame in frames])
        == block_modules
    )
