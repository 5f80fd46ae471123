"""Wraps a user-defined optax optimizer, so that its state can be sharded and checkpointed."""

import inspect
import re
from collections.abc import Callable
from typing import Any, override

import jax
import jax.numpy as jnp
import numpy as np
import optax

from hopejax.config.validation import is_gradient_transformation
from hopejax.core.masks import flatten_with_paths
from hopejax.errors import HopejaxError
from hopejax.models.custom import wrap_user_errors
from hopejax.models.programs import Program, is_prng_key, lower_program
from hopejax.training.custom_parts.base import CustomPart
from hopejax.transforms import OrthogonalPenaltyState
from hopejax.transforms._utils import find_states

# An optax transformation, or a function from the total number of steps to one.
type Optimizer = optax.GradientTransformation | Callable[[int], optax.GradientTransformation]
# Checkpoints store the arrays under "optimizer/custom".
PackedState = dict[str, dict[str, jax.Array]]

_InjectedState = optax.schedules.InjectStatefulHyperparamsState
_STATES_WITH_WEIGHT_COPY = (
    optax.LookaheadState,
    optax.contrib.ScheduleFreeState,
    optax.contrib.SAMState,
)
_RESCALING_STATES = (optax.ScaleByScheduleState, optax.contrib.ReduceLROnPlateauState)
_LOSS_ARGUMENT = re.compile(r"\b(value_fn|grad_fn|obj_fn)\b")
# The (step, gradient scale) of each update in the checksums. Zero gradients isolate the weight
# decay, the steps sample a schedule, and large gradients activate clipping.
_TEST_UPDATES = ((16, 0.0), *((4**power, 1.0) for power in range(9)), (16, 1000.0))


def _create_transformation(optimizer: Any, total_steps: int) -> optax.GradientTransformation:
    """Returns `optimizer` if it is an optax transformation, else `optimizer(total_steps)`."""
    if is_gradient_transformation(optimizer):
        return optimizer
    with wrap_user_errors(f"Cannot call optimizer({total_steps})"):
        parameter_name = next(iter(inspect.signature(optimizer).parameters), None)
        if parameter_name in ("learning_rate", "lr"):
            raise HopejaxError(
                "optimizer must be an optax transformation or a function of the total number of "
                f"steps, got a function of {parameter_name}. Call it, as in optax.adam(1e-3)."
            )
        transformation = optimizer(total_steps)
    if not is_gradient_transformation(transformation):
        raise HopejaxError(
            f"optimizer({total_steps}) must return an optax transformation, got "
            f"{type(transformation).__name__}."
        )
    return transformation


def _validate_state_types(state: Any, is_constrained: bool) -> None:
    """Raises `HopejaxError` if the optimizer `state` contains an unsupported state type.

    Args:
        state: The result of `optimizer.init`. Lookahead, schedule-free and SAM states are rejected.
        is_constrained: Whether the trainer adds `hope` or `stiefel`, in which case an
            `OrthogonalPenaltyState` is rejected too.
    """
    for state_type in _STATES_WITH_WEIGHT_COPY:
        if find_states(state_type, state):
            raise HopejaxError(
                "optimizer must not keep separate weights for training and evaluation, got "
                f"{state_type.__name__.removesuffix('State')}, which does. Pass its "
                "base optimizer, and set config.weight_averaging to evaluate averaged weights."
            )
    if is_constrained and find_states(OrthogonalPenaltyState, state):
        raise HopejaxError(
            "optimizer must not contain hopejax.hope() or its penalty, which the trainer adds for "
            "a HOPE variant, got an optimizer with an OrthogonalPenaltyState. "
            "Pass the inner optimizer, or set config.variant=lin."
        )


def _validate_update_result(description: str, expected: Any, actual: Any) -> None:
    """Raises `HopejaxError` unless `actual` has the structure, shapes and dtypes of `expected`.

    Args:
        description: Describes the expected result of `optimizer.update` in the error message.
        expected: The reference pytree: the parameters, or the initial state.
        actual: The updates or the state that `optimizer.update` returned.
    """
    expected_structure: Any = jax.tree.structure(expected)
    actual_structure = jax.tree.structure(actual)
    if expected_structure != actual_structure:
        raise HopejaxError(
            f"optimizer.update must return {description}: expected the structure "
            f"{expected_structure}, got {actual_structure}."
        )
    for (path, first), second in zip(
        jax.tree.leaves_with_path(expected), jax.tree.leaves(actual), strict=True
    ):
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            raise HopejaxError(
                f"optimizer.update must return {description}: for {jax.tree_util.keystr(path)}, "
                f"expected {first.dtype} of shape {first.shape}, got {second.dtype} of shape "
                f"{second.shape}."
            )


class CustomOptimizer(CustomPart):
    """Wraps an optimizer so that its state is a flat dict of nonempty numeric arrays.

    Args:
        optimizer: An optax transformation, or a function from `total_steps` to one.
        params: The model's parameters, as a pytree of `jax.ShapeDtypeStruct`.
        total_steps: Number of training steps in the whole run.
        is_constrained: Whether the trainer wraps the optimizer in `hope` or `stiefel`.
    """

    name = "optimizer"
    _is_continuous = True  # The test values are norms over all parameters.

    def __init__(
        self, optimizer: Optimizer, params: Any, total_steps: int, is_constrained: bool
    ) -> None:
        transformation = _create_transformation(optimizer, total_steps)
        self._inner = optax.with_extra_args_support(transformation)
        self._params = params
        with wrap_user_errors("Cannot call optimizer.init(params)"):
            self._state_shapes = jax.eval_shape(self._inner.init, params)
        _validate_state_types(self._state_shapes, is_constrained)
        # A path may contain any character, and need not be unique without its index.
        self._leaf_names = [
            re.sub(r"\W+", "_", f"{index}{jax.tree_util.keystr(path)}", flags=re.ASCII).strip("_")
            for index, (path, _) in enumerate(jax.tree.leaves_with_path(self._state_shapes))
        ]
        shapes = {path: leaf.shape for path, leaf in flatten_with_paths(params).items()}
        super().__init__((shapes, None if transformation is optimizer else total_steps))

    def init(self, params: Any) -> PackedState:
        """Returns the wrapped optimizer's initial state for `params`, flattened to named arrays."""
        return self._pack_state(self._inner.init(params))

    def update(
        self, updates: Any, state: PackedState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, PackedState]:
        """Calls the wrapped optimizer's `update`, and returns the updates and the new state.

        `state` and the new state are flattened as in `init`. `updates`, `params` and `extra_args`
        are passed unchanged.
        """
        inner_state = self._unpack_state(state)
        updates, inner_state = self._inner.update(updates, inner_state, params, **extra_args)
        return updates, self._pack_state(inner_state)

    def get_learning_rate(self, state: PackedState) -> jax.Array | None:
        """Returns the learning rate of the last update from the optimizer `state`, or None.

        The result is None unless `optax.inject_hyperparams` stores exactly one scalar
        `learning_rate` outside any mask, and `state` has no state of `scale_by_schedule` or
        `reduce_on_plateau`.
        """
        inner_state = self._unpack_state(state)
        if any(find_states(state_type, inner_state) for state_type in _RESCALING_STATES):
            return None
        # A rate inside a mask or a partition applies to some of the parameters only.
        nodes = jax.tree.leaves(
            inner_state, is_leaf=lambda node: isinstance(node, (_InjectedState, optax.MaskedState))
        )
        rates = [
            jnp.asarray(node.hyperparams["learning_rate"])
            for node in nodes
            if isinstance(node, _InjectedState) and "learning_rate" in node.hyperparams
        ]
        return rates[0] if len(rates) == 1 and rates[0].ndim == 0 else None

    def _pack_state(self, state: Any) -> PackedState:
        arrays = {}
        shapes = jax.tree.leaves(self._state_shapes)
        for name, shape, leaf in zip(self._leaf_names, shapes, jax.tree.leaves(state), strict=True):
            if not shape.size:  # Orbax cannot save an empty array.
                continue
            if is_prng_key(shape):
                arrays[name] = jax.random.key_data(leaf)
            else:
                arrays[name] = jnp.asarray(leaf, shape.dtype)  # This drops a weak type.
        return {"custom": arrays}

    def _unpack_state(self, state: PackedState) -> Any:
        shapes, structure = jax.tree.flatten(self._state_shapes)
        leaves = []
        for name, shape in zip(self._leaf_names, shapes, strict=True):
            if not shape.size:
                leaves.append(jnp.zeros(shape.shape, shape.dtype))
            elif is_prng_key(shape):
                leaves.append(jax.random.wrap_key_data(state["custom"][name], dtype=shape.dtype))
            else:
                leaves.append(state["custom"][name])
        return jax.tree.unflatten(structure, leaves)

    @override
    def _lower_programs(self) -> list[Program]:
        def apply_update(gradients: Any, state: Any, params: Any, loss: jax.Array) -> Any:
            try:
                updates, new_state = self._inner.update(gradients, state, params, value=loss)
            except (TypeError, ValueError) as error:
                argument = _LOSS_ARGUMENT.search(str(error))
                if argument is None:
                    raise
                raise HopejaxError(
                    "optimizer.update must need no extra argument except value, got one that "
                    f"requires {argument[0]}. A line search, as in optax.lbfgs, and other "
                    "optimizers that evaluate the loss themselves are not supported."
                ) from error
            new_state = jax.tree.map(jnp.asarray, new_state)
            _validate_update_result("a state matching that of optimizer.init", state, new_state)
            float_updates = optax.tree.cast(updates, jnp.float32)
            _validate_update_result("updates matching params", params, float_updates)
            return updates, new_state

        loss = jax.ShapeDtypeStruct((), jnp.float32)
        with wrap_user_errors("Cannot call optimizer.update(gradients, state, params, value=loss)"):
            init_program = lower_program(lambda params: self._inner.init(params), self._params)
            arguments = (self._params, self._state_shapes, self._params, loss)
            return [init_program, lower_program(apply_update, *arguments)]

    @override
    def _create_test_params(self) -> Any:
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self._params)

    @override
    def _compute_test_values(self, params: Any, noise: jax.Array) -> dict[str, Any]:
        def apply_update(state: PackedState, inputs: tuple) -> tuple[PackedState, Any]:
            step, scale = inputs
            arrays = dict(state["custom"])
            for name, array in arrays.items():
                if name.endswith("_count") and array.dtype == step.dtype:
                    arrays[name] = jnp.full_like(array, step)
            gradients = jax.tree.map(lambda param: scale * jnp.flip(param), params)
            updates, state = self.update(gradients, {"custom": arrays}, params, value=1 + scale)
            buffers = [
                array.astype(jnp.float32)
                for array in jax.tree.leaves(state)
                if array.ndim and jnp.issubdtype(array.dtype, jnp.floating)
            ]
            update_norm = optax.tree.norm(optax.tree.cast(updates, jnp.float32))
            return state, (update_norm, jnp.float32(optax.tree.norm(buffers)))

        steps, scales = map(jnp.array, zip(*_TEST_UPDATES, strict=True))
        _, norms = jax.lax.scan(apply_update, self.init(params), (steps, scales))
        return {
            f"update {index}": [norm[index] for norm in norms]
            for index in range(len(_TEST_UPDATES))
        }
