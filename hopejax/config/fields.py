"""Declares every config field. The defaults are the paper's CIFAR-10 recipe."""

import enum
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from hopejax import choices
from hopejax.variants import INPUT_BLOCK, VARIANTS, is_hope, parse_layout

MAX_WORKERS = 1024

ConfigValues = dict[str, Any]
_ConfigPredicate = Callable[[Mapping[str, Any]], bool]


class FieldRole(enum.Flag):
    """Flags that classify a config field, for resuming runs and for comparing sweep trials.

    Attributes:
        DATA: Selects the dataset, its labels, its split or its preprocessing.
        LOCATION: Locates an input. On resume, the input's fingerprint is compared instead.
        LOCAL: Controls where or how a run executes, and is not part of a result.
        SPEED: Affects the throughput in images per second.
    """

    NONE = 0
    DATA = enum.auto()
    LOCATION = enum.auto()
    LOCAL = enum.auto()
    SPEED = enum.auto()


class Validator(NamedTuple):
    """A constraint on the value of a config field.

    Attributes:
        requirement: Description of the valid values, which completes "config.FIELD must be".
        is_valid: Predicate that returns whether a value satisfies the constraint.
    """

    requirement: str
    is_valid: Callable[[Any], bool]


@dataclass(frozen=True)
class Field:
    """The declaration of a config field.

    Attributes:
        value_type: Type of the value: bool, int, float or str.
        default: Default value.
        help: Description that `hopejax --help` prints.
        validator: Constraint on the value. None accepts every value of the type.
        role: The `FieldRole` flags of the field.
        is_active: Predicate that returns whether the field has an effect under a given config.
        legacy_default: Value to assume for stored runs that predate the field, or None to use
            `default`.
    """

    value_type: type
    default: Any
    help: str
    validator: Validator | None = None
    role: FieldRole = FieldRole.NONE
    is_active: _ConfigPredicate = lambda config: True
    legacy_default: Any = None


def _create_choice_validator(names: Collection[str]) -> Validator:
    return Validator(f"one of {', '.join(names)}", lambda value: value in names)


def _create_range_validator(minimum: int, maximum: int) -> Validator:
    return Validator(f"in [{minimum}, {maximum}]", lambda value: minimum <= value <= maximum)


_POSITIVE = Validator("> 0", lambda value: value > 0)
_NON_NEGATIVE = Validator(">= 0", lambda value: value >= 0)
_FRACTION = Validator("in [0, 1)", lambda value: 0 <= value < 1)
_POSITIVE_FRACTION = Validator("in (0, 1]", lambda value: 0 < value <= 1)

# The stored value of `network` for a custom network. A run directory never names code to execute.
CUSTOM_NETWORK = "own"
# The stored value of a field with a custom optimizer, loss function or augmentation.
CUSTOM_PART = "own"
# The fields that can hold a custom part, each with the values that select a built-in one.
PART_FIELDS = {
    "optimizer": ("sgd", "nesterov", "adamw", "muon"),
    "loss_fn": ("cross_entropy",),
    "augment_fn": ("builtin",),
}

# For each network, the blocks whose default projection size is `block_projection`.
_BLOCK_PROJECTION_INDICES = {
    **dict.fromkeys(["cifar", "vgg13", "vgg16", "vgg19", "mlp2"], (1,)),
    "mlp": (1, 2),
}


def is_builtin_network(config: Any) -> bool:
    """Returns whether `config.network` is a built-in network."""
    return config["network"] in choices.NETWORK_NAMES


def is_transformer(config: Any) -> bool:
    """Returns whether `config.network` is the built-in vision transformer."""
    return config["network"] == choices.TRANSFORMER


def list_custom_parts(config: Any) -> list[str]:
    """Returns the names in `PART_FIELDS` whose value in `config` is not a built-in option.

    Such a value is a Python object, a reference "FILE.py:NAME", or `CUSTOM_PART`.
    """
    return [name for name, builtins in PART_FIELDS.items() if config[name] not in builtins]


def redact_code_references(fields: Mapping[str, Any]) -> ConfigValues:
    """Returns a copy of the config `fields` without any reference to user code.

    A custom network becomes `CUSTOM_NETWORK`, and a custom optimizer, loss function or augmentation
    becomes `CUSTOM_PART`.
    """
    placeholders = dict.fromkeys(list_custom_parts(fields), CUSTOM_PART)
    if not is_builtin_network(fields):
        placeholders["network"] = CUSTOM_NETWORK
    return {**fields, **placeholders}


def uses_augmentation(config: Any) -> bool:
    """Returns whether `config.augment` is set, and the network trains on images."""
    return config["augment"] and not config["freeze_backbone"]


def uses_random_crops(config: Any) -> bool:
    """Returns whether `config` selects random crops and flips in the training data loader."""
    return uses_augmentation(config) and config["augmentation"] in choices.CROP_AUGMENTATIONS


def uses_resized_crops(config: Any) -> bool:
    """Returns whether the random crops of `config` vary in area and aspect ratio."""
    return uses_augmentation(config) and config["augmentation"] == "random_resized_crop"


def uses_mixing(config: Any) -> bool:
    """Returns whether `config` enables mixup or CutMix."""
    return bool(config["mixup_alpha"] or config["cutmix_alpha"])


def has_features(config: Any) -> bool:
    """Returns whether `config` trains on unsupervised patch features instead of pixels."""
    return config["features"] != "none"


def uses_constraint(config: Any) -> bool:
    """Returns whether `config` is a HOPE variant whose constrained kernels are trained."""
    return is_hope(config["variant"]) and not config["freeze_backbone"]


def uses_penalty_constraint(config: Any) -> bool:
    """Returns whether `config` is a HOPE variant with `constraint="penalty"`, for any `beta`."""
    return uses_constraint(config) and config["constraint"] == "penalty"


def _has_penalty(config: Mapping[str, Any]) -> bool:
    return uses_penalty_constraint(config) and bool(config["beta"] or config["beta_by_layer"])


def _is_valid_network_name(name: str) -> bool:
    file_name = name.rpartition(":")[0]
    return name in choices.NETWORK_NAMES or name == CUSTOM_NETWORK or bool(file_name)


def _create_part_validator(name: str) -> Validator:
    def is_valid(value: str) -> bool:
        file_name, _, variable = value.rpartition(":")
        is_reference = bool(file_name) and variable.isidentifier()
        return value in PART_FIELDS[name] or value == CUSTOM_PART or is_reference

    return Validator(f"one of {', '.join(PART_FIELDS[name])}, or FILE.py:NAME", is_valid)


def _uses_builtin_optimizer(config: Mapping[str, Any]) -> bool:
    return "optimizer" not in list_custom_parts(config)


def _uses_schedule(config: Mapping[str, Any], *schedules: str) -> bool:
    return _uses_builtin_optimizer(config) and config["schedule"] in schedules


def _allows_builtin_augmentation(config: Mapping[str, Any]) -> bool:
    if config["freeze_backbone"]:
        return False
    # `augment_fn` receives cropped images, so it cannot replace the loader's random crops.
    return "augment_fn" not in list_custom_parts(config) or uses_random_crops(config)


def _has_default_size_projection(config: Mapping[str, Any], block_indices: Collection[int]) -> bool:
    """Returns whether a block in `block_indices` has a projection whose size is not explicit.

    A size is explicit if it is specified in `config.projections`, as in "2:96".
    """
    if not is_builtin_network(config):
        return False
    layout = parse_layout(config["network"], config["variant"], config["projections"])
    return any(layout.get(block_index) == () for block_index in block_indices)


def _uses_input_projection(config: Mapping[str, Any]) -> bool:
    return _has_default_size_projection(config, [INPUT_BLOCK])


def _uses_block_projection(config: Mapping[str, Any]) -> bool:
    block_indices = _BLOCK_PROJECTION_INDICES.get(config["network"], ())
    return _has_default_size_projection(config, block_indices)


def _has_hidden_model_layers(config: Mapping[str, Any]) -> bool:
    return is_builtin_network(config) and config["network"] not in ("linear", choices.TRANSFORMER)


def _uses_convolution_initializer(config: Mapping[str, Any]) -> bool:
    return (
        _has_hidden_model_layers(config)
        and config["network"] not in choices.DENSE_NETWORKS
        and not config["init_from"]
    )


def _uses_muon(config: Mapping[str, Any]) -> bool:
    return config["optimizer"] == "muon"


FIELDS: dict[str, Field] = {
    "dataset": Field(
        str,
        "cifar10",
        "Dataset name, or path of an image dataset.",
        role=FieldRole.DATA | FieldRole.LOCATION | FieldRole.SPEED,
    ),
    "data_dir": Field(
        str,
        "",
        "Directory of the named datasets. Empty selects the TFDS data directory.",
        role=FieldRole.LOCAL,
    ),
    "image_size": Field(
        int,
        32,
        "Height and width of the network's input, in pixels.",
        validator=_create_range_validator(1, 2048),
        role=FieldRole.DATA | FieldRole.SPEED,
    ),
    "resize_size": Field(
        int,
        0,
        "Length of an image's shorter side before cropping. 0 uses image_size.",
        validator=_NON_NEGATIVE,
        role=FieldRole.DATA | FieldRole.SPEED,
    ),
    "interpolation": Field(
        str,
        "fast",
        "Resampling filter for resizing images.",
        validator=_create_choice_validator(choices.INTERPOLATIONS),
        role=FieldRole.DATA,
    ),
    "crop_mode": Field(
        str,
        "center",
        "center keeps the aspect ratio when resizing, and center_floor also rounds the crop's "
        "offset down. squash resizes to a square.",
        validator=_create_choice_validator(choices.CROP_MODES),
        role=FieldRole.DATA,
    ),
    "validation": Field(
        float,
        0.0,
        "Fraction of the training set to hold out and evaluate on, instead of the test set.",
        validator=_FRACTION,
        role=FieldRole.DATA,
    ),
    "labels": Field(
        str,
        "",
        "Label source of an ambiguous image directory: folders, subfolders, table, one_hot, or a "
        "column name.",
        role=FieldRole.DATA | FieldRole.LOCATION,
    ),
    "white_level": Field(
        float,
        0.0,
        "Pixel value of white in images of more than 8 bits. 0 uses the format's default.",
        validator=_NON_NEGATIVE,
        role=FieldRole.DATA,
    ),
    "normalization": Field(
        str,
        "mean_image",
        "Input normalization.",
        validator=_create_choice_validator(("mean_image", "mean_colour", "standard", "unit_range")),
    ),
    "augment": Field(
        bool, False, "Apply data augmentation.", is_active=_allows_builtin_augmentation
    ),
    "augmentation": Field(
        str,
        "paper",
        "Augmentation policy, if augment is true.",
        validator=_create_choice_validator(choices.AUGMENTATION_NAMES),
        is_active=lambda config: config["augment"] and _allows_builtin_augmentation(config),
    ),
    "min_crop_scale": Field(
        float,
        0.08,
        "Minimum area of a random resized crop, as a fraction of the image's area.",
        validator=_POSITIVE_FRACTION,
        is_active=uses_resized_crops,
    ),
    "augment_fn": Field(
        str,
        "builtin",
        "Custom function augment_fn(key, images). With builtin, augment and augmentation apply.",
        validator=_create_part_validator("augment_fn"),
    ),
    "mixup_alpha": Field(
        float,
        0.0,
        "Parameter of the Beta distribution of mixup's ratio. 0 disables mixup.",
        validator=_NON_NEGATIVE,
    ),
    "cutmix_alpha": Field(
        float,
        0.0,
        "Parameter of the Beta distribution of CutMix's area. 0 disables CutMix.",
        validator=_NON_NEGATIVE,
    ),
    "labelled_images": Field(
        int, 0, "Number of labelled training images to use. 0 uses all.", validator=_NON_NEGATIVE
    ),
    "features": Field(
        str,
        "none",
        "Method for unsupervised learning of patch features.",
        validator=_create_choice_validator(("none", *choices.FEATURE_METHODS)),
        role=FieldRole.SPEED,
    ),
    "components": Field(
        int,
        400,
        "Number of mixture components, which is the number of features per patch.",
        validator=_create_range_validator(1, choices.MAX_COMPONENTS),
        role=FieldRole.SPEED,
        is_active=has_features,
    ),
    "patch_size": Field(
        int,
        6,
        "Height and width of a patch, in pixels.",
        validator=_create_range_validator(2, 32),
        role=FieldRole.SPEED,
        is_active=has_features,
    ),
    "patch_projection": Field(
        int,
        20,
        "Output dimension of the patch projection.",
        validator=_create_range_validator(2, 1024),
        role=FieldRole.SPEED,
        is_active=lambda config: config["features"] in choices.PROJECTING_FEATURE_METHODS,
    ),
    "active_features": Field(
        float,
        0.05,
        "Fraction of a patch's features that are nonzero.",
        validator=_POSITIVE_FRACTION,
        is_active=has_features,
    ),
    "network": Field(
        str,
        "cifar",
        "Built-in architecture, or a custom Linen or NNX module.",
        validator=Validator(
            f"one of {', '.join(choices.NETWORK_NAMES)}, or FILE.py:NAME", _is_valid_network_name
        ),
        role=FieldRole.SPEED,
    ),
    "transformer": Field(
        str,
        "",
        "Architecture of the network vit, as KEY:VALUE pairs such as features:384+heads:6. Empty "
        "selects ViT-B/16.",
        role=FieldRole.SPEED,
        is_active=is_transformer,
    ),
    "variant": Field(
        str,
        "single_hope_block",
        "Placement of the projections, and whether they are constrained.",
        validator=_create_choice_validator(VARIANTS),
        role=FieldRole.SPEED,
    ),
    "projections": Field(
        str,
        "",
        "Projection layout that overrides the variant's, such as input:20+2:96.",
        role=FieldRole.SPEED,
        is_active=lambda config: is_builtin_network(config) and config["variant"] != "baseline",
    ),
    "ranks": Field(
        str,
        "",
        "Model layers to factorize, as LAYER:RANK pairs such as 2:32+3:40.",
        role=FieldRole.SPEED,
        is_active=is_builtin_network,
    ),
    "mask": Field(
        str,
        "",
        "Regular expression for the paths of the kernels to constrain. Empty selects the "
        "projections.",
        role=FieldRole.SPEED,
        is_active=uses_constraint,
    ),
    "width": Field(
        float,
        1.0,
        "Channel multiplier of the built-in networks.",
        validator=Validator("in (0, 16]", lambda value: 0 < value <= 16),
        role=FieldRole.SPEED,
        is_active=_has_hidden_model_layers,
    ),
    "input_projection": Field(
        int,
        20,
        "Number of output channels of the input projection.",
        validator=_POSITIVE,
        role=FieldRole.SPEED,
        is_active=_uses_input_projection,
    ),
    "block_projection": Field(
        int,
        48,
        "Number of output channels of the first block's projection.",
        validator=_POSITIVE,
        role=FieldRole.SPEED,
        is_active=_uses_block_projection,
    ),
    "dropout": Field(
        float,
        1.0,
        "Multiplier of the built-in networks' dropout rates, which are at most 0.5.",
        validator=Validator("in [0, 2)", lambda value: 0 <= value < 2),
        is_active=lambda config: (
            _has_hidden_model_layers(config) and "resnet" not in config["network"]
        ),
    ),
    "batch_norm": Field(
        bool,
        True,
        "Use batch normalization in the built-in networks.",
        role=FieldRole.SPEED,
        is_active=_has_hidden_model_layers,
    ),
    "initialization": Field(
        str,
        "random",
        "Initialization of the built-in networks' convolutions.",
        validator=_create_choice_validator(("random", "identity")),
        is_active=_uses_convolution_initializer,
    ),
    "init_from": Field(
        str, "", "Run directory to load the initial weights from.", role=FieldRole.LOCATION
    ),
    "freeze_backbone": Field(
        bool,
        False,
        "Train only the classifier, on features that are computed once.",
        role=FieldRole.SPEED,
    ),
    "epochs": Field(int, 350, "Number of training epochs.", validator=_POSITIVE),
    "batch_size": Field(
        int,
        100,
        "Global batch size, over all devices and hosts.",
        validator=_POSITIVE,
        role=FieldRole.SPEED,
    ),
    "accumulation": Field(
        int,
        1,
        "Number of microbatches per batch, for gradient accumulation.",
        validator=_POSITIVE,
        role=FieldRole.SPEED,
    ),
    "optimizer": Field(
        str,
        "sgd",
        "Built-in optimizer, or a custom optax transformation.",
        validator=_create_part_validator("optimizer"),
        role=FieldRole.SPEED,
    ),
    "learning_rate": Field(
        float,
        0.065,
        "Initial learning rate, or the peak after the warmup.",
        validator=_POSITIVE,
        is_active=_uses_builtin_optimizer,
    ),
    "schedule": Field(
        str,
        "step",
        "Learning rate schedule: step decay, or a linear warmup followed by a linear decay "
        "(warmup_decay) or a cosine decay.",
        validator=_create_choice_validator(("step", "warmup_decay", "cosine")),
        is_active=_uses_builtin_optimizer,
    ),
    "halving_epochs": Field(
        int,
        30,
        "Number of epochs between halvings of the learning rate.",
        validator=_POSITIVE,
        is_active=lambda config: _uses_schedule(config, "step"),
    ),
    "warmup": Field(
        float,
        0.2,
        "Fraction of all steps used for learning rate warmup.",
        validator=_FRACTION,
        is_active=lambda config: _uses_schedule(config, "warmup_decay", "cosine"),
    ),
    "momentum": Field(
        float,
        0.9,
        "Momentum coefficient, or b1 of AdamW.",
        validator=_FRACTION,
        is_active=_uses_builtin_optimizer,
    ),
    "weight_decay": Field(
        float,
        0.0005,
        "Weight decay coefficient. It applies to kernels only.",
        validator=_NON_NEGATIVE,
        is_active=_uses_builtin_optimizer,
    ),
    "clip_grad_norm": Field(
        float,
        0.0,
        "Maximum global L2 norm of the loss's gradient, before the penalty and the weight decay "
        "are added. 0 disables clipping.",
        validator=_NON_NEGATIVE,
    ),
    "muon_learning_rate": Field(
        float,
        0.04,
        "Learning rate of the kernels that Muon updates.",
        validator=_POSITIVE,
        is_active=_uses_muon,
    ),
    "muon_weight_decay": Field(
        float,
        0.05,
        "Decoupled weight decay of the kernels that Muon updates.",
        validator=_NON_NEGATIVE,
        is_active=_uses_muon,
    ),
    "muon_shape_factor": Field(
        bool,
        True,
        "Scale Muon's update by sqrt(max(1, fan_out / fan_in)).",
        is_active=_uses_muon,
        legacy_default=False,
    ),
    "loss_fn": Field(
        str,
        "cross_entropy",
        "Training loss: softmax cross-entropy, or a custom function loss_fn(logits, labels).",
        validator=_create_part_validator("loss_fn"),
    ),
    "label_smoothing": Field(
        float,
        0.0,
        "Label smoothing coefficient.",
        validator=_FRACTION,
        is_active=lambda config: "loss_fn" not in list_custom_parts(config),
    ),
    "class_weights": Field(
        str,
        "none",
        "Weights of the classes in the training loss: none, balanced for inverse class "
        "frequencies, or CLASS:WEIGHT pairs such as cat:2+dog:0.5.",
    ),
    "weight_averaging": Field(
        float,
        0.0,
        "Per-step decay of an exponential moving average (EMA) of the weights. 0 disables it.",
        validator=_FRACTION,
    ),
    "constraint": Field(
        str,
        "penalty",
        "Orthogonality constraint: a penalty, or exact optimization on the Stiefel manifold.",
        validator=_create_choice_validator(("penalty", "stiefel")),
        role=FieldRole.SPEED,
        is_active=uses_constraint,
    ),
    "penalty": Field(
        str,
        "hope",
        "Orthogonality penalty.",
        validator=_create_choice_validator(choices.PENALTY_NAMES),
        is_active=_has_penalty,
    ),
    "beta": Field(
        float,
        0.15,
        "Penalty coefficient in the paper's units. hope() receives beta / beta_batch_size.",
        validator=_NON_NEGATIVE,
        is_active=uses_penalty_constraint,
    ),
    "beta_by_layer": Field(
        str,
        "",
        "Per-layer overrides of beta, as LAYER:BETA pairs such as projection_1:1.5+projection_3:0.",
        is_active=uses_penalty_constraint,
    ),
    "beta_batch_size": Field(
        int,
        100,
        "Reference batch size, which converts beta from a summed loss to a mean loss.",
        validator=_POSITIVE,
        is_active=_has_penalty,
    ),
    "beta_decay": Field(
        float,
        1.75,
        "Divisor applied to beta every beta_decay_epochs epochs.",
        validator=_POSITIVE,
        is_active=_has_penalty,
    ),
    "beta_decay_epochs": Field(
        int,
        25,
        "Number of epochs between decays of beta.",
        validator=_POSITIVE,
        is_active=lambda config: _has_penalty(config) and config["beta_decay"] != 1,
    ),
    "normalize_filters": Field(
        bool,
        True,
        "Restore the L2 norm of each constrained filter after every step.",
        is_active=uses_penalty_constraint,
    ),
    "dtype": Field(
        str,
        "auto",
        "Activation dtype of the built-in networks.",
        validator=_create_choice_validator(("auto", "float32", "bfloat16")),
        role=FieldRole.SPEED,
        is_active=is_builtin_network,
    ),
    "seed": Field(
        int,
        0,
        "Random seed for initialization, shuffling, dropout and augmentation.",
        validator=_create_range_validator(0, 2**31 - 1),
    ),
    "workers": Field(
        int,
        -1,
        "Number of worker processes for image decoding.",
        validator=Validator(
            f"in [0, {MAX_WORKERS}], or -1 for one per core",
            lambda value: -1 <= value <= MAX_WORKERS,
        ),
        role=FieldRole.LOCAL,
    ),
    "eval_every": Field(
        int, 1, "Evaluation interval, in epochs.", validator=_POSITIVE, role=FieldRole.LOCAL
    ),
    "dynamics_every": Field(
        int,
        -1,
        "Interval between records of kernel statistics, in steps. 0 disables them.",
        validator=Validator(">= 0, or -1 for an automatic interval", lambda value: value >= -1),
        role=FieldRole.LOCAL,
    ),
    "checkpoint_seconds": Field(
        float,
        600.0,
        "Maximum interval between checkpoints, in seconds.",
        validator=_NON_NEGATIVE,
        role=FieldRole.LOCAL,
    ),
}
DEFAULTS: ConfigValues = {name: field.default for name, field in FIELDS.items()}
# The values of the fields that an older run directory or result file lacks.
STORED_DEFAULTS: ConfigValues = DEFAULTS | {
    name: field.legacy_default for name, field in FIELDS.items() if field.legacy_default is not None
}


def get_fields_with_role(role: FieldRole) -> tuple[str, ...]:
    """Returns the names of the fields that have any of the flags in `role`."""
    return tuple(name for name, field in FIELDS.items() if field.role & role)


def get_active_fields(config: Any) -> ConfigValues:
    """Returns the fields of `config` that have an effect, given the values of its other fields.

    For example, `warmup` is omitted if `schedule` is "step". `config` must contain every field.
    """
    return {
        name: config[name]
        for name in config
        if name not in FIELDS or FIELDS[name].is_active(config)
    }
