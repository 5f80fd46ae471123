"""Edits of a custom network are detected, in one environment and across library upgrades."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest

import hopejax
from hopejax.errors import HopejaxError
from hopejax.models import custom
from hopejax.models.custom import create_custom_adapter
from hopejax.models.fingerprint import ModelFingerprint, upgrade_fingerprint
from hopejax.versions import get_library_versions
from tests.helpers.networks import BatchNormNet

pytestmark = pytest.mark.slow


class EditableNet(nn.Module):
    classes: int
    edit: str = ""
    dtype: str = "float32"

    @property
    def kernel_axes(self):
        return hopejax.KernelAxes(groups=2) if self.edit == "axes" else None

    @nn.compact
    def __call__(self, x, train):
        x = x.reshape(x.shape[0], -1)
        if self.edit == "rounding":
            x = x / 3 * 1.5 * 2
        bias_init = nn.initializers.constant(0.01 if self.edit == "bias_init" else 0)
        x = nn.Dense(8, bias_init=bias_init, dtype=self.dtype)(x)
        x = nn.BatchNorm(not train, momentum=0.9 if self.edit == "momentum" else 0.99)(x)
        if self.edit == "stop_gradient":
            x = jax.lax.stop_gradient(x)
        x = nn.silu(x) if self.edit == "activation" else nn.relu(x)
        x = nn.Dropout(0.11 if self.edit == "dropout" else 0.1, deterministic=not train)(x)
        # A zero-initialized classifier makes the initial logits independent of all the above.
        return nn.Dense(self.classes, kernel_init=nn.initializers.zeros)(x)


@functools.cache
def create_adapter(edit="", dtype="float32"):
    return create_custom_adapter(
        functools.partial(EditableNet, edit=edit, dtype=dtype), 3, (4, 4, 1)
    )


def simulate_upgrade(fingerprint):
    programs = dict.fromkeys(("prediction", "training", "initialization", "gradient"), "other")
    return fingerprint._replace(environment="other", **programs)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ("bias_init", "initial weights"),
        ("activation", "outputs"),
        ("dropout", "outputs in training"),
        ("momentum", "outputs in training"),
        ("stop_gradient", "gradients"),
        ("axes", "kernel_axes or precision"),
    ],
)
def test_find_difference_after_edit_names_what_changed(edit, expected):
    original = create_adapter().signature
    edited = create_adapter(edit).signature
    assert original.find_difference(edited) == expected
    assert simulate_upgrade(original).find_difference(edited) == expected


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_find_difference_after_upgrade_ignores_rounding(dtype):
    original = simulate_upgrade(create_adapter(dtype=dtype).signature)
    assert original.find_difference(create_adapter("rounding", dtype).signature) is None


def test_find_difference_in_half_precision_detects_edits():
    original = simulate_upgrade(create_adapter(dtype="bfloat16").signature)
    assert original.find_difference(create_adapter().signature) == "kernel_axes or precision"
    edited = create_adapter("stop_gradient", "bfloat16").signature
    assert original.find_difference(edited) == "gradients"


def test_find_difference_without_stored_checksums_compares_variables(caplog):
    current = create_adapter().signature
    stored = ModelFingerprint(*simulate_upgrade(current)[:5])
    assert stored.find_difference(current) is None
    assert "Cannot verify" in caplog.text
    assert stored._replace(variables="other").find_difference(current) == "variables"


class ConvNet(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x):
        x = hopejax.HopeConv(8, 4)(hopejax.Projection(4, (3, 3))(x))
        return nn.Dense(self.classes)(x.mean((1, 2)))


RELEASE_VERSIONS = {
    "hopejax": "0.2.0",
    "hopejax_commit": "9088751b5ec56ec634da0096bde6998fc3605bc4",
    "python": "3.14.8",
    "jax": "0.12.2",
    "jaxlib": "0.12.2",
    "flax": "0.12.13",
    "optax": "0.2.9",
    "orbax-checkpoint": "0.11.36",
    "numpy": "2.6.0",
}


@pytest.mark.skipif(
    any(
        get_library_versions()[name] != RELEASE_VERSIONS[name] for name in ("jax", "jaxlib", "flax")
    ),
    reason="The programs of 0.2.0 are compared only under its JAX and Flax.",
)
@pytest.mark.parametrize(
    ("network", "digests"),
    [
        (BatchNormNet, "ab957be2a446018f d0f892e224c70a46 7526caefa94e11a5 0e862e360e983793"),
        (ConvNet, "78eef6009d45f7b0 d0f892e224c70a46 f09014c116bd76d9 fb50f4acd4bea2e0"),
    ],
)
def test_upgrade_fingerprint_from_release_has_comparable_programs(monkeypatch, network, digests):
    """If the layers lowered differently, an upgraded fingerprint would reject unedited runs."""
    # The release stored no checksums, so skip their compilation.
    monkeypatch.setattr(custom, "compute_checksums", lambda *_: None)
    monkeypatch.setattr(custom, "_checksum_cache", {})
    stored = upgrade_fingerprint(ModelFingerprint("Net", *digests.split()), RELEASE_VERSIONS)
    current = create_custom_adapter(network, 3, (4, 4, 3)).signature
    assert stored.find_difference(current) is None
    assert stored.find_difference(current._replace(prediction="edited")) == "outputs"


def test_validate_predictions_after_edit_rejects_only_changed_outputs():
    fingerprint = create_adapter().signature
    for stored in (fingerprint, simulate_upgrade(fingerprint)):
        for edit in ("stop_gradient", "rounding", "bias_init"):
            create_adapter(edit).validate_predictions(stored)
        with pytest.raises(HopejaxError, match="computes other outputs"):
            create_adapter("activation").validate_predictions(stored)


class TableNet(nn.Module):
    classes: int
    scale: float

    @nn.compact
    def __call__(self, x):
        table = np.linspace(0, self.scale, 16 * 64, dtype=np.float32).reshape(16, 64)
        return nn.Dense(self.classes)(x.reshape(len(x), -1) @ table)


def test_fingerprint_after_edit_of_large_captured_array_differs():
    original, unchanged, edited = (
        create_custom_adapter(functools.partial(TableNet, scale=scale), 3, (4, 4, 1))
        for scale in (1, 1, 2)
    )
    assert original.signature.find_difference(unchanged.signature) is None
    assert original.signature.find_difference(edited.signature) == "outputs"
    with pytest.raises(HopejaxError, match="other outputs"):
        edited.validate_predictions(original.signature)
