"""Detects whether a custom optimizer, loss or augmentation has changed since a run was created."""

from typing import Any, NamedTuple

from hopejax.models.numeric_checks import are_checksums_close


class PartFingerprint(NamedTuple):
    """Identifies the computation of a custom optimizer, loss function or augmentation.

    It does not depend on the source file's path or comments. Run directories and sweep results
    store the fields by name.

    Attributes:
        inputs: Digest of the shapes that the part receives and, for an optimizer that is a function
            of the total number of steps, of that number.
        environment: The result of `compute_environment_digest`.
        program: Digest of the lowered program. It is exact, but differs between environments.
        checksums: Checksums of the part's results, which are comparable across environments.
    """

    inputs: str
    environment: str
    program: str
    checksums: dict[str, str]

    def matches(self, other: "PartFingerprint") -> bool:
        """Returns whether the fingerprint `other` identifies the same computation as this one.

        In the same environment, the programs must be equal and the checksums close. Across
        environments, equal programs suffice, as do equal inputs with close checksums.
        """
        is_same_program = self.program == other.program
        if self.environment == other.environment:
            # Only the checksums cover what a host callback computes.
            return is_same_program and self._are_checksums_close(other)
        return is_same_program or (self.inputs == other.inputs and self._are_checksums_close(other))

    def _are_checksums_close(self, other: "PartFingerprint") -> bool:
        return self.checksums.keys() == other.checksums.keys() and all(
            are_checksums_close(checksum, other.checksums[group])
            for group, checksum in self.checksums.items()
        )


# Keyed by the name of the config field: "optimizer", "loss_fn" or "augment_fn".
PartFingerprints = dict[str, PartFingerprint]


def serialize_part_fingerprints(fingerprints: PartFingerprints | None) -> dict[str, Any] | None:
    """Returns `fingerprints` as a JSON object, or None if it is None or empty."""
    if not fingerprints:
        return None
    return {name: fingerprint._asdict() for name, fingerprint in fingerprints.items()}


def deserialize_part_fingerprints(document: dict[str, Any] | None) -> PartFingerprints:
    """Parses `document`, a result of `serialize_part_fingerprints`. None gives an empty dict."""
    return {name: PartFingerprint(**fields) for name, fields in (document or {}).items()}
