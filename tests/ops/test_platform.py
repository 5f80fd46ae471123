from types import SimpleNamespace

import jax
import numpy as np
import pytest

from hopejax import ops
from hopejax.ops import platform


def test_use_target_platform_with_new_platform_retraces_jitted_function():
    conv_fn = jax.jit(ops.conv)
    x = np.ones((4, 8, 8, 8), np.float32)
    kernel = np.ones((3, 3, 8, 8), np.float32)
    for target in ("cpu", "gpu", "cpu"):
        with ops.use_target_platform(target):
            assert ("conv_general" in str(conv_fn.trace(x, kernel).jaxpr)) == (target == "gpu")


def test_get_compiler_options_with_unknown_option_logs_it_and_keeps_others(monkeypatch, caplog):
    supported = platform.COMPILER_OPTIONS[platform.get_target_platform()]
    monkeypatch.setitem(
        platform.COMPILER_OPTIONS, platform.get_target_platform(), supported | {"xla_renamed": 1}
    )
    assert ops.get_compiler_options() == supported
    assert "xla_renamed" in caplog.text


@pytest.mark.parametrize(
    ("compute_capabilities", "expected"),
    [
        (["7.0"], "float32"),
        (["7.5"], "float32"),
        (["8.0"], "bfloat16"),
        (["10.0"], "bfloat16"),
        (["9.0", "7.5"], "float32"),
        (["gfx90a"], "bfloat16"),
    ],
)
def test_get_platform_config_dtype_follows_compute_capability(
    monkeypatch, compute_capabilities, expected
):
    devices = [SimpleNamespace(compute_capability=value) for value in compute_capabilities]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    with ops.use_target_platform("gpu"):
        assert ops.get_platform_config().dtype == expected
