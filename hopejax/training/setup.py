"""Resolves a config into the components of a training run, without compiling or computing."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import optax
from ml_collections import ConfigDict

from hopejax.config.fields import DEFAULTS, get_active_fields, list_custom_parts
from hopejax.core.masks import flatten_with_paths
from hopejax.data import ArraySplit, Dataset, Split
from hopejax.errors import HopejaxError
from hopejax.factory import create_model_adapter, resolve_network, resolve_parts
from hopejax.models import is_hope
from hopejax.models.adapter import ModelAdapter
from hopejax.models.builtin import BuiltinModelAdapter
from hopejax.models.custom import NetworkFactory
from hopejax.models.frozen import FrozenBackboneAdapter
from hopejax.models.kernels import AxesByPath, select_constrained_kernels
from hopejax.runs.metadata import NetworkMetadata, RunMetadata, WarmStartInfo
from hopejax.runs.metrics import get_eval_split_name
from hopejax.support.text import escape_control_characters
from hopejax.training.class_weights import compute_class_weights
from hopejax.training.custom_parts import CustomParts, create_custom_parts
from hopejax.training.distributed import DeviceMesh
from hopejax.training.objective import Objective, create_loss_fn, create_objective
from hopejax.training.optimizer import create_optimizer
from hopejax.training.run_data import prepare_run_data, select_labelled_subset
from hopejax.training.schedules import MAX_STEPS
from hopejax.versions import get_library_versions

_NO_WARM_START = WarmStartInfo()

logger = logging.getLogger("hopejax")


@dataclass(frozen=True, eq=False)
class TrainingSetup:
    """The resolved config, data, model and optimizer of a training run.

    Attributes:
        config: The validated config.
        dataset: The dataset.
        mesh: The devices and hosts.
        start: The metadata inherited from `config.init_from`.
        adapter: The model.
        kernels: The axes of the constrained kernels, by path.
        custom_parts: The user-defined optimizer, loss function and augmentation, if any.
        objective: The loss function.
        optimizer: The optimizer, including the orthogonality constraint.
        steps_per_epoch: Number of full batches in `train`.
        train: The inputs of the training step: the labelled images, or their features.
        test: The inputs of the evaluation: the test images, or their features.
    """

    config: ConfigDict
    dataset: Dataset
    mesh: DeviceMesh
    start: WarmStartInfo
    adapter: ModelAdapter
    kernels: AxesByPath
    custom_parts: CustomParts
    objective: Objective
    optimizer: optax.GradientTransformationExtraArgs
    steps_per_epoch: int
    train: Split
    test: Split

    @classmethod
    def create(
        cls,
        config: ConfigDict,
        dataset: Dataset,
        mesh: DeviceMesh,
        network: NetworkFactory | None = None,
        start: WarmStartInfo = _NO_WARM_START,
        parts: Mapping[str, Any] | None = None,
    ) -> "TrainingSetup":
        """Creates the model, the loss and the optimizer for a resolved config and dataset.

        Args:
            config: A validated config.
            dataset: The dataset to train on.
            mesh: The devices and hosts.
            network: The factory of a custom network, or None for the built-in `config.network`.
            start: The metadata inherited from `config.init_from`.
            parts: The custom parts from `resolve_parts`.

        Raises:
            HopejaxError: If `config` is incompatible with the dataset, the model or the devices,
                or if a custom part is invalid.
        """
        train = select_labelled_subset(dataset.train, config.labelled_images, config.seed)
        num_classes = len(dataset.class_names)
        adapter = create_model_adapter(config, num_classes, dataset.image_shape, network)
        if config.freeze_backbone:
            assert isinstance(adapter, BuiltinModelAdapter)
            adapter = FrozenBackboneAdapter(adapter.name, adapter.module, adapter.image_shape)
        _validate_batch_size(config, len(train), mesh.size, "batch_stats" in adapter.shapes)
        steps_per_epoch = len(train) // config.batch_size
        _validate_step_count(config, steps_per_epoch)
        kernels = select_constrained_kernels(
            adapter.shapes["params"],
            config.mask,
            adapter.kernel_axes,
            required=is_hope(config.variant),
        )
        if config.freeze_backbone:
            kernels = {}
        total_steps = config.epochs * steps_per_epoch
        custom_parts = create_custom_parts(config, parts or {}, adapter, num_classes, total_steps)
        class_weights = compute_class_weights(config.class_weights, train, dataset.class_names)
        loss_fn = create_loss_fn(config.label_smoothing, custom_parts.loss_fn, class_weights)
        return cls(
            config=config,
            dataset=dataset,
            mesh=mesh,
            start=start,
            adapter=adapter,
            kernels=kernels,
            custom_parts=custom_parts,
            objective=create_objective(adapter, loss_fn),
            optimizer=create_optimizer(
                config, steps_per_epoch, adapter, kernels, custom_parts.optimizer
            ),
            steps_per_epoch=steps_per_epoch,
            train=train,
            test=dataset.test,
        )

    @property
    def metadata(self) -> RunMetadata:
        """The metadata to store in the run directory."""
        return RunMetadata(
            config=self.config,
            class_names=self.dataset.class_names,
            image_shape=self.dataset.image_shape,
            data_fingerprint=self.dataset.fingerprint,
            versions=get_library_versions(),
            start_weights=self.start.weights_digest,
            network=NetworkMetadata(self.kernels, self.adapter.signature),
            pretrained=self.start.pretrained,
            custom_parts=self.custom_parts.compute_fingerprints(),
        )

    def get_input_spec(self, *batch_shape: int) -> jax.ShapeDtypeStruct:
        """Returns the shape and dtype of the inputs in `train`, with leading axes `batch_shape`."""
        if isinstance(self.train, ArraySplit):
            images = self.train.images
            return jax.ShapeDtypeStruct((*batch_shape, *images.shape[1:]), images.dtype)
        return jax.ShapeDtypeStruct((*batch_shape, *self.dataset.image_shape), "uint8")

    def get_monitored_kernels(self, tree: Any) -> dict[str, Any]:
        """Returns the leaves of `tree` at the paths of the constrained kernels, by path.

        The result is empty if `config.dynamics_every` is 0, which disables kernel statistics.

        Args:
            tree: A pytree with the structure of the parameters, such as their gradients.
        """
        if not self.config.dynamics_every:
            return {}
        leaves = flatten_with_paths(tree)
        return {path: leaves[path] for path in self.kernels}


def create_training_setup(
    config: ConfigDict,
    dataset: Dataset | None = None,
    network: NetworkFactory | str | None = None,
    mesh: DeviceMesh | None = None,
    workdir: str | Path | None = None,
) -> TrainingSetup:
    """Validates `config`, and resolves the dataset, the model and the custom parts of a run.

    This is a collective operation: all hosts must call it.

    Args:
        config: The config. It is not modified.
        dataset: The dataset to use, or None to open the one that `config` describes.
        network: A network factory or "FILE.py:NAME", which overrides `config.network`.
        mesh: The devices and hosts. The default is all devices of all hosts.
        workdir: The run directory. If it contains a run, its train/test split is reused.

    Raises:
        HopejaxError: If an argument is invalid, or differs between the hosts.
    """
    config, network = resolve_network(config, network)
    config, parts = resolve_parts(config)
    mesh = mesh or DeviceMesh()
    mesh.log_devices()
    config, dataset, start = prepare_run_data(config, dataset, mesh, workdir)
    setup = TrainingSetup.create(config, dataset, mesh, network, start, parts)
    _validate_network_across_hosts(setup)
    _validate_parts_across_hosts(setup)
    _log_model_and_dataset(setup)
    _log_replaced_fields(config)
    return setup


def _validate_network_across_hosts(setup: TrainingSetup) -> None:
    signature = setup.adapter.signature
    if not signature:
        return
    # The checksums may differ between the hosts by rounding.
    if not setup.mesh.is_equal_across_hosts((setup.kernels, signature._replace(checksums=None))):
        raise HopejaxError(
            "Network mismatch between hosts: expected the same network fingerprint and "
            f"constrained kernels on all hosts (this host has network {signature.name} with "
            f"{len(setup.kernels)} constrained kernels). Start every host with the same network "
            "code and library versions."
        )


def _validate_parts_across_hosts(setup: TrainingSetup) -> None:
    for part in setup.custom_parts:
        if part and not setup.mesh.is_equal_across_hosts(part.program_digest):
            raise HopejaxError(
                f"{part.name} differs between hosts (this host has the program digest "
                f"{part.program_digest}). Start every host with the same code and library versions."
            )


def _log_replaced_fields(config: ConfigDict) -> None:
    """Logs the fields of `config` that each custom part makes inactive."""
    active_fields = get_active_fields(config)
    for name in list_custom_parts(config):
        builtin_fields = get_active_fields({**config, name: DEFAULTS[name]})
        replaced = [f"config.{field}" for field in builtin_fields if field not in active_fields]
        if replaced:
            logger.info("The custom %s replaces %s.", name, ", ".join(replaced))


def _log_model_and_dataset(setup: TrainingSetup) -> None:
    params = jax.tree.leaves(setup.adapter.shapes["params"])
    logger.info(
        "Model: network=%s, variant=%s, dtype=%s, parameters=%s",
        setup.adapter.name,
        setup.config.variant,
        setup.adapter.precision,
        f"{sum(array.size for array in params):,}",
    )
    logger.info(
        "Data: dataset=%s, train_images=%s, %s_images=%s, classes=%d",
        escape_control_characters(setup.config.dataset),
        f"{len(setup.train):,}",
        get_eval_split_name(setup.config),
        f"{len(setup.dataset.test):,}",
        len(setup.dataset.class_names),
    )


def _validate_batch_size(
    config: ConfigDict, train_size: int, device_count: int, has_batch_norm: bool
) -> None:
    if config.batch_size > train_size:
        raise HopejaxError(
            f"config.batch_size must be <= the number of training images ({train_size}), got "
            f"{config.batch_size}."
        )
    if has_batch_norm and config.batch_size // config.accumulation < 2:
        raise HopejaxError(
            "config.batch_size / config.accumulation must be >= 2 for batch normalization, got "
            f"{config.batch_size} / {config.accumulation}."
        )
    divisor = device_count * config.accumulation
    if config.batch_size % divisor:
        microbatches = f" x {config.accumulation} microbatches" if config.accumulation > 1 else ""
        next_multiple = config.batch_size + -config.batch_size % divisor
        raise HopejaxError(
            f"config.batch_size must be a multiple of {divisor} for {device_count} devices"
            f"{microbatches}, got {config.batch_size}. Try {next_multiple}."
        )


def _validate_step_count(config: ConfigDict, steps_per_epoch: int) -> None:
    if config.epochs * steps_per_epoch > MAX_STEPS:
        raise HopejaxError(
            f"config.epochs must be <= {MAX_STEPS // steps_per_epoch:,} for the limit of "
            f"{MAX_STEPS:,} steps per run, got {config.epochs} epochs of {steps_per_epoch} steps."
        )
