"""Plot hard NMS and SIoU Soft-NMS on a synthetic crowd: python examples/crowd.py [output.png]"""

import sys

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse, Rectangle
from torch import Tensor

import focusops

SCORE_THRESHOLD = 0.25


def make_crowd() -> tuple[Tensor, Tensor, Tensor]:
    """Return the ground-truth boxes, six noisy candidates for each, and the candidates' scores."""
    torch.manual_seed(0)
    grid = torch.cartesian_prod(torch.arange(6.0) * 50, torch.arange(3.0) * 75)
    origins = grid + 12 * torch.rand(len(grid), 2)
    # Every third person occludes another one.
    origins = torch.cat([origins, origins[::3] + torch.tensor([6.0, 4.0])])
    ground_truth = torch.cat([origins, origins + torch.tensor([26.0, 54.0])], 1)
    noise_scales = torch.tensor([0.2, 0.6, 0.9, 1.2, 1.5, 1.8]).repeat(len(ground_truth))
    noise = noise_scales[:, None] * torch.randn(len(noise_scales), 4)
    boxes = ground_truth.repeat_interleave(6, 0) + noise
    scores = 0.98 - 0.2 * noise_scales - 0.05 * torch.rand(len(noise_scales))
    return ground_truth, boxes, scores


def draw_ground_truth(axes: Axes, ground_truth: Tensor) -> None:
    """Draw each person as a gray ellipse."""
    for x1, y1, x2, y2 in ground_truth.tolist():
        center = (x1 + x2) / 2, (y1 + y2) / 2
        axes.add_patch(Ellipse(center, x2 - x1, y2 - y1, color="gray", alpha=0.3))


def draw_detections(axes: Axes, boxes: Tensor, scores: Tensor, kept: focusops.Kept) -> None:
    """Draw the kept boxes, in orange if their score was decayed and in blue otherwise."""
    for index, score in zip(kept.indices, kept.scores, strict=True):
        x1, y1, x2, y2 = boxes[index].tolist()
        is_decayed = bool(score < scores[index])
        color = "tab:orange" if is_decayed else "tab:blue"
        axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=color))
        axes.text(x1, y2 - 2 if is_decayed else y1 - 1, f"{score:.2f}", color=color, size=7)


def main() -> None:
    ground_truth, boxes, scores = make_crowd()
    hard = focusops.soft_nms(boxes, scores, method="hard", score_threshold=SCORE_THRESHOLD)
    soft = focusops.siou_soft_nms(boxes, scores, score_threshold=SCORE_THRESHOLD)

    figure = Figure(figsize=(9, 3.9), layout="constrained")
    results = {"Hard NMS": hard, "siou_soft_nms": soft}
    for axes, (name, kept) in zip(figure.subplots(1, 2), results.items(), strict=True):
        draw_ground_truth(axes, ground_truth)
        draw_detections(axes, boxes, scores, kept)
        title = f"{name}: {len(kept.indices)} boxes for {len(ground_truth)} people"
        axes.set(xlim=(-5, 300), ylim=(232, -10), title=title, aspect="equal", xticks=[], yticks=[])
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "crowd.png", dpi=100)


if __name__ == "__main__":
    main()
