"""A NumPy reference for patch extraction."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def extract_normalized_patches(images, window):
    """Returns the centered, unit-norm patches of `images` (N, H, W, C), and their L2 norms."""
    patches = sliding_window_view(images.astype(np.float64), window, (1, 2))
    patches = np.moveaxis(patches, 3, -1).reshape(*patches.shape[:3], -1)
    patches = patches - patches.mean(-1, keepdims=True)
    norms = np.linalg.norm(patches, axis=-1, keepdims=True)
    return patches / np.where(norms > 1e-9, norms, np.inf), norms
