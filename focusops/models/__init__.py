"""FocusDet, the SF-YOLOv5 family and their YOLOv5 baselines."""

from focusops.models.detector import Detector
from focusops.models.factory import ABLATIONS, NAMES, create
from focusops.models.inference import CapturedDetector, capture_graph, prepare_for_inference
from focusops.models.weights import LoadReport, load_weights

__all__ = [
    "ABLATIONS",
    "NAMES",
    "CapturedDetector",
    "Detector",
    "LoadReport",
    "capture_graph",
    "create",
    "load_weights",
    "prepare_for_inference",
]
