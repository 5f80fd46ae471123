"""Simulates Windows by removing the standard library's Unix-only modules and attributes."""

import subprocess
import sys

import pytest

from hopejax.analysis import load_model
from hopejax.config import load_config
from hopejax.data import open_dataset
from hopejax.data.loader import workers
from hopejax.errors import HopejaxError
from hopejax.support import system
from hopejax.training import dry_run, train_and_evaluate
from tests.helpers.paths import REPOSITORY_ROOT

pytestmark = pytest.mark.slow

SCRIPT = """
import importlib, mmap, os, pkgutil, signal, sys
# These modules select their imports by sys.platform, so they are imported first.
import concurrent.futures.process, filelock, flax.linen, flax.nnx, matplotlib.animation, optax
import multiprocessing.connection

for name in ("resource", "fcntl", "pwd", "grp", "termios", "tty", "pty", "syslog"):
    sys.modules[name] = None
UNIX_PREFIXES = {
    os: "register_at_fork fork sched_ sysconf pread pwrite ctermid memfd_ posix_ getuid uname "
        "statvfs getpg setsid killpg O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_CLOEXEC",
    signal: "SIGKILL SIGHUP SIGUSR SIGPIPE SIGALRM SIGCHLD SIGQUIT alarm pthread_ setitimer",
    mmap: "PROT_ MAP_ MADV_",
}
for module, prefixes in UNIX_PREFIXES.items():
    for name in dir(module):
        if name.startswith(tuple(prefixes.split())):
            delattr(module, name)

import hopejax, hopejax.support.system, jax, numpy as np
hopejax.support.system.IS_POSIX = False
for module in pkgutil.walk_packages(hopejax.__path__, "hopejax."):
    importlib.import_module(module.name)
layer = hopejax.HopeDense(3, projection_features=2)
inputs = np.ones((2, 4), np.float32)
params = layer.init(jax.random.key(0), inputs)
optimizer = hopejax.hope(optax.sgd(0.1), beta=0.1)
updates, _ = optimizer.update(params, optimizer.init(params), params)
print(layer.apply(optax.apply_updates(params, updates), inputs).shape)
"""


def test_library_without_unix_names_imports_and_updates():
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=REPOSITORY_ROOT, capture_output=True
    )
    assert process.stdout == b"(2, 3)\n", process.stderr.decode()


def test_file_and_process_functions_on_windows_raise_clear_error(run_cli, tmp_path, monkeypatch):
    config = load_config("quickstart")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(system, "IS_POSIX", False)
    monkeypatch.setattr(workers, "_pools", {})  # An earlier test may have started one.
    for call in (
        lambda: train_and_evaluate(config, tmp_path),
        lambda: dry_run(config),
        lambda: load_model(tmp_path),
        lambda: open_dataset(str(tmp_path)),
        lambda: workers.get_parallel_map(2),
    ):
        with pytest.raises(HopejaxError, match="WSL 2"):
            call()
    status, _, messages = run_cli("sweep", "--table=4")
    assert status == 1 and "WSL 2" in messages
