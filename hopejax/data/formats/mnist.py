"""Opens MNIST from its IDX files, a TFDS directory or a download."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from hopejax.data.formats import idx, tfds
from hopejax.data.sources import RawDataset
from hopejax.errors import HopejaxError

NAME = "mnist"
# The mirror, sizes and checksums that TFDS lists.
_MIRROR_URL = "https://storage.googleapis.com/cvdf-datasets/mnist/"
_SIZES_AND_CHECKSUMS = {
    "train-images-idx3-ubyte.gz": (
        9912422,
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    ),
    "train-labels-idx1-ubyte.gz": (
        28881,
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    ),
    "t10k-images-idx3-ubyte.gz": (
        1648877,
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    ),
    "t10k-labels-idx1-ubyte.gz": (
        4542,
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
}
# Fashion-MNIST and KMNIST have the same file names, but classes of equal size.
_TRAIN_CLASS_SIZES = [5923, 6742, 5958, 6131, 5842, 5421, 5918, 6265, 5851, 5949]


def open_mnist(data_dir: Path) -> RawDataset:
    """Opens MNIST from `data_dir`, and downloads it there if it is missing.

    Raises:
        HopejaxError: If the files are corrupt or belong to another dataset, or if the download
            fails.
    """
    tfds_directory = tfds.find_prepared_dataset(data_dir, NAME)
    if tfds_directory:
        return tfds.open_prepared_dataset(tfds_directory)
    download_directory = data_dir / "downloads" / NAME
    for directory in (data_dir / NAME, data_dir / "MNIST", download_directory, data_dir):
        files = idx.find_idx_files(directory, nested=False)
        if len(files) == len(_SIZES_AND_CHECKSUMS):
            return _open_and_verify_files(files, directory)

    from hopejax.data.formats.download import download_file  # Slow to import, and rarely needed.

    for file_name, (size, sha256) in _SIZES_AND_CHECKSUMS.items():
        download_file(_MIRROR_URL + file_name, size, sha256, download_directory / file_name)
    return _open_and_verify_files(idx.find_idx_files(download_directory), download_directory)


def _open_and_verify_files(files: dict[idx.IdxKey, Path], directory: Path) -> RawDataset:
    dataset = idx.open_idx_files(files)
    class_sizes = np.bincount(np.asarray(dataset.train.labels)).tolist()
    if class_sizes != _TRAIN_CLASS_SIZES:
        raise HopejaxError(
            f"the IDX files in {directory} are not MNIST: expected the class sizes "
            f"{_TRAIN_CLASS_SIZES}, got {class_sizes}. To train on them, set dataset to that "
            "directory. To use MNIST, set data_dir to a different directory"
        )
    return replace(dataset, is_fixed=True)
