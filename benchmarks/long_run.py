"""Measures the CPU time of an epoch, early and late in a run of thousands of tiny epochs."""

import tempfile
import time

import numpy as np

from hopejax.config import load_config
from hopejax.data import from_arrays
from hopejax.training import train_and_evaluate

EPOCH_COUNT = 3500
WINDOW_EPOCHS = 400


def main() -> None:
    images = np.random.default_rng(0).integers(0, 256, (60, 8, 8, 3), np.uint8)
    labels = np.arange(60) % 4
    end_times = []
    config = load_config(
        "mlp_hope", epochs=EPOCH_COUNT, width=0.02, batch_size=20, image_size=8, dynamics_every=0
    )
    with tempfile.TemporaryDirectory() as workdir:
        dataset = from_arrays((images[:40], labels[:40]), (images[40:], labels[40:]))
        train_and_evaluate(
            config, workdir, dataset, callback=lambda _: end_times.append(time.process_time())
        )
    for first in (100, EPOCH_COUNT // 2, EPOCH_COUNT - WINDOW_EPOCHS - 2):
        milliseconds = 1000 * (end_times[first + WINDOW_EPOCHS] - end_times[first]) / WINDOW_EPOCHS
        print(f"epochs {first} to {first + WINDOW_EPOCHS}: {milliseconds:.1f} ms each")


if __name__ == "__main__":
    main()
