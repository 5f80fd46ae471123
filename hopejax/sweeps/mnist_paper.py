"""The MNIST errors of Zhang, Jiang and Dai (2015), with the config overrides for each of them."""

from hopejax import recipes
from hopejax.config.fields import ConfigValues

# The paper does not specify the learning rates and many other settings, so no trial reproduces it.
RECIPE_DIFFERENCE = "hopejax's training settings (docs/unsupervised.md)"

# Table 1: the errors of each feature learning method, by the number of components.
_COMPONENT_COUNTS = (400, 800, 1200, 1600)
_ERRORS_BY_FEATURES = {
    "kmeans": (1.41, 1.31, 1.16, 1.13),
    "spherical_kmeans": (1.09, 0.90, 0.86, 0.81),
    "mixture": (0.89, 0.82, 0.81, 0.84),
    "pca_mixture": (0.87, 0.75, 0.73, 0.74),
    "hope": (0.76, 0.71, 0.64, 0.67),
}

# Table 2: the errors of each variant and projection size, by thousands of hidden units.
_WIDTHS = (1.0, 2.0, 5.0)
_ERRORS_BY_PROJECTION = {
    ("baseline", 200): (1.49, 1.35, 1.28),
    ("lin_input", 100): (1.45, 1.49, 1.43),
    ("lin_input", 200): (1.52, 1.50, 1.54),
    ("lin_input", 400): (1.53, 1.52, 1.49),
    ("hope_input", 100): (1.18, 1.20, 1.17),
    ("hope_input", 200): (1.21, 1.20, 1.17),
    ("hope_input", 400): (1.19, 1.23, 1.25),
}

# Table 5: the errors of each classifier, by the number of labelled images (0 means all).
# Training with fewer labels takes more epochs.
_LABEL_COUNTS = (1000, 5000, 0)
_NETWORK_SCHEDULES: list[ConfigValues] = [{"epochs": 50}, {"epochs": 30}, {}]
_LINEAR_SCHEDULES: list[ConfigValues] = [
    {"epochs": 100, "learning_rate": 0.005},
    {"epochs": 50, "learning_rate": 0.005},
    {},
]
_LINEAR_OVERRIDES = {
    name: value
    for name, value in recipes.unsupervised(components=800).items()
    if value != recipes.semi_supervised()[name]
}
_CLASSIFIERS = [
    ({"features": "none", "variant": "baseline"}, _NETWORK_SCHEDULES, (8.32, 3.20, 0.92)),
    (_LINEAR_OVERRIDES, _LINEAR_SCHEDULES, (2.91, 1.47, 0.71)),
    ({}, _NETWORK_SCHEDULES, (2.46, 0.90, 0.40)),
]

RECIPES = {
    "mnist1": recipes.unsupervised,
    "mnist2": recipes.mnist,
    "mnist5": recipes.semi_supervised,
}
# The entries of each table: the overrides of its recipe, and the error in percent.
TABLES: dict[str, list[tuple[ConfigValues, float]]] = {
    "mnist1": [
        ({"features": method, "components": component_count}, error)
        for method, errors in _ERRORS_BY_FEATURES.items()
        for component_count, error in zip(_COMPONENT_COUNTS, errors, strict=True)
    ],
    "mnist2": [
        ({"variant": variant, "input_projection": size, "width": width}, error)
        for (variant, size), errors in _ERRORS_BY_PROJECTION.items()
        for width, error in zip(_WIDTHS, errors, strict=True)
    ],
    "mnist5": [
        (overrides | schedule | {"labelled_images": label_count}, error)
        for overrides, schedules, errors in _CLASSIFIERS
        for label_count, schedule, error in zip(_LABEL_COUNTS, schedules, errors, strict=True)
    ],
}
