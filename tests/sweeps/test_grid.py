"""Expansion, deduplication and sharding of sweep configs."""

import pytest

from hopejax import recipes
from hopejax.config import load_config
from hopejax.sweeps.grid import compute_settings_digest, expand_grid, select_machine_trials
from tests.helpers.sweeps import COMPARISON_FLAGS, read_summary_rows, run_sweep


def test_expand_grid_equivalent_configs_appear_once():
    flags = (*COMPARISON_FLAGS, "--grid=beta=0.15,15,15.0", "--grid=penalty=hope,srip")
    variants = [row["variant"] for row in read_summary_rows(*flags)]
    assert variants == ["baseline", "single_lin_block"] + ["single_hope_block"] * 4
    assert len(read_summary_rows(*flags, measure="HOPE - LIN")) == 4


def test_expand_grid_inactive_resnet_fields_give_one_config():
    flags = ("--grid=block_projection=24,48", "--grid=dropout=0,1")
    assert len(read_summary_rows("--config=cifar10_resnet_hope", *flags)) == 1


def test_expand_grid_overridden_table_field_narrows_table():
    rows = read_summary_rows("--table=4", "--config.dataset=cifar100", "--grid=variant=hope_input")
    assert [row["paper"] for row in rows] == ["29.96", "28.79"]


def perturb_value(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value + 1
    if isinstance(value, float):
        return value + 0.1
    return "hope_input"


@pytest.mark.parametrize(
    ("recipe_fn", "inactive_fields"),
    [
        (recipes.cifar, {"warmup", "muon_learning_rate", "muon_shape_factor", "muon_weight_decay"}),
        (recipes.cifar_fast, {"halving_epochs", "beta_decay_epochs"}),
    ],
)
def test_compute_settings_digest_changes_with_every_active_field(recipe_fn, inactive_fields):
    config = recipe_fn(augment=True).to_dict()
    perturbed_values = {name: perturb_value(value) for name, value in config.items()}
    perturbed_values["projections"] = "2"
    ignored_fields = {
        name
        for name, value in perturbed_values.items()
        if compute_settings_digest(config | {name: value}) == compute_settings_digest(config)
    }
    local_fields = {"data_dir", "workers", "eval_every", "dynamics_every", "checkpoint_seconds"}
    feature_fields = {"components", "patch_size", "patch_projection", "active_features"}
    unused_fields = {"seed", "transformer", "min_crop_scale"}
    assert ignored_fields == unused_fields | local_fields | feature_fields | inactive_fields


@pytest.mark.parametrize("machine_count", [1, 2, 3, 7, 20])
def test_select_machine_trials_shards_cover_all_trials_evenly_in_seed_order(machine_count):
    configs = expand_grid(load_config("cifar10_hope"), [{}], {"beta": [1.0, 2.0, 3.0]}, {})
    shards = [
        select_machine_trials(configs, range(4), machine_count, machine_index)
        for machine_index in range(machine_count)
    ]
    actual = [(seed, config.settings["beta"]) for shard in shards for config, seed in shard]
    assert actual == [(seed, beta) for seed in range(4) for beta in (1, 2, 3)]
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--grid=beta", "FIELD=VALUE"),
        ("--grid=beta=1,,2", "FIELD=VALUE"),
        ("--grid=betta=1", "Did you mean beta"),
        ("--grid=beta=-1", "must be >= 0, got -1.0"),
        ("--grid=seed=1,2", "--seeds"),
        ("--grid=workers=1,2", "a field that affects the results, got workers"),
        ("--grid=beta=1 --grid=beta=2", "got beta twice"),
        ("--grid=beta=1 --config.beta=2", "--grid or --config.beta, got both"),
        ("--grid=dataset=a/images,b/images", "Rename"),
        (f"--grid=epochs={'1,' * 40}1 --grid=beta={'1,' * 40}1", "1,000 configs, got 1,681"),
        ("--seeds=0", "must be in [1, 1000], got 0"),
        ("--machines=2", "together"),
        ("--machines=2 --machine-index=2", "must be in [0, 2) for --machines=2, got 2"),
    ],
)
def test_sweep_invalid_flags_error_names_cause(flags, expected_message):
    error = run_sweep("--config=quickstart", "--print-only", *flags.split(), expected_status=1)
    assert expected_message in error
