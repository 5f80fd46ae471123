"""A loop that remains fast on a CPU when its body contains convolutions."""

from collections.abc import Callable
from typing import Any

from jax import lax

from hopejax.ops.platform import is_cpu_target


def fold_left[Carry](body_fn: Callable[[Carry, Any], Carry], init: Carry, xs: Any) -> Carry:
    """Computes `carry = body_fn(carry, x)` for each slice `x` of `xs`, in order.

    On a CPU the loop is unrolled, because inside a loop XLA computes a convolution's gradient
    about 40 times slower.

    Args:
        body_fn: Maps the carry and one slice to the next carry.
        init: The initial carry.
        xs: A pytree of arrays, which are sliced along their leading axis.

    Returns:
        The final carry.

    Examples:
        >>> import numpy as np
        >>> from hopejax import ops
        >>> int(ops.fold_left(lambda number, digit: 10 * number + digit, 0, np.array([4, 0, 7])))
        407
    """
    is_unrolled = is_cpu_target()

    def run_iteration(carry: Carry, x: Any) -> tuple[Carry, None]:
        if is_unrolled:
            # Serializes the iterations, which would otherwise all hold their buffers at once.
            carry, x = lax.optimization_barrier((carry, x))
        return body_fn(carry, x), None

    carry, _ = lax.scan(run_iteration, init, xs, unroll=is_unrolled)
    return carry
