"""The HOPE optimizer wrapper, and its constraint on the filters' L2 norms."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from hopejax.core.arrays import (
    compute_inverse_norms,
    downcast_to_dtype,
    rescale_by_power_of_two,
    upcast_to_float32,
    use_auto_sharding,
)
from hopejax.core.axes import Axes, KernelAxes
from hopejax.core.masks import Mask, is_projection
from hopejax.transforms._penalty import Betas, Penalties, add_orthogonal_penalty
from hopejax.transforms._utils import (
    create_lookahead_error,
    find_states,
    require_kernels,
    update_kernels,
    validate_optimizer,
)

_UNINITIALIZED_NORM = -1.0


class FilterLengthsState(NamedTuple):
    """Holds the state of the filter norm constraint in `hope`.

    Attributes:
        filter_lengths: L2 norms of the filters at the first update, by kernel path.

    Examples:
        >>> import hopejax
        >>> import jax.numpy as jnp
        >>> import optax
        >>> tx = hopejax.hope(optax.sgd(0.1), beta=0.01, mask="kernel")
        >>> _, _, norm_state = tx.init({"kernel": jnp.eye(4, 2)})
        >>> norm_state.filter_lengths["kernel"].shape
        (1, 2)
    """

    filter_lengths: dict[str, jax.Array]


FilterLengthsState.__module__ = "hopejax.transforms"  # the import path that pickles store


def normalize_filters(mask: Mask = None, *, axes: Axes = None) -> optax.GradientTransformation:
    """Modifies the updates so that the selected filters have unit L2 norm once they are applied.

    For each filter u with update Δ:

        Δ ← (u + Δ) / ‖u + Δ‖ - u

    Chain it last. A filter whose update is all zeros counts as frozen, and stays unchanged. A
    filter with a weight above about 2,900 (11 with bfloat16 updates) needs several steps to reach
    unit norm, because a single additive update would round it to zero.

    Args:
        mask: Selects the kernels, as in `add_orthogonal_penalty`.
        axes: Layout of the selected kernels, as in `add_orthogonal_penalty`.

    Returns:
        A stateless `optax.GradientTransformation`, whose `update` requires `params`.

    Raises:
        TypeError: From `init`, if `axes` has the wrong type.
        ValueError: From `init`, if `mask` or `axes` does not match the parameters. From `update`,
            if `params` is missing.

    Examples:
        >>> import hopejax
        >>> import jax.numpy as jnp
        >>> import optax
        >>> params = grads = {"kernel": jnp.full((4, 2), 3.0)}
        >>> tx = optax.chain(optax.sgd(0.1), hopejax.normalize_filters("kernel"))
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> kernel = optax.apply_updates(params, updates)["kernel"]
        >>> print(jnp.linalg.norm(kernel, axis=0).round(3))
        [1. 1.]
    """

    def init(params: Any) -> optax.EmptyState:
        require_kernels(params, mask, axes)  # Validates `mask` and `axes` before the first step.
        return optax.EmptyState()

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, optax.EmptyState]:
        kernels = require_kernels(params, mask, axes)
        return update_kernels(_constrain_filter_norms, updates, params, kernels), state

    return optax.GradientTransformation(init, update)


def hope(
    optimizer: optax.GradientTransformation,
    beta: Betas,
    mask: Mask = None,
    *,
    penalty: Penalties = None,
    axes: Axes = None,
    normalize: bool | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer with HOPE, which regularizes the selected kernels toward orthogonality.

    Each step adds the gradient of a penalty P, applies `optimizer`, and rescales each filter u of a
    selected kernel U to its target L2 norm r (Pan and Jiang, 2017):

        g ← g + beta · dP/dU
        Δ ← optimizer(g)
        u ← r · (u + Δ) / ‖u + Δ‖

    The other parameters receive the updates of `optimizer` alone. A filter whose update from
    `optimizer` is all zeros counts as frozen, and stays unchanged.

    Args:
        optimizer: The optax optimizer to wrap. Lookahead and schedule-free optimizers must wrap
            `hope` instead, although a schedule-free one works inside with `normalize=False`.
        beta: Penalty coefficient: a non-negative scalar, or a schedule that the first update
            evaluates at 0. Start at 0.01 for a mean loss. A dict from regular expressions to either
            sets it per kernel; the first pattern found in a kernel's path applies.
        mask: Selects the kernels: a regular expression that is searched in each parameter's path
            (such as "Conv_0/kernel"), a tree of booleans, a function from the parameters to such a
            tree, or an NNX filter such as `nnx.PathContains("conv")`. None selects the parameters
            named `projection_kernel`, as in hopejax's layers.
        penalty: The penalty P: a differentiable function from a kernel (..., M) to a scalar, or a
            dict of them as for `beta`. Defaults to `orthogonal_penalty`.
        axes: A `KernelAxes` for all selected kernels, or a dict from regular expressions to them.
            By default, a kernel is a single layer with its filters on the last axis.
        normalize: Sets r. With None, r is 1 for a `projection_kernel`, and any other filter keeps
            its norm at the first update; if that is 0, it is neither penalized nor rescaled. True
            sets r to 1 for all filters, and False disables the rescaling.

    Returns:
        An `optax.GradientTransformationExtraArgs`, whose `update` requires `params`. Its state is a
        tuple of the states of the penalty, `optimizer` and the rescaling.

    Raises:
        TypeError: If `optimizer`, `beta` or `penalty` has the wrong type. From `init`, if `axes`
            has the wrong type.
        ValueError: In the same cases as `add_orthogonal_penalty`, and from `init` if `optimizer`
            must wrap `hope` instead.

    Examples:
        >>> import hopejax
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import optax
        >>> params = {"kernel": jnp.array([[1.0, 0.6], [0.0, 0.8]])}  # cosine 0.6
        >>> tx = hopejax.hope(optax.sgd(0.1), beta=0.01, mask="kernel")
        >>> @jax.jit
        ... def train_step(params, state):
        ...     grads = optax.tree.zeros_like(params)  # instead of the loss gradient
        ...     updates, state = tx.update(grads, state, params)
        ...     return optax.apply_updates(params, updates), state
        >>> state = tx.init(params)
        >>> for _ in range(500):
        ...     params, state = train_step(params, state)
        >>> print(f"{hopejax.mutual_coherence(params['kernel']):.2f}")
        0.00
    """
    inner = validate_optimizer(optimizer, "hope")
    penalty_transform = add_orthogonal_penalty(beta, mask, penalty=penalty, axes=axes)
    should_rescale = normalize is None or bool(normalize)

    def init(params: Any) -> tuple[Any, Any, Any]:
        penalty_state = penalty_transform.init(params)
        inner_state = inner.init(params)
        _validate_inner_state(inner_state, should_rescale)
        # The first update computes the norms, since trained weights are often loaded after `init`.
        norms = {
            path: _create_uninitialized_norms(kernel, kernel_axes)
            for path, (kernel, kernel_axes) in require_kernels(params, mask, axes).items()
            if normalize is None and not is_projection(path)
        }
        norm_state = FilterLengthsState(norms) if norms else optax.EmptyState()
        return penalty_state, inner_state, norm_state

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        kernels = require_kernels(params, mask, axes)
        penalty_state, inner_state, norm_state = state
        norms = {}
        for path, stored_norms in getattr(norm_state, "filter_lengths", {}).items():
            kernel, kernel_axes = kernels[path]
            current_norms = _compute_filter_norms(kernel, axes=kernel_axes)
            is_uninitialized = stored_norms == _UNINITIALIZED_NORM
            norms[path] = jnp.where(is_uninitialized, current_norms, stored_norms)
        if norms:
            norm_state = FilterLengthsState(norms)
        updates, penalty_state = penalty_transform.update(
            updates, penalty_state, params, filter_lengths=norms, **extra_args
        )
        updates, inner_state = inner.update(updates, inner_state, params, **extra_args)
        if should_rescale:
            updates = update_kernels(
                _constrain_filter_norms, updates, params, kernels, target_norms=norms
            )
        return updates, (penalty_state, inner_state, norm_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _create_uninitialized_norms(kernel: jax.Array, axes: KernelAxes) -> jax.Array:
    _, input_axes, _ = axes.partition_axes(kernel.shape)
    shape = [1 if axis in input_axes else size for axis, size in enumerate(kernel.shape)]
    return jnp.full(shape, _UNINITIALIZED_NORM, jax.eval_shape(upcast_to_float32, kernel).dtype)


def _validate_inner_state(state: Any, should_rescale: bool) -> None:
    """Raises ValueError if `hope` cannot wrap the optimizer whose state is `state`.

    Lookahead is always rejected. A schedule-free optimizer is rejected if `should_rescale` is true,
    which means that `hope` rescales the filters. Both optimizers store a second copy of the
    parameters.
    """
    if find_states(optax.LookaheadState, state):
        raise create_lookahead_error()
    if should_rescale and find_states(optax.contrib.ScheduleFreeState, state):
        raise ValueError(
            "optimizer must not be schedule-free unless normalize=False, got one with a "
            "ScheduleFreeState, whose second copy of the parameters hope() cannot rescale. Pass "
            "normalize=False, or use optax.contrib.schedule_free(hopejax.hope(base_optimizer, "
            "...), learning_rate)."
        )


# Jitted at module level, so that kernels of one shape share one trace.
@functools.partial(jax.jit, static_argnames="axes")
def _constrain_filter_norms(
    update: jax.Array, kernel: jax.Array, target_norms: jax.Array | None = None, *, axes: KernelAxes
) -> jax.Array:
    """Modifies `update` so that the filters of `kernel + update` have the target L2 norms.

    A filter's update is unchanged if its target norm is 0, or if the update is all zeros (frozen).

    Args:
        update: The optimizer's update for `kernel`.
        kernel: The kernel before the update.
        target_norms: Target norm of each filter, or None for unit norms.
        axes: Layout of `kernel`.
    """
    _, input_axes, _ = axes.partition_axes(kernel.shape)
    kernel = upcast_to_float32(kernel)
    target = 1 if target_norms is None else target_norms
    scaled, _ = rescale_by_power_of_two(kernel + upcast_to_float32(update), input_axes)
    # An additive update cannot take 1e20 to 1: rounding would leave 0 and lose the direction.
    # Such a filter shrinks as far as the update's precision allows, and converges in a few steps.
    max_weights = jnp.abs(kernel).max(input_axes, keepdims=True)
    min_norms = max_weights * jnp.finfo(update.dtype).eps ** 0.5
    factors = compute_inverse_norms(scaled, input_axes) * jnp.maximum(target, min_norms)
    is_constrained = (jnp.abs(update).max(input_axes, keepdims=True) != 0) & (target > 0)
    projected_update = downcast_to_dtype(scaled * factors - kernel, update.dtype)
    return jnp.where(is_constrained, projected_update, update)


@functools.partial(jax.jit, static_argnames="axes")
@use_auto_sharding(preserve_sharding=False)
def _compute_filter_norms(kernel: jax.Array, *, axes: KernelAxes) -> jax.Array:
    """Computes the L2 norm of each filter of `kernel`, whose layout is `axes`.

    The result has size 1 along the input axes. A norm that overflows the dtype is replaced by 0.
    """
    _, input_axes, _ = axes.partition_axes(kernel.shape)
    scaled, factors = rescale_by_power_of_two(upcast_to_float32(kernel), input_axes)
    scaled_norms = jnp.sqrt(jnp.square(scaled).sum(input_axes, keepdims=True))
    norms = scaled_norms / jnp.where(factors, factors, 1)
    return jnp.where(jnp.isinf(norms), 0, norms)
