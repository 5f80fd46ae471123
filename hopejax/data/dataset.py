"""Opens a dataset: locates it, splits it, and loads it into memory or streams it."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hopejax.data import holdout
from hopejax.data.decoding.preprocess import Preprocessor
from hopejax.data.fingerprint import is_same_data
from hopejax.data.formats.locate import get_dataset_path, locate_dataset
from hopejax.data.image_keys import NO_KEYS, UNREADABLE, read_all_keys
from hopejax.data.legacy_split import get_split_policy
from hopejax.data.sources import ArraySource, RawDataset, format_examples
from hopejax.data.split_policy import KeyedSource, SplitPolicy
from hopejax.data.splits import ArraySplit, Split, StreamedSplit
from hopejax.errors import HopejaxError

MEMORY_BUDGET = 2**30
ARRAY_DATASET_NAME = "(arrays)"  # `config.dataset` of data that was not read from files.
_DEFAULT_HOLDOUT_FRACTION = 0.1
_DECODE_BATCH_SIZE = 64


@dataclass(frozen=True)
class Dataset:
    """Holds the training and test splits that `open_dataset` or `from_arrays` creates.

    Attributes:
        train: The training split.
        test: The test split, or the held-out part of the training set.
        class_names: Class names, indexed by label.
        image_shape: (H, W, C) of the images in a batch.
        notes: One-line messages on how the data was read and split.
        fingerprint: A hash that identifies the data, independent of its path.
        is_held_out: Whether `test` was taken from the training set.
        reopen: A function that reopens the dataset with the split of an existing run. Its argument
            is the data fingerprint of that run.
        leaked_keys: Pixel hashes of the test images that are also training images. It is empty
            unless the split reproduces that of a run saved in run format version 7 or earlier.
        origin: The config fields that describe the dataset, which a run records.
        test_source: The files or records that `test` was selected from, or None for arrays.

    Raises:
        HopejaxError: If an `ArraySplit` does not have uint8 images of `image_shape`, or has a
            label without a class name.

    Examples:
        >>> dataset = open_dataset("fashion_mnist_subset", image_size=28)
        >>> dataset.class_names[:2]
        ('T-shirt/top', 'Trouser')
    """

    train: Split
    test: Split
    class_names: tuple[str, ...]
    image_shape: tuple[int, int, int]
    notes: tuple[str, ...]
    fingerprint: str
    is_held_out: bool = False
    reopen: Callable[[str], "Dataset"] | None = field(default=None, repr=False, compare=False)
    leaked_keys: np.ndarray = field(default_factory=lambda: NO_KEYS, repr=False, compare=False)
    origin: dict[str, Any] = field(
        default_factory=lambda: {"dataset": ARRAY_DATASET_NAME}, compare=False
    )
    test_source: KeyedSource | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        self._validate_split("train", self.train)
        self._validate_split("test", self.test)

    def describe_test_image(self, index: int) -> str:
        """Returns the location of the image at `index` of `test`, relative to the dataset's path.

        Examples:
            >>> open_dataset("fashion_mnist_subset", image_size=28).describe_test_image(7)
            'test image 7'
        """
        if self.test_source and self.test.records is not None:
            source, records = self.test_source
            matches = np.flatnonzero(records == self.test.records[index])
            if matches.size:  # A caller may have replaced `test`.
                root = get_dataset_path(self.origin["dataset"])
                return source.describe_record(int(matches[0])).replace(f"{root}{os.sep}", "")
        return f"test image {index}"

    def _validate_split(self, name: str, split: Split) -> None:
        if not isinstance(split, ArraySplit):
            return
        expected_shape = (len(split), *self.image_shape)
        if split.images.dtype != np.uint8 or split.images.shape != expected_shape:
            raise HopejaxError(
                f"{name}.images must be a uint8 array of shape {expected_shape}, got "
                f"{split.images.dtype} of shape {split.images.shape}. Use hopejax.data.from_arrays "
                "to convert them."
            )
        is_valid = np.isin(split.labels, range(len(self.class_names)))
        if not is_valid.all():
            raise HopejaxError(
                f"{name}.labels must be integers in [0, {len(self.class_names)}), got "
                f"{np.extract(~is_valid, split.labels)[0]}. Use hopejax.data.from_arrays to "
                "convert them."
            )


def open_dataset(
    name: str,
    *,
    data_dir: str = "",
    image_size: int = 32,
    resize_size: int = 0,
    validation: float = 0.0,
    labels: str = "",
    white_level: float = 0.0,
    interpolation: str = "fast",
    crop_mode: str = "center",
    workers: int | None = None,
    run_fingerprint: str = "",
) -> Dataset:
    """Opens an image classification dataset by name or path.

    CIFAR and MNIST are downloaded on first use. A dataset without a labelled test split has a
    tenth of its training set held out. docs/data.md lists the supported formats.

    Args:
        name: "fashion_mnist_subset", "cifar10", "cifar100", "imagenet2012", "mnist", another
            dataset that TFDS has prepared under `data_dir`, or a path.
        data_dir: Directory of the named datasets. The default is $TFDS_DATA_DIR or
            ~/tensorflow_datasets.
        image_size: Height and width of the output images.
        resize_size: Length of the shorter side before the crop. With 0, it is `image_size`, the
            crop is always centered, and a dataset of up to 1 GiB is loaded into memory.
        validation: Fraction of the training set to hold out and use as the test split.
        labels: Where the labels of a directory come from: "folders" (its subdirectories),
            "subfolders" (their subdirectories), "table" (a label file), "one_hot" (one-hot columns
            of that file), or a column name. "" detects the source.
        white_level: Value of white in images of more than 8 bits. 0 is the format's default.
        interpolation: "fast", or a Pillow filter such as "bicubic" to resize as torchvision does.
        crop_mode: "center" and "center_floor" keep the aspect ratio, and round the crop's offset
            to the nearest pixel or down. "squash" resizes the image to a square.
        workers: Number of processes that hash the images and load a small dataset. None is one
            per core, and 0 uses the calling process.
        run_fingerprint: An existing run's data fingerprint, to reproduce that run's split.

    Returns:
        A `Dataset`.

    Raises:
        HopejaxError: If an argument is invalid, or if the dataset is missing, corrupt or has
            ambiguous labels.

    Examples:
        >>> dataset = open_dataset("fashion_mnist_subset", image_size=28)
        >>> len(dataset.train), len(dataset.test), dataset.image_shape
        (6500, 1000, (28, 28, 1))
    """
    if image_size < 1:
        raise HopejaxError(f"image_size must be >= 1, got {image_size}")
    if resize_size and resize_size < image_size:
        raise HopejaxError(
            f"resize_size must be 0 or >= image_size={image_size}, got {resize_size}"
        )
    policy = get_split_policy(run_fingerprint)

    def open_candidate(label_option: str) -> Dataset:
        raw_dataset = locate_dataset(name, data_dir, label_option)
        image_shape = (image_size, image_size, raw_dataset.channels)
        preprocessor = Preprocessor(image_shape, resize_size, white_level, interpolation, crop_mode)
        return assemble_dataset(raw_dataset, preprocessor, validation, workers, policy)

    candidates = iterate_successful_results(open_candidate, policy.list_label_options(name, labels))
    dataset = _select_candidate(candidates, run_fingerprint)
    options: dict[str, Any] = {
        "data_dir": data_dir,
        "image_size": image_size,
        "resize_size": resize_size,
        "validation": validation,
        "labels": labels,
        "white_level": white_level,
        "interpolation": interpolation,
        "crop_mode": crop_mode,
    }

    def reopen_dataset(fingerprint: str) -> Dataset:
        return open_dataset(name, **options, workers=workers, run_fingerprint=fingerprint)

    return replace(dataset, reopen=reopen_dataset, origin={"dataset": str(name)} | options)


def iterate_successful_results[T](
    open_fn: Callable[[str], T], arguments: Sequence[str]
) -> Iterator[T]:
    """Yields the result of `open_fn` for each of `arguments`, in order.

    An argument for which `open_fn` raises `HopejaxError` is skipped.

    Raises:
        HopejaxError: The first call's error, if every call raises one.
    """
    errors = []
    for argument in arguments:
        try:
            result = open_fn(argument)
        except HopejaxError as error:
            errors.append(error)
        else:
            yield result
    if len(errors) == len(arguments):
        raise errors[0]


def assemble_dataset(
    raw_dataset: RawDataset,
    preprocessor: Preprocessor,
    validation: float,
    workers: int | None,
    split_policy: SplitPolicy,
    memory_budget: float | None = None,
) -> Dataset:
    """Splits `raw_dataset` into disjoint training and test splits, and computes its fingerprint.

    Args:
        raw_dataset: The stored training and test images, and the class names.
        preprocessor: The transform that resizes and crops the images.
        validation: Fraction of the training set to hold out as the test split. With 0, images are
            held out only if there is no test source.
        workers: Number of processes that hash and decode the images. None is one per core.
        split_policy: The policy that selects the held-out images and computes the fingerprint.
        memory_budget: Maximum size in bytes of a dataset that is decoded into memory. The default
            is `MEMORY_BUDGET`.

    Returns:
        A `Dataset` whose splits are in memory or streamed.

    Raises:
        HopejaxError: If `validation` is not in [0, 1), or if no disjoint splits exist.
    """
    if not 0 <= validation < 1:
        raise HopejaxError(f"validation must be in [0, 1), got {validation}")
    raw_sources = [raw_dataset.train]
    if raw_dataset.test is not None and not validation:
        raw_sources.append(raw_dataset.test)
    is_held_out = len(raw_sources) == 1
    sources = [KeyedSource(source, read_all_keys(source, workers)) for source in raw_sources]
    plan = split_policy.create_plan(raw_dataset, sources, workers)

    notes = list(raw_dataset.notes)
    subsets = list(sources)
    if plan.key_field and not is_held_out:
        is_duplicate = holdout.compute_duplicate_mask(raw_dataset.train, *plan.duplicate_keys)
        if is_duplicate.any():
            example = raw_dataset.train.describe_record(int(is_duplicate.argmax()))
            _validate_remaining_classes(sources[0], is_duplicate, raw_dataset.class_names, example)
            notes.append(
                f"Not training on {is_duplicate.sum():,} images that are also test images, such "
                f"as {example}."
            )
            # The test split stays complete, so that its errors are comparable to published ones.
            subsets[0] = sources[0].select_subset(~is_duplicate)

    decoded_size = sum(map(len, raw_sources)) * math.prod(preprocessor.shape)
    in_memory = not preprocessor.resize_size and decoded_size <= (memory_budget or MEMORY_BUDGET)
    if in_memory:
        subsets = [_decode_source(subset, preprocessor, workers) for subset in subsets]

    fraction = validation or _DEFAULT_HOLDOUT_FRACTION
    if is_held_out:
        is_test = _compute_test_mask(subsets[0], fraction, plan.key_field)
        subsets = [subsets[0].select_subset(~is_test), subsets[0].select_subset(is_test)]
        reason = "Using a validation split" if validation else "There is no labelled test split"
        notes.append(
            f"{reason}: {is_test.sum():,} of the {len(is_test):,} training images are held out."
        )
    train, test = subsets

    leaked_keys = split_policy.find_leaked_keys(raw_dataset, train, test, original=sources[-1])
    if len(leaked_keys):
        notes.append(
            f"Keeping an earlier version's split, in which {len(leaked_keys):,} test images are "
            "also training images. A new run separates them."
        )

    summary: tuple = (raw_dataset.class_names, len(train.source), len(test.source))
    if is_held_out and plan.key_field:
        summary += (fraction,)
    return Dataset(
        train=_build_split(train, preprocessor, in_memory),
        test=_build_split(test, preprocessor, in_memory),
        class_names=raw_dataset.class_names,
        image_shape=preprocessor.shape,
        notes=tuple(notes),
        fingerprint=split_policy.compute_fingerprint(sources, plan, summary),
        is_held_out=is_held_out,
        leaked_keys=leaked_keys,
        test_source=None if isinstance(raw_sources[-1], ArraySource) else sources[-1],
    )


def _select_candidate(candidates: Iterator[Dataset], fingerprint: str) -> Dataset:
    """Returns the first dataset in `candidates` whose fingerprint matches `fingerprint`.

    If no dataset matches, it returns the first candidate.
    """
    mismatches = []
    for candidate in candidates:
        if is_same_data(candidate.fingerprint, fingerprint):
            return candidate
        mismatches.append(candidate)
    return mismatches[0]


def _validate_remaining_classes(
    train: KeyedSource, is_duplicate: np.ndarray, class_names: tuple[str, ...], example: str
) -> None:
    """Checks that every class keeps a training image after duplicate removal.

    Args:
        train: The training images, with their hashes and labels.
        is_duplicate: Boolean mask (N,) of the training images that are also test images.
        class_names: Class names, indexed by label.
        example: Location of one duplicate, for the error message.

    Raises:
        HopejaxError: If all training images of a class are duplicates.
    """
    labels = train.records["label"]
    empty_labels = np.setdiff1d(labels[is_duplicate], labels[~is_duplicate]).tolist()
    if empty_labels:
        empty_classes = format_examples([class_names[label] for label in empty_labels])
        raise HopejaxError(
            "The training and test splits must be disjoint, but the test split contains every "
            f"training image of class {empty_classes}, such as {example}. Remove the test split to "
            "hold out a fraction of the training images instead."
        )


def _build_split(subset: KeyedSource, preprocessor: Preprocessor, in_memory: bool) -> Split:
    source, records = subset
    if in_memory and isinstance(source, ArraySource):
        return ArraySplit(source.images, source.labels, records)
    return StreamedSplit(source, preprocessor, records)


def _decode_source(
    keyed_source: KeyedSource, preprocessor: Preprocessor, workers: int | None
) -> KeyedSource:
    """Decodes all images of `keyed_source` into memory, omitting those that are unreadable.

    `preprocessor` is applied to each image, in `workers` processes.
    """
    source, records = keyed_source
    if isinstance(source, ArraySource) and source.images.shape[1:] == preprocessor.shape:
        return keyed_source
    batch_count = math.ceil(len(source) / _DECODE_BATCH_SIZE)
    indices = np.full((batch_count, _DECODE_BATCH_SIZE), -1)
    indices.flat[: len(source)] = np.arange(len(source))
    images = np.empty((len(source), *preprocessor.shape), np.uint8)
    labels = np.empty(len(source), np.int32)
    valid_masks = []
    end = 0
    for batch in StreamedSplit(source, preprocessor).batches(indices, workers=workers):
        start = end
        end += int(batch.valid.sum())
        images[start:end] = batch.images[batch.valid]
        labels[start:end] = batch.labels[batch.valid]
        valid_masks.append(batch.valid)
    decoded = ArraySource(images[:end], labels[:end])
    return KeyedSource(decoded, records[np.flatnonzero(valid_masks)])


def _compute_test_mask(
    keyed_source: KeyedSource, fraction: float, key_field: str | None
) -> np.ndarray:
    """Selects the images of `keyed_source` to hold out as the test split.

    Args:
        keyed_source: The training images, with their hashes and labels.
        fraction: Fraction of the images to hold out.
        key_field: Name of the hash that determines whether an image is held out, "content" or
            "bytes". With None, images are selected by index.

    Returns:
        A boolean mask (N,) of the held-out images.
    """
    source, records = keyed_source
    if key_field:
        keys = records[key_field]
        is_readable = keys != UNREADABLE
        is_test = np.zeros(len(keys), bool)
        is_test[is_readable] = holdout.compute_holdout_mask(
            keys[is_readable], records["label"][is_readable], fraction
        )
        if is_test.any():
            return is_test
        if holdout.compute_duplicate_mask(source, keys, keys).any():
            raise holdout.create_holdout_error()
    labels = np.zeros(len(source), np.int32) if source.labels is None else source.labels
    return holdout.compute_positional_holdout_mask(labels, fraction)
