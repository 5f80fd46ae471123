"""Indexes WebDataset shards: tar files in which KEY.jpg and KEY.cls form one sample."""

import hashlib
import json
from collections import defaultdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from hopejax.data.cache import Arrays, load_or_build_arrays
from hopejax.data.formats.image_files import has_image_suffix
from hopejax.data.formats.indexing import index_shards
from hopejax.data.formats.label_tables.columns import is_label_heading
from hopejax.data.formats.label_tables.parsing import format_cell, normalize_cell
from hopejax.data.formats.tar_archives import TarMember, iterate_members
from hopejax.data.sources import PackedNames, format_examples
from hopejax.errors import HopejaxError

_MAX_LABEL_BYTES = 2**8
_MAX_JSON_BYTES = 2**24


def load_index(paths: list[Path], label_field: str) -> Arrays:
    """Returns the cached index of the shards `paths`, and builds it on first use.

    Args:
        paths: The shards of one split.
        label_field: The extension of the label member, or a field of the JSON member. With "",
            it is detected with `is_label_extension`.

    Returns:
        Arrays that describe the N samples with an image. "names" has the packed member names,
        "spans" (N, 2) the byte offsets and sizes, and "labels" (N,) the indices into
        "label_values", in which "" means unlabeled. "counts" has each shard's sample count.
    """

    def build_index() -> Arrays:
        shard_indexes = index_shards(lambda path: _index_shard(path, label_field), paths)
        index = {
            key: np.concatenate([shard_index[key] for shard_index in shard_indexes])
            for key in shard_indexes[0]
        }
        label_values, labels = np.unique(index["labels"], return_inverse=True)
        return index | {"label_values": label_values, "labels": labels.astype(np.int32)}

    field_digest = hashlib.sha256(ascii(label_field).encode()).hexdigest()[:8]
    return load_or_build_arrays(f"webdataset-{field_digest}", paths, build_index)


def split_member_name(name: str) -> tuple[str, str]:
    """Splits the tar member `name` into its sample key and its lowercase extension.

    The extension starts at the first dot of the file name: "a/1.mask.png" gives ("a/1",
    "mask.png").
    """
    directory, slash, file_name = name.rpartition("/")
    base, _, extension = file_name.partition(".")
    return directory + slash + base, extension.lower()


def is_label_extension(extension: str) -> bool:
    """Returns whether `extension` is "cls" or a label heading, such as "label" or "class"."""
    return extension == "cls" or is_label_heading(extension)


def _index_shard(path: Path, label_field: str) -> Arrays:
    samples: dict[str, dict[str, TarMember]] = defaultdict(dict)
    for member in iterate_members(path):
        key, extension = split_member_name(member.name)
        if samples[key].setdefault(extension, member) != member:
            raise HopejaxError(f"{path} has two members named {member.name!r}, expected one")
    images = []
    labels = []
    with path.open("rb", buffering=0) as file:
        for members in samples.values():
            image = _select_image(path, members)
            if image is None:
                continue
            try:
                labels.append(_read_label(file, members, label_field))
            except (ValueError, RecursionError) as error:
                raise HopejaxError(
                    f"cannot read the label of {image.name!r} in {path}: {error}"
                ) from error
            images.append(image)
    spans = [(image.offset, image.size) for image in images]
    return {
        "names": PackedNames.from_strings(image.name for image in images).packed,
        "spans": np.array(spans, np.int64).reshape(-1, 2),
        "labels": np.array(labels, str),
        "counts": np.array([len(images)]),
    }


def _select_image(path: Path, members: dict[str, TarMember]) -> TarMember | None:
    extensions = [extension for extension in members if has_image_suffix(f".{extension}")]
    # KEY.mask.png is an annotation if the sample also has KEY.jpg.
    extensions = [extension for extension in extensions if "." not in extension] or extensions
    if len(extensions) > 1:
        names = [members[extension].name for extension in extensions]
        raise HopejaxError(
            f"each sample in {path} must have one image, got {format_examples(names)}"
        )
    return members[extensions[0]] if extensions else None


def _read_label(file: BinaryIO, members: dict[str, TarMember], label_field: str) -> str:
    def select_field(fields: dict[str, Any]) -> str | None:
        if label_field:
            return next((name for name in fields if name.lower() == label_field.lower()), None)
        names = ["cls"] if "cls" in fields else list(filter(is_label_extension, fields))
        if len(names) > 1:
            raise ValueError(
                f"expected one label field, got {format_examples(names)}. Select one with"
                " labels=NAME"
            )
        return names[0] if names else None

    extension = select_field(members)
    if extension is not None:
        label = _read_member(file, members[extension], _MAX_LABEL_BYTES).decode("utf-8-sig")
    elif "json" in members:
        record = json.loads(_read_member(file, members["json"], _MAX_JSON_BYTES))
        field = select_field(record) if isinstance(record, dict) else None
        label = "" if field is None else format_cell(record[field])
    else:
        label = ""
    if len(label) > _MAX_LABEL_BYTES:
        raise ValueError(
            f"a label must have at most {_MAX_LABEL_BYTES} characters, got {len(label):,}"
        )
    return normalize_cell(label)


def _read_member(file: BinaryIO, member: TarMember, max_bytes: int) -> bytes:
    if member.size > max_bytes:
        raise ValueError(
            f"{member.name!r} must have at most {max_bytes:,} bytes, got {member.size:,}"
        )
    file.seek(member.offset)
    return file.read(member.size)
