"""Rebuilds the bundled Fashion-MNIST subset: the first images of each class, unchanged.

python scripts/make_fashion_subset.py /usr/share/datasets/fashion-mnist
"""

import argparse
import gzip
import io
import lzma
from pathlib import Path

import numpy as np

from hopejax.data.formats.locate import BUNDLED_FILE

CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
SPLITS = {"train": ("train", 650), "test": ("t10k", 100)}  # File prefix, images of each class.


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directory", type=Path, help="Directory with the four original idx .gz files."
    )
    directory = parser.parse_args().directory
    arrays = {"class_names": np.array(CLASSES)}
    for split, (prefix, count) in SPLITS.items():
        images = read_idx(directory / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1)
        labels = read_idx(directory / f"{prefix}-labels-idx1-ubyte.gz", 8)
        indices = np.sort([np.flatnonzero(labels == c)[:count] for c in range(len(CLASSES))], None)
        arrays[f"{split}_images"], arrays[f"{split}_labels"] = images[indices], labels[indices]
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    lzma_filters = [{"id": lzma.FILTER_LZMA2, "lc": 4, "pb": 0}]  # Compresses pixels better.
    BUNDLED_FILE.write_bytes(lzma.compress(buffer.getvalue(), filters=lzma_filters))
    print(f"{BUNDLED_FILE}: {BUNDLED_FILE.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
