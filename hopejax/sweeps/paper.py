"""The results that Pan and Jiang (ACML 2017) and the MNIST paper report, with their recipes."""

from typing import NamedTuple

from hopejax import recipes
from hopejax.config.fields import ConfigValues
from hopejax.sweeps import mnist_paper
from hopejax.sweeps.grid import get_effective_settings

# Table 1: the errors by the number of channels that the projection outputs.
_ERRORS_BY_INPUT_PROJECTION = {10: 8.01, 15: 7.86, 20: 7.77, 25: 7.92}
_ERRORS_BY_BLOCK_PROJECTION = {24: 8.12, 32: 7.71, 48: 7.06, 64: 7.57}
# Table 2: the errors by `beta` and `beta_decay`, which divides it every 25 epochs.
_ERRORS_BY_BETA = {
    (0.015, 1.75): 8.43,
    (0.05, 1.75): 8.31,
    (0.1, 1.75): 8.06,
    (0.15, 1.5): 7.46,
    (0.15, 1.75): 7.06,
    (0.15, 2.0): 7.37,
    (0.2, 1.75): 7.63,
}
# Table 4's columns, as `dataset` and `augment`.
_CIFAR_COLUMNS = [("cifar10", False), ("cifar10", True), ("cifar100", False), ("cifar100", True)]
# Table 3's images per second, and Table 4's error in each column.
_CIFAR_RESULTS = {
    "baseline": (220, (8.30, 6.96, 30.71, 29.38)),
    "lin_input": (206, (7.97, 6.88, 30.13, 28.91)),
    "hope_input": (203, (7.77, 6.65, 29.96, 28.79)),
    "single_lin_block": (200, (8.30, 7.21, 31.85, 30.27)),
    "single_hope_block": (195, (7.06, 5.89, 29.47, 26.99)),
    "multi_lin_blocks": (149, (9.29, 8.16, 39.28, 35.52)),
    "multi_hope_blocks": (141, (7.88, 6.47, 31.01, 27.59)),
}
# Table 5: images per second and top-5 error. The baseline's may be MatConvNet's (footnote 3).
_IMAGENET_RESULTS = {
    "baseline": (58, 9.5),
    "lin_input": (56, 9.5),
    "hope_input": (55, 9.3),
    "single_lin_block": (53, 9.6),
    "single_hope_block": (52, 9.0),
}

_IMAGE_COUNTS_BY_NETWORK = {"cifar": (50_000, 10_000), "vgg16": (1_281_167, 50_000)}
_MNIST_IMAGE_COUNTS = (60_000, 10_000)
# Some of ImageNet's training images duplicate a validation image, and are excluded from training.
_MAX_DUPLICATE_FRACTION = 0.001

# The entries of each table: the overrides of its recipe, and the error in percent.
# Table 4 is first, so that `find_nearest_result` prefers it in a tie.
_TABLES: dict[str, list[tuple[ConfigValues, float]]] = {
    "4": [
        ({"dataset": dataset, "augment": augment, "variant": variant}, errors[column])
        for column, (dataset, augment) in enumerate(_CIFAR_COLUMNS)
        for variant, (_, errors) in _CIFAR_RESULTS.items()
    ],
    "1": [
        ({"variant": "hope_input", "input_projection": size}, error)
        for size, error in _ERRORS_BY_INPUT_PROJECTION.items()
    ]
    + [
        ({"variant": "single_hope_block", "input_projection": 20, "block_projection": size}, error)
        for size, error in _ERRORS_BY_BLOCK_PROJECTION.items()
    ],
    "2": [
        ({"variant": "single_hope_block", "beta": beta, "beta_decay": decay}, error)
        for (beta, decay), error in _ERRORS_BY_BETA.items()
    ],
    "3": [({"variant": variant}, errors[0]) for variant, (_, errors) in _CIFAR_RESULTS.items()],
    "5": [({"variant": variant}, error) for variant, (_, error) in _IMAGENET_RESULTS.items()],
    **mnist_paper.TABLES,
}
_RECIPES = {"5": recipes.imagenet, **mnist_paper.RECIPES}

TABLE_NAMES = sorted(_TABLES)
SPEED_TABLE = "3"
IMAGENET_TABLE = "5"

# Without a table, a result is comparable only to configs with equal values of these fields.
_TASK_FIELDS = ("dataset", "network", "features")
# A difference in one of these fields outweighs any differences in the later and unlisted ones.
_FIELD_PRIORITY = ("dataset", "augment", "features", "network", "labelled_images")


class PaperResult(NamedTuple):
    """One published error rate.

    Attributes:
        settings: The config fields of the training recipe that produced the result.
        error: Test error in percent: top-5 on ImageNet, and otherwise top-1.
    """

    settings: ConfigValues
    error: float

    @property
    def is_imagenet(self) -> bool:
        """Whether the result is a top-5 error on ImageNet."""
        return self.settings["network"] == "vgg16"

    @property
    def is_mnist(self) -> bool:
        """Whether the result is from the MNIST paper."""
        return self.settings["dataset"] == "mnist"

    @property
    def images_per_second(self) -> float | None:
        """The published training throughput of the variant, or None for MNIST."""
        if self.is_mnist:
            return None
        results_by_variant = _IMAGENET_RESULTS if self.is_imagenet else _CIFAR_RESULTS
        return results_by_variant[self.settings["variant"]][0]

    @property
    def image_counts(self) -> tuple[int, int]:
        """The numbers of training images and of test images in the dataset."""
        if self.is_mnist:
            return _MNIST_IMAGE_COUNTS
        return _IMAGE_COUNTS_BY_NETWORK[self.settings["network"]]

    @property
    def dataset_label(self) -> str:
        """The dataset's name in the paper's notation, where "+" marks CIFAR with augmentation."""
        if self.is_imagenet:
            return "ImageNet"
        if self.is_mnist:
            return "MNIST"
        suffix = "+" if self.settings["augment"] else ""
        return self.settings["dataset"].replace("cifar", "CIFAR-") + suffix

    def matches_image_counts(self, train_count: int, test_count: int) -> bool:
        """Returns whether `train_count` and `test_count` equal the split sizes in the paper.

        On ImageNet, `train_count` may be up to 0.1% lower, because training images that duplicate a
        test image are excluded.
        """
        expected_train_count, expected_test_count = self.image_counts
        max_missing_count = 0.0
        if self.is_imagenet:
            max_missing_count = expected_train_count * _MAX_DUPLICATE_FRACTION
        missing_count = expected_train_count - train_count
        return test_count == expected_test_count and 0 <= missing_count <= max_missing_count

    def find_differing_fields(self, settings: ConfigValues) -> list[str]:
        """Returns the fields, except `dtype`, in which `settings` differs from `self.settings`."""
        common_fields = [name for name in settings if name in self.settings and name != "dtype"]
        return [name for name in common_fields if settings[name] != self.settings[name]]


def get_table_recipe(table: str) -> ConfigValues:
    """Returns the base config values of the paper's table `table`, one of `TABLE_NAMES`."""
    return _RECIPES.get(table, recipes.cifar)().to_dict()


def get_table_overrides(table: str, labelled_images: int | None = None) -> list[ConfigValues]:
    """Returns the config overrides for each entry of one of the paper's result tables.

    Args:
        table: One of `TABLE_NAMES`.
        labelled_images: Number of labelled training images, or None. If the table has entries for
            this number, only those are returned, because the epoch count depends on it.
    """
    entries = [overrides for overrides, _ in _TABLES[table]]
    matching = [entry for entry in entries if entry.get("labelled_images") == labelled_images]
    return matching or entries


_RESULTS_BY_TABLE = {
    table: [
        PaperResult(get_effective_settings(get_table_recipe(table) | overrides), error)
        for overrides, error in entries
    ]
    for table, entries in _TABLES.items()
}


def find_nearest_result(settings: ConfigValues, table: str | None = None) -> PaperResult | None:
    """Returns the published result for `settings["variant"]` whose config is most similar.

    Results are ranked by their differences in `_FIELD_PRIORITY`, and then by their total number of
    differing fields.

    Args:
        settings: The config fields that affect a trial's result.
        table: Name of the table that the sweep reproduces, if any. With a table, a result can
            match although `settings` substitutes another dataset or network.

    Returns:
        The result, or None if no published result is comparable.
    """

    def is_comparable(result: PaperResult) -> bool:
        if result.settings["variant"] != settings["variant"]:
            return False
        if table is None:
            return set(_TASK_FIELDS).isdisjoint(result.find_differing_fields(settings))
        if table in mnist_paper.TABLES:
            return result in _RESULTS_BY_TABLE[table]
        return not result.is_mnist and result.is_imagenet == (table == IMAGENET_TABLE)

    def get_sort_key(result: PaperResult) -> tuple[list[bool], int]:
        differing_fields = result.find_differing_fields(settings)
        return [name in differing_fields for name in _FIELD_PRIORITY], len(differing_fields)

    results = [result for results in _RESULTS_BY_TABLE.values() for result in results]
    return min(filter(is_comparable, results), key=get_sort_key, default=None)
