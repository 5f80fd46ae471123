import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import hopejax
from hopejax.analysis import dynamics
from tests.helpers.arrays import sample_normal
from tests.helpers.reference import compute_gradient, compute_penalty


def test_trace_kernel_with_loss_returns_the_kernel_at_each_step():
    kernel = sample_normal(6, 4)
    tx = hopejax.hope(optax.sgd(0.1), 1.0, normalize=False)
    history = dynamics.trace_kernel(tx, kernel, 3, lambda kernel, _: kernel.sum())
    assert history.shape == (4, 6, 4)
    updated_kernel = kernel - 0.1 * (1 + compute_gradient(kernel))
    assert_allclose(history[:2], [kernel, updated_kernel], atol=1e-6)


def test_plot_dynamics_with_one_history_draws_cosines_singular_values_and_norms():
    history = sample_normal(4, 6, 4)
    cosine_axes, singular_value_axes, norm_axes = dynamics.plot_dynamics({"run": history}).axes
    mean_cosines = [compute_penalty(kernel) / 6 for kernel in history]
    assert_allclose(cosine_axes.lines[0].get_ydata(), mean_cosines, rtol=1e-5)
    max_singular_values = np.linalg.norm(history, 2, (1, 2))
    assert_allclose(singular_value_axes.lines[1].get_ydata(), max_singular_values, rtol=1e-5)
    min_norms = np.linalg.norm(history, axis=1).min(1)
    assert_allclose(norm_axes.lines[0].get_ydata(), min_norms, rtol=1e-5)


def test_patch_variance_loss_with_matched_filter_is_minus_one():
    image = sample_normal(2, 2, 3)
    loss_fn = dynamics.patch_variance_loss(image[None], size=2)
    matched_filter = 7 * (image - image.mean())[..., None]
    assert jax.jit(loss_fn)(matched_filter, jax.random.key(0)) == pytest.approx(-1)


def test_plot_floors_draws_one_series_per_label():
    figure = dynamics.plot_floors([0.1, 1], {"a": [0.01, 0.2]}, "rate")
    assert_allclose(figure.axes[0].lines[0].get_xydata(), [[0.1, 0.01], [1, 0.2]])
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["a"]
