"""The built-in penalties, by name.

Attributes:
    PENALTIES: Maps each value of `config.penalty` to a function from a kernel (..., M) to a
        scalar, which can be passed to `hopejax.hope` as `penalty`.

Examples:
    >>> import jax.numpy as jnp
    >>> from hopejax.penalty import PENALTIES
    >>> list(PENALTIES)
    ['hope', 'soft_orthogonality', 'mutual_coherence', 'srip', 'operator']
    >>> print(PENALTIES["hope"](jnp.eye(3)))
    0.0
"""

from hopejax.core import penalties
from hopejax.core.operator import OperatorPenalty

PENALTIES: dict[str, penalties.Penalty] = {
    "hope": penalties.orthogonal_penalty,
    "soft_orthogonality": penalties.soft_orthogonality,
    "mutual_coherence": penalties.mutual_coherence,
    "srip": penalties.srip,
    "operator": OperatorPenalty(),  # stride 1; the trainer substitutes each layer's strides
}
