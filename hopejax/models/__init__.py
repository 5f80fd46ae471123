"""The built-in networks, and the adapters through which training calls any network."""

from hopejax.models.network import Network
from hopejax.models.specs import NETWORKS, get_named_layers, layer_table
from hopejax.variants import VARIANTS, is_hope

__all__ = ["NETWORKS", "VARIANTS", "Network", "get_named_layers", "is_hope", "layer_table"]
