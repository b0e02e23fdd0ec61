"""A model with YOLOv5's module names, saved as YOLOv5 does: a pickle of classes in `models`."""

import sys
from types import ModuleType
from unittest import mock

import numpy as np
import torch
from torch import nn

from support.weights import make_seeded_state_dict


class Conv(nn.Sequential):
    def __init__(self, in_channels, out_channels, kernel_size=1, stride=1):
        super().__init__()
        padding = (kernel_size - 1) // 2
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
        self.bn, self.act = nn.BatchNorm2d(out_channels, eps=1e-3), nn.SiLU()


class Bottleneck(nn.Sequential):
    def __init__(self, channels):
        super().__init__()
        self.cv1, self.cv2 = Conv(channels, channels), Conv(channels, channels, 3)


class C3(nn.Module):
    def __init__(self, in_channels, out_channels, depth=1, residual=False):
        super().__init__()
        self.cv1, self.cv2 = (Conv(in_channels, out_channels // 2) for _ in range(2))
        self.cv3, self.residual = Conv(out_channels, out_channels), residual
        self.m = nn.ModuleList(Bottleneck(out_channels // 2) for _ in range(depth))

    def forward(self, x):
        main = self.cv1(x)
        for bottleneck in self.m:
            main = bottleneck(main) + main * self.residual
        return self.cv3(torch.cat([main, self.cv2(x)], 1))


class SPPF(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.cv1, self.cv2 = Conv(channels, channels // 2), Conv(2 * channels, channels)

    def forward(self, x):
        x = self.cv1(x)
        pooled = [nn.functional.max_pool2d(x, size, 1, size // 2) for size in (1, 5, 9, 13)]
        return self.cv2(torch.cat(pooled, 1))


class Detect(nn.Module):
    def __init__(self, all_channels, class_count):
        super().__init__()
        self.register_buffer("anchors", torch.ones(3, 3, 2))
        self.m = nn.ModuleList(nn.Conv2d(x, 3 * (5 + class_count), 1) for x in all_channels)


class Model(nn.Module):
    SKIP_CONNECTIONS = ((12, 6), (16, 4), (19, 14), (22, 10))

    def __init__(self, stem_channels, class_names):
        super().__init__()
        w1, w2, w3, w4, w5 = (stem_channels << shift for shift in range(5))
        upsample, concat = nn.Upsample(scale_factor=2), nn.Identity()
        self.names = dict(enumerate(class_names))
        self.model = nn.Sequential(
            *(Conv(3, w1, 6, 2), Conv(w1, w2, 3, 2), C3(w2, w2, 1, True)),
            *(Conv(w2, w3, 3, 2), C3(w3, w3, 2, True), Conv(w3, w4, 3, 2), C3(w4, w4, 3, True)),
            *(Conv(w4, w5, 3, 2), C3(w5, w5, 1, True), SPPF(w5)),
            *(Conv(w5, w4), upsample, concat, C3(w5, w4)),
            *(Conv(w4, w3), upsample, concat, C3(w4, w3)),
            *(Conv(w3, w3, 3, 2), concat, C3(w4, w4), Conv(w4, w4, 3, 2), concat, C3(w5, w5)),
            Detect((w3, w4, w5), len(class_names)),
        )

    def forward(self, x):
        """Return the output of each module before `Detect`, and the logits of each level."""
        outputs, skip_connections = [], dict(self.SKIP_CONNECTIONS)
        for index, module in enumerate(self.model[:-1]):
            if index in skip_connections:
                x = torch.cat([x, outputs[skip_connections[index]]], 1)
            outputs.append(x := module(x))
        levels = zip(self.model[-1].m, (17, 20, 23), strict=True)
        return outputs, [conv(outputs[index]) for conv, index in levels]


def write_yolov5_file(path, stem_channels=16, class_names=("cat", "blue", "dog")):
    """Save a seeded float16 model to `path`, and return it in float32."""
    model = Model(stem_channels, class_names).eval()
    model.load_state_dict(make_seeded_state_dict(model))
    model.model[-1].anchors.copy_(torch.arange(1, 19).view(3, 3, 2) / 4)
    module = ModuleType("models")
    classes = Conv, Bottleneck, C3, SPPF, Detect, Model
    try:
        for cls in classes:
            cls.__module__ = module.__name__
            setattr(module, cls.__name__, cls)
        with mock.patch.dict(sys.modules, models=module):
            extras = {"best_fitness": np.array([0.5]), "opt": {"save_dir": path.parent}}
            torch.save({"model": model.half(), "ema": None, **extras}, path)
    finally:
        for cls in classes:
            cls.__module__ = __name__
    return model.float()
