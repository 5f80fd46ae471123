"""Computes and compares fingerprints, which identify a dataset and its train/test split.

A fingerprint consists of three hashes joined by hyphens: of a sample of the images, of all file
bytes, and of all pixels. It does not depend on file paths. Earlier versions of the run directory
format store only the first one or two hashes, so the number of hashes identifies the `SplitPolicy`.
Fingerprints of the same split in different versions have a common prefix.
"""

import contextlib
import hashlib
import itertools
import math
from collections.abc import Iterable, Sequence

from hopejax.data.sources import Source

_COMPONENT_COUNT = 3
_DIGEST_LENGTH = 16
_SAMPLE_SIZE = 32


def is_same_data(*fingerprints: str) -> bool:
    """Returns whether all `fingerprints` identify the same dataset and split."""
    pairs = itertools.combinations(set(fingerprints), 2)
    return all(_is_same_fingerprint(first, second) for first, second in pairs)


def hash_sample(sources: Sequence[Source], summary: tuple) -> str:
    """Returns a hash of `summary` and of the labels and a sample of the images of `sources`.

    Args:
        sources: The splits. Up to 32 evenly spaced images of each are hashed.
        summary: Additional values to hash, such as the class names and the split sizes.
    """
    digest = hashlib.sha256(ascii(summary).encode())
    for source in sources:
        if source.labels is not None:
            digest.update(source.labels.astype("<i4").tobytes())
        for index in range(0, len(source), math.ceil(len(source) / _SAMPLE_SIZE)):
            with contextlib.suppress(OSError, ValueError):
                digest.update(bytes(source.read_record(index)[0]))
    return digest.hexdigest()[:_DIGEST_LENGTH]


def hash_chunks(chunks: Iterable[bytes]) -> str:
    """Returns a hash of the concatenation of `chunks`."""
    return hashlib.sha256(b"".join(chunks)).hexdigest()[:_DIGEST_LENGTH]


def _is_same_fingerprint(first: str, second: str) -> bool:
    pairs = list(zip(first.split("-"), second.split("-"), strict=False))
    if len(pairs) == _COMPONENT_COUNT:
        # The other components also change with file metadata, which does not affect training.
        pairs = pairs[-1:]
    return all(left == right for left, right in pairs)
