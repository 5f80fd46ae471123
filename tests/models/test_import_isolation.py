import sys

import pytest

from hopejax.models.custom import load_network_factory


@pytest.mark.parametrize(
    ("helper_path", "statement"),
    [
        ("blocks.py", "from blocks import VALUE"),
        ("blocks/inner.py", "from blocks.inner import VALUE"),
        ("lib/blocks.py", "sys.path.append(__file__[:-6] + 'lib'); from blocks import VALUE"),
    ],
)
def test_load_network_factory_after_edit_imports_current_helper_module(
    tmp_path, helper_path, statement
):
    previous_path = list(sys.path)
    for directory, value in (("v1", 1), ("v2", 2), ("v1", 3)):
        helper = tmp_path / directory / helper_path
        helper.parent.mkdir(parents=True, exist_ok=True)
        helper.write_text(f"VALUE = {value}")
        network_file = tmp_path / directory / "net.py"
        network_file.write_text(f"import sys\n{statement}\ndef get_value(): return VALUE")
        assert load_network_factory(f"{network_file}:get_value")() == value
    assert "blocks" not in sys.modules
    assert sys.path == previous_path


def test_load_network_factory_with_name_clash_hides_and_restores_callers_module(
    tmp_path, monkeypatch
):
    for directory, value in (("caller", 1), ("network", 2)):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "shared_blocks.py").write_text(f"VALUE = {value}")
    network_file = tmp_path / "network" / "net.py"
    network_file.write_text("from shared_blocks import VALUE\ndef get_value(): return VALUE")
    monkeypatch.syspath_prepend(tmp_path / "caller")
    callers_module = __import__("shared_blocks")
    assert load_network_factory(f"{network_file}:get_value")() == 2
    assert sys.modules.pop("shared_blocks") is callers_module
