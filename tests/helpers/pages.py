"""Extracts the Python examples of the manual's pages, with smaller networks and inputs."""

import re

from tests.helpers.paths import REPOSITORY_ROOT

# This is the config of the doctests' `runs/example`, whose compiled programs the pages share.
_NARROW_MLP = {
    '"mlp_hope", epochs=1, width=0.1)': (
        '"mlp_hope", epochs=1, width=0.125, variant="hope_input", input_projection=8)'
    )
}
# For each page, the replacements that make its examples cheaper.
_COST_REDUCTIONS = {
    "docs/api.md": _NARROW_MLP,
    "docs/dynamics.md": _NARROW_MLP,
    "docs/trained-models.md": {"epochs=2)": "epochs=2, dynamics_every=0)"},
    "docs/unsupervised.md": {"500": "50", "steps=100": "steps=5"},
}


def extract_python_blocks(page):
    """Returns the Python code blocks of `page`, which is relative to the repository's root."""
    text = (REPOSITORY_ROOT / page).read_text("utf-8")
    for original, replacement in _COST_REDUCTIONS.get(page, {}).items():
        assert original in text, f"{page} must contain {original!r}."
        text = text.replace(original, replacement)
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)
