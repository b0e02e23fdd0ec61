import pytest
import torch
from torch.nn import functional

from focusops.models import feature_maps

pytestmark = pytest.mark.unsanitized


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("channels", [slice(None), slice(8, 16), slice(1, 9), slice(0, 3)])
@pytest.mark.parametrize("size", [(3, 5), (1, 1)])
def test_inference_paths_equal_torch(device, dtype, memory_format, channels, size):
    def make_map(height, width):
        x = torch.randn(2, 16, height, width, device=device)
        return x.to(dtype, memory_format=memory_format)[:, channels]

    coarse, *laterals = (make_map(size[0] * scale, size[1] * scale) for scale in (1, 2, 2))
    upsampled = functional.interpolate(coarse, scale_factor=2.0)
    expected = torch.cat([upsampled, *laterals], dim=1)
    assert feature_maps.upsample_and_concat(coarse, *laterals).equal(expected)
    assert feature_maps.concat_channels(coarse, -coarse).equal(torch.cat([coarse, -coarse], dim=1))
    assert feature_maps.max_pool_5x5(expected).equal(functional.max_pool2d(expected, 5, 1, 2))
