"""The lookup of a trial's run directory."""

import pytest

from hopejax.sweeps.grid import SweepConfig, Trial
from hopejax.sweeps.trainer import TrialTrainer
from tests.helpers.runs import create_tiny_config, lock_run_directory

pytestmark = pytest.mark.slow


def test_find_run_directory_name_with_legacy_hash_is_found_by_config(tmp_path):
    """In version 0.1.0, the hash of a ResNet's config included the inactive field `dropout`."""
    config = create_tiny_config(network="resnet")
    legacy_path = tmp_path / "single_hope_block-0123456789ab-seed0"
    trial = Trial(SweepConfig.from_config(config), 0)
    with lock_run_directory(legacy_path, config):
        assert TrialTrainer(tmp_path).find_run_directory(trial).path == legacy_path
