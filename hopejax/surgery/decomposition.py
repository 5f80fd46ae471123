"""Computes the factors of one layer, or of a stack of layers, at a given rank."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hopejax.core.arrays import upcast_to_float32
from hopejax.core.factorization import PrincipalComponents
from hopejax.core.patches import validate_finite
from hopejax.surgery.arrays import call_or_infer_shapes, cast_and_shard, convert_factors
from hopejax.surgery.layouts import Factorization, KernelLayout
from hopejax.surgery.recording import LayerCall, sample_projection_inputs


class Layer(NamedTuple):
    """Holds a layer that can be factorized.

    Attributes:
        path: Path of the layer in its model.
        layout: Layout of the kernel.
        kernel: The unboxed kernel.
        bias: The unboxed bias, or None.
        calls: The recorded calls of each layer of the stack. They are empty without sample inputs.
    """

    path: str
    layout: KernelLayout
    kernel: Any
    bias: Any
    calls: list[list[LayerCall]]


class Factors(NamedTuple):
    """Holds the parameters of a factorized layer, with the dtype and sharding of the original.

    Attributes:
        factorization: Rank and layout of the two kernels.
        projection: Kernel of the projection, with orthonormal filters.
        model: Kernel of the model layer.
        bias: Bias of the model layer, or None.
        variance_kept: Fraction of the output variance that is retained, or None if it is unknown.
    """

    factorization: Factorization
    projection: Any
    model: Any
    bias: Any
    variance_kept: float | None


def _extract_kernel_matrices(layer: Layer, factorization: Factorization) -> np.ndarray:
    kernel = validate_finite(f"The kernel of {layer.path}", np.asarray(layer.kernel, np.float64))
    return factorization.split_matrices(kernel)


def compute_full_rank_factors(layer: Layer, factorization: Factorization) -> Factors:
    """Factorizes `layer` by a QR decomposition, for a `factorization` that has full rank."""
    factors = factorization.reshape_factors(
        *np.linalg.qr(_extract_kernel_matrices(layer, factorization))
    )
    projection, model = convert_factors(factorization, factors, layer.kernel)
    return Factors(factorization, projection, model, layer.bias, 1.0)


def compute_abstract_factors(layer: Layer, factorization: Factorization) -> Factors:
    """Factorizes `layer` at the rank of `factorization` by a truncated SVD in JAX.

    The kernel may be a tracer or a `jax.ShapeDtypeStruct`.
    """
    factors = call_or_infer_shapes(
        functools.partial(compute_truncated_svd, factorization), layer.kernel
    )
    projection, model = convert_factors(factorization, factors, layer.kernel)
    return Factors(factorization, projection, model, layer.bias, None)


@functools.partial(jax.jit, static_argnums=0)
def compute_truncated_svd(
    factorization: Factorization, kernel: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Computes the projection and model kernels by an SVD of `kernel` at `factorization.rank`."""
    mesh = jax.typeof(kernel).sharding.mesh
    if mesh.explicit_axes:  # Such a mesh rejects reshapes along sharded axes.
        kernel = jax.sharding.reshard(kernel, jax.NamedSharding(mesh, jax.P()))
    matrices = factorization.split_matrices(upcast_to_float32(kernel))
    left, singular_values, right = jnp.linalg.svd(matrices, full_matrices=False)
    rank = factorization.rank
    models = singular_values[..., :rank, None] * right[..., :rank, :]
    projection, model = factorization.reshape_factors(left[..., :rank], models)
    return projection.astype(kernel.dtype), model.astype(kernel.dtype)


class LayerComponents:
    """Computes the principal components of each group of each layer in a stack.

    Args:
        layer: The layer. Its recorded inputs, if any, weight the components.
        separable: Whether to split an S x T window into S x 1 and 1 x T.

    Attributes:
        residuals: Output variance that is lost at each rank from 0, shape (layers, full rank + 1).
        inlier_variances: Output variance of each layer without its outliers, shape (layers,).
    """

    def __init__(self, layer: Layer, separable: bool = False) -> None:
        self._layer = layer
        self._factorization = Factorization(layer.layout, separable=separable)
        self._components = []
        stacked_matrices = _extract_kernel_matrices(layer, self._factorization)
        for matrices, calls in zip(stacked_matrices, layer.calls, strict=True):
            samples: Any = [None] * len(matrices)
            if calls:
                samples = sample_projection_inputs(calls, self._factorization)
            for matrix, patches in zip(matrices, samples, strict=True):
                self._components.append(
                    PrincipalComponents(matrix, patches=patches, center=layer.bias is not None)
                )
        residuals = [components.compute_residual_variances() for components in self._components]
        self.residuals = np.reshape(residuals, (*stacked_matrices.shape[:2], -1)).sum(1)
        variances = [components.inlier_variance for components in self._components]
        self.inlier_variances = np.reshape(variances, stacked_matrices.shape[:2]).sum(1)

    def compute_retained_variance(self) -> np.ndarray:
        """Computes the fraction of the output variance retained at each rank, starting at rank 0.

        If the kernel stacks several layers, the result is the minimum over them.
        """
        totals = self.residuals[:, :1]
        return 1 - (self.residuals / np.where(totals > 0, totals, 1)).max(0)

    def compute_factors(self, rank: int) -> Factors:
        """Factorizes the layer at `rank`, and adjusts its bias to preserve the mean output."""
        layer = self._layer
        factorization = dataclasses.replace(self._factorization, rank=rank)
        zeros = np.zeros(factorization.matrix_shape[1])
        splits = [components.factorize(rank, zeros) for components in self._components]
        batch_shape = (layer.layout.layer_count, layer.layout.groups)
        projections = np.reshape([split.projection for split in splits], (*batch_shape, -1, rank))
        models = np.reshape([split.model for split in splits], (*batch_shape, rank, -1))
        factors = factorization.reshape_factors(projections, models)
        projection, model = convert_factors(factorization, factors, layer.kernel)
        bias = layer.bias
        if bias is not None:
            # A separable factorization has one offset for each column of the window.
            offsets = np.reshape(
                [split.bias for split in splits], (batch_shape[0], -1, bias.size // batch_shape[0])
            )
            values = np.asarray(bias, np.float64) + offsets.sum(1).reshape(bias.shape)
            bias = cast_and_shard(values, bias)
        variance_kept = float(self.compute_retained_variance()[rank])
        return Factors(factorization, projection, model, bias, variance_kept)
