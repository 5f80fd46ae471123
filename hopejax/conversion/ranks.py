"""Low-rank factorization of a network, with ranks that minimize the error for a compute budget."""

import math
from collections.abc import Sequence

import jax
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from hopejax.config import validate_config
from hopejax.conversion.calibration_images import CalibrationImages
from hopejax.conversion.components import compute_components, estimate_losses
from hopejax.conversion.distillation import distill_layers
from hopejax.conversion.source_model import Params, SourceModel
from hopejax.conversion.teacher import Teacher
from hopejax.core.factorization import SplitKernel
from hopejax.errors import HopejaxError
from hopejax.factory import create_layer_specs
from hopejax.models import transformer
from hopejax.models.costs import (
    Shape,
    compute_layer_costs,
    compute_transformer_costs,
    count_multiply_adds,
)
from hopejax.models.specs import (
    LayerSpec,
    LinearSpec,
    ModelLayerSpec,
    ProjectionSpec,
    ResidualSpec,
    TransformerSpec,
    get_named_layers,
    split_layer,
)
from hopejax.surgery.ranks import (
    MIN_ALIGNED_SIZE,
    RANK_MULTIPLE,
    RankOption,
    allocate_ranks,
    compute_budget,
    list_rank_options,
)
from hopejax.variants import format_ranks

MAX_DEFAULT_STEPS = 3000
_MAX_DEFAULT_MULTIPLY_ADDS = 2.2e13  # Of the teacher, over all steps.
_CROP_SIZE = 128  # For the same compute, many small crops fit better than few large ones.
_LEARNING_RATE = 1e-3
# A few images activate only some of a late layer's features. So the weight of the isotropic prior
# and the level of the distillation's noise both rise with depth, from 0 to this value.
_MAX_REGULARIZATION = 0.6
# Factorizing the convolution on the pixels saves multiply-adds, but no time.
_MIN_INPUT_CHANNELS = 4


def factorize_to_budget(
    source_model: SourceModel, images: CalibrationImages, compute: float, steps: int | None
) -> tuple[ConfigDict, Params]:
    """Factorizes the layers of `source_model` to fit a budget of multiply-adds, and distills them.

    Args:
        source_model: The network to convert.
        images: The calibration images.
        compute: Maximum fraction of the source's multiply-adds.
        steps: Number of distillation steps, or None for `MAX_DEFAULT_STEPS`, or fewer if the
            network is large.

    Returns:
        The config of the factorized network, and its weights with batch norm folded.

    Raises:
        HopejaxError: If `source_model` is already factorized, or `compute` is unreachable.
    """
    if source_model.config.ranks:
        raise HopejaxError(
            f"compute < 1 requires an unfactorized source, got {source_model.name} with "
            f"config.ranks={source_model.config.ranks!r}. Convert the network that it was "
            "converted from."
        )
    source_layers = source_model.layers
    image_shape = source_model.image_shape
    depth = _compute_backbone_depth(source_layers)
    options = _list_layer_options(source_layers[:depth], image_shape)
    total_cost = count_multiply_adds(source_layers, image_shape)
    try:
        budget = compute_budget(options, total_cost, compute, source_model.name)
    except ValueError as error:
        raise HopejaxError(str(error)) from None

    has_convolution = any(map(_is_convolutional, source_layers))
    crop_size = _CROP_SIZE if has_convolution else max(image_shape)
    teacher = Teacher(source_model, depth, images, crop_size)
    regularization = {
        path: _MAX_REGULARIZATION * number / len(options) for number, path in enumerate(options, 1)
    }
    factors = _compute_factors(teacher, options, budget, regularization)
    if isinstance(source_layers[0], TransformerSpec):
        ranks, params = _insert_transformer_factors(source_model, list(options), factors)
    else:
        ranks, params = _insert_model_layer_factors(source_model, factors)

    config = _create_factorized_config(source_model.config, ranks)
    layers = create_layer_specs(config, len(source_model.class_names))
    backbone = layers[: _compute_backbone_depth(layers)]
    if steps is None:
        affordable_steps = math.ceil(_MAX_DEFAULT_MULTIPLY_ADDS / teacher.batch_multiply_adds)
        steps = min(MAX_DEFAULT_STEPS, affordable_steps)
    return config, distill_layers(teacher, backbone, params, steps, _LEARNING_RATE, regularization)


def _compute_factors(
    teacher: Teacher,
    options: dict[str, list[RankOption]],
    budget: float,
    prior_weights: dict[str, float],
) -> dict[str, SplitKernel]:
    """Selects among the `options` of the teacher's layers within `budget`, and factorizes them."""
    fraction = budget / sum(choices[0].multiply_adds for choices in options.values())
    probe_ranks = {}
    for path, (unfactorized, *choices) in options.items():
        cost = fraction * unfactorized.multiply_adds
        closest = min(choices, key=lambda x: abs(x.multiply_adds - cost), default=unfactorized)
        probe_ranks[path] = closest.rank or 1
    components = compute_components(teacher, prior_weights)
    ranks = allocate_ranks(options, estimate_losses(teacher, components, probe_ranks), budget)
    params = flatten_dict(jax.device_get(teacher.params), sep="/")
    return {
        path: components[path].factorize(rank, params[f"{path}/bias"])
        for path, rank in ranks.items()
    }


def _is_convolutional(layer: LayerSpec) -> bool:
    return isinstance(layer, ResidualSpec) or (isinstance(layer, LinearSpec) and layer.size > 0)


def _compute_backbone_depth(layers: Sequence[LayerSpec]) -> int:
    """Counts the `layers` up to the last convolution or, if there is none, before the classifier.

    Dense layers after convolutions are cheap, and a few images are insufficient to fit them.
    """
    depths = [depth for depth, layer in enumerate(layers, 1) if _is_convolutional(layer)]
    return depths[-1] if depths else len(layers) - 1


def _list_layer_options(
    layers: Sequence[LayerSpec], image_shape: Shape
) -> dict[str, list[RankOption]]:
    """Lists the rank options of each factorizable layer, by path, in execution order."""
    if isinstance(layers[0], TransformerSpec):
        return _list_transformer_options(layers[0], image_shape)
    costs = compute_layer_costs(layers, image_shape)
    options = {}
    previous_layer = None
    for name, layer in get_named_layers(layers):
        input_shape, full_cost = costs[name]
        has_projection = isinstance(previous_layer, ProjectionSpec) and previous_layer.stride == 1
        is_input_convolution = layer.size and input_shape[2] < _MIN_INPUT_CHANNELS
        previous_layer = layer
        if not isinstance(layer, ModelLayerSpec) or has_projection or is_input_convolution:
            continue
        cost_per_rank = count_multiply_adds(split_layer(layer, 1), input_shape)
        options[name] = list_rank_options(full_cost, cost_per_rank, layer.features)
        if layer.features >= MIN_ALIGNED_SIZE:  # These networks are converted for speed.
            options[name] = [option for option in options[name] if option.rank % RANK_MULTIPLE == 0]
    return options


def _list_transformer_options(
    spec: TransformerSpec, image_shape: Shape
) -> dict[str, list[RankOption]]:
    shapes = spec.config.kernel_shapes
    costs = compute_transformer_costs(spec, image_shape)
    rank_one_spec = TransformerSpec(spec.config, tuple((path, 1) for path in shapes))
    rank_one_costs = compute_transformer_costs(rank_one_spec, image_shape)
    return {
        f"{transformer.MODULE_NAME}/{path}": list_rank_options(
            costs[path].multiply_adds, rank_one_costs[path].multiply_adds, min(shape)
        )
        for path, shape in shapes.items()
    }


def _create_factorized_config(source_config: ConfigDict, ranks: dict[int, int]) -> ConfigDict:
    fields = {**source_config, "mask": "", "ranks": format_ranks(ranks)}
    if source_config.variant == "baseline":
        fields.update(variant="hope", projections="")
    return validate_config(fields)


def _insert_model_layer_factors(
    source_model: SourceModel, factors: dict[str, SplitKernel]
) -> tuple[dict[int, int], Params]:
    """Returns the ranks by layer number, and the weights with `factors` in place of their layers.

    All projections are renumbered.
    """
    params = dict(source_model.params)
    ranks = {}
    projections = []
    for name, layer in get_named_layers(source_model.layers):
        if isinstance(layer, ProjectionSpec):
            projections.append(params[name])
        elif name in factors:
            ranks[int(name.removeprefix("model_"))] = factors[name].rank
            projections.append(factors[name].params["projection"])
            params[name] = factors[name].params["model"]
    for number, projection_params in enumerate(projections, 1):
        params[f"projection_{number}"] = projection_params
    return ranks, params


def _insert_transformer_factors(
    source_model: SourceModel, paths: list[str], factors: dict[str, SplitKernel]
) -> tuple[dict[int, int], Params]:
    """Returns the ranks by position in `paths`, from 1, and the weights with `factors` inserted."""
    params = flatten_dict(source_model.params, sep="/")
    ranks = {}
    for number, path in enumerate(paths, 1):
        if path in factors:
            ranks[number] = factors[path].rank
            del params[f"{path}/kernel"], params[f"{path}/bias"]
            params[path] = factors[path].params
    return ranks, unflatten_dict(params, sep="/")
