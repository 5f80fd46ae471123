"""Programs that follow the released documentation keep working."""

import importlib.metadata
import json

import pytest

import hopejax
from hopejax.config import load_config
from hopejax.core.recording import DynamicsState
from hopejax.transforms import FilterLengthsState, OrthogonalPenaltyState
from tests.contracts.public_api import SNAPSHOT_FILE, list_parameters

RELEASED_API = json.loads(SNAPSHOT_FILE.read_text())
RELEASED_CONFIG_FIELDS = """
    dataset data_dir image_size resize_size validation labels white_level normalization augment
    augmentation labelled_images features components patch_size patch_projection active_features
    network variant projections ranks mask width input_projection block_projection dropout
    batch_norm initialization init_from epochs batch_size accumulation optimizer learning_rate
    schedule halving_epochs warmup momentum weight_decay muon_learning_rate muon_weight_decay
    muon_shape_factor label_smoothing weight_averaging constraint penalty beta beta_by_layer
    beta_batch_size beta_decay beta_decay_epochs normalize_filters dtype seed workers eval_every
    dynamics_every checkpoint_seconds
"""


@pytest.mark.parametrize("path", RELEASED_API)
def test_documented_name_accepts_the_released_parameters(path):
    expected = RELEASED_API[path]
    actual = list_parameters(path)
    assert actual["positional"][: len(expected["positional"])] == expected["positional"]
    assert set(expected["keyword"]) <= {*actual["positional"], *actual["keyword"]}


def test_version_equals_that_of_the_distribution():
    assert hopejax.__version__ == importlib.metadata.version("hopejax")


def test_config_has_the_released_fields():
    assert set(RELEASED_CONFIG_FIELDS.split()) <= set(load_config("quickstart"))


def test_mixture_has_the_documented_methods():
    names = {"bias", "features", "layer_params", "log_likelihood", "pooled_features"}
    assert names <= set(vars(hopejax.HopeMixture))


@pytest.mark.parametrize(
    ("module_name", "name", "current_class", "fields"),
    [
        ("hopejax.transforms", "OrthogonalPenaltyState", OrthogonalPenaltyState, "beta_step"),
        ("hopejax.transforms", "FilterLengthsState", FilterLengthsState, "filter_lengths"),
        (
            "hopejax.core.recording",
            "DynamicsState",
            DynamicsState,
            "record_step record_interval records",
        ),
        (
            "hopejax.unsupervised.mixture",
            "HopeMixture",
            hopejax.HopeMixture,
            "projection means log_weights noise_variance threshold typical_length",
        ),
        ("hopejax.core.axes", "KernelAxes", hopejax.KernelAxes, "filters stack groups"),
    ],
)
def test_pickled_class_keeps_its_path_and_fields(module_name, name, current_class, fields):
    """Pickle stores a class's import path, and a named tuple's values by position."""
    assert getattr(importlib.import_module(module_name), name) is current_class
    assert current_class.__match_args__ == tuple(fields.split())
