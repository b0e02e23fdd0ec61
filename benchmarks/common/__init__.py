"""Helpers that the benchmark scripts share."""

import os

# The baseline libraries read these at import. A benchmark must not use the network.
os.environ.update(
    OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1", YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0"
)
