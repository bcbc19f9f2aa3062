"""Run the phases of a recipe, in a single process or as one rank under torchrun."""

import json
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import torch
from filelock import FileLock, Timeout
from torch import distributed
from torch.utils.data import DataLoader

from otvm_cli.checkpoints import load_imagenet_tensors, load_model, resolve_weights, save_model
from otvm_cli.datasets.discovery import VALIDATION_INTERVAL, split_backgrounds, split_dataset
from otvm_cli.datasets.samples import DatasetClip
from otvm_cli.errors import OtvmError
from otvm_cli.models.default.model import DefaultModel
from otvm_cli.models.paper.model import PaperModel
from otvm_cli.optimization.device import choose_device, choose_precision, get_activation_dtype_name
from otvm_cli.process import get_cpu_count
from otvm_cli.storage import create_directory
from otvm_cli.training.checkpoint import TrainingState
from otvm_cli.training.loss_step import StageTrainer
from otvm_cli.training.recipes import RECIPES, Phase
from otvm_cli.training.sampler import BatchDataset
from otvm_cli.training.settings import TrainingSettings
from otvm_cli.training.synthesis.assets import AssetStore
from otvm_cli.training.tracker_cache import TrackerCache
from otvm_cli.training.training_model import TrainingModel, create_training_model
from otvm_cli.training.validation import validate_model

CHECKPOINT_INTERVAL = 500  # steps
MAX_VALIDATION_BATCHES = 16
MAX_DEFAULT_WORKERS = 8


@dataclass(frozen=True)
class ProgressEvent:
    task: str
    completed: int
    total: int
    scores: dict[str, float] | None = None  # set after a validation


ProgressCallback = Callable[[ProgressEvent], None]


def run_training(settings: TrainingSettings, on_progress: ProgressCallback) -> bool:
    """Train, resuming from any saved state. Return False if the time limit was reached first."""
    splits = split_dataset(settings.data_directory)
    with (
        _join_process_group(choose_device(settings.device)) as (rank, device),
        _lock_directory(settings.output_directory, rank),
    ):
        return _TrainingRun(settings, splits, device, rank, on_progress).run_phases()


class _TrainingRun:
    def __init__(
        self,
        settings: TrainingSettings,
        splits: tuple[list[DatasetClip], list[DatasetClip]],
        device: torch.device,
        rank: int,
        on_progress: ProgressCallback,
    ) -> None:
        self.settings, self.device, self.rank = settings, device, rank
        self.world_size = distributed.get_world_size() if distributed.is_initialized() else 1
        self.on_progress = on_progress if rank == 0 else lambda _: None
        minutes = settings.time_limit_minutes
        self.deadline = math.inf if minutes is None else time.monotonic() + 60 * minutes
        self.dtype = _select_dtype(settings.precision, device)
        torch.manual_seed(settings.seed)
        self.model, self.license = _create_initial_model(settings)
        self.recipe = RECIPES[self.model.family]
        self.phases = {
            index: phase
            for index, phase in enumerate(map(self._apply_overrides, self.recipe.phases))
            if phase.stage in settings.stages and phase.parameter_groups
        }
        cache_directory = settings.cache_directory or settings.output_directory / "cache"
        backgrounds = split_backgrounds(settings.background_directory)
        self.training_store = AssetStore(splits[0], cache_directory, settings.seed, backgrounds[0])
        self.validation_store = AssetStore(splits[1], cache_directory, 0, backgrounds[1])
        self.state_path = settings.output_directory / "state.safetensors"
        identity = settings.get_identity() | {"subjects": len(self.training_store)}
        identity["backgrounds"] = len(backgrounds[0]) or None
        self.state = TrainingState(identity, 0, 0, {})
        if self.state_path.exists():
            self.state = TrainingState.load(self.state_path, self.model, identity)
        self.model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def run_phases(self) -> bool:
        remaining = (index for index in self.phases if index >= self.state.phase_index)
        return all(self._run_phase(index, self.phases[index]) for index in remaining)

    def _apply_overrides(self, phase: Phase) -> Phase:
        settings = self.settings
        if not settings.tracked_clip_count:
            phase = phase.remove_tracker()
        return replace(
            phase,
            step_count=settings.step_count or phase.step_count,
            learning_rate=settings.learning_rate or phase.learning_rate,
            batch_size=settings.batch_size or phase.batch_size,
            crop_sizes=(settings.crop_size,) if settings.crop_size else phase.crop_sizes,
        )

    def _create_datasets(self, index: int, phase: Phase) -> tuple[BatchDataset, BatchDataset]:
        """Return the training and validation batches of phase `index`."""
        config, seed = self.recipe.synthesis, self.settings.seed
        store, clip_count = self.training_store, self.settings.tracked_clip_count
        cache = TrackerCache(store, config, clip_count, seed)
        training = BatchDataset(store, cache, config, phase, (seed, index), self.rank)
        store, clip_count = self.validation_store, math.ceil(clip_count / VALIDATION_INTERVAL)
        cache, phase = (
            TrackerCache(store, config, clip_count, 0),
            replace(phase, blocks_only_probability=0),
        )
        return training, BatchDataset(store, cache, config, phase, (0,))

    def _run_phase(self, index: int, phase: Phase) -> bool:
        stage_trainer = StageTrainer(self.model, phase, self.recipe.optimizer, self.dtype)
        start = self.state.completed_steps if index == self.state.phase_index else 0
        if start:
            stage_trainer.optimizer.load_state(self.state.optimizer_state)
        training, validation = self._create_datasets(index, phase)
        if phase.uses_tracker and not self._fill_tracker_caches(training, validation):
            return False
        worker_count = self.settings.worker_count
        if worker_count is None:
            on_cpu = self.device.type == "cpu"
            worker_count = 0 if on_cpu else min(get_cpu_count(), MAX_DEFAULT_WORKERS)
        steps = range(start, phase.step_count)
        loader = DataLoader(training, None, sampler=steps, num_workers=worker_count)
        task, losses = f"Stage {phase.stage}, {phase.name}", []
        for completed, frames in enumerate(loader, start + 1):
            factor = self.recipe.compute_learning_rate_factor(completed - 1, phase.step_count)
            frames = [frame.to(self.device) for frame in frames]
            losses.append(stage_trainer.train_batch(frames, phase.learning_rate * factor))
            is_timed_out, is_last = self._is_past_deadline(), completed == phase.step_count
            scores = None
            if self.rank == 0 and (is_timed_out or is_last or completed % CHECKPOINT_INTERVAL == 0):
                optimizer_state = stage_trainer.optimizer.get_state()
                state = TrainingState(self.state.identity, index, completed, optimizer_state)
                scores = self._save_and_validate(state, validation, fmean(losses))
                losses.clear()
            self.on_progress(ProgressEvent(task, completed, phase.step_count, scores))
            if is_timed_out and not (is_last and index == max(self.phases)):
                return False
        return True

    def _fill_tracker_caches(self, training: BatchDataset, validation: BatchDataset) -> bool:
        """Return False if the time limit was reached first."""
        for name, dataset in (("training", training), ("validation", validation)):
            cache, task = dataset.tracker_cache, f"Tracking clips for {name}"
            for completed in cache.fill(self.device, self.dtype, self.rank, self.world_size):
                self.on_progress(ProgressEvent(task, completed, cache.clip_count))
                if time.monotonic() > self.deadline:
                    break
        return not self._is_past_deadline()

    def _save_and_validate(
        self, state: TrainingState, validation: BatchDataset, training_loss: float
    ) -> dict[str, float]:
        phase, directory = validation.phase, self.settings.output_directory
        name, step = f"stage{phase.stage}-{phase.name}", state.completed_steps
        metadata = {"licence": self.license, "trained": f"{name}, step {step}"}
        state.save(self.state_path, self.model)
        save_model(self.model, directory / "weights.safetensors", metadata)
        if step == phase.step_count:
            save_model(self.model, directory / f"{name}.safetensors", metadata)
        batch_count = min(MAX_VALIDATION_BATCHES, max(phase.step_count // 20, 1))
        sheet_path = directory / "sheets" / f"{name}-{step:06}.png"
        scores = {"training_loss": training_loss}
        scores |= validate_model(self.model, validation, batch_count, self.dtype, sheet_path)
        with (directory / "log.jsonl").open("a") as log:
            print(json.dumps({"phase": name, "step": step, **scores}), file=log)
        return scores

    def _is_past_deadline(self) -> bool:
        """Return whether any rank is past its deadline, so that all stop at the same step."""
        late_count = torch.tensor(float(time.monotonic() >= self.deadline), device=self.device)
        if distributed.is_initialized():
            distributed.all_reduce(late_count)
        return bool(late_count)


def _create_initial_model(settings: TrainingSettings) -> tuple[TrainingModel, str]:
    """Return the model, and the license of the weights that are trained from it."""
    if settings.weights:
        weights = resolve_weights(settings.weights)
        model = create_training_model(load_model(weights, with_tracker=False))
        if settings.family not in (None, model.family):
            raise OtvmError(
                f"{weights.path} contains the {model.family} model, not {settings.family}."
            )
        return model, f"trained from weights under: {weights.licence}"
    model = create_training_model(
        PaperModel() if settings.family == "paper" else DefaultModel(None)
    )
    model.load_imagenet_weights(load_imagenet_tensors(RECIPES[model.family].backbone))
    return model, "the terms of its training data"


def _select_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision in ("float16", "int8"):
        raise OtvmError(f"Gradients underflow in {precision}. Train in bfloat16 or float32.")
    dtype_name = get_activation_dtype_name(choose_precision(precision, device))
    return torch.bfloat16 if dtype_name == "bfloat16" else torch.float32


@contextmanager
def _join_process_group(device: torch.device) -> Iterator[tuple[int, torch.device]]:
    """Yield this process's rank and device. Without torchrun, the rank is 0."""
    if not distributed.is_torchelastic_launched():
        yield 0, device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield distributed.get_rank(), device
    finally:
        distributed.destroy_process_group()


@contextmanager
def _lock_directory(directory: Path, rank: int) -> Iterator[None]:
    create_directory(directory)
    try:
        with FileLock(directory / f".rank{rank}.lock", timeout=0):
            yield
    except Timeout as error:
        raise OtvmError(f"Another training run is using {directory}.") from error
