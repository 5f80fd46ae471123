"""Times the command until its first step ends, with an empty and a warm compilation cache.

Takes the command's own arguments, as in `start_up.py --config=cifar10_hope`.
"""

import os
import subprocess
import sys
import tempfile
import time

ONE_STEP_SCRIPT = """
import os, jax, hopejax.cli
from hopejax.training.train_step import TrainStep
train = TrainStep.run_steps
TrainStep.run_steps = lambda *arguments: os._exit(not jax.block_until_ready(train(*arguments)))
hopejax.cli.main()
"""

with tempfile.TemporaryDirectory() as directory:
    for attempt in ("cold", "cached", "cached"):
        start_time = time.perf_counter()
        subprocess.run(
            [sys.executable, "-c", ONE_STEP_SCRIPT, *sys.argv[1:], f"--workdir={directory}/run"],
            env=os.environ | {"XDG_CACHE_HOME": directory},
            stderr=subprocess.DEVNULL,
            check=True,
        )
        print(f"{attempt}: {time.perf_counter() - start_time:.1f} s")
