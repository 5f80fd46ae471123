"""Optimization of a single kernel, with plots of the penalty's effect on it over time."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hopejax.analysis.plot_style import add_legend
from hopejax.core.masks import PROJECTION_KERNEL, unbox
from hopejax.core.penalties import orthogonal_penalty

# Maps a kernel and a PRNG key, which selects the batch, to a scalar loss.
LossFn = Callable[[jax.Array, jax.Array], jax.Array]


def patch_variance_loss(images: ArrayLike, size: int, batch_size: int = 100) -> LossFn:
    """Creates a loss that is minimal if each filter is the first principal component of patches.

    For filters w_i and a batch of patches x, the loss is `-sum_i mean((x @ w_i)**2) / |w_i|**2`. It
    is invariant to the filters' norms, like the loss of a layer before batch normalization. The
    patches come from `images` and do not overlap. Each has its mean subtracted, and their mean
    squared norm is 1.

    Args:
        images: Images (N, H, W, C).
        size: Height and width of a patch.
        batch_size: Number of patches that each call samples.

    Returns:
        A function from a kernel (size, size, C, M) and a PRNG key to a scalar loss.

    Examples:
        >>> images = np.random.default_rng(0).random((4, 6, 6, 1))
        >>> loss_fn = patch_variance_loss(images, size=3)
        >>> jax.jit(loss_fn)(jnp.ones((3, 3, 1, 2)), jax.random.key(0)).shape
        ()
    """
    pixels = jnp.asarray(images, jnp.float32)
    patches = jax.lax.conv_general_dilated_patches(
        pixels, (size, size), (size, size), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    # Reorder each patch from (C, H, W) to a kernel's (H, W, C).
    patches = patches.reshape(-1, pixels.shape[-1], size * size).mT
    patches = patches.reshape(len(patches), -1)
    patches -= patches.mean(axis=1, keepdims=True)  # Brightness would dominate the variance.
    patches /= jnp.sqrt(jnp.square(patches).sum(axis=1).mean())

    def compute_loss(kernel: jax.Array, key: jax.Array) -> jax.Array:
        kernel = unbox(kernel)
        filters = kernel.reshape(-1, kernel.shape[-1])
        responses = jax.random.choice(key, patches, (batch_size,)) @ filters
        return -(jnp.square(responses).mean(axis=0) / jnp.square(filters).sum(axis=0)).sum()

    return compute_loss


def trace_kernel(
    tx: optax.GradientTransformation,
    kernel: ArrayLike,
    steps: int,
    loss: LossFn | None = None,
    seed: int = 0,
) -> np.ndarray:
    """Optimizes a single kernel, and records it after every step.

    Args:
        tx: An optax transformation. The default mask of `hopejax.hope` selects the kernel.
        kernel: Initial kernel (..., M).
        steps: Number of steps.
        loss: A function from the kernel and a PRNG key to a scalar. With None, the gradient that
            `tx` receives is zero.
        seed: Random seed of the keys that `loss` receives.

    Returns:
        An array (steps + 1, ..., M) that starts with the initial kernel.

    Examples:
        >>> import hopejax
        >>> kernel = np.random.default_rng(0).normal(size=(8, 4))
        >>> history = trace_kernel(hopejax.hope(optax.sgd(0.01), beta=0.1), kernel, steps=100)
        >>> history.shape
        (101, 8, 4)
    """

    def apply_step(carry: tuple, key: jax.Array) -> tuple[tuple, jax.Array]:
        params, opt_state = carry
        current_kernel = params[PROJECTION_KERNEL]
        gradient = jax.grad(loss)(current_kernel, key) if loss else jnp.zeros_like(current_kernel)
        updates, opt_state = tx.update({PROJECTION_KERNEL: gradient}, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), current_kernel

    initial_params = {PROJECTION_KERNEL: jnp.asarray(unbox(kernel))}
    keys = jax.random.split(jax.random.key(seed), steps + 1)
    _, history = jax.lax.scan(apply_step, (initial_params, tx.init(initial_params)), keys)
    return np.asarray(history)


def mean_cosines(history: np.ndarray) -> np.ndarray:
    """Computes the mean absolute cosine similarity over all pairs of filters, at each step.

    Args:
        history: Kernels (T, ..., M), such as the result of `trace_kernel`.

    Returns:
        An array (T,). 0 means orthogonal filters, and 1 parallel ones.

    Examples:
        >>> mean_cosines(np.stack([np.ones((4, 4)), np.eye(4)])).tolist()
        [1.0, 0.0]
    """
    filter_count = history.shape[-1]
    pair_count = filter_count * (filter_count - 1) / 2
    return np.asarray(jax.vmap(orthogonal_penalty)(history)) / max(1, pair_count)


def plot_dynamics(histories: Mapping[str, np.ndarray]) -> Figure:
    """Plots the mean cosine, the singular values and the filter norms against the step.

    Args:
        histories: By legend label, kernels (T, ..., M) such as the result of `trace_kernel`.

    Returns:
        A matplotlib figure with three panels.

    Examples:
        >>> history = np.random.default_rng(0).normal(size=(2, 4, 4))
        >>> len(plot_dynamics({"random": history}).axes)
        3
    """
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    cosine_axes, singular_value_axes, norm_axes = figure.subplots(1, 3)
    for history in histories.values():
        matrices = history.reshape(len(history), -1, history.shape[-1]).astype(np.float64)
        (line,) = cosine_axes.plot(mean_cosines(history), linewidth=1.2)
        color = line.get_color()
        _draw_min_max_band(singular_value_axes, np.linalg.svd(matrices, compute_uv=False), color)
        _draw_min_max_band(norm_axes, np.linalg.norm(matrices, axis=1), color)
    cosine_axes.set(title="Mean |cos| between filters", yscale="log")
    singular_value_axes.set(title="Singular values (min to max)")
    norm_axes.set(title="Filter L2 norms (min to max)")
    for axes in singular_value_axes, norm_axes:
        axes.set_ylim(0, 1.1 * axes.dataLim.y1)
    for axes in figure.axes:
        axes.set_xlabel("step")
        axes.grid(alpha=0.25)
    add_legend(figure, cosine_axes.lines, histories)
    return figure


def _draw_min_max_band(axes: Axes, values: np.ndarray, color: str) -> None:
    """Draws a band on `axes`, in `color`, from the minimum to the maximum of each row of `values`.

    `values` has one row for each step.
    """
    minima = values.min(axis=1)
    maxima = values.max(axis=1)
    axes.fill_between(range(len(values)), minima, maxima, color=color, alpha=0.12)
    axes.plot(np.column_stack([minima, maxima]), color=color, linewidth=1)


def plot_floors(
    settings: Sequence[float], floors: Mapping[str, Sequence[float]], xlabel: str
) -> Figure:
    """Plots the final mean cosine against a hyperparameter, on logarithmic axes.

    Args:
        settings: Positive values of the hyperparameter.
        floors: By legend label, the final mean cosine for each of `settings`.
        xlabel: Name of the hyperparameter.

    Returns:
        A matplotlib figure with a line for each label.

    Examples:
        >>> figure = plot_floors([0.01, 0.1], {"SGD": [1e-4, 1e-3]}, xlabel="beta")
        >>> figure.axes[0].get_xlabel()
        'beta'
    """
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel=xlabel, ylabel="final mean |cos|")
    axes.set_yscale("log", nonpositive="mask")
    for values in floors.values():
        axes.plot(settings, values, marker="o")
    axes.set_xticks(settings, [f"{setting:g}" for setting in settings])
    axes.set_xticks([], minor=True)
    axes.grid(alpha=0.25)
    add_legend(figure, axes.lines, floors)
    return figure
