"""Opens CIFAR-10 and CIFAR-100 from an archive, a TFDS directory or a download."""

import gzip
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from hopejax.data.cache import Arrays, load_or_build_arrays
from hopejax.data.decoding.preprocess import Preprocessor
from hopejax.data.formats import tfds
from hopejax.data.sources import MAX_FILE_BYTES, ArraySource, RawDataset
from hopejax.errors import HopejaxError

_IMAGE_BYTES = 3 * 32 * 32
# Maps a file that identifies CIFAR's pickled "Python version" to the name of its dataset.
_PICKLE_FILES = {
    "data_batch_1": "cifar10",
    "cifar-10-batches-py/data_batch_1": "cifar10",
    "train": "cifar100",
    "cifar-100-python/train": "cifar100",
}


@dataclass(frozen=True)
class CifarSpec:
    """Describes the download URL and the file layout of a binary CIFAR archive.

    Attributes:
        url: The archive's URL, as TFDS lists it.
        size: The archive's size in bytes.
        sha256: The archive's checksum, as TFDS lists it.
        directory_name: The directory that the archive extracts to.
        train_files: The files with the training records.
        test_file: The file with the test records.
        class_names_file: The text file with the class names.
        label_bytes: The number of bytes before a record's pixels. CIFAR-100 has a coarse label
            before the fine label.
    """

    url: str
    size: int
    sha256: str
    directory_name: str
    train_files: tuple[str, ...]
    test_file: str
    class_names_file: str
    label_bytes: int

    @property
    def archive_name(self) -> str:
        """The archive's file name, which is the last component of `url`."""
        return PurePosixPath(self.url).name

    @property
    def required_files(self) -> tuple[str, ...]:
        """The names of all files that are read from the archive."""
        return (*self.train_files, self.test_file, self.class_names_file)


CIFAR_SPECS = {
    "cifar10": CifarSpec(
        url="https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        size=170052171,
        sha256="c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        directory_name="cifar-10-batches-bin",
        train_files=tuple(f"data_batch_{number}.bin" for number in range(1, 6)),
        test_file="test_batch.bin",
        class_names_file="batches.meta.txt",
        label_bytes=1,
    ),
    "cifar100": CifarSpec(
        url="https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        size=168513733,
        sha256="58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        directory_name="cifar-100-binary",
        train_files=("train.bin",),
        test_file="test.bin",
        class_names_file="fine_label_names.txt",
        label_bytes=2,
    ),
}


def open_cifar(name: str, data_dir: Path) -> RawDataset:
    """Opens the dataset `name` from `data_dir`, and downloads it there if it is missing.

    Args:
        name: "cifar10" or "cifar100".
        data_dir: The archive, or a directory with the archive, its extracted files or a copy
            prepared by TFDS.

    Returns:
        Both splits, decoded in memory.

    Raises:
        HopejaxError: If the files are corrupt or pickled, or if the download fails.
    """
    spec = CIFAR_SPECS[name]
    archive = data_dir if data_dir.is_file() else _find_archive(spec, data_dir)
    if archive:
        arrays = load_or_build_arrays(
            name, [archive], lambda: _parse_files(spec, _read_archive(spec, archive), archive)
        )
        return create_benchmark_dataset(arrays)

    extracted_directory = _find_extracted_directory(spec, data_dir)
    if extracted_directory:
        paths = [path for path in extracted_directory.iterdir() if path.name in spec.required_files]
        contents = {path.name: path.read_bytes() for path in paths}
        return create_benchmark_dataset(_parse_files(spec, contents, extracted_directory))

    tfds_directory = tfds.find_prepared_dataset(data_dir, name)
    if tfds_directory:
        arrays = load_or_build_arrays(
            name, [tfds_directory / tfds.INFO_FILE], lambda: _decode_tfds_dataset(tfds_directory)
        )
        return create_benchmark_dataset(arrays)

    _download_archive(spec, data_dir)
    return open_cifar(name, data_dir)


def detect_cifar(path: Path) -> str | None:
    """Returns the name of the CIFAR dataset at `path`, or None if there is none.

    Args:
        path: An archive, an extracted archive, or a directory that contains one of those.

    Raises:
        HopejaxError: If `path` contains both datasets, or only the pickled version.
    """
    if path.is_file():
        for name, spec in CIFAR_SPECS.items():
            if path.name.startswith(spec.archive_name.partition("binary")[0]):
                return name
        return None
    names = [name for name, spec in CIFAR_SPECS.items() if _find_extracted_directory(spec, path)]
    if not names and not any(path.glob("*/")):
        names = [name for name, spec in CIFAR_SPECS.items() if _find_archive(spec, path)]
    if len(names) > 1:
        raise HopejaxError(
            f"{path} contains both CIFAR-10 and CIFAR-100, expected one dataset. Set dataset to"
            " the path of one archive or extracted directory"
        )
    if names:
        return names[0]
    for file_name, name in _PICKLE_FILES.items():
        if (path / file_name).is_file():
            raise HopejaxError(_format_pickle_error(CIFAR_SPECS[name], path))
    return None


def create_benchmark_dataset(arrays: Arrays) -> RawDataset:
    """Creates an in-memory `RawDataset` from the `arrays` of a benchmark such as CIFAR.

    It sets `is_fixed`, so training images that duplicate test images are not removed.

    Args:
        arrays: "class_names", "train_images" and "test_images" of shape (N, H, W, C), and
            "train_labels" and "test_labels" of shape (N,).
    """
    train = ArraySource(arrays["train_images"], arrays["train_labels"].astype(np.int32))
    test = ArraySource(arrays["test_images"], arrays["test_labels"].astype(np.int32))
    class_names = tuple(arrays["class_names"].tolist())
    return RawDataset(train, test, class_names, channels=train.images.shape[-1], is_fixed=True)


def _find_extracted_directory(spec: CifarSpec, directory: Path) -> Path | None:
    for candidate in (directory, directory / spec.directory_name):
        if (candidate / spec.test_file).is_file():
            return candidate
    return None


def _find_archive(spec: CifarSpec, data_dir: Path) -> Path | None:
    # Safari decompresses gzip files after downloading them.
    file_names = (spec.archive_name, spec.archive_name.removesuffix(".gz"))
    for directory in (data_dir, data_dir / "downloads", data_dir / "downloads" / "manual"):
        for file_name in file_names:
            if (directory / file_name).is_file():
                return directory / file_name
    return None


def _download_archive(spec: CifarSpec, data_dir: Path) -> None:
    from hopejax.data.formats.download import download_file  # Slow to import, and rarely needed.

    try:
        download_file(spec.url, spec.size, spec.sha256, data_dir / "downloads" / spec.archive_name)
    except HopejaxError as error:
        pickled_archive = data_dir / spec.archive_name.replace("binary", "python")
        if pickled_archive.exists():
            raise HopejaxError(f"{error}. {_format_pickle_error(spec, pickled_archive)}") from error
        raise


def _format_pickle_error(spec: CifarSpec, path: Path) -> str:
    return (
        f"{path} is CIFAR's Python version, which is unsupported because unpickling can execute"
        f" code. Use the binary version, {spec.url}"
    )


def _read_archive(spec: CifarSpec, path: Path) -> dict[str, bytes]:
    """Returns the contents of `spec.required_files` in the archive `path`, by file name."""
    contents = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                if not member.isfile():
                    continue
                name = PurePosixPath(member.name).name
                if name in _PICKLE_FILES:
                    raise HopejaxError(_format_pickle_error(spec, path))
                if name in spec.required_files and member.size <= MAX_FILE_BYTES:
                    file = archive.extractfile(member)
                    if file:
                        contents[name] = file.read()
            while archive.fileobj.read(2**20):  # gzip verifies its CRC at the end of the stream.
                pass
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        reason = " ".join(str(error).split())
        raise HopejaxError(
            f"{path} is corrupt, truncated or not a tar archive ({type(error).__name__}: "
            f"{reason}). Replace it with {spec.url}"
        ) from error
    return contents


def _parse_files(spec: CifarSpec, contents: dict[str, bytes], origin: Path) -> Arrays:
    """Parses CIFAR's binary files into the arrays that `create_benchmark_dataset` takes.

    Args:
        spec: The file names and the record layout.
        contents: The bytes of each file, by file name.
        origin: The archive or directory of the files, for error messages.
    """
    missing = [name for name in spec.required_files if name not in contents]
    if missing:
        raise HopejaxError(
            f"{origin} is missing {', '.join(missing)}, expected the contents of {spec.url}"
        )
    class_names = contents[spec.class_names_file].decode("utf-8-sig", "replace").split()
    arrays = {"class_names": np.array(class_names)}
    record_size = spec.label_bytes + _IMAGE_BYTES
    for split, file_names in (("train", spec.train_files), ("test", (spec.test_file,))):
        for file_name in file_names:
            file_size = len(contents[file_name])
            if not file_size or file_size % record_size:
                raise HopejaxError(
                    f"{file_name} in {origin} is truncated or not in CIFAR's format: expected a"
                    f" positive multiple of {record_size:,} bytes, got {file_size:,}"
                )
        data = b"".join(contents.pop(file_name) for file_name in file_names)
        records = np.frombuffer(data, np.uint8).reshape(-1, record_size)
        labels = records[:, spec.label_bytes - 1]
        if labels.max() >= len(class_names):
            raise HopejaxError(
                f"the labels in {origin} must be in [0, {len(class_names)}), got {labels.max()}"
            )
        planes = records[:, spec.label_bytes :].reshape(-1, 3, 32, 32)
        arrays[f"{split}_images"] = np.stack([planes[:, channel] for channel in range(3)], axis=-1)
        arrays[f"{split}_labels"] = labels
    return arrays


def _decode_tfds_dataset(directory: Path) -> Arrays:
    dataset = tfds.open_prepared_dataset(directory)
    arrays = {"class_names": np.array(dataset.class_names)}
    preprocessor = Preprocessor((32, 32, 3))
    for split, source in (("train", dataset.train), ("test", dataset.test)):
        if source is None:
            raise HopejaxError(
                f"{directory} must have labeled train and test splits, but has no labeled {split} "
                "split"
            )
        try:
            records = [source.read_record(index) for index in range(len(source))]
            arrays[f"{split}_images"] = np.stack([preprocessor(image) for image, _ in records])
        except (OSError, ValueError) as error:
            raise HopejaxError(f"the {split} split in {directory} is corrupt: {error}") from error
        arrays[f"{split}_labels"] = np.array([label for _, label in records])
    return arrays
