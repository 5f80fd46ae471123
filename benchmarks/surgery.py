"""Times `factorize_model` and `collapse_model` on a random ResNet-50, without inputs."""

import time

import flax.linen as nn
import jax
import numpy as np
from flax import nnx
from reporting import print_header, print_row

import hopejax

STAGE_DEPTHS = (3, 4, 6, 3)
TARGETS: tuple[dict[str, float], ...] = ({}, {"rank": 32}, {"variance": 0.9})


def list_kernel_shapes() -> list[tuple[int, ...]]:
    """Lists the shapes of ResNet-50's convolution kernels, followed by its classifier's."""
    shapes: list[tuple[int, ...]] = [(7, 7, 3, 64)]
    channels = 64
    for stage, depth in enumerate(STAGE_DEPTHS):
        width = 64 * 2**stage
        shapes.append((1, 1, channels, 4 * width))
        for _ in range(depth):
            shapes += [(1, 1, channels, width), (3, 3, width, width), (1, 1, width, 4 * width)]
            channels = 4 * width
    return [*shapes, (channels, 1000)]


def create_nnx_model() -> tuple[nnx.Module]:
    """Creates an NNX model with ResNet-50's layers. Without inputs, it is never called."""

    def create_layers() -> nnx.Module:
        *convolutions, classifier = list_kernel_shapes()
        rngs = nnx.Rngs(0)
        layers = [
            nnx.Conv(shape[2], shape[3], shape[:2], use_bias=False, rngs=rngs)
            for shape in convolutions
        ]
        return nnx.Sequential(*layers, nnx.Linear(*classifier, rngs=rngs))

    return (fill_randomly(nnx.eval_shape(create_layers)),)


def create_linen_model() -> tuple[nn.Module, dict]:
    """Creates a Linen module and variables with ResNet-50's layers."""
    *convolutions, classifier = list_kernel_shapes()
    layers = [nn.Conv(shape[3], shape[:2], use_bias=False) for shape in convolutions]
    params = {
        f"layers_{index}": {"kernel": jax.ShapeDtypeStruct(shape, np.float32)}
        for index, shape in enumerate(list_kernel_shapes())
    }
    module = nn.Sequential([*layers, nn.Dense(classifier[1], use_bias=False)])
    return module, fill_randomly({"params": params})


def fill_randomly[Tree](tree: Tree) -> Tree:
    """Replaces each shape in `tree` by a normally distributed array."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: jax.device_put(rng.standard_normal(x.shape, np.float32)), tree)


def main() -> None:
    """Prints the seconds for each framework and target."""
    print_header("framework", "target", "factorize (s)", "collapse (s)")
    frameworks = [("Linen", hopejax, create_linen_model), ("NNX", hopejax.nnx, create_nnx_model)]
    for name, package, create_fn in frameworks:
        arguments = create_fn()
        for target in TARGETS:
            start_time = time.perf_counter()
            result = package.factorize_model(*arguments, **target)
            factorized_time = time.perf_counter()
            package.collapse_model(*(result if isinstance(result, tuple) else [result]))
            seconds = (factorized_time - start_time, time.perf_counter() - factorized_time)
            print_row(name, target or "full rank", *(f"{value:.1f}" for value in seconds))


if __name__ == "__main__":
    main()
