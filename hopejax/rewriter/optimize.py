"""`optimize_for_cpu`, which traces a function and evaluates it with the CPU's fast operations."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import Partial

from hopejax import ops
from hopejax.rewriter.interpreter import evaluate_jaxpr
from hopejax.rewriter.layout import restore_axes


def optimize_for_cpu[**Params, Result](
    function: Callable[Params, Result],
) -> Callable[Params, Result]:
    """Returns a version of `function` whose convolutional layers are faster on a CPU.

    2-D convolutions, pooling and batch normalization are replaced by hopejax's operations, and the
    activations between them get a faster layout. The results are equal up to rounding. All other
    operations stay as they are, and on an accelerator `function` is called directly.

    Apply `jax.jit` and `jax.grad` to the result, and `jax.vmap` to `function`, for the best speed.

    Args:
        function: Any function that JAX can trace, such as a Linen module's `apply`, or an NNX or
            Equinox module. Its arguments and results need not be arrays. It may update the
            variables of an NNX module that is `function`, its `self` or an argument.

    Returns:
        A function with the same parameters and results.

    Raises:
        TypeError: If `function` is not callable.

    Examples:
        >>> import flax.linen as nn
        >>> import jax.numpy as jnp
        >>> import hopejax
        >>> model = nn.Conv(8, (2, 2))
        >>> images = jnp.ones((4, 6, 6, 3))
        >>> variables = jax.eval_shape(model.init, jax.random.key(0), images)
        >>> apply_fn = hopejax.optimize_for_cpu(model.apply)
        >>> jax.eval_shape(apply_fn, variables, images).shape
        (4, 6, 6, 8)
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}.")

    # `updated=()` keeps a module's attributes from being copied to the wrapper.
    @functools.wraps(function, updated=())
    def call_optimized_function(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        if not ops.get_platform_config().rewrites_networks:
            return function(*args, **kwargs)
        if inspect.ismethod(function):  # Its object may be an NNX module.
            call = Partial(_call_function, function.__func__, (function.__self__, *args), kwargs)
        else:
            call = Partial(_call_function, function, args, kwargs)
        # Importing NNX is slow, and unnecessary if the caller has not done so.
        return _evaluate_with_nnx(call) if "flax.nnx" in sys.modules else _evaluate(call)

    return call_optimized_function


def _call_function(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _evaluate(function: Callable[[], Any]) -> Any:
    """Traces `function()`, and returns the result of evaluating it with the replacements."""
    leaves: list[Any] = []
    treedef: Any = None

    def compute_arrays() -> dict[int, jax.Array]:
        nonlocal leaves, treedef
        results, treedef = jax.tree.flatten(function())
        arrays = {index: leaf for index, leaf in enumerate(results) if isinstance(leaf, jax.Array)}
        # No tracer may outlive this trace.
        leaves = [None if index in arrays else leaf for index, leaf in enumerate(results)]
        return arrays

    jaxpr, array_types = jax.make_jaxpr(compute_arrays, return_shape=True)()
    for index, array in zip(array_types, evaluate_jaxpr(jaxpr, []), strict=True):
        leaves[index] = restore_axes(array)
    return jax.tree.unflatten(treedef, leaves)


def _evaluate_with_nnx(call: Partial) -> Any:
    """Computes `_evaluate(call)`, and keeps the updates to the NNX objects that `call` holds.

    NNX forbids updating a variable in another trace than the one that created it, so the traced
    call gets copies.
    """
    from flax import nnx

    def is_nnx_object(value: Any) -> bool:
        return isinstance(value, nnx.Pytree | nnx.Variable)

    leaves, treedef = jax.tree.flatten(call, is_leaf=is_nnx_object)
    objects = {index: leaf for index, leaf in enumerate(leaves) if is_nnx_object(leaf)}
    if not objects:
        return _evaluate(call)

    def get_variables(tree: Any) -> dict[Any, Any]:
        return dict(nnx.to_flat_state(nnx.state(tree, graph=True)))

    def call_with_copies() -> tuple[Any, Any]:
        copies = nnx.clone(objects, graph=True)
        old_ids = {path: _get_array_ids(value) for path, value in get_variables(copies).items()}
        copied_leaves = [copies.get(index, leaf) for index, leaf in enumerate(leaves)]
        result = jax.tree.unflatten(treedef, copied_leaves)()
        # Unchanged variables may belong to an enclosing trace, and so be read-only.
        updates = {
            path: value
            for path, value in get_variables(copies).items()
            if _get_array_ids(value) != old_ids.get(path)
        }
        return result, nnx.from_flat_state(updates)

    result, updates = _evaluate(call_with_copies)
    nnx.update(objects, updates)
    return result


def _get_array_ids(tree: Any) -> list[int]:
    return [id(leaf) for leaf in jax.tree.leaves(tree)]
