"""Identity initialization, with which a deep stack of convolutions initially copies its input."""

import math
from typing import Any

import numpy as np

from hopejax.core.masks import map_with_paths
from hopejax.models.specs import LayerSpec, ModelLayerSpec, get_named_layers


def apply_identity_init(params: Any, layers: tuple[LayerSpec, ...]) -> Any:
    """Initializes each convolution after the first `ModelLayerSpec` layer to the identity.

    That first layer keeps its random weights, because it has to detect edges in the image.

    Args:
        params: Randomly initialized parameters of a `Network`, as NumPy arrays.
        layers: The network's layer specifications.

    Returns:
        A pytree like `params`.
    """
    named_layers = list(get_named_layers(layers))
    first_model_index = [isinstance(layer, ModelLayerSpec) for _, layer in named_layers].index(True)
    conv_names = {name for name, layer in named_layers[first_model_index + 1 :] if layer.size}

    def init_param(path: str, param: np.ndarray) -> np.ndarray:
        if param.ndim == 4 and path.split("/")[0] in conv_names:
            return _create_identity_kernel(param)
        return param

    return map_with_paths(init_param, params)


def _create_identity_kernel(kernel: np.ndarray) -> np.ndarray:
    """Returns a copy of `kernel` whose filter i has unit norm and copies input channel i.

    Filters beyond the number of input channels are unchanged.
    """
    *window, num_channels, num_filters = kernel.shape
    # An axis of even size has no center tap, so its two middle taps get equal weights.
    center = tuple(slice((size - 1) // 2, size // 2 + 1) for size in window)
    num_taps = math.prod(2 - size % 2 for size in window)
    num_copies = min(num_channels, num_filters)
    kernel = kernel.copy()
    kernel[..., :num_copies] = 0
    kernel[center][..., :num_copies] = np.eye(num_channels, num_copies) / math.sqrt(num_taps)
    return kernel
