"""Traces and fingerprints a custom part: a user's optimizer, loss function or augmentation."""

import abc
from typing import Any

import jax

from hopejax.errors import HopejaxError
from hopejax.models.custom import wrap_user_errors
from hopejax.models.fingerprint import compute_digest, compute_environment_digest
from hopejax.models.numeric_checks import INITIAL_WEIGHTS, compute_checksums
from hopejax.models.programs import Program
from hopejax.runs.part_fingerprint import PartFingerprint

_NOISE_SHAPE = (31, 37)  # Primes, so that the tiled noise does not align with an input's axes.
# Keyed by the program's digest, so that the trials of a sweep compile the program only once.
_checksum_cache: dict[str, dict[str, str]] = {}


def _compute_program_digest(programs: list[Program]) -> str:
    return compute_digest("".join(program.text + program.constants_digest for program in programs))


class CustomPart(abc.ABC):
    """Wraps a user's optimizer, loss or augmentation, and validates it by tracing it twice.

    Args:
        inputs: The input shapes and any step count, whose digest is `PartFingerprint.inputs`.

    Attributes:
        name: Name of the argument and of the config field.
        program_digest: Digest of the part's lowered program.

    Raises:
        HopejaxError: If the part cannot be traced, or if two traces differ.
    """

    name: str
    _is_continuous = False  # The argument of `compute_checksums`.

    def __init__(self, inputs: Any) -> None:
        programs = self._lower_programs()
        self.program_digest = _compute_program_digest(programs)
        # Only a second trace reveals a value that is drawn at trace time, as from NumPy's RNG.
        second_digest = _compute_program_digest(self._lower_programs())
        if self.program_digest != second_digest:
            raise HopejaxError(
                f"{self.name} must be a pure function, but two traces gave different programs "
                f"(digests {self.program_digest} and {second_digest}). It is "
                "compiled once, so draw random numbers with jax.random instead of NumPy or Python."
            )
        self._inputs_digest = compute_digest(inputs)
        self._uses_half_precision = any(program.uses_half_precision for program in programs)
        self._has_callback = any(program.has_callback for program in programs)

    def compute_fingerprint(self) -> PartFingerprint:
        """Computes the digests of the part, and the checksums of its results on test inputs.

        The checksums require compiling and running the part. They are cached by program digest,
        unless the program contains a host callback.
        """
        if self._has_callback or self.program_digest not in _checksum_cache:
            with wrap_user_errors(f"Cannot run {self.name}"):
                checksums = compute_checksums(
                    lambda variables, noise: self._compute_test_values(variables["params"], noise),
                    {"params": self._create_test_params()},
                    _NOISE_SHAPE,
                    self._uses_half_precision,
                    self._is_continuous,
                )
            del checksums[INITIAL_WEIGHTS]
            _checksum_cache[self.program_digest] = checksums
        return PartFingerprint(
            inputs=self._inputs_digest,
            environment=compute_environment_digest(),
            program=self.program_digest,
            checksums=_checksum_cache[self.program_digest],
        )

    def _create_test_params(self) -> Any:
        """Creates the base values of `params` for `_compute_test_values`. The default is {}.

        `compute_checksums` adds random noise to these NumPy arrays.
        """
        return {}

    @abc.abstractmethod
    def _lower_programs(self) -> list[Program]:
        """Lowers each function of the part to StableHLO.

        Each call must trace a new function object, to bypass JAX's trace cache. The text contains
        the names of the traced functions, so renaming one changes `program_digest`.
        """

    @abc.abstractmethod
    def _compute_test_values(self, params: Any, noise: jax.Array) -> dict[str, Any]:
        """Runs the part on test inputs, and returns the arrays to checksum, by checksum name.

        Stored checksums cover these values, so changing them requires a new run format.

        Args:
            params: The result of `_create_test_params`, with random noise added.
            noise: Standard normal samples of shape `_NOISE_SHAPE`, to be tiled into an input.
        """
