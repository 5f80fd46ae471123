"""Loads image classification datasets by name, from files or from arrays."""

from hopejax.data.arrays import from_arrays
from hopejax.data.dataset import Dataset, open_dataset
from hopejax.data.decoding.preprocess import read_image
from hopejax.data.formats.image_files import find_images
from hopejax.data.splits import ArraySplit, Batch, Split, StreamedSplit

__all__ = [
    "ArraySplit",
    "Batch",
    "Dataset",
    "Split",
    "StreamedSplit",
    "find_images",
    "from_arrays",
    "open_dataset",
    "read_image",
]
