"""Defines a custom network with a strided, a grouped and a dilated convolution."""

import flax.linen as nn


class StridedNet(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images):
        features = nn.remat(nn.Conv)(4, (2, 3), (2, 1), 1, name="strided")(2 * images)
        features = nn.Conv(4, (2, 2), feature_group_count=2, name="grouped")(features)
        features = nn.Conv(4, (2, 2), kernel_dilation=2, name="dilated")(features)
        return nn.Dense(self.num_classes)(features.mean((1, 2)))
