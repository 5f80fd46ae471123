"""GPU setup checks, against a mock of NVML and a stub of JAX's CUDA plugin."""

import importlib.metadata
import sys
import tomllib
from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest

from hopejax.errors import HopejaxError
from hopejax.ops import cuda, hardware
from tests.helpers.paths import REPOSITORY_ROOT


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    """Simulates an H100 with driver 580 that JAX does not use, and returns the NVML mock."""
    library = mock.Mock(dir(pynvml), NVMLError=pynvml.NVMLError)
    library.nvmlSystemGetDriverVersion.return_value = "580.65.06"
    library.nvmlDeviceGetCount.return_value = 1
    library.nvmlDeviceGetName.return_value = "NVIDIA H100"
    library.nvmlDeviceGetCudaComputeCapability.return_value = (9, 0)
    monkeypatch.setitem(sys.modules, "pynvml", library)
    monkeypatch.setattr(hardware, "NVIDIA_DEVICE", tmp_path)
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    # A separate object, because the backends of this process must not change.
    config = SimpleNamespace(values={"jax_platforms": None, "jax_platform_name": ""})
    stub = SimpleNamespace(config=config, default_backend=lambda: "cpu", local_devices=list)
    monkeypatch.setattr(cuda, "jax", stub)
    return library


def install_failing_plugin(monkeypatch):
    initialize = mock.Mock(side_effect=RuntimeError("Unable to load cuDNN.\nIs it installed?"))
    monkeypatch.setitem(sys.modules, "stub_plugin", SimpleNamespace(initialize=initialize))
    entry_point = importlib.metadata.EntryPoint("xla_cuda12", "stub_plugin", "jax_plugins")
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [entry_point])


def set_package_versions(monkeypatch, versions):
    def get_version(name):
        if name not in versions:
            raise importlib.metadata.PackageNotFoundError(name)
        return versions[name]

    monkeypatch.setattr(importlib.metadata, "version", get_version)


def get_error_message():
    with pytest.raises(HopejaxError) as caught:
        cuda.validate_gpu_setup()
    return str(caught.value)


@pytest.mark.parametrize(
    ("compute_capability", "driver", "expected"),
    [
        ((9, 0), "580.65.06", '`pip install "jax[cuda13]" "nvidia-cublas>=13.2"`.'),
        ((7, 5), "590.44", '`pip install "jax[cuda13]" "nvidia-cublas>=13.2"`.'),
        ((9, 0), "570.86.15", '`pip install "jax[cuda12]<=0.12.2"`.'),
        ((7, 0), "580.65.06", '`pip install "jax[cuda12]<=0.12.2" "nvidia-cudnn-cu12<9.11"`.'),
        ((8, 0), "470.57.02", "upgrade the driver to version 525"),
    ],
)
def test_validate_gpu_setup_no_plugin_gives_command(nvml, compute_capability, driver, expected):
    nvml.nvmlDeviceGetCudaComputeCapability.return_value = compute_capability
    nvml.nvmlSystemGetDriverVersion.return_value = driver
    message = get_error_message()
    assert expected in message
    assert "plugin is not installed" in message and "JAX_PLATFORMS=cpu" in message


def test_validate_gpu_setup_failing_plugin_gives_its_error(nvml, monkeypatch):
    install_failing_plugin(monkeypatch)
    message = get_error_message()
    assert "H100 (Unable to load cuDNN. Is it installed?)" in message
    assert "in a new environment" in message


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("Unable to initialize backend 'cuda': out of memory", "out of memory"),
        ("Backend 'cuda' is not in the list of known backends", "Unable to load cuDNN"),
    ],
)
def test_validate_gpu_setup_failing_backend_gives_cause(nvml, monkeypatch, error, expected):
    install_failing_plugin(monkeypatch)
    cuda.jax.default_backend = mock.Mock(side_effect=RuntimeError(error))
    message = get_error_message()
    assert expected in message and "pip install" in message


def test_validate_gpu_setup_cuda_selected_without_gpu_names_variable(nvml):
    cuda.jax.config.values["jax_platforms"] = "cuda"
    cuda.jax.default_backend = mock.Mock(side_effect=AssertionError)
    assert "JAX_PLATFORMS=cuda selects no available device" in get_error_message()


def test_validate_gpu_setup_failing_driver_gives_its_error(nvml):
    nvml.nvmlInit.side_effect = pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    assert "Driver Not Loaded" in get_error_message()


@pytest.mark.parametrize("reason", ["platforms", "hidden", "not allocated", "absent"])
def test_validate_gpu_setup_cpu_selected_or_no_gpu_passes(nvml, monkeypatch, tmp_path, reason):
    assert get_error_message()
    if reason == "platforms":
        cuda.jax.config.values["jax_platforms"] = "cpu"
    elif reason == "hidden":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    elif reason == "not allocated":
        nvml.nvmlDeviceGetCount.return_value = 0
    else:
        monkeypatch.setattr(hardware, "NVIDIA_DEVICE", tmp_path / "missing")
        nvml.nvmlInit.side_effect = pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    cuda.validate_gpu_setup()


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "--dry-run",
        "train images",
        "finetune run images",
        "sweep --config=mlp_hope",
        "convert run --images=images --workdir=converted --compute=0.5",
    ],
)
def test_command_unusable_gpu_stops_before_writing(nvml, run_cli, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "")  # A sweep sets this variable.
    status, _, messages = run_cli(*arguments.split())
    assert status == 1 and "JAX failed to initialize" in messages
    assert not list(tmp_path.iterdir())


def test_validate_gpu_setup_volta_requires_cudnn_before_9_11(nvml, monkeypatch):
    device = SimpleNamespace(compute_capability="7.0", device_kind="Tesla V100")
    cuda.jax.default_backend = lambda: "gpu"
    cuda.jax.local_devices = lambda: [device]
    set_package_versions(monkeypatch, {"nvidia-cudnn-cu12": "9.10.2.21"})
    cuda.validate_gpu_setup()
    set_package_versions(monkeypatch, {"nvidia-cudnn-cu12": "9.30.0.48"})
    assert 'below 9.11. Run: pip install "nvidia-cudnn-cu12<9.11"' in get_error_message()
    device.compute_capability = "7.5"
    cuda.validate_gpu_setup()


@pytest.mark.parametrize(
    ("compute_capability", "versions", "expected"),
    [
        ("9.0", {"jax-cuda12-pjrt": "0.12.2"}, True),
        ("12.0", {"jax-cuda12-pjrt": "0.12.2"}, True),
        ("10.0", {"jax-cuda12-pjrt": "0.12.2", "nvidia-cublas": "13.11.0.59"}, False),
        ("10.3", {"nvidia-cublas": "13.1.2.11"}, False),
        ("11.0", {}, False),
        ("10.0", {"nvidia-cublas": "13.2.0.9"}, True),
        ("11.0", {"nvidia-cublas": "13.11.0.59"}, True),
    ],
)
def test_supports_concurrent_streams_follows_gpu_and_cublas(
    monkeypatch, compute_capability, versions, expected
):
    set_package_versions(monkeypatch, versions)
    device = SimpleNamespace(compute_capability=compute_capability)
    assert cuda.supports_concurrent_streams(device) == expected


def test_install_advice_matches_extras_and_requirements():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    assert cuda.CUDA12_PACKAGES.replace('"', "").split() == extras["cuda12"]
    assert cuda.CUDA13_PACKAGES.replace('"', "").split() == extras["cuda13"]
    assert set(extras["cuda12"]) <= set(
        (REPOSITORY_ROOT / "requirements.txt").read_text().splitlines()
    )
