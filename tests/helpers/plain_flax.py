"""The built-in networks in standard Flax layers, as a reference for tests and benchmarks."""

from collections.abc import Sequence

import flax.linen as nn
import jax

from hopejax.models import specs


class PlainNetwork(nn.Module):
    """Computes the same function as `Network(layers)`, without `hopejax.ops`."""

    layers: Sequence[specs.LayerSpec]

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        names = (name for name, _ in specs.get_named_layers(self.layers))

        def apply_linear(layer: specs.LinearSpec, x: jax.Array) -> jax.Array:
            name = next(names)
            is_model = isinstance(layer, specs.ModelLayerSpec)
            use_bias = is_model and not layer.norm
            if layer.size:
                padding = (
                    [(size // 2, size // 2) for size in layer.window] if layer.centered else "SAME"
                )
                x = nn.Conv(
                    layer.features,
                    layer.window,
                    layer.strides,
                    padding,
                    use_bias=use_bias,
                    name=name,
                )(x)
            else:
                x = nn.Dense(layer.features, use_bias, name=name)(x.reshape(len(x), -1))
            if not is_model:
                return x
            if layer.norm:
                x = nn.BatchNorm(not train, momentum=0.9, epsilon=1e-3, name=f"{name}_norm")(x)
            return nn.Dropout(layer.dropout)(nn.relu(x) if layer.relu else x, not train)

        def apply_layers(layers: Sequence[specs.LayerSpec], x: jax.Array) -> jax.Array:
            for layer in layers:
                match layer:
                    case specs.LinearSpec():
                        x = apply_linear(layer, x)
                    case specs.DropoutSpec(rate):
                        x = nn.Dropout(rate)(x, not train)
                    case specs.MaxPoolSpec(3):
                        x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
                    case specs.MaxPoolSpec():
                        x = nn.max_pool(x, (2, 2), (2, 2), "SAME")
                    case specs.MeanPoolSpec():
                        x = x.mean((1, 2))
                    case specs.ResidualSpec(main, shortcut):
                        x = nn.relu(apply_layers(main, x) + apply_layers(shortcut, x))
            return x

        return apply_layers(self.layers, x)


def convert_to_plain_variables(params: dict, batch_stats: dict) -> dict:
    """Converts the `params` and `batch_stats` of a `Network` to variables of `PlainNetwork`."""
    plain_params = {
        name: {key.removeprefix("projection_"): value for key, value in layer.items()}
        for name, layer in params.items()
    }
    plain_stats = {}
    for name, stats in batch_stats.items():
        plain_params[f"{name}_norm"] = {
            key: plain_params[name].pop(key) for key in ("scale", "bias")
        }
        plain_stats[f"{name}_norm"] = {"mean": stats["mean"], "var": stats["variance"]}
    return {"params": plain_params, "batch_stats": plain_stats}
