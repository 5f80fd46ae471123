"""Distillation of Flax NNX models."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from hopejax.core.axes import Axes
from hopejax.surgery.batches import Batch
from hopejax.surgery.distillation import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_LEARNING_RATE,
    DEFAULT_STEPS,
    BoundModel,
    distill_params,
)
from hopejax.surgery.evaluation_mode import get_mode_kwargs


def distill_model[Model: nnx.Module](
    student: Model,
    teacher: nnx.Module,
    inputs: Any,
    *,
    steps: int = DEFAULT_STEPS,
    learning_rate: float = DEFAULT_LEARNING_RATE,
    batch_size: int = DEFAULT_BATCH_SIZE,
    seed: int = 0,
    call_kwargs: Mapping[str, Any] | None = None,
    axes: Axes = None,
) -> Model:
    """Trains a copy of an NNX model to reproduce the outputs of another, without labels.

    It minimizes the mean squared error of the outputs with Adam, with both models in evaluation
    mode, and then makes the student's projections orthonormal again. Some of `inputs` are held
    out, and if the error on them has not decreased, the result has the student's initial weights.
    The errors are logged, and no argument is modified.

    Args:
        student: The model to train, such as one from `factorize_model`.
        teacher: The model to imitate, with outputs of the same shapes.
        inputs: An array with the examples on its first axis, a tuple of them for a model with
            several arguments, or an iterable of such batches.
        steps: Number of training steps.
        learning_rate: Peak of a linear warm-up and a linear decay, relative to each parameter's
            root mean square.
        batch_size: Number of examples in each step, unless `inputs` is already batched.
        seed: Seed for sampling those examples.
        call_kwargs: Keyword arguments of both models' calls. Arguments named `train`, `training`,
            `is_training`, `deterministic` and `use_running_average` are set to evaluation mode by
            default.
        axes: The stack axes of hand-written HOPE layers whose shapes are ambiguous, as in `hope`.

    Returns:
        A copy of `student`, in the same mode, with new values in each `nnx.Param`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a number is out of range, `inputs` has too few examples, or the models'
            outputs differ in shape.

    Examples:
        >>> import jax
        >>> from flax import nnx
        >>> from hopejax.nnx import HopeDense, distill_model
        >>> x = jax.random.normal(jax.random.key(0), (64, 4))
        >>> teacher = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        >>> student = HopeDense(4, 2, projection_features=2, rngs=nnx.Rngs(1))
        >>> student = distill_model(student, teacher, x, steps=200, learning_rate=0.1)
        >>> bool(abs(student(x) - teacher(x)).max() < 0.01)
        True
    """
    bound_student = _bind_model("student", student, call_kwargs)
    bound_teacher = _bind_model("teacher", teacher, call_kwargs)
    params = distill_params(
        bound_student, bound_teacher, inputs, steps, learning_rate, batch_size, seed, axes
    )
    distilled = nnx.clone(student)
    nnx.update(distilled, params)
    return distilled


def _bind_model(name: str, model: nnx.Module, call_kwargs: Mapping[str, Any] | None) -> BoundModel:
    """Validates the argument `name`, and splits a copy of it that is in evaluation mode."""
    if not isinstance(model, nnx.Module) or not callable(model):
        raise TypeError(
            f"{name} must be a callable flax.nnx.Module, got {type(model).__name__}. For Linen "
            "models, use hopejax.distill_model."
        )
    kwargs = get_mode_kwargs(model.__call__, train=False) | dict(call_kwargs or {})
    copy = nnx.clone(model)
    copy.eval()
    graphdef, state = nnx.split(copy)
    params, state = nnx.split_state(state, nnx.Param, ...)

    def apply_model(params: Any, state: Any, batch: Batch) -> Any:
        # A call may modify Variables, such as RNG counts, so it gets copies.
        return nnx.merge(graphdef, params, state, copy=True)(*batch, **kwargs)

    return BoundModel(apply_model, params, state)
