"""Loads a user-defined network from a file, and validates that it can be trained."""

import contextlib
import functools
import inspect
import runpy
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from hopejax import ops
from hopejax.core.masks import flatten_with_paths, get_nnx_type
from hopejax.errors import HopejaxError
from hopejax.models.adapter import ModelAdapter, Variables
from hopejax.models.fingerprint import (
    GRADIENTS,
    OUTPUTS,
    TRAINING_OUTPUTS,
    ModelFingerprint,
    compute_digest,
    compute_environment_digest,
)
from hopejax.models.import_isolation import is_library_path, isolate_imports
from hopejax.models.numeric_checks import compute_checksums
from hopejax.models.programs import Program, lower_program
from hopejax.support.disk import expand_local_path
from hopejax.support.text import escape_control_characters

# Maps the number of classes to a Linen module, or that number and `rngs` to an NNX module.
NetworkFactory = Callable[..., Any]

_TRACED_BATCH_SIZE = 3
# Keyed by the programs' digests, so that the trials of a sweep compile the programs only once.
_checksum_cache: dict[tuple[str, ...], dict[str, str]] = {}


@contextlib.contextmanager
def wrap_user_errors(message: str) -> Iterator[None]:
    """Converts an exception in the context to a one-line `HopejaxError`.

    Args:
        message: Prefix of the error message, naming the operation that failed. The innermost source
            location in the user's files and the exception's type and first line are appended.

    Raises:
        HopejaxError: For any exception other than `MemoryError`.
    """
    try:
        yield
    except (HopejaxError, MemoryError):
        raise
    except Exception as error:
        location = ""
        for frame in traceback.extract_tb(error.__traceback__):
            if not frame.filename.startswith("<") and not is_library_path(frame.filename):
                location = f" ({frame.filename}, line {frame.lineno})"
        cause = str(error).strip().partition("\n")[0]
        raise HopejaxError(f"{message}{location}: {type(error).__name__}: {cause}") from error


def run_referenced_file(field: str, reference: str, module_name: str) -> dict[str, Any]:
    """Executes the file of `reference`, "FILE.py:NAME", as `module_name`, and returns its globals.

    Raises:
        HopejaxError: If `reference` is malformed, or if the file is missing or raises an exception.
            The message names the config field `field`.
    """
    file_name, _, name = reference.rpartition(":")
    if not file_name or not name.isidentifier():
        raise HopejaxError(f"{field} must have the form FILE.py:NAME, got {reference!r}.")
    path = expand_local_path(file_name).absolute()
    if not path.is_file():
        raise HopejaxError(
            f"{field} must name an existing Python file, got {reference!r}: {file_name} does not "
            "exist or is not a regular file."
        )
    with isolate_imports(path.parent), wrap_user_errors(f"Cannot import {file_name}"):
        return runpy.run_path(str(path), run_name=module_name)


def load_network_factory(reference: str) -> NetworkFactory:
    """Executes the Python file in `reference`, and returns the class or function that it names.

    Args:
        reference: "FILE.py:NAME". The file can import the modules in its directory.

    Returns:
        The callable NAME, which should be a `NetworkFactory`.

    Raises:
        HopejaxError: If `reference` is malformed, or if the file is missing, raises an exception
            or does not define NAME.
    """
    namespace = run_referenced_file("network", reference, "hopejax_own_network")
    file_name, _, name = reference.rpartition(":")
    if not callable(namespace.get(name)):
        class_names = [
            key
            for key, value in namespace.items()
            if isinstance(value, type) and issubclass(value, _get_module_types())
        ]
        hint = f" Its Flax modules are: {', '.join(class_names)}." if class_names else ""
        raise HopejaxError(
            f"network must name a class or function in its file, got {reference!r}: {file_name} "
            f"defines no class or function {name}.{hint}"
        )
    return namespace[name]


def _get_module_types() -> tuple[Any, ...]:
    return nn.Module, get_nnx_type("Module")


def _unwrap_partial(factory: NetworkFactory) -> Any:
    return factory.func if isinstance(factory, functools.partial) else factory


def _is_nnx_factory(factory: NetworkFactory) -> bool:
    """Returns whether `factory` is a subclass of `nnx.Module`, or a function that takes `rngs`."""
    unwrapped = _unwrap_partial(factory)
    if isinstance(unwrapped, type):
        return issubclass(unwrapped, get_nnx_type("Module"))
    return callable(factory) and "rngs" in inspect.signature(factory).parameters


class CustomModelAdapter(ModelAdapter):
    """Adapts the Linen module that a user-defined factory returns.

    Create it with `create_custom_adapter`, which validates the output shape.

    Args:
        factory: Maps the number of classes to a Linen module.
        num_classes: Number of classes.
        image_shape: (H, W, C) of the input.

    Raises:
        HopejaxError: If `factory` is a module instance, fails, or does not return a Linen module.
    """

    is_custom = True

    def __init__(
        self, factory: NetworkFactory, num_classes: int, image_shape: tuple[int, int, int]
    ) -> None:
        if isinstance(factory, _get_module_types()):
            raise HopejaxError(
                "network must be a module class, or a function from the number of classes to a "
                f"module, got an instance of {type(factory).__name__}. Pass the class instead."
            )
        self._factory = factory
        self._num_classes = num_classes
        name = getattr(_unwrap_partial(factory), "__name__", "")
        module = self._create_module(name)
        if not name.isidentifier():  # A lambda, or a callable without a name.
            name = type(module).__name__
        super().__init__(name, module, image_shape)

    def _create_module(self, name: str) -> Any:
        """Calls the factory and validates its result. Error messages refer to it as `name`."""
        call = f"{name}({self._num_classes})"
        with wrap_user_errors(f"Cannot create the network {call}"):
            module = self._factory(self._num_classes)
        if not isinstance(module, nn.Module):
            raise HopejaxError(
                f"The network {call} must return a Flax Linen module, got {type(module)}. A "
                "function that returns an NNX module must have a parameter named rngs."
            )
        return module

    @functools.cached_property
    def classifier_paths(self) -> frozenset[str]:  # type: ignore[override]
        """The paths of the variables whose shape changes if one class is added."""
        num_classes = self._num_classes + 1
        with wrap_user_errors(f"Cannot initialize {self.name} with {num_classes} classes"):
            resized = type(self)(self._factory, num_classes, self.image_shape)
            shapes = _get_shapes_by_path(self.shapes)
            resized_shapes = _get_shapes_by_path(resized.shapes)
        return frozenset(path for path in shapes if shapes[path] != resized_shapes.get(path))

    @functools.cached_property
    def signature(self) -> ModelFingerprint:  # type: ignore[override]
        """The `ModelFingerprint` that identifies the network's computation.

        Computing it raises `HopejaxError` if the training mode or the gradient cannot be traced.
        """
        images = _create_abstract_images(self.image_shape)
        key = jax.random.key(0)
        with wrap_user_errors(f"Cannot call {self.name} in training mode"):
            programs = {
                "prediction": _lower_network_program(self.predict, self.shapes, images),
                "training": _lower_network_program(self.train, self.shapes, images, key, 0),
                "initialization": _lower_network_program(self._init, key),
            }
        with wrap_user_errors(f"Cannot compute the gradient of {self.name}"):
            programs["gradient"] = _lower_network_program(
                self._compute_checked_values, self.shapes, images
            )
            digests = {name: compute_digest(program.text) for name, program in programs.items()}
            constants = {name: program.constants_digest for name, program in programs.items()}
            uses_half_precision = programs["gradient"].uses_half_precision
            cache_key = (*digests.values(), *constants.values())
            if cache_key not in _checksum_cache:
                _checksum_cache[cache_key] = compute_checksums(
                    self._compute_checked_values,
                    self.init_variables(seed=0),
                    self.image_shape,
                    uses_half_precision,
                )
        axes = dict(self.kernel_axes) if isinstance(self.kernel_axes, Mapping) else self.kernel_axes
        return ModelFingerprint(
            name=self.name,
            variables=compute_digest(_get_shapes_by_path(self.shapes)),
            environment=compute_environment_digest(),
            declarations=compute_digest([axes, uses_half_precision]),
            checksums=_checksum_cache[cache_key],
            constants=constants,
            **digests,
        )

    def validate_predictions(self, stored: ModelFingerprint) -> None:
        """Raises `HopejaxError` if the module's outputs differ from the fingerprint `stored`."""
        images = _create_abstract_images(self.image_shape)
        program = _lower_network_program(self.predict, self.shapes, images)
        constants = {"prediction": program.constants_digest}
        if stored.has_equal_program("prediction", compute_digest(program.text), constants):
            return
        # Checksums require compilation, so compute them only if there are some to compare with.
        checksums = self.signature.checksums if stored.checksums else None
        if stored.has_different_outputs(checksums):
            raise HopejaxError(
                f"The network {self.name} matches the run's parameter shapes, but computes other "
                f"outputs than {escape_control_characters(stored.name)} did in the run. Pass the "
                "network that the run was trained with."
            )

    # Do not rename this method: stored digests cover its lowered program, which contains the name.
    def _compute_checked_values(self, variables: Variables, images: jax.Array) -> dict[str, Any]:
        """Computes the arrays that `compute_checksums` summarizes, for `variables` and `images`.

        Returns:
            A dict of the evaluation-mode outputs, the training-mode outputs and the parameter
            gradients.
        """

        def compute_loss(params: Any) -> tuple[jax.Array, Any]:
            outputs = self.train(
                variables | {"params": params}, images, jax.random.key(0), jnp.int32(0)
            )
            logits = outputs[0]
            # Unlike the gradient of cross-entropy, these weights do not depend on the logits.
            weights = jnp.cos(jnp.arange(logits.size, dtype=jnp.float32)).reshape(logits.shape)
            return jnp.vdot(logits, weights), outputs

        gradients, outputs = jax.grad(compute_loss, has_aux=True)(variables["params"])
        return {
            OUTPUTS: self.predict(variables, images),
            TRAINING_OUTPUTS: outputs,
            GRADIENTS: gradients,
        }


def _lower_network_program(function: Callable[..., Any], *arguments: Any) -> Program:
    with ops.use_target_platform("gpu"):  # Faster to trace than the CPU's operations.
        return lower_program(function, *arguments)


def _create_abstract_images(image_shape: tuple[int, int, int]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((_TRACED_BATCH_SIZE, *image_shape), jnp.float32)


def _get_shapes_by_path(tree: Any) -> dict[str, tuple[int, ...]]:
    return {path: leaf.shape for path, leaf in flatten_with_paths(tree).items()}


def create_custom_adapter(
    factory: NetworkFactory, num_classes: int, image_shape: tuple[int, int, int]
) -> ModelAdapter:
    """Creates the adapter of a user-defined network, and validates its output shape by tracing.

    Only prediction is traced here. Training reads the adapter's `signature` before it writes any
    file, and that traces the training mode and the gradient.

    Args:
        factory: A Linen or NNX module's class, or a function with the same parameters.
        num_classes: Number of classes.
        image_shape: (H, W, C) of the input.

    Returns:
        A `CustomModelAdapter`.

    Raises:
        HopejaxError: If the module cannot be created or called, or does not return logits
            (N, num_classes).
    """
    adapter_type = CustomModelAdapter
    if _is_nnx_factory(factory):
        from hopejax.models.nnx_adapter import NnxModelAdapter  # Importing NNX is slow.

        adapter_type = NnxModelAdapter
    adapter = adapter_type(factory, num_classes, image_shape)
    images = _create_abstract_images(image_shape)
    expected_shape = (_TRACED_BATCH_SIZE, num_classes)
    with wrap_user_errors(
        f"Cannot call {adapter.name} as (images, train) on images of shape {image_shape}"
    ):
        outputs = jax.eval_shape(adapter.apply_in_eval_mode, adapter.shapes, images)
        if getattr(outputs, "shape", None) != expected_shape:
            raise HopejaxError(
                f"{adapter.name} must return logits of shape {expected_shape} for "
                f"{_TRACED_BATCH_SIZE} images and {num_classes} classes, got "
                f"{jax.tree.map(jnp.shape, outputs)}."
            )
    return adapter
