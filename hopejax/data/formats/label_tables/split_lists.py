"""Splits labeled images by lists of file names, such as Food-101's meta/test.txt."""

import dataclasses

import numpy as np

from hopejax.data.formats.directory_tree import TEST, TRAIN, VALIDATION
from hopejax.data.formats.label_options import IGNORE_SPLITS
from hopejax.data.formats.label_tables.image_index import get_relative_prefix
from hopejax.data.formats.label_tables.reader import LabelTableReader
from hopejax.data.sources import FileSource, PackedNames, RawDataset, format_examples
from hopejax.errors import HopejaxError


def apply_split_lists(dataset: RawDataset, reader: LabelTableReader) -> RawDataset:
    """Moves the training images that a table lists for testing or validation to a test split.

    Args:
        dataset: A dataset without a test split.
        reader: The dataset's label tables.

    Returns:
        The dataset with both splits, or `dataset` if no table defines a separate test split.
    """
    source = dataset.train
    members = reader.split_members
    if not (isinstance(source, FileSource) and (members[TEST] or members[VALIDATION])):
        return dataset
    prefix = get_relative_prefix(reader.root, source.root)
    images = [prefix + source.names[index] for index in range(len(source))]
    masks = {
        split: np.array([image in members[split] for image in images])
        for split in (TRAIN, TEST, VALIDATION)
    }
    split = TEST if masks[TEST].any() else VALIDATION
    is_test = masks[split]
    if not is_test.any():
        return dataset
    if (is_test & masks[TRAIN]).any():  # As with the lists of several cross-validation folds.
        note = f"Ignoring the list of {split} images, because it overlaps the training list."
        return dataclasses.replace(dataset, notes=(*dataset.notes, note))
    is_train = masks[TRAIN] if masks[TRAIN].any() else ~(masks[TEST] | masks[VALIDATION])
    empty_classes = np.setdiff1d(source.labels, source.labels[is_train]).tolist()
    if empty_classes:
        empty_names = [dataset.class_names[label] for label in empty_classes]
        raise HopejaxError(
            f"the split lists in {reader.root} must assign at least one training image to each "
            f"class, got none for {format_examples(empty_names)}. To ignore the lists, set "
            f"labels={IGNORE_SPLITS}"
        )
    notes = [*dataset.notes, f"Testing on the {split} images that the table lists."]
    unlisted_images = [images[index] for index in np.flatnonzero(~is_train & ~is_test)]
    if unlisted_images:
        notes.append(
            f"Ignoring images not listed as train or {split}: {format_examples(unlisted_images)}."
        )
    return dataclasses.replace(
        dataset,
        train=_select_images(source, is_train),
        test=_select_images(source, is_test),
        notes=tuple(notes),
    )


def _select_images(source: FileSource, mask: np.ndarray) -> FileSource:
    names = PackedNames.from_strings(source.names[index] for index in np.flatnonzero(mask).tolist())
    return FileSource(source.root, names, source.labels[mask])
