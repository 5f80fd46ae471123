"""Defines how a dataset is split into training and test images, deduplicated and fingerprinted."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hopejax.data.fingerprint import hash_chunks, hash_sample
from hopejax.data.image_keys import NO_KEYS
from hopejax.data.sources import RawDataset, Source, select_records


class KeyedSource(NamedTuple):
    """Pairs a `Source` with the hashes (keys) and labels of its images.

    Attributes:
        source: The images and labels.
        records: Array (N,) of `RECORD_DTYPE`, with one entry per image of `source`.
    """

    source: Source
    records: np.ndarray

    def select_subset(self, mask: np.ndarray) -> "KeyedSource":
        """Returns the images for which the Boolean array `mask` is True."""
        return KeyedSource(select_records(self.source, np.flatnonzero(mask)), self.records[mask])


class SplitPlan(NamedTuple):
    """Specifies which image hashes select the held-out images and detect duplicates.

    Attributes:
        key_field: The field of `RECORD_DTYPE` by which images are held out. With None, they are
            held out by position, and duplicates of test images stay in the training split.
        duplicate_keys: For each source, the uint64 image hashes that are compared to find
            duplicates.
        file_hash: A hash of the file bytes and labels, which is the second part of the fingerprint.
    """

    key_field: str | None
    duplicate_keys: Sequence[np.ndarray] = ()
    file_hash: str = ""


class SplitPolicy:
    """Splits and deduplicates a dataset by hashes of its pixels. This is the policy of new runs.

    A resumed run keeps its original policy. `legacy_split` defines the policies of earlier run
    formats.

    In all methods, `sources` holds the training source and the test source before any image is
    removed, or only the training source if the test images are held out of it.
    """

    def list_label_options(self, name: str, labels: str) -> list[str]:
        """Returns the label options with which to try opening the dataset `name`.

        This policy tries only the user's option `labels`. Legacy policies add fallbacks.
        """
        return [labels]

    def should_store_image_keys(self, image_count: int) -> bool:
        """Returns whether a run stores the image hashes of a dataset of `image_count` images."""
        return True

    def create_plan(
        self, raw_dataset: RawDataset, sources: Sequence[KeyedSource], workers: int | None
    ) -> SplitPlan:
        """Returns a plan that splits the `sources` of `raw_dataset` by the hashes of their pixels.

        `workers` is the number of processes that a subclass may use to read file metadata.
        """
        return create_key_plan(raw_dataset, sources, "content")

    def compute_fingerprint(
        self, sources: Sequence[KeyedSource], plan: SplitPlan, summary: tuple
    ) -> str:
        """Returns the fingerprint of `sources` after they are split according to `plan`.

        Args:
            sources: The sources before the split.
            plan: The result of `create_plan`.
            summary: The class names, the sizes of both splits, and any held-out fraction.
        """
        content = _serialize_fields(sources, ("content", "display", "label"))
        content_hash = hash_chunks([ascii(summary).encode(), *content])
        if len(sources) == 1 and plan.key_field:
            records = sources[0].records
            if not np.array_equal(records["content"], records["bytes"]):
                # Formats 3 to 7 hold out different images, so their fingerprint must not match.
                summary += (plan.key_field,)
        sample_hash = hash_sample([source for source, _ in sources], summary)
        return f"{sample_hash}-{plan.file_hash}-{content_hash}"

    def find_leaked_keys(
        self, raw_dataset: RawDataset, train: KeyedSource, test: KeyedSource, original: KeyedSource
    ) -> np.ndarray:
        """Returns the pixel hashes of the images that are in both `train` and `test`.

        The result is always empty for this policy, which removes duplicates. Legacy policies
        override it.

        Args:
            raw_dataset: The dataset that was split.
            train: The training split.
            test: The test split.
            original: The source of the test images before resizing. Blank images are detected in
                it, because resizing can make an image blank.
        """
        return NO_KEYS


def create_key_plan(
    raw_dataset: RawDataset, sources: Sequence[KeyedSource], key_field: str
) -> SplitPlan:
    """Returns a plan that splits `sources` by the hash named `key_field`, "content" or "bytes".

    If `raw_dataset.is_fixed` is true, the plan holds out images by index and keeps duplicates.
    """
    file_hash = hash_chunks(_serialize_fields(sources, ("bytes", "label")))
    if raw_dataset.is_fixed:
        return SplitPlan(key_field=None, file_hash=file_hash)
    return SplitPlan(key_field, [records[key_field] for _, records in sources], file_hash)


def _serialize_fields(sources: Sequence[KeyedSource], fields: tuple[str, ...]) -> list[bytes]:
    return [records[field].tobytes() for _, records in sources for field in fields]
