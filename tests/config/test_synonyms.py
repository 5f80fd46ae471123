import re

import pytest

from hopejax import recipes
from hopejax.commands import dispatch
from hopejax.config import load_config
from hopejax.config.fields import FIELDS
from hopejax.config.synonyms import FIELD_BY_SYNONYM
from hopejax.errors import HopejaxError


@pytest.mark.parametrize(
    ("synonym", "field"),
    [
        ("ema_decay", "weight_averaging"),
        ("lr", "learning_rate"),
        ("LR", "learning_rate"),
        ("num_epochs", "epochs"),
        ("num-workers", "workers"),
        ("wd", "weight_decay"),
        ("beta1", "momentum"),
    ],
)
def test_config_field_synonym_is_rejected_with_suggestion(synonym, field, capsys):
    expected = f"Unknown config field '{synonym}'. Did you mean {field}?"
    assert dispatch.run_command([f"--config.{synonym}=1"]) == 1
    assert expected in capsys.readouterr().err
    with pytest.raises(HopejaxError, match=re.escape(expected)):
        load_config("quickstart", **{synonym: 1})
    with pytest.raises(HopejaxError, match=re.escape(expected)):
        recipes.fast(**{synonym: 1})


def test_synonyms_each_maps_to_a_field_and_is_not_a_field():
    assert set(FIELD_BY_SYNONYM.values()) <= FIELDS.keys()
    assert not FIELD_BY_SYNONYM.keys() & FIELDS.keys()
