"""Creates tiny datasets, configs and runs, and compares run directories."""

import struct

import numpy as np
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

from hopejax import recipes
from hopejax.data import ArraySplit, Dataset, from_arrays
from hopejax.ops import platform
from hopejax.runs.directory import RunDirectory
from hopejax.training import train_and_evaluate
from hopejax.training.distributed import DeviceMesh
from hopejax.training.setup import TrainingSetup
from hopejax.training.throughput import Throughput

STEPS_PER_EPOCH = 8
TINY_CONFIG_FIELDS = {
    "network": "mlp",
    "variant": "single_hope_block",
    "image_size": 4,
    "width": 0.008,
    "input_projection": 4,
    "block_projection": 400,
    "normalization": "standard",
    "augment": True,
    "augmentation": "flip_shift",
    "dropout": 0.5,
    "schedule": "step",
    "halving_epochs": 1,
    "beta_decay": 2.0,
    "beta_decay_epochs": 1,
    "learning_rate": 0.05,
    "batch_size": 8,
    "epochs": 3,
    "dynamics_every": 0,  # Recording dynamics would add two programs to compile.
}
# One projection and one hidden layer. Tracing and compilation time grow with the layer count.
SHALLOW_CONFIG_FIELDS = {"network": "mlp1", "variant": "hope_input"}
MONITORED_CONFIG_FIELDS = {"dynamics_every": 4, "epochs": 2, "variant": "hope_input"}


def create_tiny_config(**overrides):
    """Returns the config of a tiny MLP for `create_tiny_dataset`, with `overrides` applied."""
    return recipes.fast(**TINY_CONFIG_FIELDS | overrides)


def create_config_flags(**overrides):
    """Returns the command-line flags that correspond to `create_tiny_config(**overrides)`.

    An override of None omits its flag, as a sweep requires for the fields of its grid.
    """
    fields = TINY_CONFIG_FIELDS | {"workers": -1 if "resize_size" in overrides else 0} | overrides
    flags = [f"--config.{name}={value}" for name, value in fields.items() if value is not None]
    return ["--config=mlp_hope", *flags]


def create_tiny_dataset(size=4):
    """Returns 67 training and 13 test images of noise, whose brightest channel is the class."""
    rng = np.random.RandomState(0)
    labels = np.arange(80, dtype=np.int32) % 3
    images = rng.randint(0, 160, (80, size, size, 3)) + 60 * np.eye(3)[labels, None, None]
    images = images.astype(np.uint8)
    train = ArraySplit(images[:67], labels[:67])
    test = ArraySplit(images[67:], labels[67:])
    return Dataset(train, test, ("red", "green", "blue"), (size, size, 3), (), "tiny")


def create_tiny_array_dataset():
    """Returns `create_tiny_dataset` as `from_arrays` builds it, with a real fingerprint."""
    dataset = create_tiny_dataset()
    pairs = ((split.images, split.labels) for split in (dataset.train, dataset.test))
    return from_arrays(*pairs, class_names=dataset.class_names)


def create_tiny_setup(**overrides):
    """Returns the `TrainingSetup` of the tiny config and dataset on all devices."""
    config = create_tiny_config(**overrides)
    return TrainingSetup.create(config, create_tiny_dataset(), DeviceMesh())


def train_tiny_run(workdir, callback=None, **overrides):
    """Trains the tiny config on the tiny dataset in `workdir`, and returns the history."""
    config = create_tiny_config(**overrides)
    return train_and_evaluate(config, workdir, create_tiny_dataset(), callback=callback)


def train_monitored_run(workdir, callback=None, **overrides):
    """Calls `train_tiny_run` with `MONITORED_CONFIG_FIELDS`, so that the run records dynamics."""
    return train_tiny_run(workdir, callback, **MONITORED_CONFIG_FIELDS | overrides)


def write_image_directory(root):
    """Writes the tiny dataset as `root`/SPLIT/CLASS/INDEX.png, and returns `root`."""
    dataset = create_tiny_dataset()
    for split_name, split in (("train", dataset.train), ("test", dataset.test)):
        for index, (image, label) in enumerate(zip(split.images, split.labels, strict=True)):
            class_directory = root / split_name / dataset.class_names[label]
            class_directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(class_directory / f"{index}.png")
    return root


def lock_run_directory(workdir, config):
    """Returns a context that locks `workdir` like a training of `config` on the tiny dataset."""
    setup = TrainingSetup.create(config, create_tiny_dataset(), DeviceMesh())
    return RunDirectory(workdir).acquire_training_lock(setup.metadata, setup.dataset, setup.start)


def set_steps_per_call(monkeypatch, step_count):
    """Sets the number of steps per call to `step_count` for all platforms and networks."""
    for name in ("CPU", "GPU"):
        platform_config = getattr(platform, name)._replace(
            steps_per_call=step_count, dense_steps_per_call=step_count
        )
        monkeypatch.setattr(platform, name, platform_config)


def read_file_contents(directory):
    """Returns the bytes of all files under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_metrics_close(workdir, expected_workdir):
    """Asserts that two runs have approximately equal metrics, apart from the throughput."""
    history = RunDirectory(workdir).read_history()
    expected_history = RunDirectory(expected_workdir).read_history()
    assert len(history) == len(expected_history) > 0
    for record, expected in zip(history, expected_history, strict=True):
        for key in expected.keys() - set(Throughput._fields):
            np.testing.assert_allclose(record[key], expected[key], rtol=2e-4, err_msg=key)


def read_tensorboard_scalars(workdir, tag):
    """Returns the (step, value) pairs of `tag` in the TensorBoard event file of `workdir`."""
    (path,) = (workdir / "tensorboard").iterdir()
    data = path.read_bytes()
    scalars = []
    while data:
        # A TFRecord consists of a length, its checksum, the payload and its checksum.
        (length,) = struct.unpack_from("<Q", data)
        event = Event.FromString(data[12 : 12 + length])
        data = data[16 + length :]
        for value in event.summary.value:
            if value.tag == tag:
                scalars.append((event.step, value.simple_value))
    return scalars
