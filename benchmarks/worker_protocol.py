"""The protocol between compare.py and a worker process, which runs one round per request."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


class BenchmarkWorker:
    """A handle on a worker process. An idle worker uses no CPU, so rounds can be interleaved."""

    def __init__(self, python: str, script: str, case: dict[str, Any]) -> None:
        command = [python, str(Path(__file__).with_name(script)), json.dumps(case)]
        environment = os.environ | case.get("environment", {})
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.last_result = self._read_result()  # the warm-up round

    def _read_result(self) -> dict[str, Any]:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            raise SystemExit(f"The worker {self._process.args!r} exited without a result.")
        return json.loads(line)

    def run_round(self) -> float:
        print(file=self._process.stdin, flush=True)
        self.last_result = self._read_result()
        return self.last_result["speed"]

    def close(self) -> None:
        self._process.communicate()  # The worker exits at EOF.


def parse_case() -> dict[str, Any]:
    return json.loads(sys.argv[1])


def send_result(speed: float, device_bytes: int = 0, **extra_fields: Any) -> None:
    """Sends a round's `speed` in images/s to compare.py, and waits for the next request."""
    peak_bytes = device_bytes or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"speed": speed, "peak_mb": peak_bytes / 1e6, **extra_fields}), flush=True)
    if not sys.stdin.readline():
        sys.exit()


def serve_rounds(
    step_fn: Callable[[], Any],
    wait_fn: Callable[[Any], int],
    case: dict[str, Any],
    **extra_fields: Any,
) -> None:
    """Times rounds of `step_fn`. `wait_fn` blocks on its result and returns the peak bytes."""
    for _ in range(2):
        wait_fn(step_fn())
    while True:
        start_time = time.perf_counter()
        for _ in range(case["steps"]):
            result = step_fn()
        device_bytes = wait_fn(result)
        seconds = time.perf_counter() - start_time
        send_result(case["steps"] * case["batch_size"] / seconds, device_bytes, **extra_fields)
