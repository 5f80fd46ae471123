"""Tests that pickled optimizer states load, and name only public modules."""

import pickle

import numpy as np
import optax
import pytest

import hopejax


@pytest.mark.parametrize(
    ("module_name", "class_name", "field_names"),
    [
        ("hopejax.transforms", "OrthogonalPenaltyState", ["beta_step"]),
        ("hopejax.transforms", "FilterLengthsState", ["filter_lengths"]),
        ("hopejax.core.recording", "DynamicsState", ["record_step", "record_interval", "records"]),
    ],
)
def test_state_pickled_by_first_release_loads(module_name, class_name, field_names):
    # Protocol 0 of a named tuple in which every field is 7.
    stored = f"ccopy_reg\n_reconstructor\n(c{module_name}\n{class_name}\nc__builtin__\ntuple\n("
    stored += "I7\n" * len(field_names) + "ttR."
    assert pickle.loads(stored.encode())._asdict() == dict.fromkeys(field_names, 7)


def test_state_when_pickled_names_no_private_module():
    tx = optax.chain(
        hopejax.record_dynamics(mask="kernel"), hopejax.hope(optax.sgd(0.1), 0.1, "kernel")
    )
    stored = pickle.dumps(tx.init({"kernel": np.eye(3, dtype=np.float32)}), protocol=0)
    assert {line for line in stored.decode("latin-1").splitlines() if "hopejax" in line} == {
        "(chopejax.core.recording",
        "(chopejax.transforms",
    }
