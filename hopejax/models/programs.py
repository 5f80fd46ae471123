"""Lowers a function to the text and the constants that identify its computation."""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

_HALF_PRECISION_TYPE = re.compile(r"[x<]b?f16>")  # As in StableHLO's tensor<3x8xbf16>.


class Program(NamedTuple):
    """Holds the StableHLO text of a function, and a digest of its captured constants.

    Attributes:
        text: The StableHLO text, without source locations. It includes the names of the function
            and of the jitted functions that it calls.
        constants_digest: SHA-256 digest of the values that the function captures. JAX turns a large
            captured array into an argument, so `text` does not contain its values.
        has_callback: Whether the function calls Python code, as with `jax.pure_callback`. Neither
            `text` nor `constants_digest` identifies what that code computes.
    """

    text: str
    constants_digest: str
    has_callback: bool

    @property
    def uses_half_precision(self) -> bool:
        """Whether any array in the program has the dtype bfloat16 or float16."""
        return bool(_HALF_PRECISION_TYPE.search(self.text))


def lower_program(function: Callable[..., Any], *arguments: Any) -> Program:
    """Traces `function` for `arguments`, and returns its text and the digest of its constants."""
    traced = jax.jit(function).trace(*arguments)
    # An initializer also traces the forward pass, whose constants do not affect its result.
    jaxpr, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.jaxpr.outvars), instantiate=True)
    digest = hashlib.sha256()
    for constant in _iterate_constants(jaxpr):
        is_key = isinstance(constant, jax.Array) and is_prng_key(constant)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return Program(traced.lower().as_text(), digest.hexdigest(), _has_callback(jaxpr))


def is_prng_key(array: Any) -> bool:
    """Returns whether `array` has a PRNG key dtype, which NumPy cannot represent."""
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _has_callback(jaxpr: core.Jaxpr) -> bool:
    """Returns whether `jaxpr` or one of its inner jaxprs has a host callback primitive."""
    if any("callback" in equation.params for equation in jaxpr.eqns):
        return True
    return any(map(_has_callback, core.subjaxprs(jaxpr)))


def _iterate_constants(jaxpr: core.Jaxpr) -> Iterator[Any]:
    """Yields the captured values and literals that `jaxpr` and its inner jaxprs use."""
    captured_values = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
    atoms = [atom for equation in jaxpr.eqns for atom in equation.invars]
    for atom in (*atoms, *jaxpr.outvars):
        if isinstance(atom, core.Literal):
            yield atom.val
        elif atom in captured_values:
            yield captured_values.pop(atom)
    for inner_jaxpr in core.subjaxprs(jaxpr):
        yield from _iterate_constants(inner_jaxpr)
