import gc
import os
import shutil

import jax
import pytest
from threadpoolctl import threadpool_limits

from hopejax.training import train_and_evaluate
from tests.helpers.networks import BatchNormNet
from tests.helpers.paths import get_shared_directory
from tests.helpers.runs import (
    create_tiny_array_dataset,
    create_tiny_config,
    create_tiny_dataset,
    set_steps_per_call,
    write_image_directory,
)

# Compiling takes most of the tests' time, and LLVM's passes half of that. XLA's own still run.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS") or "cpu"  # also for subprocesses
jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
jax.config.update("jax_num_cpu_devices", 4)

# OpenBLAS's threads spin-wait, which slows QR and eigh if another pytest worker occupies a core.
threadpool_limits(1, user_api="blas")
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for SciPy's copy, and for subprocesses


@pytest.fixture(scope="module", autouse=True)
def freeze_surviving_objects():
    """Keeps the garbage collector from rescanning the traces that JAX cached for earlier files."""
    gc.collect()
    gc.freeze()


def pytest_configure(config):
    # Hypothesis warns about its own generator, because gc.get_referrers ignores frozen objects.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random` was passed")


@pytest.fixture(scope="session", autouse=True)
def isolate_caches(tmp_path_factory):
    """Keeps the tests out of the user's caches. Tests that compile the same step share it."""
    directory = get_shared_directory(tmp_path_factory) / "cache"
    jax.config.update("jax_compilation_cache_dir", str(directory / "hopejax" / "compiled"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(directory))
        yield


@pytest.fixture
def run_cli(capsys, caplog):
    """A function that runs a command line, and returns its exit status, stdout and log."""
    from hopejax.commands import dispatch

    def run_command(*arguments):
        capsys.readouterr()
        status = dispatch.run_command([str(argument) for argument in arguments])
        output, errors = capsys.readouterr()
        return status, output, caplog.text + errors

    return run_command


@pytest.fixture(scope="session", autouse=True)
def cache_quick_compilations():
    name = "jax_persistent_cache_min_compile_time_secs"
    before = getattr(jax.config, name)
    jax.config.update(name, 0.05)
    yield
    jax.config.update(name, before)


@pytest.fixture(scope="session", autouse=True)
def use_one_step_per_call():
    """Makes tests that count the calls of the step independent of the platform."""
    with pytest.MonkeyPatch.context() as patch:
        set_steps_per_call(patch, 1)
        yield


@pytest.fixture(scope="session")
def reference_run(tmp_path_factory):
    """A finished run of `create_tiny_config` on `create_tiny_dataset`. Tests must not modify it."""
    workdir = tmp_path_factory.mktemp("reference")
    train_and_evaluate(create_tiny_config(), workdir, create_tiny_dataset())
    return workdir


@pytest.fixture
def finished_run(reference_run, tmp_path):
    return shutil.copytree(reference_run, tmp_path / "run")


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    return write_image_directory(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def custom_network_run(tmp_path_factory):
    """A finished run of `BatchNormNet`. Tests must not modify it."""
    workdir = tmp_path_factory.mktemp("custom") / "run"
    train_and_evaluate(
        create_tiny_config(), workdir, create_tiny_array_dataset(), network=BatchNormNet
    )
    return workdir
