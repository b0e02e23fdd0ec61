"""A model with its optimizer, learning-rate schedule and exponential moving average (EMA)."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from focusops.data.augmentation import Batch
from focusops.models import Detector
from focusops.models.checkpoint import TensorGroups
from focusops.models.transfer import copy_to_device
from focusops.training.box_losses import BOX_LOSSES
from focusops.training.config import TrainConfig
from focusops.training.distributed import get_rank_and_world_size

DEFAULT_LEARNING_RATES = {"sgd": 0.01, "adamw": 0.002}
# The learning rate decays linearly to this fraction of its base value.
FINAL_LEARNING_RATE_FRACTION = 0.01
MAX_GRADIENT_NORM = 10
SGD_MOMENTUM = 0.937
# SGD's learning rate and weight decay are tuned for the summed loss of this many images.
NOMINAL_BATCH_SIZE = 64


class TrainState:
    """Everything that a training step updates.

    Args:
        model: Moved to `device` and trained in place.
        config: Selects the optimizer, the box loss and the precision.
        device: Where to train.
    """

    def __init__(self, model: Detector, config: TrainConfig, device: torch.device) -> None:
        self.device, self.step_count = device, 0
        self.model = model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.ema_model = copy.deepcopy(model).eval().requires_grad_(False)
        # Both lists stay valid, because training and loading update these tensors in place.
        self._ema_tensors = _get_float_tensors(self.ema_model)
        self._model_tensors = _get_float_tensors(model)
        model.image_size = None  # The data loader has already scaled the images.
        model.box_loss = BOX_LOSSES[config.box_loss]
        _, world_size = get_rank_and_world_size()
        self.ddp_model = nn.parallel.DistributedDataParallel(model) if world_size > 1 else model

        self.loss_weight = min(config.batch_size * world_size, NOMINAL_BATCH_SIZE)
        self.base_lr = config.learning_rate or DEFAULT_LEARNING_RATES[config.optimizer]
        self.optimizer = self._make_optimizer(config.optimizer)
        is_cuda = device.type == "cuda"
        self.use_amp = config.precision == "mixed" or (config.precision == "auto" and is_cuda)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.use_amp and is_cuda)
        self._copy_stream = torch.cuda.Stream(device) if is_cuda else None

    def train_step(self, batch: Batch, progress: float, warmup_steps: float) -> dict[str, Tensor]:
        """Run the forward and backward passes, and update the weights and their EMA.

        Nothing synchronizes with a CUDA device, so the host can queue the next step meanwhile.

        Args:
            batch: The images and their objects, on the CPU.
            progress: The fraction of the run that is complete, for the learning-rate decay.
            warmup_steps: The learning rate increases linearly over this many steps.

        Returns:
            The model's losses, detached, on the training device.
        """
        self.step_count += 1
        warmup = min(self.step_count / warmup_steps, 1)
        decay = 1 - (1 - FINAL_LEARNING_RATE_FRACTION) * progress
        for group in self.optimizer.param_groups:
            group["lr"] = self.base_lr * warmup * decay
        images = self._upload_images(batch.images)
        # The targets stay on the CPU, where the model can validate them immediately.
        targets = [
            {"boxes": rows[:, :4], "labels": rows[:, 4]}
            for rows in batch.objects.split(batch.object_counts)
        ]
        if batch.ignore_regions is not None:
            all_regions = batch.ignore_regions.split(batch.region_counts)
            for target, regions in zip(targets, all_regions, strict=True):
                target["ignore_regions"] = regions
        with torch.autocast(self.device.type, enabled=self.use_amp):
            losses = self.ddp_model(images, targets)
        self.optimizer.zero_grad()
        self.scaler.scale(torch.stack(list(losses.values())).sum() * self.loss_weight).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self._get_parameters(), MAX_GRADIENT_NORM)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self._update_ema()
        return {name: loss.detach() for name, loss in losses.items()}

    def is_finite(self) -> bool:
        """Return whether every tensor of the EMA is finite.

        The gradient scaler skips a step that overflows, but BatchNorm's statistics still absorb it.
        """
        return all(tensor.isfinite().all() for tensor in self.ema_model.state_dict().values())

    def state_dict(self) -> TensorGroups:
        """Return the tensors that a checkpoint stores. The group `"model"` is the EMA."""
        optimizer_state = {
            f"{parameter_index}.{key}": tensor
            for parameter_index, state in self.optimizer.state_dict()["state"].items()
            for key, tensor in state.items()
        }
        return {
            "model": self.ema_model.state_dict(),
            "latest": self.model.state_dict(),
            "optimizer": optimizer_state,
            "scaler": {key: torch.tensor(value) for key, value in self.scaler.state_dict().items()},
        }

    def load_state_dict(self, tensors: TensorGroups, step_count: int) -> None:
        """Restore a saved state.

        Args:
            tensors: A result of `state_dict`, from any device.
            step_count: The number of steps before `tensors` was saved.
        """
        self.ema_model.load_state_dict(tensors["model"])
        self.model.load_state_dict(tensors["latest"])
        if "scaler" in tensors:
            self.scaler.load_state_dict({key: x.item() for key, x in tensors["scaler"].items()})
        parameters = self._get_parameters()
        # A checkpoint has no optimizer state if every step so far overflowed.
        optimizer_state = self.optimizer.state_dict()
        for name, tensor in tensors.get("optimizer", {}).items():
            parameter_index, key = name.split(".")
            if tensor.ndim:  # Multi-tensor kernels require the strides of the parameter.
                tensor = torch.empty_like(parameters[int(parameter_index)]).copy_(tensor)
            optimizer_state["state"].setdefault(int(parameter_index), {})[key] = tensor
        self.optimizer.load_state_dict(optimizer_state)
        self.step_count = step_count

    def _make_optimizer(self, name: str) -> torch.optim.Optimizer:
        # Checkpoints index the optimizer's state by this order of parameters.
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.model.parameters() if p.ndim > 1]},
            {"params": [p for p in self.model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        # A fused optimizer skips an overflowed step on the device. Any other one makes the gradient
        # scaler synchronize.
        fused = self.device.type in ("cpu", "cuda")
        if name == "adamw":
            return torch.optim.AdamW(groups, self.base_lr, weight_decay=0.05, fused=fused)
        weight_decay = 5e-4 * self.loss_weight / NOMINAL_BATCH_SIZE
        optimizer = torch.optim.SGD(
            groups,
            self.base_lr,
            SGD_MOMENTUM,
            weight_decay=weight_decay,
            nesterov=True,
            fused=fused,
        )
        # Fused SGD allocates its momentum uninitialized, and leaves it so if the first step is
        # skipped. Without dampening, zeros give the same first step.
        for parameter in self.model.parameters():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer

    def _get_parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _upload_images(self, images: Tensor) -> Tensor:
        """Convert uint8 `images` to channels-last floats in [0, 1] on the training device."""
        if self._copy_stream is None:
            images = images.to(self.device)
        else:
            # On its own stream, the copy overlaps the previous step's kernels.
            with torch.cuda.stream(self._copy_stream):
                images = copy_to_device(images, self.device)
            compute_stream = torch.cuda.current_stream(self.device)
            compute_stream.wait_stream(self._copy_stream)
            images.record_stream(compute_stream)
        return images.contiguous(memory_format=torch.channels_last) * (1 / 255)

    def _update_ema(self) -> None:
        # The average spans about the last tenth of the steps so far, and at most 10,000 steps.
        decay = 1 - max(9 / (10 + self.step_count), 1e-4)
        get_ema_multi_avg_fn(decay)(self._ema_tensors, self._model_tensors, None)


def _get_float_tensors(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
