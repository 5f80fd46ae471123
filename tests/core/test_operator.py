import math

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import hopejax
from hopejax import KernelAxes, OperatorPenalty


def compute_reference_penalty(kernel, strides, image_size=12):
    """Computes the penalty from the explicit matrix of the convolution on a periodic image."""
    *window, channels, filters = kernel.shape
    output_shape = [image_size // stride for stride in strides]
    matrix = np.zeros((*output_shape, filters, *[image_size] * len(window), channels))
    for position in np.ndindex(*output_shape):
        for tap in np.ndindex(*window):
            pixel = (np.multiply(position, strides) + tap).astype(int) % image_size
            matrix[(*position, slice(None), *pixel)] += kernel[tap].T
    matrix = matrix.reshape(math.prod(output_shape) * filters, -1)
    gram = matrix @ matrix.T if len(matrix) <= matrix.shape[1] else matrix.T @ matrix
    return np.square(gram - np.eye(len(gram))).sum() / math.prod(output_shape)


@pytest.mark.parametrize(
    "shape, strides",
    [
        ((3, 3, 3, 2), (1, 1)),
        ((3, 3, 2, 4), (1, 1)),  # more outputs than inputs
        ((3, 3, 2, 4), (2, 2)),
        ((5, 4, 1, 3), (2, 1)),  # shifts that a padding of 1 would miss
        ((1, 1, 2, 3), (2, 2)),  # pixels that no window covers
        ((5, 2, 3), (3,)),
        ((4, 3), ()),
    ],
)
def test_operator_penalty_matches_explicit_matrix(shape, strides, normal):
    kernel = normal(*shape) / 3
    assert_allclose(
        OperatorPenalty(strides)(kernel), compute_reference_penalty(kernel, strides), rtol=1e-5
    )


def test_operator_penalty_of_orthonormal_filters_is_zero_only_without_overlap(normal):
    kernel = hopejax.orthonormalize(normal(2, 2, 4, 3), True)
    assert OperatorPenalty(2)(kernel) < 1e-10 and OperatorPenalty(1)(kernel) > 0.1


def test_add_orthogonal_penalty_with_operator_matches_gradient_in_both_layouts(normal):
    kernel = normal(3, 3, 2, 4) / 3
    direction = normal(3, 3, 2, 4).astype(np.float64)
    params = {"flax": kernel, "torch": kernel.transpose(3, 2, 0, 1), "other": kernel}
    tx = hopejax.add_orthogonal_penalty(
        1.0,
        True,
        penalty={"other": hopejax.orthogonal_penalty, "": OperatorPenalty(2)},
        axes={"torch": KernelAxes(filters=0)},
    )
    grads, _ = jax.jit(tx.update)(optax.tree.zeros_like(params), tx.init(params), params)
    upper = compute_reference_penalty(kernel + 1e-5 * direction, (2, 2))
    lower = compute_reference_penalty(kernel - 1e-5 * direction, (2, 2))
    assert_allclose(np.vdot(np.asarray(grads["flax"]), direction), (upper - lower) / 2e-5, 1e-4)
    assert_allclose(grads["torch"].transpose(2, 3, 1, 0), grads["flax"], atol=1e-5)
    assert_allclose(grads["other"], jax.grad(hopejax.orthogonal_penalty)(kernel), atol=1e-6)


def test_operator_penalty_with_invalid_arguments_raises(normal):
    for strides in (0, 1.5, normal(3, 3, 2, 4)):
        with pytest.raises(ValueError, match="strides must be a positive integer"):
            OperatorPenalty(strides)
    with pytest.raises(ValueError, match="has 1 spatial axes"):
        OperatorPenalty((2, 2))(normal(3, 2, 4))
    with pytest.raises(TypeError, match=r"OperatorPenalty\(\)"):
        hopejax.add_orthogonal_penalty(1.0, penalty=OperatorPenalty)


def test_operator_penalty_of_large_kernel_is_deterministic(normal):
    """At this size, XLA's fused sum lost a part in about one call of 25."""
    kernel = normal(784, 200)
    expected = np.square(kernel.T.astype(np.float64) @ kernel - np.eye(200)).sum()
    values = [float(OperatorPenalty()(kernel)) for _ in range(500)]
    np.testing.assert_allclose(values, expected, rtol=1e-4)
