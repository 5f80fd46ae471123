"""Distillation: training a student to reproduce a teacher's outputs on unlabelled inputs."""

import itertools
import logging
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from tqdm import tqdm

from hopejax import ops
from hopejax.core.arrays import upcast_to_float32
from hopejax.core.axes import Axes
from hopejax.core.masks import is_projection, map_with_paths
from hopejax.rewriter.optimize import optimize_for_cpu
from hopejax.surgery.arrays import cast_and_shard
from hopejax.surgery.batches import Batch, split_batches
from hopejax.surgery.evaluation_mode import get_mode_kwargs
from hopejax.surgery.linen_params import get_applied_method, replace_params, validate_model
from hopejax.surgery.orthonormalization import find_pairs, orthonormalize_pairs

logger = logging.getLogger("hopejax")

DEFAULT_STEPS = 1000
DEFAULT_LEARNING_RATE = 3e-3
DEFAULT_BATCH_SIZE = 32
_WARMUP_FRACTION = 0.05


class DistillationResult(NamedTuple):
    """Holds the result of `minimize_output_error`.

    Attributes:
        params: The trained parameters, or the initial ones if `final_error` is not lower.
        initial_error: Mean squared error on the validation batches before training.
        final_error: That error after training.
    """

    params: Any
    initial_error: float
    final_error: float


class BoundModel(NamedTuple):
    """Holds a model of either Flax API as a pure function and its arrays.

    Attributes:
        apply_fn: Computes the outputs in evaluation mode from `params`, `state` and a batch.
        params: The trainable variables.
        state: The other variables, such as batch statistics.
    """

    apply_fn: Callable[[Any, Any, Batch], Any]
    params: Any
    state: Any


def distill_model(
    student: nn.Module,
    student_variables: Mapping[str, Any],
    teacher: nn.Module,
    teacher_variables: Mapping[str, Any],
    inputs: Any,
    *,
    steps: int = DEFAULT_STEPS,
    learning_rate: float = DEFAULT_LEARNING_RATE,
    batch_size: int = DEFAULT_BATCH_SIZE,
    seed: int = 0,
    call_kwargs: Mapping[str, Any] | None = None,
    axes: Axes = None,
) -> Any:
    """Trains a Linen model to reproduce the outputs of another, without labels.

    It minimizes the mean squared error of the outputs with Adam, with both models in evaluation
    mode, and then makes the student's projections orthonormal again. Some of `inputs` are held
    out, and if the error on them has not decreased, the result has the student's initial weights.
    The errors are logged, and no argument is modified.

    Args:
        student: The module to train, such as one from `factorize_model`.
        student_variables: Its variables, of which the collection "params" is trained.
        teacher: The module to imitate, with outputs of the same shapes.
        teacher_variables: Its variables.
        inputs: An array with the examples on its first axis, a tuple of them for a model with
            several arguments, or an iterable of such batches.
        steps: Number of training steps.
        learning_rate: Peak of a linear warm-up and a linear decay, relative to each parameter's
            root mean square.
        batch_size: Number of examples in each step, unless `inputs` is already batched.
        seed: Seed for sampling those examples.
        call_kwargs: Keyword arguments of both models' `apply`, such as `method`. Arguments named
            `train`, `training`, `is_training`, `deterministic` and `use_running_average` are set
            to evaluation mode by default.
        axes: The stack axes of hand-written HOPE layers whose shapes are ambiguous, as in `hope`.

    Returns:
        The student's new variables.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a number is out of range, `inputs` has too few examples, or the models'
            outputs differ in shape.

    Examples:
        >>> import flax.linen as nn
        >>> import hopejax
        >>> import jax
        >>> x = jax.random.normal(jax.random.key(0), (64, 4))
        >>> teacher = nn.Dense(2)
        >>> teacher_variables = teacher.init(jax.random.key(1), x)
        >>> student = hopejax.HopeDense(2, projection_features=2)
        >>> variables = student.init(jax.random.key(2), x)
        >>> variables = hopejax.distill_model(
        ...     student, variables, teacher, teacher_variables, x, steps=200, learning_rate=0.1
        ... )
        >>> errors = student.apply(variables, x) - teacher.apply(teacher_variables, x)
        >>> bool(abs(errors).max() < 0.01)
        True
    """
    bound_student = _bind_module("student", student, student_variables, call_kwargs)
    bound_teacher = _bind_module("teacher", teacher, teacher_variables, call_kwargs)
    params = distill_params(
        bound_student, bound_teacher, inputs, steps, learning_rate, batch_size, seed, axes
    )
    return replace_params(student_variables, params)


def _bind_module(
    name: str,
    module: nn.Module,
    variables: Mapping[str, Any],
    call_kwargs: Mapping[str, Any] | None,
) -> BoundModel:
    """Validates the argument `name` and its `variables`, and binds them in evaluation mode."""
    validate_model(module, variables, name)
    kwargs = dict(call_kwargs or {})
    kwargs = get_mode_kwargs(get_applied_method(module, kwargs), train=False) | kwargs

    def apply_module(params: Any, state: Any, batch: Batch) -> Any:
        return module.apply({**state, "params": params}, *batch, **kwargs)

    state = {collection: tree for collection, tree in variables.items() if collection != "params"}
    return BoundModel(apply_module, variables["params"], state)


def distill_params(
    student: BoundModel,
    teacher: BoundModel,
    inputs: Any,
    steps: int,
    learning_rate: float,
    batch_size: int,
    seed: int,
    axes: Axes,
) -> Any:
    """Returns the distilled `student.params`. The other arguments are as in `distill_model`."""
    _validate_integer("steps", steps, minimum=0)
    _validate_integer("batch_size", batch_size, minimum=1)
    _validate_integer("seed", seed, minimum=0)
    if not isinstance(learning_rate, numbers.Real):
        raise TypeError(f"learning_rate must be a number, got {learning_rate!r}.")
    if not 0 < learning_rate < math.inf:
        raise ValueError(f"learning_rate must be positive and finite, got {learning_rate}.")
    batches, validation_batches = split_batches(inputs, batch_size, seed)
    pairs = find_pairs(student.params, axes)
    paired_paths = {pair.projection_path for pair in pairs}
    if not steps:
        return student.params
    dtypes = jax.tree.map(jnp.result_type, student.params)

    def freeze_if_unpaired(path: str, leaf: jax.Array) -> jax.Array:
        # Without a model layer to absorb the change, a projection cannot be orthonormalized.
        is_frozen = is_projection(path) and path not in paired_paths
        return jax.lax.stop_gradient(leaf) if is_frozen else leaf

    def apply_student(params: Any, state: Any, batch: Batch) -> Any:
        params = jax.tree.map(jnp.astype, params, dtypes)
        params = map_with_paths(freeze_if_unpaired, params)
        return optimize_for_cpu(student.apply_fn)(params, state, batch)

    # The updates are below the resolution of bfloat16, so they are accumulated in float32.
    result = minimize_output_error(
        BoundModel(apply_student, jax.tree.map(upcast_to_float32, student.params), student.state),
        teacher._replace(apply_fn=optimize_for_cpu(teacher.apply_fn)),
        batches,
        validation_batches,
        steps,
        learning_rate,
        finalize_fn=lambda params: orthonormalize_pairs(params, pairs),
    )
    errors = f"from {result.initial_error:.3g} to {result.final_error:.3g}"
    if result.final_error < result.initial_error:
        logger.info("Distillation reduced the mean squared error on held-out inputs %s.", errors)
        return jax.tree.map(cast_and_shard, result.params, student.params)
    logger.warning(
        "Distillation with learning_rate=%g changed the mean squared error on held-out inputs %s, "
        "so the student keeps its initial weights.",
        learning_rate,
        errors,
    )
    return student.params


def _validate_integer(name: str, value: Any, minimum: int) -> None:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be >= {minimum}, got {value}.")


def minimize_output_error(
    student: BoundModel,
    teacher: BoundModel,
    batches: Iterable[Batch],
    validation_batches: Iterable[Batch],
    steps: int,
    learning_rate: float,
    finalize_fn: Callable[[Any], Any] = lambda params: params,
) -> DistillationResult:
    """Minimizes the mean squared error between the outputs of `student` and `teacher`.

    Args:
        student: The model to train.
        teacher: The model to imitate.
        batches: The training batches, of which at most `steps` are read.
        validation_batches: The held-out batches, which are read once, after training.
        steps: Number of Adam steps, at least 1.
        learning_rate: Peak of a linear warm-up and a linear decay, relative to each parameter's
            root mean square.
        finalize_fn: Transforms the trained parameters before they are validated.
    """
    optimizer = _create_optimizer(steps, learning_rate)
    # As arguments, the arrays are not embedded in the compiled program.
    constants = jax.device_put((student.state, teacher.params, teacher.state))

    @jit_with_full_precision
    def apply_step(
        params: Any, opt_state: Any, constants: Any, batch: Batch
    ) -> tuple[Any, Any, jax.Array]:
        student_state, teacher_params, teacher_state = constants
        targets = teacher.apply_fn(teacher_params, teacher_state, batch)

        def compute_loss(params: Any) -> jax.Array:
            return _compute_squared_error(student.apply_fn(params, student_state, batch), targets)

        loss, grads = jax.value_and_grad(compute_loss)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    params = student.params
    opt_state = jax.jit(optimizer.init)(params)
    loss = None
    batches = itertools.islice(batches, steps)
    for batch in tqdm(batches, "Distilling", steps, unit="step", leave=False, disable=None):
        jax.block_until_ready(loss)  # The progress bar must count completed steps.
        params, opt_state, loss = apply_step(params, opt_state, constants, batch)
    params = finalize_fn(params)

    held_out = list(validation_batches)

    def compute_validation_error(params: Any) -> float:
        # Reusing the step for its loss avoids compiling a second program.
        losses = [apply_step(params, opt_state, constants, batch)[2] for batch in held_out]
        return float(sum(losses)) / len(losses)

    initial_error = compute_validation_error(student.params)
    final_error = compute_validation_error(params)
    best_params = params if final_error < initial_error else student.params
    return DistillationResult(best_params, initial_error, final_error)


def _compute_squared_error(outputs: Any, targets: Any) -> jax.Array:
    """Sums the mean squared errors of the floating-point arrays in two trees of equal shapes."""
    output_arrays = _list_float_arrays(outputs)
    target_arrays = _list_float_arrays(targets)
    output_shapes = [array.shape for array in output_arrays]
    target_shapes = [array.shape for array in target_arrays]
    if output_shapes != target_shapes or not output_shapes:
        raise ValueError(
            "student and teacher must return floating-point arrays of the same shapes, got "
            f"{output_shapes} and {target_shapes}."
        )
    errors = [
        jnp.square(output - target).mean()
        for output, target in zip(output_arrays, target_arrays, strict=True)
    ]
    return sum(errors[1:], errors[0])


def _list_float_arrays(tree: Any) -> list[jax.Array]:
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return [upcast_to_float32(x) for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)]


def _create_optimizer(steps: int, learning_rate: float) -> optax.GradientTransformation:
    """Creates Adam with a linear warm-up to `learning_rate`, and a linear decay over `steps`."""
    boundaries = jnp.array([0, _WARMUP_FRACTION * steps, steps])
    values = jnp.array([0, learning_rate, 0])
    return optax.chain(
        optax.scale_by_adam(b2=0.99),
        optax.scale_by_param_block_rms(),  # The layers' weights differ widely in scale.
        # The schedule is evaluated at the midpoint of each step, so that no step has a rate of 0.
        optax.scale_by_learning_rate(lambda step: jnp.interp(step + 0.5, boundaries, values)),
    )


def jit_with_full_precision(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `fn` with the platform's compiler options, and without TF32."""

    def call_with_full_precision(*args: Any) -> Any:
        with ops.use_full_precision():
            return fn(*args)

    return jax.jit(call_with_full_precision, compiler_options=ops.get_compiler_options())
