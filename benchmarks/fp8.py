"""Times VGG-16's convolutions in FP8 against bfloat16: forward, input gradient and kernel gradient.

    python benchmarks/fp8.py --config.batch_size=128
    python benchmarks/fp8.py --compile-only

The operands are already in their dtype and every result is in bfloat16, so the speedups are upper
bounds: training would also have to scale and cast the operands. `--compile-only` lists the kernels
for an H100 instead. Like gpu_plan.py, it needs `pip install ".[cuda12]"`, but no GPU.
"""

import argparse
import math
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from gpu_plan import NO_AUTOTUNING, create_h100_devices
from hlo_counts import list_launches
from ml_collections import ConfigDict
from reporting import print_header, print_row, time_call

from hopejax.commands import dispatch
from hopejax.config import load_config
from hopejax.errors import HopejaxError
from hopejax.models import get_named_layers, layer_table
from hopejax.models.costs import compute_layer_costs

DTYPES = ("bfloat16", "float8_e4m3fn")
ROUND_COUNT = 5
CALLS_PER_ROUND = 5
MAX_RELATIVE_ERROR = 0.02  # Both dtypes get equal values, so only their accumulation differs.


class ConvShape(NamedTuple):
    """The shape of a 3 x 3 convolution with stride 1 on a batch of square images."""

    batch_size: int
    image_size: int
    input_channels: int
    output_channels: int

    def __str__(self) -> str:
        return f"{self.image_size} px, {self.input_channels} to {self.output_channels}"

    @property
    def operand_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes in cuDNN's layouts: NHWC, and OHWI for the kernel."""
        leading_shape = (self.batch_size, self.image_size, self.image_size)
        return {
            "inputs": (*leading_shape, self.input_channels),
            "kernel": (self.output_channels, 3, 3, self.input_channels),
            "output_gradient": (*leading_shape, self.output_channels),
        }


class ConvPass(NamedTuple):
    """One of the three convolutions that training runs for a layer."""

    name: str
    conv_fn: Callable[[jax.Array, jax.Array], jax.Array]
    operand_names: tuple[str, str]


def convolve(lhs: jax.Array, rhs: jax.Array, layouts: tuple[str, str, str]) -> jax.Array:
    return jax.lax.conv_general_dilated(
        lhs, rhs, (1, 1), [(1, 1)] * 2, None, None, layouts, preferred_element_type=jnp.bfloat16
    )


def compute_outputs(inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    return convolve(inputs, kernel, ("NHWC", "OHWI", "NHWC"))


# Written out, because autodiff would give each gradient one bfloat16 operand.
def compute_input_gradient(output_gradient: jax.Array, kernel: jax.Array) -> jax.Array:
    return convolve(output_gradient, jnp.flip(kernel, (1, 2)), ("NHWC", "IHWO", "NHWC"))


def compute_kernel_gradient(inputs: jax.Array, output_gradient: jax.Array) -> jax.Array:
    return convolve(inputs, output_gradient, ("CHWN", "IHWO", "CHWN"))


PASSES = (
    ConvPass("forward", compute_outputs, ("inputs", "kernel")),
    ConvPass("input gradient", compute_input_gradient, ("output_gradient", "kernel")),
    ConvPass("kernel gradient", compute_kernel_gradient, ("inputs", "output_gradient")),
)


def count_conv_shapes(config: ConfigDict) -> Counter[ConvShape]:
    """Counts the network's convolutions by shape, except those that FP8 tensor cores cannot run.

    Those need a multiple of 16 channels, which excludes the first layer.
    """
    layers = layer_table(config.network, config.variant, 1000, width=config.width)
    costs = compute_layer_costs(layers, (config.image_size, config.image_size, 3))
    counts = Counter[ConvShape]()
    for name, layer in get_named_layers(layers):
        image_size, _, input_channels = costs[name].input_shape
        if layer.size == 3 and input_channels % 16 == 0 and layer.features % 16 == 0:
            counts[ConvShape(config.batch_size, image_size, input_channels, layer.features)] += 1
    return counts


@jax.jit
def compute_relative_error(expected: jax.Array, actual: jax.Array) -> jax.Array:
    return abs(actual - expected).max() / abs(expected).max()


def measure_milliseconds(conv_pass: ConvPass, shape: ConvShape) -> list[float]:
    """Returns the median duration of `conv_pass` in each of `DTYPES`, from interleaved rounds.

    Raises:
        ArithmeticError: If the two dtypes give different results.
    """
    fp8_operands = [
        jax.random.normal(jax.random.key(seed), shape.operand_shapes[name]).astype(DTYPES[1])
        for seed, name in enumerate(conv_pass.operand_names)
    ]
    operands = [[operand.astype(dtype) for operand in fp8_operands] for dtype in DTYPES]
    conv_fn = jax.jit(conv_pass.conv_fn)
    error = float(compute_relative_error(*(conv_fn(*pair) for pair in operands)))
    if not error <= MAX_RELATIVE_ERROR:
        raise ArithmeticError(f"expected a relative error <= {MAX_RELATIVE_ERROR}, got {error}")

    def run_round(pair: list[jax.Array]) -> list[jax.Array]:
        return [conv_fn(*pair) for _ in range(CALLS_PER_ROUND)]

    rounds = [[time_call(run_round, pair) for pair in operands] for _ in range(ROUND_COUNT)]
    medians = [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]
    return [1000 * seconds / CALLS_PER_ROUND for seconds in medians]


def print_timing_row(name: object, count: int, bfloat16_ms: float, fp8_ms: float) -> None:
    print_row(name, count, f"{bfloat16_ms:.3f}", f"{fp8_ms:.3f}", f"{bfloat16_ms / fp8_ms:.2f}")


def print_timings(conv_pass: ConvPass, shape_counts: Counter[ConvShape]) -> None:
    print_header(conv_pass.name, "layers", "bfloat16, ms", "FP8, ms", "speedup")
    bfloat16_total = fp8_total = 0.0
    for shape, count in shape_counts.items():
        try:
            bfloat16_ms, fp8_ms = measure_milliseconds(conv_pass, shape)
        except (jax.errors.JaxRuntimeError, ArithmeticError) as error:
            # cuDNN may lack an FP8 engine for one shape, which must not end the benchmark.
            print(f"The {conv_pass.name} of {shape} failed: {error}", file=sys.stderr)
            bfloat16_ms = fp8_ms = math.nan
        print_timing_row(shape, count, bfloat16_ms, fp8_ms)
        bfloat16_total += count * bfloat16_ms
        fp8_total += count * fp8_ms
    print_timing_row("total", shape_counts.total(), bfloat16_total, fp8_total)


def print_h100_kernels(conv_pass: ConvPass, shape_counts: Counter[ConvShape]) -> None:
    sharding = jax.sharding.make_single_device_sharding(create_h100_devices(1)[0])
    print_header(conv_pass.name, *(f"{dtype}: kernels, MB read" for dtype in DTYPES))
    for shape in shape_counts:
        cells = []
        for dtype in DTYPES:
            operands = [
                jax.ShapeDtypeStruct(shape.operand_shapes[name], dtype, sharding=sharding)
                for name in conv_pass.operand_names
            ]
            compiled = jax.jit(conv_pass.conv_fn).lower(*operands).compile(NO_AUTOTUNING)
            launches = list_launches(compiled.as_text())
            cells.append("; ".join(f"{x.kind}, {x.read_bytes / 1e6:.1f}" for x in launches))
        print_row(shape, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--compile-only", action="store_true", help="Compile for an H100, and run nothing."
    )
    overrides, argv = dispatch.extract_config_overrides(sys.argv[1:])
    arguments = parser.parse_args(argv)
    config = load_config("imagenet_vgg16_hope", **{"batch_size": 128} | overrides)
    if arguments.compile_only:
        jax.config.update("jax_platforms", "cpu")
    device_kind = "H100" if arguments.compile_only else jax.devices()[0].device_kind
    print(f"{config.variant}, batch {config.batch_size}, {device_kind}, jax {jax.__version__}")
    print_table = print_h100_kernels if arguments.compile_only else print_timings
    for conv_pass in PASSES:
        print_table(conv_pass, count_conv_shapes(config))


if __name__ == "__main__":
    try:
        main()
    except HopejaxError as error:
        sys.exit(str(error))
