"""Defines the base recipes of the files in configs/. docs/configs.md describes each field."""

from typing import Any

from ml_collections import ConfigDict

from hopejax.config.config_dict import TrainingConfig
from hopejax.config.fields import DEFAULTS
from hopejax.config.validation import get_field


def _apply_overrides(config: ConfigDict, overrides: dict[str, Any]) -> ConfigDict:
    for name in overrides:
        get_field(name)  # Raises an error with a suggestion if the field is unknown.
    config.update(overrides)
    return config


def cifar(**overrides: Any) -> ConfigDict:
    """Returns the paper's CIFAR-10 config (section 4.2).

    It trains the variant "single_hope_block" for 350 epochs, using SGD with momentum and step
    decay.

    Args:
        **overrides: Values that override the config's fields. See docs/configs.md.

    Returns:
        A locked `ConfigDict`. Its values are validated when it is loaded or used for training.

    Raises:
        HopejaxError: If a key of `overrides` is not a config field.
        TypeError: If a value of `overrides` has the wrong type.

    Examples:
        >>> config = cifar(dataset="cifar100")
        >>> config.dataset, config.epochs
        ('cifar100', 350)
    """
    return _apply_overrides(TrainingConfig(DEFAULTS).lock(), overrides)


def imagenet(**overrides: Any) -> ConfigDict:
    """Returns the paper's ImageNet config (section 4.3).

    It trains VGG-16 with the variant "single_hope_block" for 50 epochs on random 224 x 224 crops.

    Args:
        **overrides: Values that override the config's fields. See docs/configs.md.

    Returns:
        A locked `ConfigDict`. Its values are validated when it is loaded or used for training.

    Raises:
        HopejaxError: If a key of `overrides` is not a config field.
        TypeError: If a value of `overrides` has the wrong type.

    Examples:
        >>> config = imagenet(data_dir="/data/imagenet")
        >>> config.network, config.image_size
        ('vgg16', 224)
    """
    config = cifar(
        dataset="imagenet2012",
        image_size=224,
        resize_size=256,
        normalization="mean_colour",
        augment=True,
        augmentation="crop_flip",
        network="vgg16",
        epochs=50,
        batch_size=128,
        learning_rate=0.01,
        halving_epochs=5,
        beta=0.02,
        beta_batch_size=128,
        beta_decay=2.0,
        beta_decay_epochs=5,
    )
    return _apply_overrides(config, overrides)


def fast(**overrides: Any) -> ConfigDict:
    """Returns a config for short training runs on any dataset.

    It is based on `cifar`, and trains for 35 epochs with Nesterov momentum, linear learning rate
    warmup and decay, dropout rates multiplied by 0.1, and random flips and shifts.

    Args:
        **overrides: Values that override the config's fields. See docs/configs.md.

    Returns:
        A locked `ConfigDict`. Its values are validated when it is loaded or used for training.

    Raises:
        HopejaxError: If a key of `overrides` is not a config field.
        TypeError: If a value of `overrides` has the wrong type.

    Examples:
        >>> config = fast(width=0.5, epochs=20)
        >>> config.optimizer, config.epochs
        ('nesterov', 20)
    """
    config = cifar(
        normalization="standard",
        augment=True,
        augmentation="flip_shift",
        dropout=0.1,
        epochs=35,
        optimizer="nesterov",
        learning_rate=0.1,
        schedule="warmup_decay",
        beta_decay=1.0,
    )
    return _apply_overrides(config, overrides)


def cifar_fast(**overrides: Any) -> ConfigDict:
    """Returns the `fast` config with hyperparameters tuned on CIFAR-10's validation split.

    It uses the Muon optimizer, a batch size of 500, cutout augmentation and label smoothing. It is
    intended for datasets with tens of thousands of images.

    Args:
        **overrides: Values that override the config's fields. See docs/configs.md.

    Returns:
        A locked `ConfigDict`. Its values are validated when it is loaded or used for training.

    Raises:
        HopejaxError: If a key of `overrides` is not a config field.
        TypeError: If a value of `overrides` has the wrong type.

    Examples:
        >>> config = cifar_fast(dataset="cifar100")
        >>> config.optimizer, config.batch_size
        ('muon', 500)
    """
    config = fast(
        augmentation="flip_shift_cutout",
        dropout=0.0,
        batch_size=500,
        optimizer="muon",
        muon_shape_factor=False,  # The recipe was tuned without it.
        warmup=0.03,
        label_smoothing=0.2,
    )
    return _apply_overrides(config, overrides)


def mlp(**overrides: Any) -> ConfigDict:
    """Returns a config for the paper's fully connected networks (section 2).

    It trains for 20 epochs on the Fashion-MNIST subset that is bundled with hopejax.

    Args:
        **overrides: Values that override the config's fields. See docs/configs.md.

    Returns:
        A locked `ConfigDict`. Its values are validated when it is loaded or used for training.

    Raises:
        HopejaxError: If a key of `overrides` is not a config field.
        TypeError: If a value of `overrides` has the wrong type.

    Examples:
        >>> config = mlp(variant="hope_input")
        >>> config.network, config.dataset
        ('mlp', 'fashion_mnist_subset')
    """
    config = fast(
        dataset="fashion_mnist_subset",
        image_size=28,
        augment=False,
        network="mlp",
        input_projection=200,
        block_projection=400,
        dropout=1.0,
        epochs=20,
        learning_rate=0.05,
    )
    return _apply_overrides(config, overrides)


def mnist(**overrides: Any) -> ConfigDict:
    """Returns the MNIST config of Table 2 in Zhang, Jiang and Dai (2015), reduced to 25 epochs.

    The network has an input projection and one hidden layer.

    Args:
        **overrides: Values that override the config's fields. See docs/configs.md.

    Returns:
        A locked `ConfigDict`. Its values are validated when it is loaded or used for training.

    Raises:
        HopejaxError: If a key of `overrides` is not a config field.
        TypeError: If a value of `overrides` has the wrong type.

    Examples:
        >>> config = mnist(input_projection=100)
        >>> config.network, config.input_projection
        ('mlp1', 100)
    """
    config = cifar(
        dataset="mnist",
        image_size=28,
        normalization="unit_range",
        network="mlp1",
        variant="hope_input",
        input_projection=200,
        batch_norm=False,
        dropout=0.0,
        epochs=25,
        learning_rate=0.1,
        schedule="warmup_decay",
        warmup=0.0,
        weight_decay=1e-5,
        beta=0.3,
        beta_decay=1.0,
        eval_every=5,
    )
    return _apply_overrides(config, overrides)


def unsupervised(**overrides: Any) -> ConfigDict:
    """Returns the MNIST config of Table 1 in Zhang, Jiang and Dai (2015).

    It trains a linear classifier on patch features that are learned without labels.

    Args:
        **overrides: Values that override the config's fields. See docs/configs.md.

    Returns:
        A locked `ConfigDict`. Its values are validated when it is loaded or used for training.

    Raises:
        HopejaxError: If a key of `overrides` is not a config field.
        TypeError: If a value of `overrides` has the wrong type.

    Examples:
        >>> config = unsupervised(components=400)
        >>> config.network, config.features
        ('linear', 'hope')
    """
    config = mnist(
        features="hope",
        components=1200,
        network="linear",
        variant="baseline",
        epochs=20,
        learning_rate=0.02,
        warmup=0.05,
        weight_decay=1e-4,
        label_smoothing=0.1,
    )
    return _apply_overrides(config, overrides)


def semi_supervised(**overrides: Any) -> ConfigDict:
    """Returns the MNIST config of Table 5 in Zhang, Jiang and Dai (2015).

    It trains a HOPE layer and a second hidden layer on patch features that are learned without
    labels, as in the `unsupervised` config.

    Args:
        **overrides: Values that override the config's fields. See docs/configs.md.

    Returns:
        A locked `ConfigDict`. Its values are validated when it is loaded or used for training.

    Raises:
        HopejaxError: If a key of `overrides` is not a config field.
        TypeError: If a value of `overrides` has the wrong type.

    Examples:
        >>> config = semi_supervised(labelled_images=3000)
        >>> config.network, config.features
        ('mlp2', 'hope')
    """
    config = unsupervised(
        components=800,
        network="mlp2",
        variant="hope_input",
        input_projection=400,
        dropout=1.0,
        epochs=8,
        batch_size=250,
        optimizer="adamw",
        learning_rate=0.001,
        warmup=0.1,
        weight_decay=0.01,
    )
    return _apply_overrides(config, overrides)
