"""Selects the layers of a model and their ranks, and factorizes them, for Linen and NNX alike."""

import dataclasses
import logging
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from hopejax.core.masks import Mask, flatten_with_paths, is_projection, match_paths, select_paths
from hopejax.support.system import limit_blas_threads
from hopejax.surgery.arrays import is_abstract
from hopejax.surgery.decomposition import (
    Factors,
    Layer,
    LayerComponents,
    compute_abstract_factors,
    compute_full_rank_factors,
)
from hopejax.surgery.layouts import (
    SEPARABLE,
    Factorization,
    KernelLayout,
    Rank,
    UnsupportedLayerError,
)
from hopejax.surgery.ranks import RankOption, compute_budget, list_rank_options, select_options
from hopejax.surgery.recording import SampleInputs, count_multiply_adds

logger = logging.getLogger("hopejax")

ALREADY_FACTORIZED = "it is the model layer of a layer that is already factorized"

# Maps a layer's path to its layout, kernel and bias, or raises `UnsupportedLayerError`.
type DescribeFn = Callable[[str], tuple[KernelLayout, Any, Any]]


@dataclasses.dataclass(frozen=True)
class Target:
    """Holds the validated arguments `rank`, `variance` and `compute` of `factorize_model`."""

    rank: Rank | Mapping[str, Rank] | None
    variance: float | None
    compute: float | None

    def __post_init__(self) -> None:
        given = {name: value for name, value in vars(self).items() if value is not None}
        if len(given) > 1:
            raise ValueError(f"Pass at most one of rank, variance and compute, got {given}.")
        for name, value in given.items():
            if isinstance(value, Mapping) and name == "rank":
                for path, rank in value.items():
                    _parse_rank(rank, f"rank[{path!r}]")
            elif name == "rank":
                _parse_rank(value, name)
            elif (
                isinstance(value, bool)
                or not isinstance(value, numbers.Real)
                or not 0 < float(value) <= 1
            ):
                raise ValueError(f"{name} must be a fraction in (0, 1], got {value!r}.")

    @property
    def min_variance(self) -> float | None:
        """`variance`, or None if it is 1, which requires the full rank whatever the weights are."""
        return None if self.variance == 1 else self.variance


def _parse_rank(value: Any, name: str = "rank") -> tuple[int, bool]:
    """Parses `value`, an integer or `(integer, "separable")`, into (rank, is_separable).

    `name` is the argument name in the ValueError that is raised for any other value.
    """
    separable = isinstance(value, list | tuple) and list(value[1:]) == [SEPARABLE]
    rank = value[0] if separable else value
    if isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or int(rank) < 1:
        raise ValueError(
            f"{name} must be a positive integer or a pair (integer, {SEPARABLE!r}), got {value!r}."
        )
    return int(rank), separable


def create_sample_inputs(
    inputs: Any, call_kwargs: Mapping[str, Any] | None, compute: float | None = None
) -> SampleInputs | None:
    """Bundles `inputs` and `call_kwargs` for a model call, or returns None without `inputs`.

    Raises ValueError if `inputs` is None although `call_kwargs` or the budget `compute` is set.
    """
    if inputs is not None:
        return SampleInputs(inputs, call_kwargs)
    if compute is not None:
        raise ValueError(
            f"compute={compute} requires inputs, which determine each layer's multiply-adds, got "
            "inputs=None."
        )
    if call_kwargs:
        raise ValueError(f"call_kwargs={call_kwargs} requires inputs, got inputs=None.")
    return None


def join_path(layer_path: str, name: str) -> str:
    """Returns the path of `name` in the layer at `layer_path`, which is empty for the root."""
    return f"{layer_path}/{name}" if layer_path else name


def _apply_mask(params: Any, paths: Sequence[str], mask: Mask, kernel_name: str) -> list[str]:
    """Returns the layer `paths` that `mask` selects in the parameter tree `params`.

    A layer is selected if `mask` matches its path, or that of its parameter `kernel_name`. If
    `mask` is None, all layers are selected.
    """
    if mask is None:
        return list(paths)
    if isinstance(mask, str | re.Pattern):
        kernel_paths = [join_path(path, kernel_name) for path in paths]
        matches = set(match_paths(mask, [*paths, *kernel_paths], "mask"))
    else:
        matches = set(select_paths(params, mask))
    selected = [path for path in paths if {path, join_path(path, kernel_name)} & matches]
    if not selected:
        raise ValueError(
            f"mask must select at least one layer, got {mask!r}. The layers are: "
            f"{', '.join(paths)}."
        )
    return selected


def select_pairs(params: Any, paths: Sequence[str], mask: Mask) -> list[str]:
    """Returns the paths of the projection/model layer pairs that `mask` selects.

    `paths` lists all modules that hold such a pair. A warning is logged for each projection kernel
    in `params` that is outside these modules.
    """
    pair_paths = set(paths)
    for path in filter(is_projection, flatten_with_paths(params)):
        if "/".join(path.split("/")[:-2]) not in pair_paths:
            logger.warning("Skipped %s: it is not inside a HopeConv or HopeDense.", path)
    return _apply_mask(params, paths, mask, "model/kernel")


def select_layers(params: Any, paths: Sequence[str], mask: Mask, target: Target) -> list[str]:
    """Returns the layer `paths` that `mask` selects in the parameter tree `params`.

    If `target.rank` is a mapping, only the paths among its keys are returned.

    Raises:
        ValueError: If there are no layers, `mask` selects none, or a key is not a selected path.
    """
    if not paths:
        raise ValueError(
            "The model must have a convolution or a dense layer, got no kernel among "
            f"its parameters {list(flatten_with_paths(params))}."
        )
    selected = _apply_mask(params, paths, mask, "kernel")
    if not isinstance(target.rank, Mapping):
        return selected
    for path in target.rank:
        if path not in selected:
            raise ValueError(
                f"Each key of rank must be the path of a selected layer, got {path!r}. The layers "
                f"are: {', '.join(selected)}."
            )
    return [path for path in selected if path in target.rank]


def factorize_layers(
    paths: Sequence[str],
    describe_fn: DescribeFn,
    target: Target,
    samples: SampleInputs | None,
) -> dict[str, Factors]:
    """Factorizes the layers at `paths`, and logs each one's rank or why it is skipped.

    Args:
        paths: Paths of the selected layers.
        describe_fn: Describes the layer at a path.
        target: The requested rank, variance fraction or multiply-add fraction.
        samples: The sample inputs, on which the model has run, or None.

    Returns:
        The factors by path, for the layers that are factorized.

    Raises:
        ValueError: If no layer is supported, or `target` cannot be met.
    """
    layers = []
    reasons = {}
    for path in paths:
        try:
            layers.append(_create_layer(path, *describe_fn(path), samples))
        except UnsupportedLayerError as error:
            reasons[path] = str(error)
    if reasons and (not layers or isinstance(target.rank, Mapping)):
        listing = "".join(f"\n  {path}: {reason}" for path, reason in reasons.items())
        raise ValueError(f"Cannot factorize the layers that mask and rank select:{listing}")
    for path, reason in reasons.items():
        logger.warning("Skipped %s: %s.", path, reason)
    if (target.min_variance or target.compute) and is_abstract([layer.kernel for layer in layers]):
        argument = f"compute={target.compute}" if target.compute else f"variance={target.variance}"
        raise ValueError(
            f"{argument} requires concrete parameter arrays, got tracers or ShapeDtypeStructs. "
            "Pass rank instead."
        )
    with limit_blas_threads():
        if target.compute is not None:
            factors = _factorize_layers_to_budget(layers, target.compute)
        else:
            factors = {layer.path: _factorize_layer(layer, target) for layer in layers}
    for path, layer_factors in factors.items():
        logger.info("Factorized %s: %s.", path, _format_factors(layer_factors))
    ranks = {path: value.factorization.rank_spec for path, value in factors.items()}
    logger.info("To rebuild this structure, pass rank=%s.", ranks)
    return factors


def _create_layer(
    path: str, layout: KernelLayout, kernel: Any, bias: Any, samples: SampleInputs | None
) -> Layer:
    if not jnp.issubdtype(kernel.dtype, jnp.floating) or not kernel.size:
        raise UnsupportedLayerError(
            "its kernel must be a non-empty floating-point array, got "
            f"dtype {kernel.dtype} and shape {kernel.shape}"
        )
    if bias is not None and bias.shape != layout.stack_shape + layout.output_shape:
        raise UnsupportedLayerError(
            f"its bias must have shape {layout.stack_shape + layout.output_shape} for a kernel of "
            f"shape {kernel.shape}, got {bias.shape}"
        )
    if samples is None:
        return Layer(path, layout, kernel, bias, [[]] * layout.layer_count)
    return Layer(path, layout, kernel, bias, samples.get_calls(path, kernel, layout))


def _format_factors(factors: Factors) -> str:
    factorization = factors.factorization
    parts = [f"rank {factorization.rank} of {factorization.full_rank}"]
    if factorization.separable:
        parts.append(SEPARABLE)
    if factors.variance_kept is not None:
        parts.append(f"{factors.variance_kept:.1%} of the variance")
    return ", ".join(parts)


def _factorize_layer(layer: Layer, target: Target) -> Factors:
    """Factorizes `layer` according to `target.rank` or `target.variance`, or else at full rank."""
    if target.min_variance is not None:
        components = LayerComponents(layer)
        is_sufficient = components.compute_retained_variance()[1:] >= target.min_variance
        return components.compute_factors(1 + int(np.argmax(is_sufficient)))
    rank_spec = target.rank[layer.path] if isinstance(target.rank, Mapping) else target.rank
    # No layer's full rank exceeds its kernel's size.
    rank, separable = _parse_rank(rank_spec or layer.kernel.size)
    if separable and not layer.layout.is_separable:
        if isinstance(target.rank, Mapping):
            raise ValueError(
                f"rank[{layer.path!r}] can be {SEPARABLE} only for an ungrouped convolution with "
                f"two spatial axes, got {layer.layout}."
            )
        separable = False
    full_rank = Factorization(layer.layout, separable=separable).full_rank
    factorization = Factorization(layer.layout, min(rank, full_rank), separable)
    if is_abstract(layer.kernel):
        return compute_abstract_factors(layer, factorization)
    if rank >= full_rank:
        return compute_full_rank_factors(layer, factorization)
    return LayerComponents(layer, separable).compute_factors(rank)


def _factorize_layers_to_budget(layers: Sequence[Layer], compute: float) -> dict[str, Factors]:
    """Factorizes `layers` to use at most the fraction `compute` of their multiply-adds.

    The ranks minimize the sum of the layers' relative errors. Returns the factors by path, omitting
    layers that stay unfactorized.
    """
    candidates = {}
    for layer in layers:
        if any(layer.calls):
            candidates[layer.path] = _list_candidates(layer)
        else:
            logger.warning("Skipped %s: the model does not call it on inputs.", layer.path)
    options = {path: [choice.option for choice in choices] for path, choices in candidates.items()}
    losses = {path: [choice.loss for choice in choices] for path, choices in candidates.items()}
    total_cost = sum(layer_options[0].multiply_adds for layer_options in options.values())
    indices = select_options(options, losses, compute_budget(options, total_cost, compute))
    factors = {}
    cost = 0
    for path, index in indices.items():
        selected = candidates[path][index]
        cost += selected.option.multiply_adds
        if selected.components is None:
            logger.info("Skipped %s: leaving it unfactorized gives a lower total error.", path)
        else:
            factors[path] = selected.components.compute_factors(selected.option.rank)
    logger.info("Multiply-adds of the selected layers: %d, originally %d.", cost, total_cost)
    return factors


class _Candidate(NamedTuple):
    """Holds one form of a layer.

    Attributes:
        option: Its rank and its multiply-adds.
        loss: Its relative output error, summed over the layers of a stack.
        components: The components that give its factors, or None to leave the layer unfactorized.
    """

    option: RankOption
    loss: float
    components: LayerComponents | None


def _list_candidates(layer: Layer) -> list[_Candidate]:
    """Lists the unfactorized `layer`, and then its cheaper factorizations, separable or not."""
    layout = layer.layout
    calls = [call for layer_calls in layer.calls for call in layer_calls]
    full_cost, _ = count_multiply_adds(calls, Factorization(layout))
    candidates = [_Candidate(RankOption(0, full_cost), 0.0, None)]
    can_separate = layout.is_separable and min(layout.input_shape[:2]) > 1
    variances = None
    for separable in [False, True] if can_separate else [False]:
        factorization = Factorization(layout, separable=separable)
        _, cost_per_rank = count_multiply_adds(calls, factorization)
        cheaper_options = list_rank_options(full_cost, cost_per_rank, factorization.full_rank)[1:]
        if not cheaper_options:
            continue
        components = LayerComponents(layer, separable)
        if variances is None:  # Both forms share one denominator, so that their errors compare.
            variances = components.inlier_variances[:, None] + np.finfo(np.float32).tiny
        relative_errors = (components.residuals / variances).sum(0)
        for option in cheaper_options:
            if option.rank <= factorization.full_rank:
                candidates.append(_Candidate(option, relative_errors[option.rank], components))
    return candidates
