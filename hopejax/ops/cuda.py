"""Checks that JAX's CUDA plugin and NVIDIA's libraries support this machine's GPUs."""

import importlib
import importlib.metadata
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax

from hopejax.errors import HopejaxError
from hopejax.ops.hardware import has_nvidia_gpu

Version = tuple[int, ...]

# The same requirements as in pyproject.toml's extras.
CUDA12_PACKAGES = '"jax[cuda12]<=0.12.2"'
CUDA13_PACKAGES = '"jax[cuda13]" "nvidia-cublas>=13.2"'
_PRE_TURING_CUDNN = '"nvidia-cudnn-cu12<9.11"'
# Compute capabilities.
_TURING = (7, 5)
_AMPERE = (8, 0)
_TENSOR_MEMORY_MAJORS = (10, 11)
# Major versions of the driver.
_MIN_CUDA12_DRIVER = 525
_MIN_CUDA13_DRIVER = 580
_WSL_GPU_DEVICE = Path("/dev/dxg")  # WSL creates it for a GPU of any vendor.


class _Gpu(NamedTuple):
    name: str
    compute_capability: Version
    driver_major: int


def validate_gpu_setup() -> None:
    """Checks that training can use this machine's NVIDIA GPUs, if it has any.

    This initializes JAX's backend, so call it after `jax.distributed.initialize`.

    Raises:
        HopejaxError: If JAX failed to initialize a GPU and the user did not select the CPU, or if
            the installed cuDNN does not support a GPU. The message has the install command.
    """
    try:
        backend = jax.default_backend()
    except RuntimeError as error:
        if "'cuda'" in str(error):
            is_registered = "known backends" not in str(error)
            _raise_error_if_gpu_present(str(error) if is_registered else "")
        raise HopejaxError(str(error)) from error
    except AssertionError as error:  # JAX skips "cuda" without a GPU, which leaves no backend.
        platforms = jax.config.values["jax_platforms"]
        raise HopejaxError(
            f"JAX_PLATFORMS={platforms} selects no available device. Unset it, or set "
            "JAX_PLATFORMS=cpu."
        ) from error
    if backend == "cpu" and not _is_cpu_requested():
        _raise_error_if_gpu_present()
    for device in jax.local_devices():
        _validate_cudnn(device)


def has_native_bfloat16(device: Any) -> bool:
    """Returns whether `device` supports bfloat16; False only for pre-Ampere NVIDIA GPUs."""
    compute_capability = _get_compute_capability(device)
    return not compute_capability or compute_capability >= _AMPERE


def supports_concurrent_streams(device: Any) -> bool:
    """Returns whether several streams can run cuBLAS on `device` without corrupting data.

    cuBLAS 12.8 to 13.1 has a double free of tensor memory, a feature of only sm_10x and sm_11x.
    """
    compute_capability = _get_compute_capability(device)
    if not compute_capability or compute_capability[0] not in _TENSOR_MEMORY_MAJORS:
        return True
    # nvidia-cublas is CUDA 13's package, which the CUDA 12 plugin does not load.
    uses_cuda12 = bool(_get_package_version("jax-cuda12-pjrt"))
    return not uses_cuda12 and _get_package_version("nvidia-cublas") >= (13, 2)


def _get_compute_capability(device: Any) -> Version:
    """Returns the compute capability of `device`, or () if it is not an NVIDIA GPU."""
    # AMD GPUs report a name instead, such as "gfx90a".
    return _parse_version(getattr(device, "compute_capability", ""))


def _get_package_version(name: str) -> Version:
    """Returns the major and minor version of the package `name`, or () if it is not installed."""
    try:
        return _parse_version(importlib.metadata.version(name))
    except importlib.metadata.PackageNotFoundError:
        return ()


def _parse_version(version: str) -> Version:
    match = re.match(r"(\d+)\.(\d+)", version)
    return tuple(map(int, match.groups())) if match else ()


def _validate_cudnn(device: Any) -> None:
    compute_capability = _get_compute_capability(device)
    if not compute_capability or compute_capability >= _TURING:
        return
    version = _get_package_version("nvidia-cudnn-cu12")
    if version >= (9, 11):
        raise HopejaxError(
            f"cuDNN {version[0]}.{version[1]} does not support the {device.device_kind}, which "
            f"requires a version below 9.11. Run: pip install {_PRE_TURING_CUDNN}"
        )


def _is_cpu_requested() -> bool:
    if jax.config.values["jax_platforms"] or jax.config.values["jax_platform_name"]:
        return True  # JAX raises an error if a requested platform is unavailable.
    # Some Slurm versions set NoDevFiles for a job without GPUs.
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")


def _raise_error_if_gpu_present(backend_error: str = "") -> None:
    """Raises `HopejaxError` with installation instructions if this machine has an NVIDIA GPU.

    It is called when JAX has no GPU backend. The message includes `backend_error`, which is JAX's
    error message, or the CUDA plugin's error if that is empty.
    """
    if not has_nvidia_gpu() and not _WSL_GPU_DEVICE.exists():
        return
    import pynvml

    try:
        gpus = _query_gpus()
    except pynvml.NVMLError as error:
        if not has_nvidia_gpu():
            return
        name = "NVIDIA GPU"
        advice = f"The driver is also unusable ({error}): repair it until nvidia-smi works."
    else:
        if not gpus:  # For example, Slurm allocated none of the node's GPUs to this job.
            return
        gpu = min(gpus, key=lambda gpu: gpu.compute_capability)
        name = gpu.name
        advice = _format_install_advice(gpu)
    cause = " ".join((backend_error or _reproduce_plugin_error()).split())
    raise HopejaxError(
        f"JAX failed to initialize this machine's {name} ({cause}). {advice} To train on the CPU "
        "instead, set JAX_PLATFORMS=cpu."
    )


def _query_gpus() -> list[_Gpu]:
    import pynvml

    pynvml.nvmlInit()
    try:
        driver_major = _parse_version(pynvml.nvmlSystemGetDriverVersion())[0]
        gpus = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            compute_capability = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
            gpus.append(_Gpu(pynvml.nvmlDeviceGetName(handle), compute_capability, driver_major))
        return gpus
    finally:
        pynvml.nvmlShutdown()


def _find_cuda_plugins() -> list[str]:
    entry_points = importlib.metadata.entry_points(group="jax_plugins")
    return [entry_point.value for entry_point in entry_points if "cuda" in entry_point.name]


def _reproduce_plugin_error() -> str:
    """Reinitializes JAX's CUDA plugin, and returns a message that explains its failure.

    JAX discards the exception of the first initialization.
    """
    plugins = _find_cuda_plugins()
    if not plugins:
        return "JAX's CUDA plugin is not installed"
    for plugin in plugins:
        try:
            importlib.import_module(plugin).initialize()
        except Exception as error:
            return str(error)
    return "JAX's CUDA plugin registered no device"


def _format_install_advice(gpu: _Gpu) -> str:
    if gpu.compute_capability < _TURING:
        packages = f"{CUDA12_PACKAGES} {_PRE_TURING_CUDNN}"
    elif gpu.driver_major < _MIN_CUDA13_DRIVER:
        packages = CUDA12_PACKAGES
    else:
        packages = CUDA13_PACKAGES
    advice = f"For this GPU and driver {gpu.driver_major}, run `pip install {packages}`"
    if _find_cuda_plugins():  # The packages of CUDA 12 and 13 overwrite each other's files.
        advice += " in a new environment, and check CUDA_VISIBLE_DEVICES and LD_LIBRARY_PATH"
    if gpu.driver_major < _MIN_CUDA12_DRIVER:
        advice += f". First upgrade the driver to version {_MIN_CUDA12_DRIVER} or later"
    return f"{advice}."
