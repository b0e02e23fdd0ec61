"""Seeded weights that depend neither on torch's initializers nor on its random number generator."""

import zlib

import numpy as np
import torch


def make_seeded_tensor(name, shape, low=-1.0, high=1.0):
    """Return uniform float32 values, seeded by `name`. NumPy never changes RandomState's stream."""
    generator = np.random.RandomState(zlib.crc32(name.encode()))
    return torch.from_numpy(generator.uniform(low, high, tuple(shape))).float()


def make_seeded_state_dict(model, prefix=""):
    """Return a state dict for `model` whose activations stay near unit scale."""
    state_dict = {}
    for key, tensor in model.state_dict().items():
        if key == "anchors" or not tensor.is_floating_point():
            state_dict[key] = tensor.clone()
        elif tensor.ndim == 4:
            bound = (5 / tensor[0].numel()) ** 0.5
            state_dict[key] = make_seeded_tensor(prefix + key, tensor.shape, -bound, bound)
        elif key.endswith(("bn.weight", "running_var")):
            state_dict[key] = make_seeded_tensor(prefix + key, tensor.shape, 0.7, 1.5)
        else:
            state_dict[key] = make_seeded_tensor(prefix + key, tensor.shape, -0.3, 0.3)
    return state_dict


def project_tensors(named_tensors):
    """Return the norm of all `named_tensors`, and their dot product with a seeded direction."""
    named_tensors = {name: tensor.cpu().double() for name, tensor in named_tensors.items()}
    squared_norm = sum(tensor.square().sum() for tensor in named_tensors.values())
    dot_product = sum(
        (tensor * make_seeded_tensor(f"direction/{name}", tensor.shape)).sum()
        for name, tensor in named_tensors.items()
    )
    return float(squared_norm.sqrt()), float(dot_product)
