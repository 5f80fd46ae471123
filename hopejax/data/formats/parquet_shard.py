"""Reads the metadata of one Parquet shard, and indexes the byte ranges of its images.

Parquet is decoded many rows at a time, but shuffled training reads single images, so the byte range
of each image is cached in an index. The images of a compressed shard cannot be read by byte range,
and are first extracted into the cache directory.
"""

import functools
import json
import mmap
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hopejax.data.cache import Arrays, get_cache_path, load_or_build_arrays, lock_cache_entry
from hopejax.data.sources import format_examples
from hopejax.errors import HopejaxError

_BATCH_ROW_COUNT = 100
_SEARCH_PREFIX_BYTES = 1024  # The number of an image's leading bytes to search a shard for.


@dataclass(frozen=True)
class ParquetShard:
    """The metadata and the labels of a Parquet file.

    Attributes:
        path: The Parquet file.
        image_column: The name of the column with the `Image` feature.
        class_names: The names of the `ClassLabel` feature, indexed by label.
        labels: The label of each row, or -1 if it has none.
        image_bytes: The total uncompressed size of the images.
        is_compressed: Whether Parquet compression is applied to the image column.
    """

    path: Path
    image_column: str
    class_names: tuple[str, ...]
    labels: np.ndarray
    image_bytes: int
    is_compressed: bool

    @functools.cached_property
    def data_path(self) -> Path:
        """The file that images are read from: `path`, or the extracted copy in the cache."""
        if self.is_compressed:
            return get_cache_path("parquet", [self.path], ".images")
        return self.path


def has_image_column(path: Path) -> bool:
    """Returns whether the Parquet file `path` has a column with Hugging Face's `Image` feature.

    Raises:
        OSError: If the file cannot be read.
        ValueError: If its schema cannot be parsed.
    """
    import pyarrow.parquet

    return bool(_find_columns(_parse_features(pyarrow.parquet.read_schema(path)), "Image"))


def read_shard_metadata(path: Path, label_column: str) -> ParquetShard:
    """Reads the schema and the labels of a shard, but none of its images.

    Args:
        path: The Parquet file.
        label_column: The name of the `ClassLabel` column, or "" if there is only one.

    Raises:
        HopejaxError: If the file is corrupt, or has no unique image column or label column.
    """
    import pyarrow.parquet  # Slow to import, and the worker processes do not need it.

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            features = _parse_features(file.schema_arrow)
            image_column = _select_column(path, features, "Image")
            label_column = _select_column(path, features, "ClassLabel", label_column)
            label_values = file.read([label_column])[label_column]
            labels = label_values.fill_null(-1).to_numpy().astype(np.int32)
            column_index = [column.path for column in file.schema].index(f"{image_column}.bytes")
            image_chunks = [
                file.metadata.row_group(group_index).column(column_index)
                for group_index in range(file.num_row_groups)
            ]
    except (ValueError, OSError) as error:
        raise _create_corrupt_shard_error(path, error) from error
    return ParquetShard(
        path=path,
        image_column=image_column,
        class_names=tuple(features[label_column]["names"]),
        labels=labels,
        image_bytes=sum(chunk.total_uncompressed_size for chunk in image_chunks),
        is_compressed=any(chunk.compression != "UNCOMPRESSED" for chunk in image_chunks),
    )


def load_image_spans(shard: ParquetShard) -> np.ndarray:
    """Returns the byte offset and size of each image in `shard.data_path`, with shape (rows, 2).

    The first call builds the cached index, and extracts the images if `shard` is compressed.
    """
    image_sizes = None
    if not shard.data_path.exists():
        with lock_cache_entry(shard.data_path):
            if not shard.data_path.exists():
                image_sizes = _extract_images(shard)

    def build_index() -> Arrays:
        if shard.is_compressed:
            # The shard is read again only if its extracted copy exists without an index.
            spans = _compute_contiguous_spans(image_sizes or map(len, _iterate_images(shard)))
        else:
            spans = _search_image_spans(shard)
        return {"spans": np.array(list(spans), np.int64).reshape(-1, 2)}

    return load_or_build_arrays("parquet", [shard.path], build_index)["spans"]


def iterate_image_field(shard: ParquetShard, field: str) -> Iterator[Any]:
    """Yields one field of the image column for each row of `shard`, or None for a null value.

    Args:
        shard: The Parquet file to read.
        field: "bytes" or "path".
    """
    import pyarrow.parquet

    columns = [f"{shard.image_column}.{field}"]
    try:
        with pyarrow.parquet.ParquetFile(shard.path) as file:
            for batch in file.iter_batches(_BATCH_ROW_COUNT, columns=columns):
                yield from ((row or {}).get(field) for row in batch[0].to_pylist())
    except (ValueError, OSError) as error:
        raise _create_corrupt_shard_error(shard.path, error) from error


def _parse_features(schema: Any) -> dict[str, Any]:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return metadata.get("info", {}).get("features", {})


def _find_columns(features: dict[str, Any], feature_type: str) -> list[str]:
    return [
        name
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == feature_type
    ]


def _select_column(
    path: Path, features: dict[str, Any], feature_type: str, requested_name: str = ""
) -> str:
    columns = _find_columns(features, feature_type)
    matches = [name for name in columns if requested_name.casefold() in ("", name.casefold())]
    if len(matches) == 1:
        return matches[0]
    if columns and feature_type == "ClassLabel":
        raise HopejaxError(
            f"labels must name one of the ClassLabel columns of {path}, got {requested_name!r}."
            f" Select one with labels=NAME: {', '.join(map(repr, columns))}"
        )
    raise HopejaxError(
        f"{path} must have one column with Hugging Face's {feature_type} feature, got"
        f" {format_examples(columns) or 'none'}"
    )


def _iterate_images(shard: ParquetShard) -> Iterator[bytes]:
    return (image or b"" for image in iterate_image_field(shard, "bytes"))


def _extract_images(shard: ParquetShard) -> list[int]:
    """Concatenates the images of `shard` into `shard.data_path`, and returns their sizes."""
    partial_path = shard.data_path.with_suffix(".unpacking")
    try:
        with partial_path.open("wb") as file:
            image_sizes = [file.write(image) for image in _iterate_images(shard)]
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(shard.data_path)
    finally:
        partial_path.unlink(missing_ok=True)
    return image_sizes


def _compute_contiguous_spans(sizes: Iterable[int]) -> Iterator[tuple[int, int]]:
    offset = 0
    for size in sizes:
        yield offset, size
        offset += size


def _search_image_spans(shard: ParquetShard) -> Iterator[tuple[int, int]]:
    """Yields the offset and size of each image in the uncompressed `shard`."""
    search_start = 0
    with (
        shard.path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        for image in _iterate_images(shard):
            offset = _find_image_offset(content, image, search_start, shard.path) if image else 0
            search_start = max(search_start, offset + len(image))
            yield offset, len(image)


def _find_image_offset(content: mmap.mmap, image: bytes, search_start: int, path: Path) -> int:
    """Returns the offset of `image` in `content`, the bytes of the shard `path`.

    Parquet stores each value after its 4-byte length. The search begins at the byte offset
    `search_start`. It is repeated from offset 0 if that fails, because dictionary encoding stores a
    duplicate image only once.
    """
    prefix = len(image).to_bytes(4, "little") + image[:_SEARCH_PREFIX_BYTES]
    for start in (search_start, 0):
        position = content.find(prefix, start)
        while position >= 0:
            offset = position + 4
            if content[offset : offset + len(image)] == image:
                return offset
            position = content.find(prefix, offset)
    raise HopejaxError(
        f"the image column of {path} has an unsupported encoding: expected PLAIN or dictionary "
        f"encoding, but a {len(image):,}-byte image does not occur with its length prefix in the "
        "file. Rewrite the file with PLAIN encoding"
    )


def _create_corrupt_shard_error(path: Path, error: Exception) -> HopejaxError:
    return HopejaxError(f"{path} is corrupt, truncated or not yet downloaded: {error}")
