"""Runs of the product on the simulated accelerator."""

import copy
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from otvm_cli.annotations import add_unknown_band
from otvm_cli.checkpoints import load_model, resolve_weights
from otvm_cli.datasets.discovery import find_clips
from otvm_cli.evaluation.synthetic import create_synthetic_clip
from otvm_cli.inference.predictor import VideoPredictor
from otvm_cli.inference.runtime import Runtime
from otvm_cli.inference.segmenter import Segmenter
from otvm_cli.optimization import transforms
from otvm_cli.optimization.cuda_graphs import enable_graphs
from otvm_cli.training.batches import synthesize_batch
from otvm_cli.training.loss_step import StageTrainer
from otvm_cli.training.recipes import RECIPES
from otvm_cli.training.synthesis.assets import AssetStore
from otvm_cli.training.training_model import create_training_model
from tests.devices.simulation import DEVICE
from tests.paper.small_model import create_small_model

FRAME_SIZE = (130, 100)


@cache
def load_reference_model(family):
    return create_small_model() if family == "paper" else load_model(resolve_weights("default"))


def create_runtime(accelerator, family, precision, use_graphs):
    """Optimize a model as for a GPU, and move it to `accelerator`."""
    model = copy.deepcopy(load_reference_model(family))
    runtime = Runtime(model, DEVICE, precision)
    with torch.inference_mode():
        model.to = lambda _, **options: accelerator.move_module(type(model).to(model, **options))
        transforms.optimize_model(model, DEVICE, runtime.dtype)
    if use_graphs:
        enable_graphs(model, accelerator.record_graph)
    return runtime


def run_inference(runtime):
    """Cover each kind of annotation and frame, a still, a resumed run and a cut."""
    (first, trimap), (second, _), (third, _) = create_synthetic_clip(FRAME_SIZE, 3)
    tracker = getattr(runtime.model, "tracker", None)
    predictor, resumed = VideoPredictor(runtime), VideoPredictor(runtime)
    predictor.step(first, trimap)
    predictor.step(second)
    resumed.load_state(predictor.get_state())
    resumed.step(third)
    predictor.step(first / np.float32(255), add_unknown_band(trimap > 128), from_mask=True)
    predictor.step(second / np.float32(255))
    VideoPredictor(runtime).step(first[::2, ::2], trimap[::2, ::2], still=True)
    if tracker is not None:
        assert resumed.step(second, cut=True).status == "reidentified"
        Segmenter(tracker, first).predict_proposals(
            [(65, 50)], [(2, 2)], (20, 9, 99, 90), trimap > 0
        )


def run_training_step(accelerator, family, photos, cache_directory):
    recipe, rng = RECIPES[family], np.random.default_rng(0)
    store = AssetStore(find_clips(photos), cache_directory)
    guidance = "GRR" if family == "default" else "GP"
    frames = synthesize_batch(store, recipe.synthesis, rng, 2, (96, 96), guidance)
    if family == "default":  # the last frame trains the trimap decoder
        shapes = {"logits": (1, 16, 16), "fine": (64, 16, 16), "coarse": (256, 4, 4)}
        cached = {name: torch.randn(2, *shape) for name, shape in shapes.items()}
        frames[-1] = replace(frames[-1], tracker_outputs=cached)
    model = (
        create_small_model()
        if family == "paper"
        else load_model(resolve_weights(family), with_tracker=False)
    )
    model = create_training_model(model).to(memory_format=torch.channels_last)
    with accelerator.activate():
        accelerator.move_module(model)
        trainer = StageTrainer(model, recipe.phases[-1], recipe.optimizer, torch.float32)
        assert trainer.train_batch([frame.to(DEVICE) for frame in frames], 1e-4) > 0
