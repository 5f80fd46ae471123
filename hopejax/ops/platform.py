"""Settings that differ between a CPU and an accelerator, and the platform to trace for.

Code outside `ops` reads `get_platform_config()` instead of checking the platform.
"""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from hopejax.ops.cuda import has_native_bfloat16

logger = logging.getLogger("hopejax")


class PlatformConfig(NamedTuple):
    """Holds the performance settings for one type of device.

    Attributes:
        dtype: Activation dtype if `config.dtype` is "auto".
        steps_per_call: Training steps in one compiled call. On a GPU, dispatching a CIFAR step
            takes as long as running it.
        dense_steps_per_call: Training steps in one compiled call for a small dense network. It is
            separate because a CPU's convolutions are slower inside a loop.
        min_eval_pixels_per_call: Minimum size of an evaluation call, to amortize its dispatch.
        prediction_batch_pixels: Pixels in a prediction batch. A CPU is fastest if they fit in its
            cache.
        pools_before_relu: Whether to apply max pooling first, so that ReLU processes a quarter of
            the values.
        uses_running_mean: Whether to pass the running mean as `batch_norm`'s `expected_mean`.
        kernel_order: Memory layout of a kernel's axes (S, T, C, K), from major to minor.
        autotunes_kernels: Whether compilation benchmarks kernels on the device.
        matmul_precision: The JAX matmul precision that selects full float32 where the default is
            TF32, which has three significant digits. None if the default is full float32.
        has_fast_float32_matmul: Whether full float32 precision has no extra cost.
        merges_projections: Whether to merge a projection with the next convolution if that is
            faster.
        rewrites_networks: Whether `optimize_for_cpu` replaces operations.
    """

    dtype: str
    steps_per_call: int
    dense_steps_per_call: int
    min_eval_pixels_per_call: int
    prediction_batch_pixels: int
    pools_before_relu: bool
    uses_running_mean: bool
    kernel_order: tuple[int, ...] | None
    autotunes_kernels: bool
    matmul_precision: str | None
    has_fast_float32_matmul: bool
    rewrites_networks: bool
    merges_projections: bool = True


CPU = PlatformConfig(
    dtype="float32",
    steps_per_call=1,
    dense_steps_per_call=20,
    min_eval_pixels_per_call=0,
    prediction_batch_pixels=2**15,
    pools_before_relu=False,
    uses_running_mean=False,
    kernel_order=None,
    autotunes_kernels=False,
    matmul_precision=None,
    has_fast_float32_matmul=True,
    rewrites_networks=True,
)
GPU = PlatformConfig(
    dtype="bfloat16",
    steps_per_call=50,
    dense_steps_per_call=50,
    min_eval_pixels_per_call=1000 * 32 * 32,
    prediction_batch_pixels=2**19,
    pools_before_relu=True,
    uses_running_mean=True,
    kernel_order=(3, 0, 1, 2),  # cuDNN's layout.
    autotunes_kernels=True,
    matmul_precision="highest",
    has_fast_float32_matmul=False,
    rewrites_networks=False,
)
COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        "xla_cpu_prefer_vector_width": 512,
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    },
    "gpu": {
        # Use only cuBLAS: Triton would compile and benchmark many kernels for each matmul shape.
        "xla_gpu_enable_triton_gemm": False,
        # All-reduce each large gradient in place, overlapped with the backward pass. By default,
        # XLA copies all of them into one buffer at the end.
        "xla_gpu_all_reduce_combine_threshold_bytes": 2**20,
        "xla_gpu_enable_latency_hiding_scheduler": True,
    },
}

_target_platform = jax.make_user_context(None)  # Part of jit's cache key.


def get_target_platform() -> str:
    """Returns the platform that operations are traced for, which defaults to JAX's backend."""
    return _target_platform.value or jax.default_backend()


def is_cpu_target() -> bool:
    """Returns whether operations are traced with their CPU implementations.

    Those implementations also run on any other device.
    """
    return get_target_platform() == "cpu"


def is_portable_target() -> bool:
    """Returns whether operations are traced without platform optimizations, as for ONNX export."""
    return get_target_platform() == "portable"


def get_platform_config() -> PlatformConfig:
    """Returns the performance settings for the platform that operations are traced for.

    Examples:
        >>> from hopejax import ops
        >>> with ops.use_target_platform("cpu"):
        ...     ops.get_platform_config().dtype
        'float32'
    """
    if is_portable_target():
        return CPU._replace(merges_projections=False, rewrites_networks=False)
    if is_cpu_target():
        return CPU
    if all(map(has_native_bfloat16, jax.devices())):
        return GPU
    return GPU._replace(dtype="float32")


@contextlib.contextmanager
def use_target_platform(platform: str) -> Iterator[None]:
    """Traces the operations for `platform` within the context, regardless of JAX's backend.

    Args:
        platform: "cpu", "gpu", or "portable" for standard operations without platform tuning.

    Examples:
        >>> from hopejax import ops
        >>> with ops.use_target_platform("gpu"):
        ...     ops.get_platform_config().pools_before_relu
        True
    """
    with _target_platform(platform):
        yield


def use_full_precision() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which float32 matrix products use full precision instead of TF32.

    Examples:
        >>> from hopejax import ops
        >>> with ops.use_target_platform("gpu"), ops.use_full_precision():
        ...     jax.config.jax_default_matmul_precision
        'highest'
    """
    precision = get_platform_config().matmul_precision
    return jax.default_matmul_precision(precision) if precision else contextlib.nullcontext()


def convert_to_fast_layout(x: jax.Array) -> jax.Array:
    """Transposes `x` from (N, H, W, C) to (H, W, N, C) for a CPU, and otherwise returns `x`.

    All values at one pixel position are then contiguous. Each operation converts its input and its
    output, and XLA cancels the pairs of transposes between consecutive operations.
    """
    return x.transpose(1, 2, 0, 3) if x.ndim == 4 and is_cpu_target() else x


def convert_from_fast_layout(x: jax.Array) -> jax.Array:
    """Transposes `x` from the layout of `convert_to_fast_layout` back to (N, H, W, C)."""
    return x.transpose(2, 0, 1, 3) if x.ndim == 4 and is_cpu_target() else x


def get_height_axis() -> int:
    """Returns the index of the height axis after `convert_to_fast_layout`: 0 on a CPU, else 1."""
    return 0 if is_cpu_target() else 1


def get_compiler_options(*, large_products: bool = False) -> dict[str, Any]:
    """Returns the `compiler_options` for `jax.jit` that speed up a training or evaluation step.

    Args:
        large_products: Whether the program consists of large matrix products, like a transformer.
            A CPU then uses Eigen for them. With XLA's default, YNNPACK, ViT-B's forward pass takes
            a fifth longer on a CPU with AVX2.

    Examples:
        >>> from hopejax import ops
        >>> step_fn = jax.jit(lambda x: x + 1, compiler_options=ops.get_compiler_options())
        >>> int(step_fn(1))
        2
    """
    options = COMPILER_OPTIONS.get(get_target_platform(), {})
    if large_products and is_cpu_target():
        options = {**options, "xla_cpu_experimental_ynn_fusion_type": ""}
    return dict(_filter_supported_options(*options.items()))


@functools.cache
def _filter_supported_options(*options: tuple[str, Any]) -> tuple[tuple[str, Any], ...]:
    """Returns the (name, value) compiler `options` that XLA accepts, and warns about the others.

    A later XLA version may rename an option. That is not an error: the options affect only speed.
    """
    try:
        jax.jit(lambda: (), compiler_options=dict(options)).lower().compile()
    except jax.errors.JaxRuntimeError:
        if len(options) > 1:
            return tuple(option for option in options if _filter_supported_options(option))
        name, value = options[0]
        logger.warning(
            "The installed XLA rejects the compiler option %s=%s, so steps may be slower.",
            name,
            value,
        )
        return ()
    return options
