"""The adapter of a user-defined NNX network. It is imported only for such a network."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from hopejax.errors import HopejaxError
from hopejax.models.adapter import Variables
from hopejax.models.custom import CustomModelAdapter, wrap_user_errors
from hopejax.models.nnx_state import ModuleTemplate, extract_variables
from hopejax.rewriter.optimize import optimize_for_cpu
from hopejax.surgery.evaluation_mode import TRAIN_PARAMETER_NAMES, get_mode_kwargs


class NnxModelAdapter(CustomModelAdapter):
    """Wraps the NNX module that `factory(num_classes, rngs=rngs)` returns.

    Each call runs on a new copy of the module, whose RNG streams derive from the call's key. The
    attribute `module` is a copy whose arrays are `jax.ShapeDtypeStruct`.
    """

    # As in the base classes, do not rename `train` or `_init`: stored digests cover their names.

    def apply_in_eval_mode(self, variables: Variables, images: jax.Array, **kwargs: Any) -> Any:
        """Calls the module with `variables` on `images` in evaluation mode, forwarding `kwargs`."""
        return self.call_in_eval_mode(self.create_eval_module(variables), images, **kwargs)

    def create_eval_module(self, variables: Variables) -> Any:
        """Creates a module with the arrays in `variables`, and sets it to evaluation mode."""
        module = self._template.create_module(variables, jax.random.key(0))
        module.eval()
        return module

    def call_in_eval_mode(self, module: Any, images: jax.Array, **kwargs: Any) -> Any:
        """Calls `module`, a result of `create_eval_module`, on `images`, forwarding `kwargs`."""
        kwargs |= self._get_call_kwargs(False, jax.random.key(1))
        return optimize_for_cpu(module)(images, **kwargs)

    def train(
        self, variables: Variables, images: jax.Array, key: jax.Array, step: jax.Array
    ) -> tuple[jax.Array, Variables]:
        """Computes the float32 logits of `images` in training mode, and the updated collections.

        The module has the arrays in `variables`, and its RNG streams derive from `key`. `step` is
        unused.
        """
        logits, updates = self._apply_in_train_mode(variables, images, key)
        return logits.astype(jnp.float32), updates

    def compute_batch_stats(self, variables: Variables, images: jax.Array) -> Any:
        """Computes the "batch_stats" of `images` for the weights in `variables`.

        Dropout is disabled, and the batch norm momentum is 0, which discards the running averages.
        """
        _, updates = self._apply_in_train_mode(
            variables, images, jax.random.key(0), _disable_dropout_and_momentum
        )
        return updates["batch_stats"]

    def _create_module(self, name: str) -> Any:
        def create_template(key: jax.Array) -> None:
            module = self._call_factory(key)
            if not isinstance(module, nnx.Module):
                raise HopejaxError(
                    f"The network {name} takes rngs, so it must return an NNX module, got "
                    f"{type(module)}."
                )
            self._template = ModuleTemplate(module)

        with wrap_user_errors(f"Cannot create the network {name}({self._num_classes}, rngs=rngs)"):
            jax.eval_shape(create_template, jax.random.key(0))
            return self._template.create_abstract_module()

    def _call_factory(self, key: jax.Array) -> Any:
        # Constructors are written to run eagerly, so values that do not depend on `key` must be
        # concrete. The trainer replicates the parameters, and has no mesh for their annotations.
        with jax.ensure_compile_time_eval(), nnx.use_eager_sharding(False):
            return self._factory(self._num_classes, rngs=nnx.Rngs(key))

    def _init(self, key: jax.Array) -> Variables:
        return extract_variables(self._call_factory(key))

    def _apply_in_train_mode(
        self,
        variables: Variables,
        images: jax.Array,
        key: jax.Array,
        modify_fn: Callable[[nnx.Module], None] | None = None,
    ) -> tuple[jax.Array, Variables]:
        module_key, call_key = jax.random.split(key)
        module = self._template.create_module(variables, module_key)
        kwargs = self._get_call_kwargs(True, call_key)
        # A module with a mode parameter keeps the layers that it has frozen in its constructor.
        if kwargs.keys().isdisjoint(TRAIN_PARAMETER_NAMES):
            module.train()
        if modify_fn:
            modify_fn(module)
        logits = optimize_for_cpu(module)(images, **kwargs)
        return logits, self._template.extract_updates(module, variables)

    def _get_call_kwargs(self, train: bool, key: jax.Array) -> dict[str, Any]:
        """Returns the mode and `rngs` keyword arguments that the module's `__call__` declares.

        Args:
            train: Whether to select training mode.
            key: PRNG key from which `rngs` is created.

        Raises:
            HopejaxError: If `__call__` has a parameter with a boolean default, but no mode
                parameter such as `train`.
        """
        parameters = inspect.signature(self.module.__call__).parameters
        kwargs: dict[str, Any] = get_mode_kwargs(self.module.__call__, train=train)
        flags = [name for name in parameters if isinstance(parameters[name].default, bool)]
        if flags and not kwargs:  # Its default could silently select one mode for all calls.
            raise HopejaxError(
                f"{self.name}.__call__ must have a parameter named train if it has boolean "
                f"parameters, got {', '.join(flags)}. Rename the one that selects the mode, or add "
                "train."
            )
        if "rngs" in parameters:
            kwargs["rngs"] = nnx.Rngs(key)
        return kwargs


def _disable_dropout_and_momentum(module: nnx.Module) -> None:
    """Sets the rate of each `nnx.Dropout` and the momentum of each `nnx.BatchNorm` to zero."""
    module.set_attributes(nnx.Dropout, rate=0.0, raise_if_not_found=False, graph=True)
    module.set_attributes(nnx.BatchNorm, momentum=0.0, raise_if_not_found=False, graph=True)
