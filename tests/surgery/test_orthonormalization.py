import numpy as np
import pytest

from hopejax import KernelAxes
from hopejax.surgery.orthonormalization import find_pairs, orthonormalize_pairs

# The projection's name, each kernel's shape and subscripts, and the axes that `hope` would need.
# `l` labels the layers, `g` the groups and `m` the rank. A pair in parentheses is one axis.
LAYOUTS = {
    "dense": ("projection", "cm", "mk", None),
    "convolution": ("projection", "stcm", "uvmk", None),
    "grouped HopeConv": ("projection", "stc(gm)", "uvm(gk)", None),
    "attention query": ("projection", "cm", "mhk", None),
    "stacked query": ("projection_stack1", "lcm", "lmhk", None),
    "stacked attention output": ("projection_stack1", "lhcm", "l1mk", None),
    "stacked groups": ("projection_stack2", "lgstcm", "l11m(gk)", None),
    "stacked along axis 1": ("projection", "clm", "mlk", KernelAxes(stack=1)),
}
SIZES = dict(zip("1ghlmstuvck", [1, 2, 2, 3, 3, 2, 3, 2, 2, 5, 4], strict=True))


def create_kernel(rng, subscripts):
    """Returns a random kernel, and its shape with one axis for each label."""
    labels = subscripts.replace("(", "").replace(")", "")
    shape = [SIZES[label] for label in labels]
    kernel = rng.standard_normal(shape)
    return kernel.reshape(*shape[:-2], -1) if "(" in subscripts else kernel, shape, labels


@pytest.mark.parametrize("layout", LAYOUTS)
def test_orthonormalize_pairs_preserves_product_and_orthonormalizes_each_matrix(layout):
    name, projection_subscripts, model_subscripts, axes = LAYOUTS[layout]
    rng = np.random.default_rng(0)
    projection, projection_shape, left = create_kernel(rng, projection_subscripts)
    model, model_shape, right = create_kernel(rng, model_subscripts)
    params = {name: {"projection_kernel": projection}, "model": {"kernel": model}}
    result = orthonormalize_pairs(params, find_pairs(params, axes))

    def multiply_kernels(params):
        first = params[name]["projection_kernel"].reshape(projection_shape)
        second = params["model"]["kernel"].reshape([size for size in model_shape if size > 1])
        outputs = "".join(sorted(set(left + right) - {"m", "1"}))
        return np.einsum(f"{left},{right.replace('1', '')}->{outputs}", first, second)

    np.testing.assert_allclose(multiply_kernels(result), multiply_kernels(params), atol=1e-12)
    kernel = result[name]["projection_kernel"].reshape(projection_shape)
    batch_labels = "".join(label for label in "lg" if label in left)
    grams = np.einsum(f"{left},{left.replace('m', 'n')}->{batch_labels}mn", kernel, kernel)
    np.testing.assert_allclose(grams - np.eye(SIZES["m"]), 0, atol=1e-12)


def test_orthonormalize_pairs_with_overcomplete_projection_orthonormalizes_rows():
    rng = np.random.default_rng(0)
    projection = rng.standard_normal((2, 5))
    model = rng.standard_normal((5, 3))
    params = {"projection": {"projection_kernel": projection}, "model": {"kernel": model}}
    result = orthonormalize_pairs(params, find_pairs(params))
    rows = result["projection"]["projection_kernel"]
    np.testing.assert_allclose(rows @ rows.T, np.eye(2), atol=1e-12)
    np.testing.assert_allclose(rows @ result["model"]["kernel"], projection @ model)
