"""The training loop, in one process or in several under `torchrun`."""

import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import tqdm

from focusops.data.annotations import AnnotationSet, Sample
from focusops.data.augmentation import AugmentedDataset, collate_batch
from focusops.data.training_sets import read_training_sets
from focusops.errors import InputError
from focusops.models import Detector, load_weights
from focusops.models.checkpoint import FORMAT_VERSION, Checkpoint, ModelConfig
from focusops.training.anchors import MIN_ANCHOR_RECALL, compute_anchor_recall, fit_anchors
from focusops.training.batching import get_inference_dtype
from focusops.training.config import TrainConfig
from focusops.training.distributed import get_rank_and_world_size
from focusops.training.evaluation import evaluate_model
from focusops.training.log import write_log
from focusops.training.metrics import Metrics
from focusops.training.state import TrainState

LAST_CHECKPOINT_NAME = "last.safetensors"
BEST_CHECKPOINT_NAME = "best.safetensors"
# The warm-up lasts `WARMUP_EPOCHS` or `MIN_WARMUP_STEPS`, but at most a fifth of the run.
WARMUP_EPOCHS = 3
MIN_WARMUP_STEPS = 100
# The first epoch's duration is estimated after this many steps, and after each doubling.
MIN_TIMED_STEPS = 8


class Trainer:
    """One training run. The constructor reads and validates all the data, and writes nothing.

    Args:
        config: The options of the run.
        device: Where this process trains.
        worker_count: The number of data loader processes.
        checkpoint: The last checkpoint of a run to resume.
    """

    def __init__(
        self,
        config: TrainConfig,
        device: torch.device,
        worker_count: int,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.config, self.epoch_count = config, config.epochs
        self.history: list[dict[str, Any]] = []
        self.rank, world_size = get_rank_and_world_size()
        progress = checkpoint.progress if checkpoint else None
        self.initial_version = progress["initial_version"] if progress else FORMAT_VERSION
        train_set, val_set = read_training_sets(
            config.train,
            config.train_images,
            config.val,
            config.val_images,
            is_version_1=self.initial_version == 1,
            verbose=self.rank == 0,
        )
        if not any(sample.get_objects() for sample in train_set.samples):
            raise InputError(f"{config.train} contains no objects to train on")
        self.model_config = (
            checkpoint.description
            if checkpoint
            else ModelConfig(config.model, list(config.without), train_set.classes, config.size)
        )
        classes = self.model_config.classes
        samples = train_set.remap_labels(classes).samples
        if self.initial_version == 1:  # Such a run trains ignore regions as background.
            samples = [replace(sample, annotations=sample.get_objects()) for sample in samples]
        self.val_set = val_set.remap_labels(classes) if val_set else None

        torch.manual_seed(config.seed)
        model = checkpoint.model() if checkpoint else self._initialize_model(samples)
        self.state = TrainState(model, config, device)
        if checkpoint and checkpoint.progress:
            self.state.load_state_dict(checkpoint.tensors, checkpoint.progress["steps"])
            self.history = checkpoint.progress["history"]
            self.epoch_count = checkpoint.progress["epochs"]

        self.dataset = AugmentedDataset(
            samples,
            config.size,
            config.crop or config.size,
            config.mosaic,
            config.seed,
            self.model_config.pixel_range,
        )
        self.sampler: DistributedSampler[int] = DistributedSampler(
            self.dataset, world_size, self.rank, seed=config.seed
        )
        self.loader = DataLoader(
            self.dataset,
            config.batch_size,
            sampler=self.sampler,
            num_workers=worker_count,
            collate_fn=collate_batch,
            pin_memory=device.type == "cuda",
        )

    def train(self, output_directory: Path) -> None:
        """Run the remaining epochs.

        Args:
            output_directory: An existing directory, in which rank 0 writes checkpoints and logs.

        Raises:
            InputError: The weights are no longer finite.
        """
        while (epoch := len(self.history) + 1) <= self.epoch_count:
            start_time = time.monotonic()
            row: dict[str, Any] = {"epoch": epoch, **self._train_epoch(epoch)}
            if self.val_set and (epoch % self.config.eval_every == 0 or epoch == self.epoch_count):
                row |= self._evaluate_ema(self.val_set)
            previous_minutes = self.history[-1]["minutes"] if self.history else 0
            row["minutes"] = previous_minutes + (time.monotonic() - start_time) / 60
            self.history.append(row)
            if self.config.minutes and epoch < self.epoch_count:
                self._fit_epochs_to_time_budget(self.config.minutes, epoch, row["minutes"])
            if self.rank == 0:
                self._save_epoch(output_directory, row)

    def _initialize_model(self, samples: list[Sample]) -> Detector:
        """Build the model of a new run, with its initial weights and anchors."""
        config, model = self.config, self.model_config.build_model()
        should_fit_anchors = config.anchors == "fitted"
        if config.weights:
            class_names, verbose = list(self.model_config.classes), self.rank == 0
            report = load_weights(model, config.weights, class_names=class_names, verbose=verbose)
            # A loaded head predicts sizes relative to its own anchors.
            if should_fit_anchors and report.head_strides:
                recall = compute_anchor_recall(samples, config.size, model.anchors)
                should_fit_anchors = recall < MIN_ANCHOR_RECALL
                if verbose:
                    action = "fitting new ones" if should_fit_anchors else "keeping them"
                    print(f"  anchors: match {recall:.1%} of the objects; {action}", flush=True)
        if should_fit_anchors:
            model.anchors = fit_anchors(samples, config.size, model.anchors)
        return model

    def _train_epoch(self, epoch: int) -> dict[str, float]:
        """Train for one epoch, and return the mean of each loss."""
        self.dataset.epoch = epoch
        self.sampler.set_epoch(epoch)
        step_count, loss_sums = len(self.loader), dict[str, Tensor]()
        full_warmup_steps = max(WARMUP_EPOCHS * step_count, MIN_WARMUP_STEPS)
        start_time = time.monotonic()
        title = f"epoch {epoch}/{self.epoch_count}"
        batches = tqdm(self.loader, title, leave=False, disable=True if self.rank else None)
        for step, batch in enumerate(batches):
            # One epoch can be much of a time budget, so its schedule cannot wait for its end.
            is_estimate_due = step >= MIN_TIMED_STEPS and step.bit_count() == 1
            if self.config.minutes and epoch == 1 < self.epoch_count and is_estimate_due:
                epoch_minutes = (time.monotonic() - start_time) / 60 * step_count / step
                self._fit_epochs_to_time_budget(self.config.minutes, epoch, epoch_minutes)
            warmup_steps = min(full_warmup_steps, self.epoch_count * step_count / 5)
            progress = (epoch - 1 + step / step_count) / self.epoch_count
            for name, loss in self.state.train_step(batch, progress, warmup_steps).items():
                loss_sums[name] = loss + loss_sums.get(name, 0)
        if not self.state.is_finite():
            raise InputError(
                f"training diverged in epoch {epoch}, which was not saved; "
                "try a lower --learning-rate, or --precision float32"
            )
        return {name: float(loss_sum) / step_count for name, loss_sum in loss_sums.items()}

    def _evaluate_ema(self, dataset: AnnotationSet) -> Metrics:
        model = self.state.ema_model
        dtype = get_inference_dtype(self.state.device, self.config.precision)
        metrics = evaluate_model(model, dataset, {"default": model.suppression}, dtype=dtype)
        return metrics["default"]

    def _fit_epochs_to_time_budget(
        self, budget_minutes: float, epoch: int, elapsed_minutes: float
    ) -> None:
        # At least one epoch follows, so that the last epoch is known in advance and is evaluated.
        epoch_counts = [max(int(epoch * budget_minutes / elapsed_minutes), epoch + 1)]
        if distributed.is_initialized():
            distributed.broadcast_object_list(epoch_counts)
        self.epoch_count = epoch_counts[0]

    def _save_epoch(self, output_directory: Path, row: dict[str, Any]) -> None:
        tensors = self.state.state_dict()
        best_ap = max(past_row.get("AP") or 0 for past_row in self.history)
        if row.get("AP") is not None and row["AP"] >= best_ap:
            best_checkpoint = Checkpoint(self.model_config, {"model": tensors["model"]})
            best_checkpoint.save(output_directory / BEST_CHECKPOINT_NAME)
        progress = {
            "settings": asdict(self.config),
            "steps": self.state.step_count,
            "epochs": self.epoch_count,
            "history": self.history,
            "initial_version": self.initial_version,
        }
        last_checkpoint = Checkpoint(self.model_config, tensors, progress)
        last_checkpoint.save(output_directory / LAST_CHECKPOINT_NAME)
        write_log(output_directory, self.history)
        metrics = "  ".join(
            f"{name} {value:.4g}"
            for name, value in row.items()
            if name != "epoch" and value is not None
        )
        print(f"epoch {row['epoch']}/{self.epoch_count}  {metrics}", flush=True)
