"""Inspection of the optax transformations that enclose a running `update`.

Optax passes a transformation nothing about its wrappers, and they can change its result. Their
states are on the call stack, though, as the argument `state` of each enclosing `update`.
"""

import inspect
from collections import OrderedDict
from typing import Any

import jax
import optax

# States of optimizers that keep a second set of weights, and interpolate between the two sets.
AVERAGING_STATES = (optax.LookaheadState, optax.contrib.ScheduleFreeState)
_RESCALING_STATES = (
    optax.contrib.ReduceLROnPlateauState,
    optax.ScaleByScheduleState,
    optax.EmaState,
    optax.TraceState,
)


def find_update_modifier(state: Any) -> Any | None:
    """Finds an optax transformation that will modify the output of the calling `update` function.

    It inspects the call stack for a weight-averaging wrapper, such as Lookahead, and for a
    rescaling transformation later in an `optax.chain`.

    Args:
        state: The optimizer state that the calling `update` function received.

    Returns:
        The state of that transformation, or None if there is none.
    """
    for outer_state in _list_enclosing_states():
        if isinstance(outer_state, AVERAGING_STATES):
            return outer_state
        is_downstream = False
        for transform_state in _flatten_chain(outer_state, state):
            if is_downstream and isinstance(transform_state, _RESCALING_STATES):
                return transform_state
            nodes = jax.tree.leaves(transform_state, is_leaf=lambda node: node is state)
            is_downstream = is_downstream or any(node is state for node in nodes)
    return None


def _list_enclosing_states() -> list[Any]:
    """Lists the `state` argument of each optax function on the call stack, innermost first."""
    states = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("optax."):
            states.append(frame.f_locals.get("state"))
        frame = frame.f_back
    return states


def _flatten_chain(state: Any, leaf_state: Any) -> list[Any]:
    """Flattens the `state` of nested `optax.chain`s to a list, treating `leaf_state` as a leaf."""
    if state is leaf_state or type(state) not in (tuple, OrderedDict):
        return [state]
    children = state.values() if isinstance(state, OrderedDict) else state
    return [leaf for child in children for leaf in _flatten_chain(child, leaf_state)]
