"""Evaluates a jaxpr with the replacements of rules.py, including the jaxprs nested in it."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params, primitives

from hopejax.rewriter.layout import is_permuted, match_layout, restore_axes
from hopejax.rewriter.normalization import rewrite_normalization
from hopejax.rewriter.rules import RULES

_SLIDING_WINDOW_PRIMITIVES = (
    primitives.conv_general_dilated_p,
    primitives.reduce_window_max_p,
    primitives.reduce_window_sum_p,
)
# The jitted interpreter of each nested jaxpr, so that JAX's tracing and compilation caches apply.
_jitted_interpreters: weakref.WeakKeyDictionary[Jaxpr, Callable] = weakref.WeakKeyDictionary()


def evaluate_jaxpr(jaxpr: Jaxpr, arguments: Sequence[Any]) -> list[Any]:
    """Evaluates `jaxpr` on `arguments`. They and the results may be `PermutedArray`s."""
    values = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))
    producers: dict[Var, JaxprEqn] = {}

    def read_value(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        operands = list(map(read_value, equation.invars))
        # Profiles and error messages then refer to the user's modules and source lines.
        source_info = equation.source_info
        name_stack = source_info_util.current_name_stack() + source_info.name_stack
        source_context = source_info_util.user_context(source_info.traceback, name_stack=name_stack)
        with source_context, equation.ctx.manager:
            normalized = rewrite_normalization(equation, producers, read_value)
            results = [normalized] if normalized else _rewrite_equation(equation, operands)
            if results is None:
                results = _bind_equation(equation, *map(restore_axes, operands))
        producers.update(dict.fromkeys(equation.outvars, equation))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read_value, jaxpr.outvars))


def _rewrite_equation(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any] | None:
    """Evaluates the replacement for `equation` on `operands`, or returns None if it has none."""
    primitive = equation.primitive
    if _has_sharded_types(equation):
        return None
    if primitive in RULES:
        result = RULES[primitive](equation, operands)
        return None if result is None else [result]
    if primitive not in _CALL_RULES:
        return None
    if not (any(map(is_permuted, operands)) or _has_sliding_windows(equation)):
        return None
    return _CALL_RULES[primitive](equation, operands)


def _bind_equation(equation: JaxprEqn, *arrays: Any) -> list[Any]:
    """Evaluates `equation` on `arrays` without any replacement."""
    primitive = equation.primitive
    results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def _has_sharded_types(equation: JaxprEqn) -> bool:
    """Returns whether `equation` uses explicit or manual mesh axes, which its parameters name."""
    for variable in (*equation.invars, *equation.outvars):
        if isinstance(variable.aval, jax.core.ShapedArray):
            mesh = variable.aval.sharding.mesh
            if mesh.explicit_axes or mesh.manual_axes:
                return True
    return False


def _has_sliding_windows(equation: JaxprEqn) -> bool:
    """Returns whether `equation` is a convolution or pooling, or contains one."""
    nested = (inner for jaxpr in jaxprs_in_params(equation.params) for inner in jaxpr.eqns)
    return equation.primitive in _SLIDING_WINDOW_PRIMITIVES or any(
        map(_has_sliding_windows, nested)
    )


def _evaluate_function(function: Callable[..., Any], *arguments: Any) -> Any:
    """Traces and evaluates `function` on pytrees whose leaves may be `PermutedArray`s."""
    types = jax.eval_shape(
        functools.partial(jax.tree.map, restore_axes, is_leaf=is_permuted), arguments
    )
    jaxpr, result_types = jax.make_jaxpr(function, return_shape=True)(*types)
    results = evaluate_jaxpr(jaxpr, jax.tree.leaves(arguments, is_leaf=is_permuted))
    return jax.tree.unflatten(jax.tree.structure(result_types), results)


def _get_jitted_interpreter(jaxpr: Jaxpr) -> Callable[[Sequence[Any]], list[Any]]:
    if jaxpr not in _jitted_interpreters:
        proxy = weakref.proxy(jaxpr)  # A strong reference would keep the entry alive.

        def evaluate_nested_jaxpr(arguments: Sequence[Any]) -> list[Any]:
            return evaluate_jaxpr(proxy, arguments)

        _jitted_interpreters[jaxpr] = jax.jit(evaluate_nested_jaxpr)
    return _jitted_interpreters[jaxpr]


def _rewrite_jit(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any] | None:
    params = equation.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    has_shardings = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    if has_shardings or params["compiler_options_kvs"]:
        return _rewrite_nested_jaxprs(equation, operands)
    return _get_jitted_interpreter(params["jaxpr"])(operands)


def _rewrite_nested_jaxprs(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any] | None:
    """Replaces the jaxprs in the parameters of `equation` by ones with the same signatures."""
    if not _has_sliding_windows(equation):
        return None

    def rewrite_param(param: Any) -> Any:
        if type(param) is tuple:  # The branches of `cond`.
            return tuple(map(rewrite_param, param))
        if not isinstance(param, Jaxpr):
            return param
        # The inner jit holds any new constants, which these primitives do not accept.
        interpret_fn = _get_jitted_interpreter(param)
        trace_fn = jax.make_jaxpr(lambda *arrays: list(map(restore_axes, interpret_fn(arrays))))
        return trace_fn(*param.in_avals)

    params = {name: rewrite_param(param) for name, param in equation.params.items()}
    return _bind_equation(equation.replace(params=params), *map(restore_axes, operands))


def _can_wrap_custom_derivative(equation: JaxprEqn) -> bool:
    """Returns whether the rule of `equation` takes a tangent array for each operand and result."""
    avals: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    if equation.params["symbolic_zeros"] or equation.params["num_consts"]:
        return False
    return all(
        isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.floating)
        for aval in avals
    )


def _match_result_layouts(
    equation: JaxprEqn, operands: Sequence[Any], results: Sequence[Any]
) -> list[Any]:
    """Gives each of `results` the layout of the first of `operands` that has its shape.

    A function and its derivative rule must agree on the layouts, which are part of the pytree.
    """
    operand_types: list[Any] = [variable.aval for variable in equation.invars]
    result_types: list[Any] = [variable.aval for variable in equation.outvars]
    references: dict[tuple[int, ...], Any] = {}
    for operand_type, operand in zip(operand_types, operands, strict=True):
        references.setdefault(operand_type.shape, operand)
    return [
        match_layout(result, references.get(result_type.shape))
        for result_type, result in zip(result_types, results, strict=True)
    ]


def _evaluate_call_jaxpr(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    results = evaluate_jaxpr(equation.params["call_jaxpr"], operands)
    return _match_result_layouts(equation, operands, results)


def _rewrite_custom_jvp(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any] | None:
    """Rewrites both the function of a `jax.custom_jvp`, such as ReLU, and its rule."""
    if not _can_wrap_custom_derivative(equation):
        return None

    call_function = jax.custom_jvp(lambda *primals: _evaluate_call_jaxpr(equation, primals))

    @call_function.defjvp
    def compute_jvp(primals: tuple, tangents: tuple) -> tuple:
        jvp_fn = functools.partial(jax.jvp, functools.partial(_bind_equation, equation))
        results = _evaluate_function(jvp_fn, primals, tangents)
        return tuple(_match_result_layouts(equation, primals, values) for values in results)

    return call_function(*operands)


def _rewrite_custom_vjp(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any] | None:
    """Rewrites the function of a `jax.custom_vjp`, and its forward and backward passes."""
    if not _can_wrap_custom_derivative(equation):
        return None
    layouts = jax.tree.map(lambda _: 0, operands)  # The backward pass must not capture tracers.

    call_function = jax.custom_vjp(lambda *primals: _evaluate_call_jaxpr(equation, primals))

    def compute_forward_pass(*primals: Any) -> tuple[list[Any], Any]:
        vjp_fn = functools.partial(jax.vjp, functools.partial(_bind_equation, equation))
        results, backward_fn = _evaluate_function(vjp_fn, *primals)
        return _match_result_layouts(equation, primals, results), backward_fn

    def compute_backward_pass(backward_fn: Any, cotangents: list[Any]) -> tuple:
        results = _evaluate_function(
            lambda function, values: function(values), backward_fn, cotangents
        )
        return tuple(map(match_layout, results, layouts))

    call_function.defvjp(compute_forward_pass, compute_backward_pass)
    return call_function(*operands)


_CALL_RULES = {
    primitives.jit_p: _rewrite_jit,
    primitives.scan_p: _rewrite_nested_jaxprs,
    primitives.while_p: _rewrite_nested_jaxprs,
    primitives.cond_p: _rewrite_nested_jaxprs,
    primitives.remat_p: _rewrite_nested_jaxprs,
    primitives.closed_call_p: _rewrite_nested_jaxprs,
    primitives.custom_jvp_call_p: _rewrite_custom_jvp,
    primitives.custom_vjp_call_p: _rewrite_custom_vjp,
}
