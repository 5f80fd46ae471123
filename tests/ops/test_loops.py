import jax
import jax.numpy as jnp
import pytest

from hopejax import ops


@pytest.mark.parametrize(("platform", "has_loop"), [("cpu", False), ("gpu", True)])
def test_fold_left_preserves_order_and_unrolls_on_cpu(platform, has_loop):
    join_digits = jax.jit(
        lambda digits: ops.fold_left(lambda number, digit: 10 * number + digit, 0, digits)
    )
    digits = jnp.array([4, 0, 7, 1])
    with ops.use_target_platform(platform):
        assert join_digits(digits) == 4071
        assert ("while" in join_digits.lower(digits).as_text()) == has_loop
