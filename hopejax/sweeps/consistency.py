"""Checks that each dataset, network, custom part and `init_from` name refers to one input."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from hopejax.config.fields import ConfigValues
from hopejax.data.fingerprint import is_same_data
from hopejax.errors import HopejaxError
from hopejax.models.fingerprint import ModelFingerprint, upgrade_fingerprint
from hopejax.runs.part_fingerprint import (
    PartFingerprint,
    PartFingerprints,
    deserialize_part_fingerprints,
)
from hopejax.sweeps.grid import compute_settings_digest, get_data_key
from hopejax.sweeps.results import TrialResult

_ADVICE = "Use a separate --workdir and --results for each version of the input."


class InputFingerprints(NamedTuple):
    """Holds the fingerprints of one trial's dataset, initial weights and custom code.

    Attributes:
        settings: The config fields that affect the trial's result.
        data_fingerprint: Fingerprint of the dataset.
        weights_digest: Digest of the weights in `config.init_from`, or "".
        model_fingerprint: Fingerprint of the custom network, or None.
        part_fingerprints: Fingerprints of the custom optimizer, loss function and augmentation.
    """

    settings: ConfigValues
    data_fingerprint: str
    weights_digest: str
    model_fingerprint: ModelFingerprint | None
    part_fingerprints: PartFingerprints


def get_input_fingerprints(result: TrialResult) -> InputFingerprints:
    """Returns the fingerprints of the dataset, initial weights and custom code stored in `result`.

    A legacy network fingerprint is upgraded here and not when the result file is read, because
    upgrading can initialize JAX's backend, and result files are read before the hosts connect.
    """
    model_fingerprint = None
    if result.signature:
        stored_fingerprint = ModelFingerprint(**result.signature)
        model_fingerprint = upgrade_fingerprint(stored_fingerprint, result.versions)
    return InputFingerprints(
        settings=result.config,
        data_fingerprint=result.data_fingerprint,
        weights_digest=result.start_weights,
        model_fingerprint=model_fingerprint,
        part_fingerprints=deserialize_part_fingerprints(result.custom_parts),
    )


def validate_consistent_inputs(trial_inputs: Iterable[InputFingerprints]) -> None:
    """Checks that each name of an input, such as a dataset, has one fingerprint in a sweep.

    Args:
        trial_inputs: The config fields and input fingerprints of each trial.

    Raises:
        HopejaxError: If one name refers to two datasets, two sets of initial weights, two
            custom networks or two custom parts.
    """
    data_fingerprints: defaultdict[tuple, set[str]] = defaultdict(set)
    weights_digests: dict[str, str] = {}
    model_fingerprints: defaultdict[tuple, list[ModelFingerprint]] = defaultdict(list)
    trial_inputs = list(trial_inputs)
    for settings, data_fingerprint, weights_digest, model_fingerprint, _ in trial_inputs:
        data_key = get_data_key(settings)
        data_fingerprints[data_key].add(data_fingerprint)
        if not is_same_data(*data_fingerprints[data_key]):
            raise HopejaxError(
                "config.dataset must refer to the same data in all trials, got two different "
                f"datasets named {settings['dataset']}, with the fingerprints "
                f"{', '.join(sorted(data_fingerprints[data_key]))}. {_ADVICE}"
            )

        if weights_digest:
            first_digest = weights_digests.setdefault(settings["init_from"], weights_digest)
            if weights_digest != first_digest:
                raise HopejaxError(
                    "config.init_from must have the same weights in all trials, got different "
                    f"weights with the digests {first_digest} and {weights_digest}. {_ADVICE}"
                )

        known_fingerprints = model_fingerprints[settings["network"], data_key]
        if model_fingerprint is None or model_fingerprint in known_fingerprints:
            continue
        for known_fingerprint in known_fingerprints:
            difference = model_fingerprint.find_difference(known_fingerprint)
            if difference:
                raise HopejaxError(
                    "config.network must refer to the same network in all trials, got two "
                    f"different networks named {settings['network']}, which differ in their "
                    f"{difference}. {_ADVICE}"
                )
        known_fingerprints.append(model_fingerprint)
    _validate_consistent_parts(trial_inputs)


def _validate_consistent_parts(trial_inputs: Iterable[InputFingerprints]) -> None:
    """Raises `HopejaxError` if one name refers to two different custom parts in `trial_inputs`.

    Two fingerprints are compared only if their trials have equal settings, or if the parts have
    equal input shapes.
    """
    fingerprints: defaultdict[tuple, list[PartFingerprint]] = defaultdict(list)
    for inputs in trial_inputs:
        settings_digest = compute_settings_digest(inputs.settings)
        for field, fingerprint in inputs.part_fingerprints.items():
            name = inputs.settings[field]
            # A program depends on its input shapes, which equal settings or `inputs` imply.
            for scope in (settings_digest, fingerprint.inputs):
                known_fingerprints = fingerprints[field, name, scope]
                if fingerprint in known_fingerprints:
                    continue
                if not all(map(fingerprint.matches, known_fingerprints)):
                    raise HopejaxError(
                        f"config.{field} must have matching fingerprints in all trials, got two "
                        f"different versions of {field}={name}. {_ADVICE}"
                    )
                known_fingerprints.append(fingerprint)
