"""The interface through which training and inference call any Flax image classifier."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import unfreeze

from hopejax import ops
from hopejax.core.axes import Axes
from hopejax.models.fingerprint import ModelFingerprint
from hopejax.rewriter.optimize import optimize_for_cpu
from hopejax.surgery.evaluation_mode import TRAIN_PARAMETER_NAMES

# Maps a collection's name, such as "params" or "batch_stats", to its pytree.
Variables = dict[str, Any]


class ModelAdapter:
    """Wraps a Linen module that maps images of one shape to logits.

    The parameters are stored and updated in float32, and are cast to the dtypes that the module
    declares when it is applied. `NnxModelAdapter` overrides the methods that are specific to Linen.

    Attributes:
        name: Name of the network, for messages.
        module: The module, without its variables.
        image_shape: (H, W, C) of the input.
        precision: Name of the activation dtype. For a custom network, which chooses its dtypes, it
            is a placeholder that checkpoints and sweep results store.
        is_custom: Whether the module is user-defined instead of built-in.
        signature: The fingerprint that identifies a custom network. None for a built-in one.
        classifier_paths: Paths of the variables whose shape depends on the number of classes.
        multiply_adds: Multiply-adds in the forward pass of one image, or None if unknown.
        needs_running_means: Whether to compute the batch norm statistics before the first step.
    """

    # Do not rename `predict`, `train` or `_init`. A lowered program contains its function's name,
    # and run directories store the digests of these programs.

    precision = "own precision"
    is_custom = False
    signature: ModelFingerprint | None = None
    classifier_paths: frozenset[str] = frozenset()
    multiply_adds: int | None = None
    needs_running_means = False

    def __init__(self, name: str, module: nn.Module, image_shape: tuple[int, int, int]) -> None:
        self.name = name
        self.module = module
        self.image_shape = image_shape

    @property
    def kernel_axes(self) -> Axes:
        """The module's `kernel_axes` attribute, or None if it has none."""
        return getattr(self.module, "kernel_axes", None)

    @functools.cached_property
    def shapes(self) -> Variables:
        """A pytree of `jax.ShapeDtypeStruct` for the variables, with parameters in float32."""
        return jax.eval_shape(_upcast_params, self._declared_shapes)

    def init_variables(self, seed: int) -> Variables:
        """Returns the initial variables for `seed`, as NumPy arrays."""
        return jax.device_get(self._jitted_init_fn(jax.random.key(seed)))

    def predict(self, variables: Variables, images: jax.Array) -> jax.Array:
        """Computes the float32 logits (N, classes) of normalized `images` (N, H, W, C)."""
        return self.apply_in_eval_mode(variables, images).astype(jnp.float32)

    def apply_in_eval_mode(self, variables: Variables, images: jax.Array, **kwargs: Any) -> Any:
        """Returns the result of `module.apply(variables, images, train=False, **kwargs)`."""
        return self._apply_module(variables, images, train=False, **kwargs)

    def create_eval_module(self, variables: Variables) -> Any:
        """Returns the module for users to call. Only an NNX module contains its `variables`."""
        return self.module

    def train(
        self, variables: Variables, images: jax.Array, key: jax.Array, step: jax.Array
    ) -> tuple[jax.Array, Variables]:
        """Computes the forward pass in training mode.

        Args:
            variables: All variable collections.
            images: Normalized images (N, H, W, C).
            key: PRNG key for dropout and any other RNG stream.
            step: Number of completed training steps.

        Returns:
            The float32 logits (N, classes), and the updated collections other than "params".
        """
        dropout_key, params_key = jax.random.split(key)
        # Flax derives a stream with any other name, such as "drop_path", from "params".
        rngs = {"dropout": dropout_key, "params": params_key}
        mutable = [name for name in variables if name != "params"]
        logits, updates = self._apply_module(
            variables, images, train=True, rngs=rngs, mutable=mutable
        )
        return logits.astype(jnp.float32), unfreeze(updates)

    def compute_batch_stats(self, variables: Variables, images: jax.Array) -> Any:
        """Computes the batch norm statistics of the batch `images`, with dropout disabled.

        Returns the "batch_stats" collection. The running statistics in `variables` do not affect
        it.
        """
        rngs = {"params": jax.random.key(0)}
        with nn.intercept_methods(_disable_dropout_and_momentum):
            _, updates = self._apply_module(
                variables, images, train=True, rngs=rngs, mutable=list(variables)
            )
        return unfreeze(updates["batch_stats"])

    def validate_predictions(self, stored: ModelFingerprint) -> None:
        """Raises `HopejaxError` if the module's outputs differ from the fingerprint `stored`.

        The base class performs no check.
        """

    def get_steps_per_call(self, batch_size: int) -> int:
        """Returns the number of training steps to compile into one call at `batch_size`."""
        return ops.get_platform_config().steps_per_call

    def downcast_params(self, params: Any) -> Any:
        """Returns low-precision copies of the kernels in `params`, or None to use `params` as is.

        The base class always returns None.
        """
        return None

    def merge_downcast_params(self, params: Any, downcast_kernels: Any) -> Any:
        """Replaces kernels in `params` by `downcast_kernels`, the result of `downcast_params`.

        The base class returns `params` unchanged.
        """
        return params

    def prepare_model_for_export(self, variables: Variables) -> tuple["ModelAdapter", Variables]:
        """Returns an adapter and a version of `variables` that are optimized for inference.

        They compute the same logits. The base class returns itself and `variables` unchanged.
        """
        return self, variables

    @functools.cached_property
    def _declared_shapes(self) -> Variables:
        return jax.eval_shape(self._init, jax.random.key(0))

    @functools.cached_property
    def _jitted_init_fn(self) -> Callable[[jax.Array], Variables]:
        # Cached for both the fingerprint and training: it can take longer to compile than a step.
        return jax.jit(lambda key: _upcast_params(self._init(key)))

    def _init(self, key: jax.Array) -> Variables:
        images = jnp.zeros((2, *self.image_shape))
        # A network may have layers that run only in training mode.
        variables = self.module.init(key, images, **self._get_mode_kwargs(train=True))
        variables = unfreeze(nn.meta.unbox(variables))
        return {name: tree for name, tree in variables.items() if not _is_sown_collection(tree)}

    def _apply_module(
        self, variables: Variables, images: jax.Array, train: bool, **kwargs: Any
    ) -> Any:
        params = jax.tree.map(
            lambda param, declared: param.astype(declared.dtype),
            variables["params"],
            self._declared_shapes["params"],
        )
        variables = variables | {"params": params}
        apply_fn = optimize_for_cpu(self.module.apply)
        return apply_fn(variables, images, **self._get_mode_kwargs(train), **kwargs)

    def _get_mode_kwargs(self, train: bool) -> dict[str, Any]:
        """Returns the keyword arguments that pass the training flag `train` to the module.

        The result is empty if the module's `__call__` takes only the images. A positional argument
        could bind to a parameter with the opposite meaning, such as `deterministic`.
        """
        parameter_names = list(inspect.signature(self.module.__call__).parameters)[1:]
        if not parameter_names:
            return {}
        keyword = next((name for name in parameter_names if name in TRAIN_PARAMETER_NAMES), "train")
        return {keyword: train}


def compute_moving_average_weight(count: jax.Array, min_weight: float) -> jax.Array:
    """Computes the weight of the next value in a moving average of `count` earlier values.

    The average is uniform at first, so that its initial value has no effect, and becomes
    exponential once the weight reaches `min_weight`.
    """
    return jnp.maximum(1 / (count + 1), min_weight)


def _upcast_params(variables: Variables) -> Variables:
    params = jax.tree.map(lambda param: jnp.asarray(param, jnp.float32), variables["params"])
    return variables | {"params": params}


def _is_sown_collection(collection: Any) -> bool:
    """Returns whether `collection` contains only tuples, which `Module.sow` stores."""
    leaves = jax.tree.leaves(collection, is_leaf=lambda node: isinstance(node, tuple))
    return bool(leaves) and all(isinstance(leaf, tuple) for leaf in leaves)


def _disable_dropout_and_momentum(next_fn: Any, args: tuple, kwargs: dict, context: Any) -> Any:
    """Skips `nn.Dropout` calls, and sets the momentum of `nn.BatchNorm` to 0.

    The arguments are those of an interceptor for `nn.intercept_methods`.
    """
    if context.method_name == "__call__" and isinstance(context.module, nn.Dropout):
        return args[0] if args else kwargs["inputs"]
    if isinstance(context.module, nn.BatchNorm):
        # The module is frozen, but this is a bound copy that `apply` discards when it returns.
        object.__setattr__(context.module, "momentum", 0.0)
    return next_fn(*args, **kwargs)
