"""The adapter that trains only the classifier of a built-in network, on precomputed features."""

from typing import Any

import jax

from hopejax.core.arrays import matmul
from hopejax.models.adapter import Variables
from hopejax.models.builtin import BuiltinModelAdapter
from hopejax.models.network import Network


class FrozenBackboneAdapter(BuiltinModelAdapter):
    """Applies the classifier of a built-in `Network` to the results of `compute_features`.

    Its variables are those of the whole network, so its checkpoints load like any others.

    Attributes:
        classifier_name: Name of the last layer, such as "model_1".
    """

    def __init__(self, name: str, module: Network, image_shape: tuple[int, int, int]) -> None:
        super().__init__(name, module, image_shape)
        self.classifier_name = list(self._layers)[-1]

    @property
    def num_features(self) -> int:
        """The number of inputs of the classifier."""
        return self.shapes["params"][self.classifier_name]["kernel"].shape[0]

    def select_classifier(self, params: Any) -> Any:
        """Returns `params` without the layers of the backbone."""
        return {self.classifier_name: params[self.classifier_name]}

    def predict(self, variables: Variables, images: jax.Array) -> jax.Array:
        """Computes the float32 logits (N, classes) from `images`, which are features (N, F)."""
        classifier = variables["params"][self.classifier_name]
        return matmul(images, classifier["kernel"]) + classifier["bias"]

    def train(
        self, variables: Variables, images: jax.Array, key: jax.Array, step: jax.Array
    ) -> tuple[jax.Array, Variables]:
        """Returns the logits of `predict`, and the collections other than "params" unchanged."""
        collections = {name: tree for name, tree in variables.items() if name != "params"}
        return self.predict(variables, images), collections

    def downcast_params(self, params: Any) -> None:
        """Returns None, because the classifier trains in float32."""
