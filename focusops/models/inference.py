"""Preparation of a model for inference, and its replay as a CUDA graph."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from focusops._types import Detections
from focusops.models.detector import Detector
from focusops.models.head import make_anchor_grid
from focusops.models.transforms import Images, check_images, copy_images, rescale_detections
from focusops.nn.fusion import fuse

# The first run selects each convolution's algorithm, and the second runs only the selected ones.
WARMUP_RUN_COUNT = 2


def prepare_for_inference(model: Detector, dtype: torch.dtype | None = None) -> Detector:
    """Make a fused copy of a model, in the layout that is fastest on its device.

    Args:
        model: It may be fused already, and is not modified.
        dtype: The dtype of the convolutions, or None to keep it. BatchNorm statistics and anchors
            keep their dtype, because float16 could overflow or round them.

    Returns:
        The copy, in eval mode and with frozen parameters. Its weights are channels-last on a GPU.
    """
    if not isinstance(model, Detector):
        raise TypeError(f"model must be a focusops.models.Detector, got {type(model).__name__}")
    model = fuse(model).requires_grad_(False)
    memory_format = torch.channels_last if model.anchors.is_cuda else torch.preserve_format
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.to(dtype=dtype, memory_format=memory_format)  # type: ignore[call-overload]
    return model


class CapturedDetector:
    """A detector that runs as one CUDA graph, for fixed image sizes. See `capture_graph`."""

    def __init__(self, model: Detector, images: Images) -> None:
        # The graph refers to memory by address, so this object keeps each of its inputs alive.
        self._model, self._device = model, model.anchors.device
        self._check_images(images)
        batch = model.make_batch(images)
        self._batch = batch._replace(pixels=batch.pixels.detach().clone())  # It may alias `images`.
        self._transform = batch.make_box_transform()
        height, width = batch.pixels.shape[2:]
        self._grid = make_anchor_grid(height, width, model.strides, self._device)

        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), _enable_cudnn_benchmark():
            # Autotuning synchronizes, which a capture forbids, so it must happen here.
            for _ in range(WARMUP_RUN_COUNT):
                self._detect_batch()
            self._graph = torch.cuda.CUDAGraph()
            # "thread_local" lets other threads, such as a data loader's, keep calling CUDA.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._detections = self._detect_batch()

    def __call__(self, images: Images) -> Detections:
        """Detect objects on the current stream, without synchronizing.

        Args:
            images: As many images as at capture, with the same sizes, in any float dtype.

        Returns:
            `Detections` in each image's pixels, padded to the model's `max_detections`. They are
            new tensors, which later calls do not overwrite.
        """
        sizes = self._check_images(images)
        if sizes != self._batch.original_sizes:
            raise ValueError(
                "images must have the (height, width) sizes that the graph was captured with, "
                f"{self._batch.original_sizes}, got {sizes}"
            )
        with torch.no_grad():
            copy_images(self._batch, images)
        self._graph.replay()
        return Detections(*(tensor.clone() for tensor in self._detections))

    def _check_images(self, images: Images) -> list[tuple[int, int]]:
        """Check the type, shape and device of `images`, and return their sizes."""
        sizes = check_images(images)
        if images[0].device != self._device:
            raise ValueError(f"images must be on {self._device}, got {images[0].device}")
        return sizes

    def _detect_batch(self) -> Detections:
        prediction = self._model.predict(self._batch.pixels, self._grid)
        return rescale_detections(self._model.detect(prediction), self._transform)


def capture_graph(
    model: Detector, images: Images, *, dtype: torch.dtype | None = None
) -> CapturedDetector:
    """Capture a fused copy of a model as a CUDA graph, from the network to the final detections.

    The convolutions are autotuned first. The copy has the weights and options that `model` has
    now. Calls of the result share buffers, so they must not run concurrently.

    Args:
        model: On a CUDA device, with an integer `max_detections`.
        images: An example input on that device, which fixes the number and sizes of the images.
        dtype: As in `prepare_for_inference`.

    Returns:
        A callable that maps images to padded `Detections`.
    """
    # Buffers that are created in inference mode could not be written outside it.
    with torch.inference_mode(False), torch.no_grad():
        model = prepare_for_inference(model, dtype)
        if model.max_detections is None:
            raise ValueError("model.max_detections must be an integer in a CUDA graph, got None")
        if not model.anchors.is_cuda:
            raise ValueError(f"model must be on a CUDA device, got {model.anchors.device}")
        # Autocast frees its converted weights on exit, while the graph would still read them.
        with torch.cuda.device(model.anchors.device), torch.autocast("cuda", enabled=False):
            return CapturedDetector(model, images)


@contextmanager
def _enable_cudnn_benchmark() -> Iterator[None]:
    """Let cuDNN time its algorithms, unless the results must be reproducible."""
    cudnn = torch.backends.cudnn
    previous_value = cudnn.benchmark
    if not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled()):
        cudnn.benchmark = True
    try:
        yield
    finally:
        cudnn.benchmark = previous_value
