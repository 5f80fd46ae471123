import pytest

from hopejax.commands import dispatch
from hopejax.config import validate_config
from hopejax.errors import HopejaxError


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.epoch=3", "Unknown config field 'epoch'. Did you mean epochs?"),
        ("--config.epochs=many", "config.epochs must be an integer, got 'many'"),
        ("--config.epochs=0", "config.epochs must be > 0, got 0"),
        ("--config.learning_rate=nan", "config.learning_rate must be finite, got nan"),
        ("--config.variant=hoop", "must be one of baseline, lin_input"),
        ("--config.augment=maybe", "must be true or false"),
        ("--config.workers=1025", "config.workers must be in [0, 1024]"),
        ("--config.interpolation=cubic", "must be one of fast, nearest"),
        ("--config.dropout=2", "config.dropout must be in [0, 2), got 2.0"),
        ("--config.projections=6", "blocks 1 to 5"),
        ("--config.projections=2+2:8", "listed twice"),
        ("--config.projections=2:0", "sizes must be in [1, 8192]"),
        ("--config.projections=input:3:3", "number of sizes must be <= 1"),
        ("--config.projections=second", "such as input:20+2:96, got 'second'"),
        ("--config.network=net.py", "or FILE.py:NAME"),
        ("--config.accumulation=7", "must divide config.batch_size=64, got 7"),
        ("--config=cifar10_hoep", "Did you mean cifar10_hope?"),
        ("--wrokdir=x", "unrecognized arguments"),
    ],
)
def test_config_flag_invalid_value_prints_one_line_error(flag, message, capsys):
    assert dispatch.run_command([flag]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        (
            {"augment": True, "augmentation": "random_resized_crop"},
            "resize_size must be > 0 for config.augmentation=random_resized_crop, got 0",
        ),
        (
            {"features": "hope", "network": "linear", "cutmix_alpha": 1.0},
            "cutmix_alpha must be 0 for config.features=hope, got 0.0 and 1.0",
        ),
        ({"freeze_backbone": True, "mixup_alpha": 0.2}, "false for config.mixup_alpha=0.2"),
        ({"freeze_backbone": True, "network": "net.py:Net"}, "false for config.network=net.py"),
        ({"freeze_backbone": True, "optimizer": "a.py:tx"}, "false for config.optimizer=a.py"),
    ],
)
def test_validate_config_conflicting_fields_raises(fields, pattern):
    with pytest.raises(HopejaxError, match=pattern):
        validate_config(fields)
