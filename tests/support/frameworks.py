"""Inputs and loaders for the tests of the framework adapters."""

import ast
import importlib.util
from pathlib import Path

import pytest
import torch

from focusops import Suppression

HARD_AUTO = Suppression("iou", "hard")
VOTING = Suppression("iou", "hard", vote_threshold=0.5)

# Two boxes with IoU 2/3, and their score-weighted mean.
PAIR_BOXES = [[10.0, 10, 20, 20], [12.0, 10, 22, 20]]
PAIR_SCORES = [0.9, 0.6]
PAIR_VOTED_BOX = [10.8, 10, 20.8, 20]


def make_pair_prediction(layout):
    """Return the pair of boxes as the output of a YOLO head with one class."""
    objectness = [1.0] if layout == "yolov5" else []
    rows = torch.tensor([[[15, 15, 10, 10, *objectness, 0.9], [17, 15, 10, 10, *objectness, 0.6]]])
    return rows if layout == "yolov5" else rows.mT


def load_functions(package, path, names, **namespace):
    """Execute only the functions `names` of a source file, and return them in that order.

    Importing YOLOv5 needs cloud clients, and importing mmcv's ops needs its compiled extension.
    """
    spec = importlib.util.find_spec(package)
    if spec is None:
        pytest.skip(f"{package} is not installed")
    tree = ast.parse((Path(spec.origin).parent / path).read_text("utf-8"))
    tree.body = [node for node in tree.body if getattr(node, "name", None) in names]
    tree.body.insert(0, ast.parse("from __future__ import annotations").body[0])
    namespace["torch"] = torch
    exec(compile(tree, path, "exec"), namespace)
    return [namespace[name] for name in names]
