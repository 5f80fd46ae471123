import threading
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from hopejax.data import Split
from hopejax.errors import HopejaxError
from hopejax.training import input_pipeline
from hopejax.training.distributed import DeviceMesh
from hopejax.training.input_pipeline import PrefetchLoader, TrainLoader, shuffle_epoch
from tests.helpers.runs import create_tiny_config, create_tiny_dataset


class SpySplit(Split):
    """Streams the tiny dataset, counts the yielded batches, and raises at `failing_step`."""

    def __init__(self, failing_step=None):
        self.yielded_batches = threading.Semaphore(0)
        self.is_closed = False
        self._failing_step = failing_step

    def __len__(self):
        return 64

    def batches(self, indices, **options):
        self.options = options
        try:
            for step, batch in enumerate(create_tiny_dataset().train.batches(indices)):
                if step == self._failing_step:
                    raise HopejaxError("unreadable")
                self.yielded_batches.release()
                yield batch
        finally:
            self.is_closed = True


def create_loader(split):
    return TrainLoader(split, DeviceMesh(), create_tiny_config())


def test_shuffle_epoch_incomplete_last_batch_drops_different_indices_each_epoch():
    epochs = [shuffle_epoch(67, 8, seed=0, epoch=epoch) for epoch in (1, 2, 3)]
    assert all(len(np.unique(indices)) == indices.size == 64 for indices in epochs)
    assert len(np.unique(epochs)) == 67


def test_iterate_epoch_streamed_split_prefetches_two_batches():
    split = SpySplit()
    chunks = create_loader(split).iterate_epoch(1, 0)
    images, _ = next(chunks)
    expected = create_tiny_dataset().train.images[shuffle_epoch(64, 8, 0, 1)[0]]
    np.testing.assert_array_equal(images[0], expected)
    assert all(split.yielded_batches.acquire(timeout=60) for _ in range(3))
    chunks.close()
    assert split.is_closed
    assert not split.yielded_batches.acquire(blocking=False)


@pytest.mark.parametrize(
    ("augmentation", "expected_scale"), [("crop_flip", None), ("random_resized_crop", 0.3)]
)
def test_iterate_epoch_with_random_crops_passes_seed_and_scale(augmentation, expected_scale):
    config = create_tiny_config(augmentation=augmentation, min_crop_scale=0.3, seed=5)
    split = SpySplit()
    list(TrainLoader(split, DeviceMesh(), config).iterate_epoch(2, 15))
    assert split.options["crop_seed"] == (5, 2)
    assert split.options.get("min_crop_scale") == expected_scale


def test_iterate_epoch_read_error_raises_after_earlier_batches():
    chunks = create_loader(SpySplit(failing_step=2)).iterate_epoch(1, 0)
    next(chunks)
    next(chunks)
    with pytest.raises(HopejaxError, match="unreadable"):
        next(chunks)


@pytest.mark.parametrize(("are_devices_idle", "expected_seconds"), [(True, 7), (False, 0)])
def test_wait_seconds_late_batch_counts_only_idle_devices(
    monkeypatch, are_devices_idle, expected_seconds
):
    clock = SimpleNamespace(perf_counter=iter([3, 10]).__next__)
    monkeypatch.setattr(input_pipeline, "time", clock)
    future = Future()

    def is_ready():
        future.set_result("batch")
        return are_devices_idle

    loader = PrefetchLoader(SpySplit(), DeviceMesh(), 0)
    loader.pending_result = SimpleNamespace(is_ready=is_ready)
    assert loader._wait_for_batch(future) == "batch"
    assert loader.wait_seconds == expected_seconds


def test_iterate_epoch_split_exceeds_device_cache_streams_same_batches(monkeypatch):
    def load_images(loader):
        return np.concatenate([images for images, _ in loader.iterate_epoch(2, 11)])

    expected = load_images(create_loader(create_tiny_dataset().train))
    monkeypatch.setattr(input_pipeline, "_MAX_DEVICE_CACHE_BYTES", 0)
    streaming_loader = create_loader(create_tiny_dataset().train)
    actual = load_images(streaming_loader)
    assert streaming_loader._device_cache is None
    assert len(actual) == 5
    np.testing.assert_array_equal(actual, expected)
