import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hopejax
from tests.helpers.arrays import sample_normal
from tests.helpers.convolutions import compute_reference_conv
from tests.helpers.rewriting import assert_rewritten_correctly, list_primitive_names

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cpu_target")]

IMAGES = sample_normal(4, 3, 4, 8)
KERNEL = sample_normal(3, 3, 8, 8) / 8


def apply_layer(x, kernel):
    return jnp.tanh(compute_reference_conv(x, kernel))


@jax.custom_jvp
def apply_layer_with_doubled_tangent(x, kernel):
    return apply_layer(x, kernel)


@apply_layer_with_doubled_tangent.defjvp
def compute_doubled_tangent(primals, tangents):
    y, dy = jax.jvp(apply_layer, primals, tangents)
    return y, 2 * dy


@jax.custom_vjp
def apply_layer_with_clipped_cotangent(x, kernel):
    return apply_layer(x, kernel)


apply_layer_with_clipped_cotangent.defvjp(
    lambda *primals: jax.vjp(apply_layer, *primals), lambda vjp_fn, dy: vjp_fn(dy.clip(-0.5, 0.5))
)


def apply_nested_layers(x, kernel):
    @jax.checkpoint
    def run_iteration(x, scale):
        return lax.cond(scale > 1, jax.jit(apply_layer), lambda x, _: -x, x, scale * kernel), None

    return lax.scan(run_iteration, x, jnp.arange(1, 4, dtype=x.dtype))[0]


@pytest.mark.parametrize(
    "layer_fn",
    [apply_nested_layers, apply_layer_with_doubled_tangent, apply_layer_with_clipped_cotangent],
)
def test_nested_jaxpr_is_rewritten_and_keeps_its_derivative(layer_fn):
    def apply_network(x, kernel):
        return layer_fn(compute_reference_conv(x, kernel[:1, :1]), kernel)

    assert_rewritten_correctly(apply_network, IMAGES, KERNEL)


def test_relu_keeps_zero_gradient_at_zero():
    def compute_loss(x):
        return jax.nn.relu(compute_reference_conv(x, KERNEL[:1, :1])).sum()

    gradient = jax.jit(jax.grad(hopejax.optimize_for_cpu(compute_loss)))(np.zeros_like(IMAGES))
    np.testing.assert_array_equal(gradient, 0)


def test_vmap_of_hessian_vector_product_matches_original():
    def compute_loss(kernel, x):
        y = jax.nn.silu(compute_reference_conv(x[None], kernel[:2, :2]))
        return lax.reduce_window(y, -np.inf, lax.max, (1, 2, 2, 1), (1, 1, 2, 1), "SAME").var()

    def compute_products(loss_fn):
        def compute_product(x):
            return jax.jvp(lambda kernel: jax.grad(loss_fn)(kernel, x), [KERNEL], [KERNEL])[1]

        return jax.jit(jax.vmap(compute_product))(IMAGES)

    actual = compute_products(hopejax.optimize_for_cpu(compute_loss))
    np.testing.assert_allclose(actual, compute_products(compute_loss), atol=1e-6)


def test_while_loop_with_callback_runs_each_iteration():
    counts = []

    def run_iteration(carry):
        jax.debug.callback(lambda count: counts.append(int(count)), carry[0], ordered=True)
        return carry[0] + 1, compute_reference_conv(carry[1], KERNEL[:1, :1])

    def apply_network(x):
        return lax.while_loop(lambda carry: carry[0] < 2, run_iteration, (0, x))[1]

    optimized_fn = hopejax.optimize_for_cpu(apply_network)
    assert "conv_general_dilated" not in list_primitive_names(optimized_fn, IMAGES)
    expected = IMAGES @ KERNEL[0, 0] @ KERNEL[0, 0]
    np.testing.assert_allclose(jax.jit(optimized_fn)(IMAGES), expected, atol=1e-5)
    jax.effects_barrier()
    assert counts == [0, 1]


def test_sharded_batch_needs_no_communication_but_sums():
    mesh = jax.make_mesh(
        (2,), ("batch",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    images = jax.device_put(sample_normal(4, 8, 8, 8), jax.NamedSharding(mesh, jax.P("batch")))

    def compute_loss(kernel, x):
        x = apply_layer(x, kernel)
        x = lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "SAME")
        return compute_reference_conv(x, kernel, (2, 2)).var()

    gradient_fn = jax.jit(jax.grad(hopejax.optimize_for_cpu(compute_loss)))
    executable = gradient_fn.lower(KERNEL, images).compile()
    expected = jax.jit(jax.grad(compute_loss))(KERNEL, np.asarray(images))
    np.testing.assert_allclose(executable(KERNEL, images), expected, atol=1e-6)
    for collective in ("all-gather", "all-to-all", "collective-permute"):
        assert collective not in executable.as_text()


def test_explicitly_sharded_function_keeps_its_program():
    mesh = jax.make_mesh((2,), ("batch",), devices=jax.devices("cpu")[:2])
    images = jax.device_put(IMAGES, jax.NamedSharding(mesh, jax.P("batch")))

    def apply_network(x):
        apply_fn = jax.shard_map(lambda x: apply_layer(x, KERNEL), out_specs=jax.P("batch"))
        return jax.nn.relu(apply_fn(x).transpose(0, 3, 1, 2)).sum(1)

    with jax.set_mesh(mesh):
        actual = list_primitive_names(hopejax.optimize_for_cpu(apply_network), images)
        assert actual == list_primitive_names(apply_network, images)
