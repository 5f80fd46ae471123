"""The rules that decide whether a config and a dataset may resume a stored run."""

from pathlib import Path

from ml_collections import ConfigDict

from hopejax.config.fields import (
    FieldRole,
    get_active_fields,
    get_fields_with_role,
    list_custom_parts,
    uses_random_crops,
)
from hopejax.data.fingerprint import is_same_data
from hopejax.errors import HopejaxError
from hopejax.models import is_hope
from hopejax.models.fingerprint import upgrade_fingerprint
from hopejax.runs import legacy
from hopejax.runs.metadata import RunMetadata
from hopejax.support.disk import expand_local_path

# These fields affect where and how a run executes, but not what it computes. The dataset is
# compared by its fingerprint instead of its path.
MUTABLE_FIELDS = frozenset(get_fields_with_role(FieldRole.LOCATION | FieldRole.LOCAL))


def validate_resume(
    stored: RunMetadata, current: RunMetadata, workdir: Path, completed_epochs: int
) -> None:
    """Validates that the `current` config, dataset and network can resume the `stored` run.

    Args:
        stored: The metadata in `workdir`.
        current: The metadata of the run that is about to start.
        workdir: The resolved path of the run directory.
        completed_epochs: Number of epochs that the stored run has completed.

    Raises:
        HopejaxError: If the stored run is a converted network, or if the config, the dataset, the
            network, a custom part or the initial weights differ.
    """
    if stored.conversion:
        raise HopejaxError(
            f"workdir {workdir} contains a converted network, which cannot be resumed. To train "
            f"from its weights, set config.init_from={workdir} or run hopejax finetune "
            f"{workdir} DATASET, with a different workdir."
        )
    mutable_fields = _get_mutable_fields(stored, current, workdir, completed_epochs)
    differences = _list_config_differences(stored.config, current.config, mutable_fields)
    # Shapes and networks follow from the config and the data, so they are compared only if
    # nothing else explains the mismatch.
    if not differences and stored.image_shape != current.image_shape:
        differences.append(
            f"the image shape must be {stored.image_shape}, got {current.image_shape}"
        )
    has_same_data = is_same_data(stored.data_fingerprint, current.data_fingerprint)
    if not has_same_data or stored.class_names != current.class_names:
        differences.append(
            f"the dataset must match {stored.config.dataset} (fingerprint "
            f"{stored.data_fingerprint}), got different images or classes (fingerprint "
            f"{current.data_fingerprint})"
        )
    if not differences:
        differences += _list_network_differences(stored, current)
    if not differences:
        differences += _compare_custom_parts(stored, current)
    if _has_weight_digests(stored, current) and stored.start_weights != current.start_weights:
        differences.append(
            f"the weights in config.init_from={current.config.init_from} must have digest "
            f"{stored.start_weights}, got {current.start_weights} (to resume regardless, set "
            f"config.init_from={workdir})"
        )
    if differences:
        raise HopejaxError(
            f"workdir {workdir} contains another run: {'; '.join(differences)}. Pass a different "
            "workdir to start a new run."
        )


def inherit_warm_start_info(stored: RunMetadata, current: RunMetadata) -> RunMetadata:
    """Returns the `current` metadata with `start_weights` and `pretrained` copied from `stored`.

    `config.init_from` is also copied if it is set in `current` without a weights digest.
    """
    config = current.config
    if config.init_from and not current.start_weights:
        # This value of `init_from` was not verified, and may be the run directory itself.
        config = ConfigDict({**config, "init_from": stored.config.init_from})
    return current._replace(
        config=config, start_weights=stored.start_weights, pretrained=stored.pretrained
    )


def _has_weight_digests(stored: RunMetadata, current: RunMetadata) -> bool:
    return bool(stored.start_weights and current.start_weights)


def _get_mutable_fields(
    stored: RunMetadata, current: RunMetadata, workdir: Path, completed_epochs: int
) -> set[str]:
    """Returns the names of the config fields that may change when a run resumes.

    Args:
        stored: The metadata in `workdir`.
        current: The metadata of the run that is about to start.
        workdir: The resolved path of the run directory.
        completed_epochs: Number of completed epochs, which limits how far `epochs` may decrease.
    """
    config = current.config
    fields = set(MUTABLE_FIELDS) | legacy.get_fields_added_after_run(stored)
    may_be_same_source = _may_be_same_source(stored.config.init_from, config.init_from, workdir)
    if not (_has_weight_digests(stored, current) or may_be_same_source):
        fields.remove("init_from")
    min_epochs = min(completed_epochs + 1, stored.config.epochs)
    # The fingerprint of a custom optimizer shows whether it depends on the number of epochs.
    is_extensible = config.schedule == "step" or "optimizer" in list_custom_parts(config)
    if is_extensible and config.epochs >= min_epochs:
        fields.add("epochs")
    return fields


def _may_be_same_source(stored: str, current: str, workdir: Path) -> bool:
    """Returns whether two values of `config.init_from`, `stored` and `current`, may name one run.

    The result is False if either is empty. Otherwise it is True if they resolve to the same path,
    if `stored` no longer exists, or if `current` is the resumed run's directory `workdir`.
    """
    if not stored or not current:
        return False
    stored_path = expand_local_path(stored)
    current_path = expand_local_path(current).resolve()
    return not stored_path.exists() or current_path in (stored_path.resolve(), workdir)


def _list_config_differences(
    stored: ConfigDict, current: ConfigDict, ignored: set[str]
) -> list[str]:
    """Returns a message for each field whose value differs between `stored` and `current`.

    Fields that are in `ignored`, or that have no effect in one of the two configs, are skipped.
    """
    stored_fields = get_active_fields(stored)
    differences = []
    for name, value in get_active_fields(current).items():
        if name in ignored or value == stored_fields.get(name, value):
            continue
        if name in list_custom_parts(stored):
            differences.append(
                f"{name} must be the custom one that the run was created with, got {value!r}"
            )
        elif name in list_custom_parts(current):
            differences.append(f"{name} must be {stored[name]!r}, got a custom {name}")
        else:
            differences.append(f"config.{name} must be {stored[name]!r}, got {value!r}")
    # With `augment_fn`, the built-in augmentation's fields are active only if they select crops.
    if not differences and uses_random_crops(stored) != uses_random_crops(current):
        differences.append(
            f"config.augment and config.augmentation must be {stored.augment} and "
            f"{stored.augmentation!r}, got {current.augment} and {current.augmentation!r}"
        )
    return differences


def _compare_custom_parts(stored: RunMetadata, current: RunMetadata) -> list[str]:
    """Returns a message for each custom part of `current` that differs from that of `stored`."""
    differences = []
    for name, fingerprint in (current.custom_parts or {}).items():
        stored_fingerprint = (stored.custom_parts or {}).get(name)
        if stored_fingerprint and stored_fingerprint.matches(fingerprint):
            continue
        has_other_inputs = stored_fingerprint and stored_fingerprint.inputs != fingerprint.inputs
        if has_other_inputs and stored.config.epochs != current.config.epochs:
            differences.append(
                f"config.epochs must be {stored.config.epochs} because {name} depends on the total "
                f"number of steps, got {current.config.epochs}"
            )
        else:
            stored_digest = stored_fingerprint.program if stored_fingerprint else None
            differences.append(
                f"{name} must have the stored fingerprint (program digest {stored_digest}), got a "
                f"different program or different results (program digest {fingerprint.program})"
            )
    return differences


def _list_network_differences(stored: RunMetadata, current: RunMetadata) -> list[str]:
    """Compares the network fingerprints and constrained kernels of `stored` and `current`.

    Returns:
        A list with a message for the first difference, or an empty list if they match.
    """
    signature = stored.network.signature
    if signature and current.network.signature:
        # This upgrade queries the devices, so it cannot be done whenever metadata is read.
        signature = upgrade_fingerprint(signature, stored.versions)
        difference = signature.find_difference(current.network.signature)
        if difference:
            return [f"its network ({signature.name}) differs in its {difference}"]
    has_same_kernels = stored.network.kernels in (None, current.network.kernels)
    if is_hope(current.config.variant) and not has_same_kernels:
        return ["the constrained kernels or their axes differ from those in its config.json"]
    return []
