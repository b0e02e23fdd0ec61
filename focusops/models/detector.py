"""A network and its head, behind torchvision's detection interface."""

from typing import Any

import torch
from torch import Tensor, nn

from focusops._checks import check_int
from focusops._ops.box_iou import siou_loss
from focusops._ops.postprocess import postprocess
from focusops._types import DEFAULT_SUPPRESSION, Detections, Suppression
from focusops.models.architectures import Network
from focusops.models.head import DEFAULT_ANCHORS, AnchorGrid, Head, decode_levels, get_anchor_grid
from focusops.models.loss import BoxLoss, compute_losses
from focusops.models.targets import TargetPacker, Targets
from focusops.models.transforms import (
    ImageBatch,
    Images,
    make_batch,
    rescale_detections,
    to_result_dicts,
)


class Detector(nn.Module):
    """An anchor-based object detector. Each keyword argument is also a mutable attribute.

    Args:
        network: The backbone and neck.
        num_classes: The number of classes. Labels count from 0, with no background class.
        image_size: The length to which each image's longer side is scaled, or None to keep it.
        suppression: The NMS and box voting options.
        score_threshold: The score that a detection must exceed.
        max_detections: The maximum number of detections per image, or None for no limit.
        box_loss: Maps predicted and target xyxy boxes, both `[N, 4]`, to `[N]` losses.
    """

    anchors: Tensor  # [levels, anchors per cell, 2]: width and height, in pixels
    # The 16-bit values that were scaled to 0 and 1 in training, or None if each image had its own.
    pixel_range: tuple[int, int] | None = None

    def __init__(
        self,
        network: Network,
        num_classes: int,
        *,
        image_size: int | None = None,
        suppression: Suppression = DEFAULT_SUPPRESSION,
        score_threshold: float = 0.25,
        max_detections: int | None = 1000,
        box_loss: BoxLoss = siou_loss,
    ) -> None:
        super().__init__()
        self.num_classes = check_int("num_classes", num_classes, 1)
        self.strides = list(network.channels_by_stride)
        self.network = network
        self.head = Head(network.channels_by_stride, self.num_classes)
        anchors = torch.tensor([DEFAULT_ANCHORS[stride] for stride in self.strides]).float()
        self.register_buffer("anchors", anchors)
        self.image_size = None if image_size is None else check_int("image_size", image_size, 1)
        self.suppression, self.score_threshold = suppression, score_threshold
        self.max_detections, self.box_loss = max_detections, box_loss
        self._target_packer = TargetPacker()

    def forward(self, images: Images, targets: Targets | None = None) -> Any:
        """Compute the losses in training mode, or the detections in eval mode.

        Args:
            images: RGB floats in [0, 1]: `[B, 3, H, W]`, or B tensors `[3, H, W]` of any size.
            targets: Required in training mode. For each image, a dict of `boxes` (`[N, 4]`, xyxy
                in the image's pixels) and `labels` (`[N]`), on the CPU or on the model's device.
                The optional `ignore_regions` (`[M, 4]`, xyxy) are not trained as background.

        Returns:
            In training mode, a dict of the `box`, `objectness` and `classes` losses. In eval mode,
            a dict of `boxes`, `scores` and `labels` for each image, in descending order of score.

        Raises:
            ValueError: A target is invalid. For CUDA targets, see `check_targets`.
        """
        self._target_packer.raise_pending_error(blocking=not self.training)
        batch = self.make_batch(images)
        if not self.training:
            detections = self.detect(self.predict(batch.pixels))
            return to_result_dicts(rescale_detections(detections, batch.make_box_transform()))
        ground_truth = self._target_packer.pack_targets(targets, batch, self.num_classes)
        levels = self.head(self.network(batch.pixels))
        grid = get_anchor_grid(batch.pixels, self.strides)
        return compute_losses(levels, grid, self.anchors, self.strides, ground_truth, self.box_loss)

    def check_targets(self) -> None:
        """Wait for the CUDA targets of earlier calls, and raise `ValueError` if one was invalid.

        A training call does not synchronize, so it cannot raise for a value on a CUDA device. It
        excludes the object from the gradients and returns NaN losses. The error is raised by a
        later call of the model, or by this method.
        """
        self._target_packer.raise_pending_error(blocking=True)

    def make_batch(self, images: Images) -> ImageBatch:
        """Scale and pad images for the network.

        Args:
            images: As in `forward`.

        Returns:
            A channels-last batch in the dtype of the weights, with the size of each image.
        """
        dtype = next(self.head.parameters(), self.anchors).dtype
        return make_batch(images, self.image_size, self.strides[-1], dtype)

    def predict(self, batch: Tensor, grid: AnchorGrid | None = None) -> Tensor:
        """Run the network, and decode every anchor.

        Args:
            batch: `[B, 3, H, W]`, with a height and width that the largest stride divides.
            grid: The anchor grid of `batch`, if the caller must control its lifetime.

        Returns:
            `[B, A, 5 + classes]`: each anchor's cx, cy, w, h, objectness and class scores.
        """
        levels = self.head(self.network(batch))
        return decode_levels(levels, grid or get_anchor_grid(batch, self.strides), self.anchors)

    def detect(self, prediction: Tensor, **overrides: Any) -> Detections:
        """Run `postprocess` with this model's options.

        Args:
            prediction: A result of `predict`.
            **overrides: Keyword arguments of `postprocess`, which take precedence.

        Returns:
            Padded detections, in the pixels of the batch.
        """
        options: dict[str, Any] = {
            "suppression": self.suppression,
            "score_threshold": self.score_threshold,
            "max_detections": self.max_detections,
        }
        return postprocess(
            prediction, layout="yolov5", num_classes=self.num_classes, **options | overrides
        )
