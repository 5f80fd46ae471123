"""Training and held-out batches from the unlabelled inputs of a distillation."""

import itertools
import logging
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

logger = logging.getLogger("hopejax")

_MAX_VALIDATION_BATCHES = 4
_HELD_OUT_DIVISOR = 5  # At most one in this many examples or batches is held out.

# The positional arguments of a model.
type Batch = tuple[Any, ...]


def split_batches(inputs: Any, batch_size: int, seed: int) -> tuple[Iterator[Batch], list[Batch]]:
    """Splits `inputs` into training batches, which repeat if they can, and validation batches.

    Args:
        inputs: An array with the examples on its first axis, a tuple or a dict of such arrays, or
            an iterable of batches in those forms. A tuple holds positional arguments.
        batch_size: Maximum number of examples in a batch, unless `inputs` is already batched.
        seed: Seed for sampling the examples.

    Raises:
        TypeError: If `inputs` has none of those forms.
        ValueError: If it has fewer than two examples or batches, or arrays of different lengths.
    """
    is_unbatched = isinstance(inputs, tuple | Mapping) or hasattr(inputs, "shape")
    if is_unbatched or not isinstance(inputs, Iterable):
        return _split_examples(_as_batch(inputs), batch_size, seed)
    return _split_iterable(inputs)


def _as_batch(value: Any) -> Batch:
    """Returns `value` as positional arguments, and validates that they are arrays of examples."""
    if isinstance(value, list):
        raise TypeError("inputs must have batches that are arrays, tuples or dicts, got a list.")
    batch = value if isinstance(value, tuple) else (value,)
    leaves = jax.tree.leaves(batch)
    for leaf in leaves or [value]:
        if not isinstance(leaf, np.ndarray | jax.Array) or not leaf.ndim:
            raise TypeError(
                "inputs must be a NumPy or JAX array with a batch axis, a tuple of them, or an "
                f"iterable of such batches, got {type(leaf).__name__}."
            )
    return batch


def _split_examples(
    examples: Batch, batch_size: int, seed: int
) -> tuple[Iterator[Batch], list[Batch]]:
    lengths = [len(array) for array in jax.tree.leaves(examples)]
    if len(set(lengths)) > 1 or lengths[0] < 2:
        raise ValueError(
            "inputs must have the same number of examples in each array, and at least 2 because "
            f"some are held out, got lengths {lengths}."
        )
    # On the host, an array is indexed without compiling, and a memory map is not read in full.
    examples = jax.tree.map(np.asarray, examples)
    rng = np.random.default_rng(seed)
    num_held_out = np.clip(lengths[0] // _HELD_OUT_DIVISOR, 1, _MAX_VALIDATION_BATCHES * batch_size)
    held_out_indices, training_indices = np.split(rng.permutation(lengths[0]), [num_held_out])
    batch_size = min(batch_size, len(training_indices))

    def select_examples(indices: np.ndarray) -> Batch:
        return jax.tree.map(lambda array: array[indices], examples)

    batches = (
        select_examples(rng.choice(training_indices, batch_size, replace=False))
        for _ in itertools.count()
    )
    # The last batch is padded with repeated examples, so that only one shape is compiled.
    num_batches = math.ceil(num_held_out / batch_size)
    validation_indices = np.resize(held_out_indices, (num_batches, batch_size))
    return batches, [select_examples(indices) for indices in validation_indices]


def _split_iterable(inputs: Iterable[Any]) -> tuple[Iterator[Batch], list[Batch]]:
    """Holds out the first batches of `inputs`."""
    iterator = map(_as_batch, inputs)
    head_length = _HELD_OUT_DIVISOR * _MAX_VALIDATION_BATCHES
    head = list(itertools.islice(iterator, head_length))
    if len(head) < 2:
        raise ValueError(
            f"inputs must have at least 2 batches because one is held out, got {len(head)}."
        )
    num_held_out = max(1, len(head) // _HELD_OUT_DIVISOR)
    if len(head) < head_length:
        return itertools.cycle(head[num_held_out:]), head[:num_held_out]
    first_epoch = itertools.chain(head[num_held_out:], iterator)
    held_out = head[:num_held_out]
    return _repeat_epochs(first_epoch, inputs, held_out), held_out


def _list_example_keys(batch: Batch) -> list[tuple[bytes, ...]]:
    arrays = map(np.asarray, jax.tree.leaves(batch))
    return [tuple(row.tobytes() for row in rows) for rows in zip(*arrays, strict=False)]


def _replace_examples(batches: Iterator[Batch], excluded: list[Batch]) -> Iterator[Batch]:
    """Yields `batches`, with each example of `excluded` replaced by another of its batch."""
    excluded_keys = {key for batch in excluded for key in _list_example_keys(batch)}
    for batch in batches:
        keys = _list_example_keys(batch)
        kept = [index for index, key in enumerate(keys) if key not in excluded_keys]
        if len(kept) == len(keys):
            yield batch
        elif kept:  # The batch keeps its size, so that only one shape is compiled.
            indices = np.resize(kept, len(keys))
            yield jax.tree.map(operator.itemgetter(indices), batch)


def _repeat_epochs(
    epoch: Iterator[Batch], inputs: Iterable[Any], held_out: list[Batch]
) -> Iterator[Batch]:
    """Yields `epoch`, and then `inputs` without the batches `held_out`, until an epoch is empty."""
    num_batches = 0
    while True:
        previous_count = num_batches
        for batch in epoch:
            num_batches += 1
            yield batch
        if num_batches == previous_count:
            break
        epoch = itertools.islice(map(_as_batch, inputs), len(held_out), None)
        epoch = _replace_examples(epoch, held_out)  # A loader may reshuffle for each epoch.
    logger.warning(
        "Distillation stopped after %d steps, because inputs is an exhausted iterator. Pass a list "
        "of batches to repeat them.",
        num_batches,
    )
