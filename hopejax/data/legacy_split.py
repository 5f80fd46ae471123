"""Reproduces the train/test splits of runs saved in versions 1 to 7 of the run format."""

from collections.abc import Sequence

import numpy as np

from hopejax.data import holdout
from hopejax.data.fingerprint import hash_chunks, hash_sample
from hopejax.data.formats.label_options import FOLDERS, IGNORE_SPLITS, KEEP_MARKERS
from hopejax.data.formats.locate import get_dataset_path
from hopejax.data.image_keys import NO_KEYS, UNREADABLE, read_record_metadata
from hopejax.data.sources import ArraySource, RawDataset, RecordMetadata
from hopejax.data.split_policy import KeyedSource, SplitPlan, SplitPolicy, create_key_plan

MAX_UNSAMPLED_IMAGES = 200_000
_SAMPLE_SIZE = 1000


class _LegacyPolicy(SplitPolicy):
    """Base class of the policies that can leave duplicates of test images in the training split."""

    def find_leaked_keys(
        self, raw_dataset: RawDataset, train: KeyedSource, test: KeyedSource, original: KeyedSource
    ) -> np.ndarray:
        """Returns the pixel hashes of the images that are in both `train` and `test`.

        Single-color images are excluded, and are detected in `original`, the source of the test
        images before resizing. The result is empty if `raw_dataset.is_fixed` is true.
        """
        if raw_dataset.is_fixed:
            return NO_KEYS
        test_keys = test.records["content"]
        shared_keys = np.intersect1d(train.records["content"], test_keys)
        original_keys = original.records["content"]
        is_duplicate = holdout.compute_duplicate_mask(original.source, original_keys, shared_keys)
        return test_keys[np.isin(test_keys, original_keys[is_duplicate])]


class PositionPolicy(_LegacyPolicy):
    """Holds out images by index and keeps duplicates, for run format versions 1 and 2."""

    def list_label_options(self, name: str, labels: str) -> list[str]:
        """Returns the `labels` options to try for the dataset `name`, in order of preference.

        Run formats 1 and 2 always read the classes from directory names, so both options select
        "folders". If `name` is not a path, the result is `[labels]`.
        """
        if not get_dataset_path(name):
            return [labels]
        return [FOLDERS, FOLDERS + IGNORE_SPLITS]

    def should_store_image_keys(self, image_count: int) -> bool:
        """Returns False for any `image_count`: run formats 1 and 2 store no image hashes."""
        return False

    def create_plan(
        self, raw_dataset: RawDataset, sources: Sequence[KeyedSource], workers: int | None
    ) -> SplitPlan:
        """Returns a plan that holds out images by index and keeps duplicates, for any arguments."""
        return SplitPlan(key_field=None)

    def compute_fingerprint(
        self, sources: Sequence[KeyedSource], plan: SplitPlan, summary: tuple
    ) -> str:
        """Returns a hash of `summary` and of a sample of the images in `sources`.

        `summary` contains the class names and the split sizes. `plan` is unused.
        """
        return hash_sample([source for source, _ in sources], summary)


class FileHashPolicy(_LegacyPolicy):
    """Identifies images by a hash of their file bytes, for run format versions 3 to 7."""

    def list_label_options(self, name: str, labels: str) -> list[str]:
        """Returns `labels`, followed by the options that reproduce label parsing in older runs.

        Run formats 3 to 7 treated missing-label markers as classes, and supported fewer table
        formats. If the dataset `name` is not a path, the result is `[labels]`.
        """
        if not get_dataset_path(name):
            return [labels]
        options = [labels, labels + KEEP_MARKERS + IGNORE_SPLITS]
        if not labels:
            options.append(FOLDERS + IGNORE_SPLITS)
        return options

    def should_store_image_keys(self, image_count: int) -> bool:
        """Returns whether `image_count` is within the limit up to which all images were hashed.

        Above `MAX_UNSAMPLED_IMAGES` images, run formats 3 to 7 hashed only a sample.
        """
        return image_count <= MAX_UNSAMPLED_IMAGES

    def create_plan(
        self, raw_dataset: RawDataset, sources: Sequence[KeyedSource], workers: int | None
    ) -> SplitPlan:
        """Returns a plan that splits the `sources` of `raw_dataset` by the hashes of their files.

        Above `MAX_UNSAMPLED_IMAGES` images, the fingerprint covers only a sample, and duplicates
        must also have the same file name and size. `workers` processes read the file sizes.
        """
        plan = create_key_plan(raw_dataset, sources, "bytes")
        if raw_dataset.is_fixed or len(sources) == 1:
            return plan
        image_count = sum(len(source) for source, _ in sources)
        if not self.should_store_image_keys(image_count) and not isinstance(
            raw_dataset.train, ArraySource
        ):
            plan = _create_sampled_plan(sources, workers)
        if raw_dataset.is_partial_imagenet:
            return SplitPlan(key_field=None, file_hash=plan.file_hash)
        return plan

    def compute_fingerprint(
        self, sources: Sequence[KeyedSource], plan: SplitPlan, summary: tuple
    ) -> str:
        """Returns two hashes joined by a hyphen: a sample hash and `plan.file_hash`.

        The first covers a sample of the images in `sources`, and `summary`: the class names, the
        split sizes and any held-out fraction.
        """
        sample_hash = hash_sample([source for source, _ in sources], summary)
        return f"{sample_hash}-{plan.file_hash}"


POSITION_POLICY = PositionPolicy()
FILE_HASH_POLICY = FileHashPolicy()
CURRENT_POLICY = SplitPolicy()
_POLICY_BY_COMPONENT_COUNT = {1: POSITION_POLICY, 2: FILE_HASH_POLICY}


def get_split_policy(fingerprint: str) -> SplitPolicy:
    """Returns the split policy of the run that has the data fingerprint `fingerprint`.

    An empty `fingerprint` selects the policy for new runs.
    """
    if not fingerprint:
        return CURRENT_POLICY
    return _POLICY_BY_COMPONENT_COUNT.get(len(fingerprint.split("-")), CURRENT_POLICY)


def _create_sampled_plan(sources: Sequence[KeyedSource], workers: int | None) -> SplitPlan:
    """Creates the `SplitPlan` of run formats 3 to 7 for more than `MAX_UNSAMPLED_IMAGES` images.

    Its `file_hash` covers only a sample of the files, and duplicates must have equal names and
    sizes.

    Args:
        sources: The training source and the test source.
        workers: Number of processes that read the file metadata. None is one per core.
    """
    source_metadata = [read_record_metadata(source, workers) for source, _ in sources]
    file_hash = hash_chunks(map(_serialize_sample, sources, source_metadata))
    files_by_source = [_list_names_and_sizes(metadata) for metadata in source_metadata]
    # Only a file with the same name and size in the other split counted as a duplicate.
    shared_files = set(files_by_source[-1]).intersection(files_by_source[0])
    duplicate_keys = []
    for (_, records), files in zip(sources, files_by_source, strict=True):
        indices = [index for index, file in enumerate(files) if file in shared_files]
        keys = np.full(len(records), UNREADABLE, np.uint64)
        keys[indices] = records["bytes"][indices]
        duplicate_keys.append(keys)
    return SplitPlan("bytes", duplicate_keys, file_hash)


def _serialize_sample(keyed_source: KeyedSource, metadata: RecordMetadata) -> bytes:
    """Returns the bytes that are hashed for the fingerprint of a large `keyed_source`.

    They contain all file names and sizes in `metadata`, and the file hashes and labels of a sample
    of the images.
    """
    source, records = keyed_source
    indices = np.linspace(0, len(source) - 1, _SAMPLE_SIZE, dtype=int)
    if source.labels is not None:
        _, first_index_by_class = np.unique(source.labels, return_index=True)
        indices = np.union1d(indices, first_index_by_class)
    sample = records[indices]
    sizes = metadata.sizes.astype("<i8")
    return metadata.names + sizes.tobytes() + sample["bytes"].tobytes() + sample["label"].tobytes()


def _list_names_and_sizes(metadata: RecordMetadata) -> list[tuple[bytes, int]]:
    """Returns the (name, size) of each file in `metadata`, or [] if it has no file names."""
    names = metadata.names.split(b"\0")[:-1]
    return list(zip(names, metadata.sizes.tolist(), strict=False))
