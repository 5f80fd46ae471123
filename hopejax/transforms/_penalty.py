"""The optax transformation that adds the gradient of an orthogonality penalty."""

import functools
import math
import numbers
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from hopejax.core.arrays import downcast_to_dtype, upcast_to_float32
from hopejax.core.axes import Axes, KernelAxes
from hopejax.core.masks import Mask, as_pattern_dict, resolve_patterns
from hopejax.core.operator import OperatorPenalty
from hopejax.core.penalties import (
    BUILTIN_PENALTIES,
    Penalty,
    compute_penalty_grad,
    orthogonal_penalty,
)
from hopejax.transforms._utils import (
    KernelsByPath,
    find_loss_fn_key,
    require_kernels,
    update_kernels,
)

# One value for all kernels, or a dict by regular expression, in which the first match applies.
type Betas = optax.ScalarOrSchedule | Mapping[str, optax.ScalarOrSchedule]
type Penalties = Penalty | Mapping[str, Penalty] | None


class TooManyFiltersWarning(UserWarning):
    """Warns that a custom penalty receives a kernel with more filters than input dimensions.

    The filters of such a kernel cannot all be orthogonal. The transformations apply the built-in
    penalties to its rows instead, but pass it to a custom penalty unchanged. `init` emits the
    warning.

    Examples:
        >>> import warnings
        >>> import hopejax
        >>> import jax.numpy as jnp
        >>> tx = hopejax.add_orthogonal_penalty(0.1, "kernel", penalty=jnp.var)
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     state = tx.init({"kernel": jnp.ones((2, 5))})
        >>> caught[0].category.__name__
        'TooManyFiltersWarning'
    """


class OrthogonalPenaltyState(NamedTuple):
    """Holds the state of `add_orthogonal_penalty`.

    Attributes:
        beta_step: Number of updates so far, at which a schedule for `beta` is evaluated.

    Examples:
        >>> import hopejax
        >>> import jax.numpy as jnp
        >>> state = hopejax.add_orthogonal_penalty(0.1, "kernel").init({"kernel": jnp.eye(2)})
        >>> print(state.beta_step)
        0
    """

    # Not named "count", which would make `optax.tree.get(state, "count")` ambiguous.
    beta_step: jax.Array


OrthogonalPenaltyState.__module__ = "hopejax.transforms"  # the import path that pickles store


def add_orthogonal_penalty(
    beta: Betas,
    mask: Mask = None,
    *,
    # No default may be a function: `optax.inject_hyperparams` would treat it as a schedule.
    penalty: Penalties = None,
    axes: Axes = None,
) -> optax.GradientTransformationExtraArgs:
    """Adds the gradient of an orthogonality penalty to the gradients of the selected kernels.

    For each selected kernel U with gradient g, this computes Eq. 7 of Pan and Jiang (2017):

        g ← g + beta · dP/dU

    Chain it before the optimizer. The other gradients pass through unchanged. If U has more
    filters than input dimensions, a built-in penalty is applied to its rows.

    Args:
        beta: Penalty coefficient: a non-negative scalar, or a schedule that the first update
            evaluates at 0. A dict from regular expressions to either sets it per kernel. The first
            pattern found in a kernel's path applies, and every selected kernel needs one.
        mask: Selects the kernels: a regular expression that is searched in each parameter's path
            (such as "Conv_0/kernel"), a tree of booleans, a function from the parameters to such a
            tree, or an NNX filter such as `nnx.PathContains("conv")`. None selects the parameters
            named `projection_kernel`, as in hopejax's layers.
        penalty: The penalty P: a differentiable function from a kernel (..., M) to a scalar, or a
            dict of them as for `beta`. Defaults to `orthogonal_penalty`.
        axes: A `KernelAxes` for all selected kernels, or a dict from regular expressions to them.
            By default, a kernel is a single layer with its filters on the last axis.

    Returns:
        An `optax.GradientTransformationExtraArgs`, whose `update` requires `params`.

    Raises:
        TypeError: If `beta` or `penalty` has the wrong type. From `init`, if `axes` has the wrong
            type.
        ValueError: If `beta` is negative or not finite. From `init`, if `mask` selects nothing or
            a parameter that is not a kernel, if a dict does not match the selected kernels, or if
            a kernel's axes are ambiguous or contradict its bias. From `update`, if `params` is
            missing or the optimizer evaluates the loss itself, as L-BFGS does.

    Examples:
        >>> import hopejax
        >>> import jax.numpy as jnp
        >>> import optax
        >>> params = {"kernel": jnp.array([[1.0, 0.6], [0.0, 0.8]])}
        >>> tx = hopejax.add_orthogonal_penalty(beta=0.5, mask="kernel")
        >>> grads = optax.tree.zeros_like(params)
        >>> grads, state = tx.update(grads, tx.init(params), params)
        >>> print(f"{grads['kernel'][1, 0]:.2f}")
        0.40
    """
    penalty_spec = PenaltySpec(beta, penalty)

    def init(params: Any) -> OrthogonalPenaltyState:
        kernels = require_kernels(params, mask, axes)
        penalty_spec.validate_patterns(list(kernels))
        _warn_about_overcomplete_kernels(kernels, penalty_spec.get_penalties(list(kernels)))
        return OrthogonalPenaltyState(jnp.zeros([], jnp.int32))

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        loss_argument = find_loss_fn_key(extra_args)
        if loss_argument:
            raise ValueError(
                f"update() does not support {loss_argument}: an optimizer that evaluates the loss "
                "itself would omit the penalty. Use that optimizer without hopejax's "
                "transformations, and add beta * hopejax.orthogonal_penalty(kernel) to the loss."
            )
        kernels = require_kernels(params, mask, axes)
        updates = update_kernels(
            _add_penalty_grad,
            updates,
            params,
            kernels,
            target_norms=extra_args.get("filter_lengths", {}),
            beta=penalty_spec.get_betas(list(kernels), state.beta_step),
            penalty=penalty_spec.get_penalties(list(kernels)),
        )
        return updates, OrthogonalPenaltyState(jnp.asarray(optax.safe_increment(state.beta_step)))

    return optax.GradientTransformationExtraArgs(init, update)


class PenaltySpec:
    """Validates a transformation's `beta` and `penalty`, and resolves them for each kernel.

    Args:
        beta: Penalty coefficient, as in `add_orthogonal_penalty`.
        penalty: Penalty function, as in `add_orthogonal_penalty`.

    Raises:
        TypeError: If `beta` or `penalty` has the wrong type.
        ValueError: If `beta` is negative or not finite.

    Examples:
        >>> from hopejax.transforms import PenaltySpec
        >>> spec = PenaltySpec({"Conv": 0.1, "": lambda step: 1 / step}, penalty=None)
        >>> spec.get_betas(["Conv_0/kernel", "Dense_0/kernel"], step=4)
        {'Conv_0/kernel': 0.1, 'Dense_0/kernel': 0.25}
    """

    def __init__(self, beta: Betas, penalty: Penalties) -> None:
        self._beta = beta
        self._penalty = orthogonal_penalty if penalty is None else penalty
        for value in as_pattern_dict(self._beta).values():
            _validate_beta(value)
        for value in as_pattern_dict(self._penalty).values():
            _validate_penalty(value)

    def validate_patterns(self, paths: list[str]) -> None:
        """Raises ValueError unless `beta` and `penalty` specify a value for each kernel in `paths`.

        It evaluates no schedule, so an optimizer's `init` can call it before the first step.
        """
        _resolve_setting_by_path(self._beta, paths, "beta")
        self.get_penalties(paths)

    def get_betas(self, paths: list[str], step: Any) -> dict[str, Any]:
        """Returns the penalty coefficient for each of `paths`, evaluating schedules at `step`."""
        current_betas = {
            pattern: beta(step) if callable(beta) else beta
            for pattern, beta in as_pattern_dict(self._beta).items()
        }
        return _resolve_setting_by_path(current_betas, paths, "beta")

    def get_penalties(self, paths: list[str]) -> dict[str, Penalty]:
        """Returns the penalty function for each of `paths`."""
        return _resolve_setting_by_path(self._penalty, paths, "penalty")


def _resolve_setting_by_path(setting: Any, paths: list[str], argument_name: str) -> dict[str, Any]:
    """Resolves `setting`, one value or a dict by regular expression, for each of `paths`.

    Raises:
        ValueError: If a path matches no pattern, or a pattern matches no path. The message refers
            to `setting` as `argument_name`.
    """
    values = resolve_patterns(setting, paths, argument_name)
    missing_paths = [path for path in paths if path not in values]
    if missing_paths:
        raise ValueError(
            f"{argument_name} must cover every selected kernel, but has no entry for "
            f"{', '.join(missing_paths)}. Add the key '' last, which matches every path, or "
            "exclude these kernels from mask."
        )
    return values


def _validate_beta(beta: Any) -> None:
    if not callable(beta) and not isinstance(beta, (numbers.Real, np.ndarray, jax.Array)):
        raise TypeError(f"beta must be a number or a schedule, got {beta!r}.")
    if isinstance(beta, numbers.Real) and not 0 <= float(beta) < math.inf:
        raise ValueError(f"beta must be finite and at least 0, got {beta}.")


def _validate_penalty(penalty: Any) -> None:
    if isinstance(penalty, type):
        raise TypeError(
            f"penalty must be a function or an instance, got the class {penalty.__name__}. Pass "
            f"{penalty.__name__}()."
        )
    if not callable(penalty):
        raise TypeError(f"penalty must be a function such as hopejax.srip, got {penalty!r}.")


def _warn_about_overcomplete_kernels(kernels: KernelsByPath, penalties: dict[str, Penalty]) -> None:
    descriptions = []
    for path, (kernel, axes) in kernels.items():
        if penalties[path] in BUILTIN_PENALTIES or isinstance(penalties[path], OperatorPenalty):
            continue
        input_size, num_filters = axes.compute_matrix_shape(kernel.shape)
        if num_filters > input_size:
            descriptions.append(f"{path} ({num_filters} filters in {input_size} dimensions)")
    if descriptions:
        warnings.warn(
            "Expected at most as many filters as input dimensions for a custom penalty, got "
            f"{', '.join(descriptions)}. penalty receives these kernels unchanged, whereas the "
            "built-in penalties are applied to their rows.",
            TooManyFiltersWarning,
            stacklevel=2,
        )


# Jitted at module level, so that kernels of one shape share one trace.
@functools.partial(jax.jit, static_argnames=("penalty", "axes"))
def _add_penalty_grad(
    update: jax.Array,
    kernel: jax.Array,
    target_norms: jax.Array | None,
    *,
    beta: jax.Array,
    penalty: Penalty,
    axes: KernelAxes,
) -> jax.Array:
    """Adds `beta` times the gradient of `penalty` at `kernel` to `update`.

    `axes` is the layout of `kernel`. `target_norms` has the target L2 norm of each filter, and
    filters whose target is 0 are excluded from the penalty. With None, all filters are included.
    """
    if target_norms is None:
        gradient = compute_penalty_grad(kernel, penalty=penalty, axes=axes)
    else:
        is_constrained = target_norms > 0
        gradient = compute_penalty_grad(kernel * is_constrained, penalty=penalty, axes=axes)
        gradient = gradient * is_constrained
    total = upcast_to_float32(update) + jnp.asarray(beta, gradient.dtype) * gradient
    return downcast_to_dtype(total, update.dtype)
