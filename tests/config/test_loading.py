import subprocess
import sys
from pathlib import Path

from hopejax.config import list_builtin_configs, load_config
from hopejax.variants import VARIANTS


def test_builtin_configs_with_step_schedule_cover_tables_4_and_5():
    configs = map(load_config, list_builtin_configs())
    rows = {(config.dataset, config.variant) for config in configs if config.schedule == "step"}
    variants = VARIANTS.keys() - {"lin", "hope"}
    expected = {(dataset, variant) for dataset in ("cifar10", "cifar100") for variant in variants}
    expected |= {("imagenet2012", variant) for variant in variants if "multi" not in variant}
    assert rows == expected


def test_load_config_builtin_path_resolves_unless_local_file_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config("configs/imagenet_vgg16_hope.py").batch_size == 128
    Path("configs").mkdir()
    Path("configs/imagenet_vgg16_hope.py").write_text("def get_config(): return {'batch_size': 6}")
    assert load_config("configs/imagenet_vgg16_hope.py").batch_size == 6


def test_load_config_builtin_configs_imports_no_jax():
    code = (
        "import sys\n"
        "from hopejax.config import list_builtin_configs, load_config\n"
        "for name in list_builtin_configs():\n"
        "    load_config(name)\n"
        "print(*sys.modules)"
    )
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "hopejax.recipes" in modules
    assert not modules & {"jax", "flax", "optax"}
