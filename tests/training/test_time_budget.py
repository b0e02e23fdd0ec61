"""The learning-rate schedule of a run with `--minutes`."""

from types import SimpleNamespace

import torch
from support.datasets import write_squares_dataset

from focusops.training import trainer
from focusops.training.config import TrainConfig


def test_warmup_ends_within_a_first_epoch_that_takes_half_the_budget(tmp_path, monkeypatch):
    step_count, warmup_lengths = 40, []
    labels = write_squares_dataset(tmp_path, step_count)
    config = TrainConfig(
        train=str(labels), model="yolov5-n5", size=64, batch_size=1, minutes=2 * step_count
    )
    run = trainer.Trainer(config, torch.device("cpu"), worker_count=0)

    def record_step(batch, progress, warmup_steps):
        warmup_lengths.append(warmup_steps)
        return {}

    monkeypatch.setattr(run.state, "train_step", record_step)
    # Each step takes one minute.
    clock = SimpleNamespace(monotonic=lambda: 60.0 * len(warmup_lengths))
    monkeypatch.setattr(trainer, "time", clock)
    run.train(tmp_path)
    assert len(warmup_lengths) == 2 * step_count
    assert set(warmup_lengths[trainer.MIN_TIMED_STEPS :]) == {2 * step_count / 5}
