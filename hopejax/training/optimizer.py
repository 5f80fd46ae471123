"""Creates the optimizer of a config: SGD, AdamW, Muon or a custom one, with HOPE's constraint."""

from collections.abc import Mapping
from typing import Any

import optax
from ml_collections import ConfigDict

from hopejax.config.fields import uses_constraint, uses_penalty_constraint
from hopejax.config.validation import format_suggestion, parse_layer_betas
from hopejax.core.fusion import allow_fusion
from hopejax.core.masks import flatten_with_paths, map_with_paths
from hopejax.core.operator import OperatorPenalty
from hopejax.errors import HopejaxError
from hopejax.models.adapter import ModelAdapter
from hopejax.models.frozen import FrozenBackboneAdapter
from hopejax.models.kernels import (
    AxesByPath,
    build_exact_pattern,
    get_kernel_names,
    get_selection_kwargs,
    is_kernel,
    resolve_kernel_axes,
)
from hopejax.models.probing import LayerInputProbe
from hopejax.penalty import PENALTIES
from hopejax.training.custom_parts.optimizer import CustomOptimizer
from hopejax.training.schedules import create_beta_schedule, create_learning_rate_schedule
from hopejax.transforms import hope, scale_by_muon, stiefel


def create_optimizer(
    config: ConfigDict,
    steps_per_epoch: int,
    adapter: ModelAdapter,
    kernels: AxesByPath,
    custom_optimizer: CustomOptimizer | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Creates `config.optimizer`, with the orthogonality constraint of a HOPE variant.

    Args:
        config: The run's config.
        steps_per_epoch: Number of training steps in an epoch, for the schedules.
        adapter: The model.
        kernels: Axes of the constrained kernels, by path.
        custom_optimizer: Replaces the built-in optimizer, its schedule and its weight decay.

    Returns:
        The gradient transformation, whose `update` takes the loss as `value`.

    Raises:
        HopejaxError: If the config's penalty or Muon does not apply to the model's kernels.
    """
    learning_rate = create_learning_rate_schedule(config, steps_per_epoch)
    optimizer: optax.GradientTransformation
    if custom_optimizer:
        optimizer = optax.GradientTransformationExtraArgs(
            custom_optimizer.init, custom_optimizer.update
        )
    elif config.optimizer == "muon":
        optimizer = _create_muon(config, learning_rate, adapter, kernels)
    elif config.optimizer == "adamw":
        optimizer = _create_adamw(config, learning_rate)
    else:
        optimizer = _create_sgd(config, learning_rate)

    if isinstance(adapter, FrozenBackboneAdapter):
        # The step passes only the classifier to `update`.
        init_fn = optimizer.init
        optimizer = optimizer._replace(
            init=lambda params: init_fn(adapter.select_classifier(params))
        )
    if not uses_constraint(config):
        return optax.with_extra_args_support(optimizer)
    if uses_stiefel_constraint(config):
        constrained = stiefel(optimizer, **get_selection_kwargs(kernels))
    else:
        constrained = hope(
            optimizer,
            **get_penalty_kwargs(config, steps_per_epoch, adapter, kernels),
            normalize=None if config.normalize_filters else False,
            **get_selection_kwargs(kernels),
        )
        constrained = _flatten_hope_state(constrained)
    # A custom optimizer may reduce the constraint's products, as clipping does, and needs barriers.
    return constrained if custom_optimizer else _omit_barriers(constrained)


def uses_stiefel_constraint(config: ConfigDict) -> bool:
    """Returns whether `config` keeps its kernels orthonormal by Stiefel manifold optimization."""
    return uses_constraint(config) and config.constraint == "stiefel"


def get_penalty_kwargs(
    config: ConfigDict, steps_per_epoch: int, adapter: ModelAdapter, kernels: AxesByPath
) -> dict[str, Any]:
    """Builds the keyword arguments `beta` and `penalty` of `hopejax.hope` from `config`.

    Args:
        config: The run's config.
        steps_per_epoch: Number of training steps in an epoch, for the beta schedules.
        adapter: The model.
        kernels: Axes of the constrained kernels, by path.

    Returns:
        A dict with "beta", the schedules of the penalty coefficient by path pattern, and "penalty",
        the orthogonality penalty. They are 0 and None if `config` uses no penalty.
    """
    if not uses_penalty_constraint(config):
        return {"beta": 0.0, "penalty": None}

    def create_mean_loss_schedule(initial_beta: float) -> optax.Schedule:
        schedule = create_beta_schedule(config, steps_per_epoch, initial_beta)
        return lambda step: schedule(step) / float(config.beta_batch_size)

    path_by_name = {name: path for path, name in get_kernel_names(kernels).items()}
    betas = {}
    for name, initial_beta in parse_layer_betas(config.beta_by_layer).items():
        if name not in path_by_name:
            raise HopejaxError(
                f"config.beta_by_layer must name constrained layers, got {name!r}."
                f"{format_suggestion(name, path_by_name)}"
            )
        betas[build_exact_pattern(path_by_name[name])] = create_mean_loss_schedule(initial_beta)
    betas[""] = create_mean_loss_schedule(config.beta)

    penalty: Any = PENALTIES[config.penalty]
    if isinstance(penalty, OperatorPenalty):
        penalty = _create_operator_penalties(adapter, kernels)
    return {"beta": betas, "penalty": penalty}


def _create_operator_penalties(
    adapter: ModelAdapter, kernels: AxesByPath
) -> dict[str, OperatorPenalty]:
    """Creates an `OperatorPenalty` for each constrained kernel, with the strides of its layer.

    Args:
        adapter: The model, which is traced to find the strides.
        kernels: Axes of the constrained kernels, by path.

    Returns:
        The penalties, keyed by a regular expression that matches exactly the kernel's path.
    """
    geometries = LayerInputProbe(adapter, kernels).get_geometries()
    penalties = {}
    for path in kernels:
        if path not in geometries:
            raise HopejaxError(
                "config.penalty=operator requires each constrained kernel to belong to a dense "
                "layer, or to a convolution without dilation whose groups are declared in "
                f"kernel_axes, got {path}. Exclude that kernel with config.mask, or set a "
                "different config.penalty."
            )
        penalties[build_exact_pattern(path)] = OperatorPenalty(geometries[path].strides)
    return penalties


def _create_kernel_mask(params: Any) -> Any:
    return map_with_paths(is_kernel, params)


def _create_sgd(config: ConfigDict, learning_rate: optax.Schedule) -> optax.GradientTransformation:
    """Creates SGD with the schedule `learning_rate`, and the momentum and weight decay of `config`.

    Checkpoints store the optimizer state under the keys "decay", "rate" and "momentum", so these
    names must not change.
    """
    return optax.named_chain(
        ("decay", optax.add_decayed_weights(config.weight_decay, mask=_create_kernel_mask)),
        # optax.sgd scales after the momentum instead, which differs when the learning rate decays.
        ("rate", optax.scale_by_learning_rate(learning_rate)),
        ("momentum", optax.trace(config.momentum, nesterov=config.optimizer != "sgd")),
    )


def _create_adamw(
    config: ConfigDict, learning_rate: optax.Schedule
) -> optax.GradientTransformation:
    adamw = optax.adamw(
        learning_rate, config.momentum, weight_decay=config.weight_decay, mask=_create_kernel_mask
    )
    return optax.named_chain(("adamw", adamw))


def _resolve_muon_axes(adapter: ModelAdapter, constrained_axes: AxesByPath) -> AxesByPath:
    """Returns the axes of the kernels that Muon updates, by path.

    Args:
        adapter: The model. Muon updates all its kernels except the classifier's.
        constrained_axes: Axes of the constrained kernels, by path. The axes of the other kernels
            are declared by the model, or are inferred.
    """
    params = adapter.shapes["params"]
    paths = [
        path
        for path, array in flatten_with_paths(params).items()
        if path.endswith("kernel")
        and is_kernel(path, array)
        and f"params/{path}" not in adapter.classifier_paths
    ]
    # A single KernelAxes describes the constrained kernels only.
    declared_axes = adapter.kernel_axes if isinstance(adapter.kernel_axes, Mapping) else None
    unconstrained_paths = [path for path in paths if path not in constrained_axes]
    unconstrained_axes = resolve_kernel_axes(params, unconstrained_paths, declared_axes, infer=True)
    axes = constrained_axes | unconstrained_axes
    return {path: axes[path] for path in paths}


def _create_muon(
    config: ConfigDict,
    learning_rate: optax.Schedule,
    adapter: ModelAdapter,
    constrained_axes: AxesByPath,
) -> optax.GradientTransformation:
    """Creates Muon for the hidden layers' kernels, with SGD for all other parameters.

    Args:
        config: The run's config.
        learning_rate: SGD's schedule. Muon's is rescaled to `config.muon_learning_rate`.
        adapter: The model.
        constrained_axes: Axes of the constrained kernels, by path.
    """
    muon_axes = _resolve_muon_axes(adapter, constrained_axes)

    def label_params(params: Any) -> Any:
        return map_with_paths(lambda path, _: "muon" if path in muon_axes else "sgd", params)

    learning_rate_ratio = config.muon_learning_rate / config.learning_rate
    muon = optax.chain(
        scale_by_muon(config.momentum, config.muon_shape_factor, muon_axes),
        optax.add_decayed_weights(config.muon_weight_decay),
        optax.scale_by_learning_rate(lambda step: learning_rate_ratio * learning_rate(step)),
    )
    optimizers = {"muon": muon, "sgd": _create_sgd(config, learning_rate)}
    return optax.named_chain(("rules", optax.partition(optimizers, label_params)))


def _flatten_hope_state(
    optimizer: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """Wraps `optimizer`, a result of `hope`, so that its state is the dict in a checkpoint."""

    def flatten_state(state: Any) -> dict[str, Any]:
        penalty_state, inner_states, norm_state = state
        return {"penalty": penalty_state, **inner_states, "normalize": norm_state}

    def init(params: Any) -> dict[str, Any]:
        return flatten_state(optimizer.init(params))

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        inner_states = dict(state)
        penalty_state = inner_states.pop("penalty")
        norm_state = inner_states.pop("normalize")
        nested_state = (penalty_state, inner_states, norm_state)
        updates, new_state = optimizer.update(updates, nested_state, params, **extra_args)
        return updates, flatten_state(new_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _omit_barriers(
    optimizer: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """Wraps `optimizer` so that its update is traced without XLA optimization barriers.

    `core/fusion.py` inserts the barriers to prevent a data race in reductions that are fused with
    matrix products. They are unnecessary here, because the updated parameters are outputs of the
    train step, and no reduction can fuse with the products that compute them.
    """

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        with allow_fusion():
            return optimizer.update(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(optimizer.init, update)
