"""Utilities for optax transformations that modify only the updates of selected kernels."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from hopejax.core.axes import Axes, KernelAxes, select_kernels
from hopejax.core.masks import Mask, flatten_with_paths, map_with_paths, record_filter_selection

KernelsByPath = dict[str, tuple[jax.Array, KernelAxes]]


def require_kernels(params: Any, mask: Mask, axes: Axes) -> KernelsByPath:
    """Validates `params`, and returns the kernels that `mask` selects, by path, with their axes.

    `mask` and `axes` are as in `select_kernels`.

    Raises:
        ValueError: If `params` is None or an `optax.LookaheadParams`, or if `mask` or `axes` does
            not match it.
    """
    if params is None:
        raise ValueError("params is required, got None. Call update(grads, state, params).")
    if isinstance(params, optax.LookaheadParams):
        raise create_lookahead_error()
    record_filter_selection(params, mask)
    return select_kernels(params, mask, axes)


def create_lookahead_error() -> ValueError:
    """Creates the error for a Lookahead optimizer inside one of hopejax's transformations."""
    return ValueError(
        "Lookahead is not supported inside hopejax's transformations: optimizer and params must "
        "have a single set of weights, got fast and slow weights. Apply Lookahead outside: "
        "optax.lookahead(hopejax.hope(optimizer, ...), ...)."
    )


def update_kernels(
    update_fn: Callable[..., jax.Array],
    updates: Any,
    params: Any,
    kernels: KernelsByPath,
    **kwargs_by_path: Any,
) -> Any:
    """Replaces the update of each of `kernels` by `update_fn(update, kernel, axes=axes)`.

    Args:
        update_fn: Computes the new update of one kernel.
        updates: A tree of updates, with the structure of `params`.
        params: A tree of parameters.
        kernels: The selected kernels and their axes, by path.
        **kwargs_by_path: Extra keyword arguments for `update_fn`, each as a dict by path. A kernel
            without an entry receives None.

    Returns:
        `updates` with the leaves of `kernels` replaced.
    """
    param_leaves = flatten_with_paths(params)

    def update_leaf(path: str, update: jax.Array) -> jax.Array:
        if path not in param_leaves:
            raise ValueError(
                f"updates must have the same tree structure as params, got {path}, which is not in "
                "params. Pass matching trees, or apply hopejax's transformation inside the wrapper "
                f"that changes them. The paths in params are: {', '.join(param_leaves)}."
            )
        if path not in kernels:
            return update
        kernel, kernel_axes = kernels[path]
        kwargs = {name: values.get(path) for name, values in kwargs_by_path.items()}
        return update_fn(update, kernel, axes=kernel_axes, **kwargs)

    return map_with_paths(update_leaf, updates)


def validate_optimizer(optimizer: Any, caller_name: str) -> optax.GradientTransformationExtraArgs:
    """Validates `optimizer`, and returns it with support for extra arguments to `update`.

    Raises:
        TypeError: If `optimizer` has no `update` method. The message names the function
            `caller_name`.
    """
    if not hasattr(optimizer, "update"):
        raise TypeError(
            f"optimizer, the first argument of {caller_name}(), must be an optax transformation "
            f"such as optax.sgd(0.1), got {optimizer!r}."
        )
    return optax.with_extra_args_support(optimizer)


def find_states(state_type: type, state: Any) -> list[Any]:
    """Returns the instances of `state_type` in the optimizer `state`, at any depth."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, state_type))
    return [node for node in nodes if isinstance(node, state_type)]


def find_loss_fn_key(extra_args: dict[str, Any]) -> str | None:
    """Returns "value_fn" or "grad_fn" if it is a key of `extra_args`, and None otherwise.

    Optimizers that evaluate the loss themselves, such as L-BFGS, receive these keyword arguments.
    """
    return next((name for name in ("value_fn", "grad_fn") if name in extra_args), None)
