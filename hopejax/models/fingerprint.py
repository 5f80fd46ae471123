"""Detects whether a custom network has been edited since a run was created."""

import functools
import hashlib
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from hopejax.models.numeric_checks import INITIAL_WEIGHTS, are_checksums_close
from hopejax.support.text import escape_control_characters
from hopejax.versions import get_library_versions

# Names of checksum groups, which are stored as keys of `ModelFingerprint.checksums`.
OUTPUTS = "outputs"
TRAINING_OUTPUTS = "outputs in training"
GRADIENTS = "gradients"

# Version 0.2.0. A test checks that its networks still lower to the same programs.
_RELEASE_WITH_EQUAL_PROGRAMS = "9088751b5ec56ec634da0096bde6998fc3605bc4"
_TRACING_LIBRARIES = ("jax", "jaxlib", "flax")

logger = logging.getLogger("hopejax")


class ModelFingerprint(NamedTuple):
    """Identifies what a network computes, independent of its file's path, comments and formatting.

    The digests are hashes of StableHLO programs, which differ between environments (library
    versions, device and JAX settings). The numerical checksums are comparable across environments,
    within a tolerance. The fields with defaults are absent before run format version 8. Run
    directories and sweep results store the fields by name, under the key "signature".

    Attributes:
        name: Name of the network. It is only displayed, and never used to load code.
        variables: Digest of the variables' paths and shapes.
        environment: The result of `compute_environment_digest`.
        prediction: Digest of the program for evaluation mode.
        training: Digest of the program for training mode.
        initialization: Digest of the program that initializes the variables.
        gradient: Digest of the program that computes the gradients.
        declarations: Digest of `kernel_axes` and of whether the network uses half precision.
        checksums: The result of `compute_checksums`.
        constants: Digest of the values that each program captures, by the name of its field. It is
            absent before run format 9.
    """

    name: str
    variables: str
    environment: str
    prediction: str
    training: str
    initialization: str = ""
    gradient: str = ""
    declarations: str = ""
    checksums: dict[str, str] | None = None
    constants: dict[str, str] | None = None

    def find_difference(self, other: "ModelFingerprint") -> str | None:
        """Compares this fingerprint with `other`, and returns the name of the first difference.

        Returns:
            A name such as "variables" or "gradients". None if the networks match, or if they cannot
            be compared because their environment digests differ and either has no checksums.
        """
        if self.variables != other.variables:
            return "variables"
        programs = {OUTPUTS: "prediction", TRAINING_OUTPUTS: "training"}
        has_checksums = bool(self.checksums and other.checksums)
        if has_checksums:
            if self.declarations != other.declarations:
                return "kernel_axes or precision"
            programs = {INITIAL_WEIGHTS: "initialization", **programs, GRADIENTS: "gradient"}
        changed_groups = [
            group
            for group, name in programs.items()
            if not self.has_equal_program(name, getattr(other, name), other.constants)
        ]
        if not changed_groups:
            return None
        if has_checksums and self.environment != other.environment:
            for group in programs:
                if not self._has_matching_checksum(group, other.checksums):
                    return group
            return None
        return changed_groups[0] if self._can_compare_digests(other.environment) else None

    def has_equal_program(self, name: str, digest: str, constants: dict[str, str] | None) -> bool:
        """Returns whether another network has the same program as this fingerprint.

        Args:
            name: The program's field, such as "prediction".
            digest: The other network's value of that field.
            constants: The other network's `constants`. They are compared only if both are known.
        """
        if self.constants and constants and self.constants[name] != constants[name]:
            return False
        return getattr(self, name) == digest

    def has_different_outputs(self, checksums: dict[str, str] | None) -> bool:
        """Returns whether the current network's outputs differ from those of this fingerprint.

        Call it only if their prediction programs differ. If the checksums of the initial weights
        match, the checksums of the outputs are compared. Otherwise the result is True if the
        library versions, device and JAX settings are unchanged, and False with a logged warning if
        not.

        Args:
            checksums: The current network's result of `compute_checksums`, or None if unavailable.
        """
        # The checksums of the outputs are computed near the initial weights, so those must match.
        if self._has_matching_checksum(INITIAL_WEIGHTS, checksums):
            return not self._has_matching_checksum(OUTPUTS, checksums)
        return self._can_compare_digests(compute_environment_digest())

    def _has_matching_checksum(self, group: str, checksums: dict[str, str] | None) -> bool:
        """Returns whether `self.checksums[group]` matches `checksums[group]` within its tolerance.

        `group` is a key such as "gradients". The result is False if either dict is None or empty.
        """
        if not (self.checksums and checksums):
            return False
        return are_checksums_close(self.checksums[group], checksums[group])

    def _can_compare_digests(self, environment: str) -> bool:
        """Returns whether `environment`, an environment digest, equals `self.environment`.

        If not, program digests cannot be compared, and a warning is logged.
        """
        if self.environment != environment:
            _warn_unverifiable_network(self.name)
        return self.environment == environment


@functools.cache
def _warn_unverifiable_network(name: str) -> None:
    """Warns that the network `name` cannot be checked for modifications, once per name."""
    logger.warning(
        "Cannot verify that the network %s is unmodified: the library versions or the device have "
        "changed, and no comparable checksums are stored. The shapes of its variables are "
        "unchanged.",
        escape_control_characters(name),
    )


def compute_digest(value: Any) -> str:
    """Computes the first 16 hexadecimal digits of the SHA-256 hash of `ascii(value)`."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def compute_environment_digest(versions: Mapping[str, str] | None = None) -> str:
    """Computes a digest of the library versions, device and JAX settings that affect a program.

    Args:
        versions: Library versions by name. None selects the installed versions.
    """
    setting_names = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl")
    settings = [jax.config.values[name] for name in setting_names]
    return compute_digest(
        [versions or get_library_versions(), jax.devices()[0].device_kind, settings]
    )


def upgrade_fingerprint(stored: ModelFingerprint, versions: Mapping[str, str]) -> ModelFingerprint:
    """Updates the environment digest of a fingerprint that hopejax 0.2.0 stored.

    Such a fingerprint has no checksums, but its program digests are still valid if only the hopejax
    version has changed.

    Args:
        stored: The fingerprint in a run directory or a sweep result.
        versions: The library versions stored with it.

    Returns:
        `stored` with the current environment digest, if jax, jaxlib, flax, the device and the JAX
        settings are unchanged. Otherwise, or if it is not from 0.2.0, `stored` unchanged.
    """
    installed = get_library_versions()
    is_comparable = (
        versions.get("hopejax_commit") == _RELEASE_WITH_EQUAL_PROGRAMS
        and all(versions.get(name) == installed[name] for name in _TRACING_LIBRARIES)
        and compute_environment_digest(versions) == stored.environment
    )
    return stored._replace(environment=compute_environment_digest()) if is_comparable else stored
