"""Exactly orthonormal kernels, as an optax transformation."""

from typing import Any

import optax

from hopejax.core import orthonormal
from hopejax.core.axes import Axes, select_kernels
from hopejax.core.masks import Mask, map_with_paths
from hopejax.transforms._enclosing import AVERAGING_STATES, find_update_modifier
from hopejax.transforms._utils import (
    find_loss_fn_key,
    find_states,
    require_kernels,
    update_kernels,
    validate_optimizer,
)


def stiefel(
    optimizer: optax.GradientTransformation, mask: Mask = None, *, axes: Axes = None
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that the selected kernels are orthonormal after every step.

    For each selected kernel U with gradient G, it projects G onto the tangent space of the Stiefel
    manifold, applies `optimizer`, and retracts to the nearest orthonormal matrix:

        G ← G - U (UᵀG + GᵀU) / 2
        Y ← U + optimizer(G)
        U ← Y (YᵀY)^(-1/2)

    With more filters than input dimensions, the rows are orthonormal instead. A kernel whose
    update is all zeros counts as frozen, and stays unchanged. Start from `orthonormalize(params)`;
    otherwise the first update orthonormalizes the kernels. Any transformation that rescales the
    updates must be part of `optimizer`. Reverse mode cannot differentiate through the update.

    Args:
        optimizer: The optax optimizer to wrap.
        mask: Selects the kernels, as in `add_orthogonal_penalty`.
        axes: Layout of the selected kernels, as in `add_orthogonal_penalty`.

    Returns:
        An `optax.GradientTransformationExtraArgs`, whose `update` requires `params`. Its state is
        that of `optimizer`.

    Raises:
        TypeError: If `optimizer` is not an optax transformation; from `init`, if `axes` has the
            wrong type.
        ValueError: From `init`, if `mask` or `axes` does not match the parameters. From `init` or
            `update`, with Lookahead, a schedule-free optimizer or one that evaluates the loss
            itself, or if `reduce_on_plateau`, `scale_by_schedule`, `ema` or `trace` is chained
            after it.

    Examples:
        >>> import hopejax
        >>> import jax.numpy as jnp
        >>> import optax
        >>> params = {"kernel": jnp.eye(4, 2)}
        >>> grads = {"kernel": jnp.ones((4, 2))}
        >>> tx = hopejax.stiefel(optax.sgd(0.5), "kernel")
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> kernel = optax.apply_updates(params, updates)["kernel"]
        >>> print(f"{hopejax.soft_orthogonality(kernel):.6f}")
        0.000000
    """
    inner = validate_optimizer(optimizer, "stiefel")

    def init(params: Any) -> Any:
        if isinstance(params, optax.LookaheadParams):
            raise _create_optimizer_error("Lookahead averages two sets of weights")
        require_kernels(params, mask, axes)  # Validates `mask` and `axes` before the first step.
        state = inner.init(params)
        for state_type in AVERAGING_STATES:
            if find_states(state_type, state):
                name = state_type.__name__.removesuffix("State")
                raise _create_optimizer_error(f"{name} averages two sets of weights")
        return state

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        loss_argument = find_loss_fn_key(extra_args)
        if loss_argument:
            raise _create_optimizer_error(f"it evaluates {loss_argument} at intermediate weights")
        _validate_transform_order(state)
        kernels = require_kernels(params, mask, axes)
        updates = update_kernels(orthonormal.project_gradient, updates, params, kernels)
        updates, state = inner.update(updates, state, params, **extra_args)
        return update_kernels(orthonormal.retract_update, updates, params, kernels), state

    return optax.GradientTransformationExtraArgs(init, update)


def _validate_transform_order(state: Any) -> None:
    """Raises ValueError if another optax transformation will modify the output of `stiefel`.

    The updated kernels would then not be orthonormal. `state` is the optimizer state that the
    `update` function of `stiefel` received.
    """
    modifier = find_update_modifier(state)
    if modifier is None:
        return
    name = type(modifier).__name__.removesuffix("State")
    if isinstance(modifier, AVERAGING_STATES):
        raise ValueError(
            f"{name} wraps stiefel() and averages two sets of weights, but stiefel() must be the "
            f"outermost transformation to keep the kernels orthonormal. Remove {name}, or use "
            "hopejax.hope() instead of stiefel()."
        )
    raise ValueError(
        f"{name} is chained after stiefel() and changes its update, but stiefel() must be the last "
        f"transformation to keep the kernels orthonormal. Move {name} inside: "
        "hopejax.stiefel(optax.chain(optimizer, ...), mask)."
    )


def _create_optimizer_error(cause: str) -> ValueError:
    return ValueError(
        f"Unsupported optimizer for stiefel(): {cause}, which would not be orthonormal. Pass an "
        "optimizer such as optax.sgd, optax.adam or optax.contrib.muon."
    )


def orthonormalize(params: Any, mask: Mask = None, *, axes: Axes = None) -> Any:
    """Replaces each selected kernel by the nearest orthonormal one in the Frobenius norm.

    With the singular value decomposition U = A Σ Bᵀ, that is the polar factor:

        U ← A Bᵀ

    With more filters than input dimensions, the rows are orthonormal instead. This changes the
    layer's outputs; `split_kernel` gives an orthonormal projection that preserves them.

    Args:
        params: A tree of parameters.
        mask: Selects the kernels, as in `add_orthogonal_penalty`.
        axes: Layout of the selected kernels, as in `add_orthogonal_penalty`.

    Returns:
        A tree with the structure of `params`, in which the other leaves are unchanged.

    Raises:
        TypeError: If `axes` has the wrong type.
        ValueError: If `mask` or `axes` does not match `params`.

    Examples:
        >>> import hopejax
        >>> import jax.numpy as jnp
        >>> params = hopejax.orthonormalize({"kernel": jnp.eye(4, 2) + 1}, "kernel")
        >>> print(f"{hopejax.soft_orthogonality(params['kernel']):.6f}")
        0.000000
    """
    orthonormal_kernels = {
        path: orthonormal.orthonormalize_kernel(kernel, axes=kernel_axes)
        for path, (kernel, kernel_axes) in select_kernels(params, mask, axes).items()
    }
    return map_with_paths(orthonormal_kernels.get, params)
