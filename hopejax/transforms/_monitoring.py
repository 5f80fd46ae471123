"""An optax transformation that records kernel statistics in the optimizer state."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import optax

from hopejax.core.axes import Axes
from hopejax.core.masks import Mask, flatten_with_paths, unbox
from hopejax.core.recording import DynamicsState, create_record_buffer, read_records, update_records
from hopejax.transforms._penalty import Betas, Penalties, PenaltySpec
from hopejax.transforms._utils import find_states, require_kernels

_MAX_CAPACITY = 1_000_000
_MAX_INTERVAL = 1_000_000_000


def record_dynamics(
    beta: Betas = 0.0,
    mask: Mask = None,
    *,
    penalty: Penalties = None,
    axes: Axes = None,
    every: int = 500,
    capacity: int = 500,
    detailed: bool = False,
) -> optax.GradientTransformation:
    """Records statistics of the selected kernels and their gradients, without changing updates.

    Chain it first, so that it receives the loss gradient, with the same `beta`, `mask`, `penalty`
    and `axes` as `hope`. The records are arrays in the optimizer state, so this works inside `jit`
    and `scan`. Read them with `recorded_dynamics`.

    Args:
        beta: Penalty coefficient, as in `hope`. It only affects the recorded `gradient_ratio` and
            `gradient_angle`. Omit it if there is no penalty.
        mask: Selects the kernels, as in `hope`.
        penalty: Penalty function, as in `hope`.
        axes: Layout of the selected kernels, as in `hope`.
        every: Number of updates between records. The first record describes update 0.
        capacity: Maximum number of records. When it is exceeded, every second record is dropped
            and the interval doubles, so that the records always span the entire training run.
        detailed: Whether to also record `penalty`, the value of Eq. 4, and each layer of a stacked
            kernel separately. This changes the shape of the state.

    Returns:
        An `optax.GradientTransformation`, whose `update` requires `params`.

    Raises:
        TypeError: If `beta` or `penalty` has the wrong type. From `init`, if `axes` has the wrong
            type.
        ValueError: If `beta` is negative or not finite, `every` is not an integer in [1, 10⁹], or
            `capacity` is not an integer in [2, 10⁶]. From `init`, if `mask`, `axes` or a dict does
            not match the parameters.

    Examples:
        >>> import hopejax
        >>> import jax.numpy as jnp
        >>> params = grads = {"kernel": jnp.eye(2)}
        >>> tx = hopejax.record_dynamics(mask="kernel", every=10)
        >>> state = tx.init(params)
        >>> for _ in range(25):
        ...     updates, state = tx.update(grads, state, params)
        >>> [record["step"] for record in hopejax.recorded_dynamics(state)]
        [0, 10, 20]
    """
    penalty_spec = PenaltySpec(beta, penalty)
    _validate_integer("every", every, 1, _MAX_INTERVAL)
    _validate_integer("capacity", capacity, 2, _MAX_CAPACITY)

    def init(params: Any) -> DynamicsState:
        kernels = require_kernels(params, mask, axes)
        penalty_spec.validate_patterns(list(kernels))
        records = {
            path: create_record_buffer(capacity, kernel.shape, kernel_axes, detailed)
            for path, (kernel, kernel_axes) in kernels.items()
        }
        return DynamicsState(jnp.zeros([], jnp.int32), jnp.asarray(every, jnp.int32), records)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, DynamicsState]:
        kernels = require_kernels(params, mask, axes)
        gradients = flatten_with_paths(updates)
        penalties = penalty_spec.get_penalties(list(kernels))
        betas = penalty_spec.get_betas(list(kernels), state.record_step)
        arrays = {}
        kernel_specs = []
        for path, (kernel, kernel_axes) in kernels.items():
            arrays[path] = (kernel, gradients[path], betas[path])
            kernel_specs.append((path, kernel_axes, penalties[path]))
        return updates, update_records(state, arrays, tuple(kernel_specs))

    return optax.GradientTransformation(init, update)


def _validate_integer(name: str, value: Any, minimum: int, maximum: int) -> None:
    if not isinstance(value, numbers.Integral) or not minimum <= int(value) <= maximum:
        raise ValueError(f"{name} must be an integer in [{minimum}, {maximum}], got {value!r}.")


def recorded_dynamics(state: Any) -> list[Any]:
    """Extracts the records of `record_dynamics` from an optimizer state. Call it outside `jit`.

    Args:
        state: An optimizer state that contains the state of `record_dynamics`, at any depth.

    Returns:
        A list with a dict for each record. Its keys are "step" and "FIELD/PATH", such as
        "max_cosine/Conv_0/kernel". The fields are `mean_cosine` and `max_cosine`; `min_`, `median_`
        and `max_` of `singular_value` and of `length` (a filter's L2 norm); `gradient_ratio`
        (penalty / loss) and `gradient_angle` (in degrees). `detailed=True` adds `penalty`, and the
        keys "FIELD/PATH[INDEX]" for the layers of a stacked kernel. Undefined and non-finite values
        are omitted. A state from `jax.vmap` gives one level of nested lists for each mapped axis.

    Raises:
        ValueError: If `state` does not contain the state of `record_dynamics`.

    Examples:
        >>> import hopejax
        >>> import jax.numpy as jnp
        >>> params = grads = {"kernel": jnp.eye(2)}
        >>> tx = hopejax.record_dynamics(mask="kernel")
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> hopejax.recorded_dynamics(state)[0]["max_cosine/kernel"]
        0.0
    """
    recorder_states = find_states(DynamicsState, state)
    if not recorder_states:
        raise ValueError(
            f"state must contain a DynamicsState, got a {type(state).__name__} without one. Add "
            "hopejax.record_dynamics(...) as the first transformation of an optax.chain."
        )
    return read_records(jax.device_get(unbox(recorder_states)))
