import pytest
from numpy.testing import assert_allclose

import hopejax
from hopejax.analysis import load_model
from hopejax.analysis.report import write_report
from hopejax.core.axes import KernelAxes
from hopejax.models.custom import create_custom_adapter
from hopejax.runs.train_state import InferenceState
from hopejax.training.signal_meter import SignalMeter
from tests.helpers.runs import create_tiny_dataset
from tests.helpers.strided_network import StridedNet

pytestmark = pytest.mark.slow


def test_signal_stats_of_trained_run_use_test_images_and_appear_in_report(monitored_run, tmp_path):
    workdir, _ = monitored_run
    model = load_model(workdir)
    pixels = create_tiny_dataset().test.images
    inputs = model.predictor.normalize(pixels).reshape(len(pixels), -1)
    expected = hopejax.signal_stats(model.projections["projection_1"], inputs)
    assert_allclose(model.signal_stats(pixels)["projection_1"][:5], expected[:5], rtol=1e-5)
    assert_allclose(model.history[-1]["variance_kept/projection_1"], expected.variance_kept, 1e-5)

    write_report([workdir], tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert f"<td>{expected.variance_kept:.1%}</td>" in html
    assert "Penalty-loss gradient angle" in html


def test_signal_meter_custom_network_uses_strides_and_skips_unsupported_layers():
    adapter = create_custom_adapter(StridedNet, 3, (4, 4, 3))
    split = create_tiny_dataset().test
    params = adapter.init_variables(0)["params"]
    kernels = {f"{name}/kernel": KernelAxes() for name in ("strided", "grouped", "dilated")}
    predictor = InferenceState(params, {}, {"mean": 0.0, "deviation": 1.0})
    stats = SignalMeter(adapter, kernels)(predictor, split)
    expected = hopejax.signal_stats(
        params["strided"]["kernel"], split.images, strides=(2, 1), padding=[(1, 1), (1, 1)]
    )
    assert list(stats) == ["strided"]
    assert_allclose(stats["strided"][:5], expected[:5], rtol=1e-5)
