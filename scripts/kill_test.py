"""Kills training runs with SIGKILL at seeded random times, and checks that each resumes exactly.

python scripts/kill_test.py --kills 50
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # The harness is in tests/helpers.

from tests.helpers.processes import (
    RUN_ARGUMENTS,
    CommandProcess,
    digest_run,
    run_uninterrupted,
    start_and_kill,
)


def main() -> None:
    """Kills and resumes `--kills` runs, and exits with status 1 if any result differs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="Number of runs to kill.")
    parser.add_argument("--first-seed", type=int, default=0, help="Seed of the first kill time.")
    arguments = parser.parse_args()
    identical_count = 0
    interrupted_save_count = 0
    with tempfile.TemporaryDirectory() as root:
        run_uninterrupted(Path(root, "warmup"))  # Compilation would inflate the durations.
        durations = run_uninterrupted(Path(root, "reference"))
        expected_digest = digest_run(Path(root, "reference"))
        print(f"uninterrupted: {expected_digest}")
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.kills):
            workdir = Path(root, str(seed))
            start_and_kill(workdir, seed, durations)
            names = sorted(path.name for path in workdir.glob("checkpoints/*"))
            CommandProcess(RUN_ARGUMENTS, workdir).wait_for_success()
            digest = digest_run(workdir)
            identical_count += digest == expected_digest
            interrupted_save_count += any(name.endswith("-tmp") for name in names)
            print(f"seed {seed}: {digest}, checkpoints after the kill: {names}", flush=True)
    print(
        f"{identical_count} of {arguments.kills} identical; "
        f"{interrupted_save_count} were killed during a save"
    )
    sys.exit(identical_count != arguments.kills)


if __name__ == "__main__":
    main()
