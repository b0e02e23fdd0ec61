"""The history of a training run, as a CSV table and a plot."""

import csv
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from focusops.models.loss import LOSS_NAMES
from focusops.training.metrics import METRIC_NAMES


def write_log(output_directory: Path, history: list[dict[str, Any]]) -> None:
    """Write `log.csv` and `log.png`.

    Args:
        output_directory: The run's directory. Existing logs in it are replaced.
        history: The losses and any validation metrics of each epoch.
    """
    with (output_directory / "log.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["epoch", "minutes", *LOSS_NAMES, *METRIC_NAMES])
        writer.writeheader()
        writer.writerows(history)
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, names, title in zip(
        figure.subplots(1, 2), (LOSS_NAMES, METRIC_NAMES), ("loss", "AP"), strict=True
    ):
        for name in names:
            rows = [row for row in history if row.get(name) is not None]
            axes.plot([row["epoch"] for row in rows], [row[name] for row in rows], ".-", label=name)
        axes.set(xlabel="epoch", title=title, ylim=(0, None))
        axes.legend()
    figure.savefig(output_directory / "log.png")
