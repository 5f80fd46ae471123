import flax.linen as nn

import hopejax
from hopejax.models.custom import create_custom_adapter
from hopejax.models.probing import LayerInputProbe


class GeometryNet(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x):
        x = hopejax.HopeConv(4, 2, strides=(2, 1), padding="CIRCULAR", name="circular")(x)
        x = hopejax.HopeConv(4, 2, padding=1, kernel_dilation=2, name="dilated")(x)
        x = hopejax.Projection(4, 3, padding=2, input_dilation=2, name="transposed")(x)
        x = hopejax.Projection(4, 3, padding="CAUSAL", feature_group_count=2, name="grouped")(x)
        return nn.Dense(self.num_classes)(x.mean((1, 2)))


def test_probe_reports_padding_and_omits_dilations_and_undeclared_groups():
    adapter = create_custom_adapter(GeometryNet, 3, (8, 4, 3))
    expected = {
        "circular/projection/projection_kernel": ((2, 1), "CIRCULAR"),
        "circular/model/kernel": ((1, 1), "CIRCULAR"),
        "dilated/model/kernel": ((1, 1), "SAME"),
    }
    omitted_layers = ("dilated/projection", "transposed", "grouped")
    paths = [*expected, *(f"{layer}/projection_kernel" for layer in omitted_layers)]
    assert LayerInputProbe(adapter, paths).get_geometries() == expected

    kernels = {"grouped/projection_kernel": hopejax.KernelAxes(groups=2)}
    geometries = LayerInputProbe(adapter, kernels).get_geometries()
    assert geometries == {"grouped/projection_kernel": ((1,), "CAUSAL")}
