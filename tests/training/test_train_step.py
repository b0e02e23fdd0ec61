import pytest
import torch
from support.op_recorder import detect_cuda_synchronization, record_ops

from focusops.data.augmentation import Batch
from focusops.models import create, loss, targets
from focusops.training.config import TrainConfig
from focusops.training.state import TrainState

pytestmark = pytest.mark.unsanitized


def make_state(device, **options):
    return TrainState(create("yolov5-n5", 2), TrainConfig(**options), torch.device(device))


def make_batch(batch_size=2):
    """Return random images, each with one object, except for the last."""
    images = torch.randint(256, (batch_size, 3, 64, 64), dtype=torch.uint8)
    objects = torch.tensor([[8.0, 8, 30, 30, 0]] * (batch_size - 1))
    return Batch(images, objects, [1] * (batch_size - 1) + [0])


def test_load_state_dict_restores_gradient_scale_and_strides(device):
    original, restored = make_state(device), make_state(device)
    for state in (original, restored):
        state.scaler = torch.amp.GradScaler(device, init_scale=4, growth_interval=1)
    original.train_step(make_batch(), progress=0, warmup_steps=1)
    saved_tensors = {
        group: {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        for group, tensors in original.state_dict().items()
    }
    restored.load_state_dict(saved_tensors, step_count=1)
    assert restored.scaler.get_scale() == original.scaler.get_scale() != 4
    for parameter in restored.model.parameters():
        assert restored.optimizer.state[parameter]["momentum_buffer"].stride() == parameter.stride()


def test_sgd_momentum_is_zero_after_skipped_first_step(device):
    state = make_state(device)
    state.scaler = torch.amp.GradScaler(device, init_scale=torch.inf)
    expected = [parameter.clone() for parameter in state.model.parameters()]
    state.train_step(make_batch(), progress=0, warmup_steps=1)
    torch.testing.assert_close(list(state.model.parameters()), expected, rtol=0, atol=0)
    assert not any(momentum.any() for momentum in state.state_dict()["optimizer"].values())


@pytest.mark.parametrize(
    "options", [{}, {"box_loss": "giou"}, {"box_loss": "ciou", "optimizer": "adamw"}]
)
def test_train_step_reads_no_tensor_value_and_has_fixed_launch_count(monkeypatch, options):
    # These select the GPU's code path. The host's check of its own targets does not synchronize.
    monkeypatch.setattr(loss, "_can_select_matches", lambda _: False)
    monkeypatch.setattr(targets, "_check_values", lambda *_: None)
    state = make_state("cpu", **options)
    state.scaler = torch.amp.GradScaler("cpu")
    records = []
    for batch in (make_batch(3), make_batch(3), make_batch(6)):
        with record_ops() as record:
            state.train_step(batch, progress=0, warmup_steps=1)
        records.append(record)
    assert records[1] == records[2]  # The first step also builds the anchor grid.
    assert records[2].synchronizations == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{}, {"optimizer": "adamw", "box_loss": "ciou"}, {"precision": "float32"}]
)
def test_train_step_does_not_synchronize_on_cuda(options):
    state = TrainState(create("focusdet", 2), TrainConfig(**options), torch.device("cuda"))
    state.train_step(make_batch(), progress=0, warmup_steps=100)  # It autotunes the convolutions.
    with detect_cuda_synchronization():
        for _ in range(3):
            losses = state.train_step(make_batch(), progress=0, warmup_steps=100)
    assert all(value.isfinite() for value in losses.values())
    assert state.is_finite()
