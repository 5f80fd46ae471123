import itertools

import numpy as np
import pytest

from hopejax.surgery.batches import split_batches


def collect_values(batches):
    return {int(value) for batch in batches for value in batch[0]}


@pytest.mark.parametrize("count", [2, 7, 100])
def test_split_batches_with_arrays_holds_out_disjoint_aligned_examples(count):
    values = np.arange(count)
    batches, held_out = split_batches((values, {"negated": -values}), batch_size=4, seed=0)
    batches = list(itertools.islice(batches, 300))
    assert collect_values(batches) == set(range(count)) - collect_values(held_out)
    assert len({first.shape for first, _ in batches + held_out}) == 1
    assert all((first == -second["negated"]).all() for first, second in batches + held_out)


@pytest.mark.parametrize(
    ("container_fn", "count", "held_out_count"), [(list, 2, 1), (iter, 10, 2), (list, 30, 4)]
)
def test_split_batches_with_iterable_repeats_all_but_first_batches(
    container_fn, count, held_out_count
):
    batches, held_out = split_batches(container_fn(np.arange(count)[:, None]), 4, seed=0)
    values = [batch[0].item() for batch in itertools.islice(batches, 2 * (count - held_out_count))]
    assert values == 2 * list(range(held_out_count, count))
    assert collect_values(held_out) == set(range(held_out_count))


def test_split_batches_with_reshuffling_loader_never_yields_held_out_examples():
    rng = np.random.default_rng(0)

    class Loader:
        def __iter__(self):
            return ((ids, -ids) for ids in rng.permutation(100).reshape(25, 4))

    batches, validation_batches = split_batches(Loader(), batch_size=4, seed=0)
    ids, negated_ids = np.stack(list(itertools.islice(batches, 100)), 1)
    held_out_ids = np.concatenate([batch[0] for batch in validation_batches])
    assert set(ids.ravel()) == set(range(100)) - set(held_out_ids)
    np.testing.assert_array_equal(negated_ids, -ids)


def test_split_batches_with_long_iterator_stops_and_warns_when_exhausted(caplog):
    batches, _ = split_batches(iter(np.arange(30)[:, None]), 4, seed=0)
    assert len(list(batches)) == 26
    assert "stopped after 26 steps" in caplog.text


@pytest.mark.parametrize(
    ("inputs", "error_type", "message"),
    [
        (None, TypeError, "inputs must be .* got NoneType"),
        ("images/", TypeError, "inputs must be .* got str"),
        ([[1.0], [2.0]], TypeError, "got a list"),
        (np.ones((1, 3)), ValueError, r"at least 2 .* got lengths \[1\]"),
        ((np.ones(4), np.ones(5)), ValueError, r"got lengths \[4, 5\]"),
        ([np.ones((8, 3))], ValueError, "at least 2 batches .* got 1"),
    ],
)
def test_split_batches_with_invalid_inputs_raises(inputs, error_type, message):
    with pytest.raises(error_type, match=message):
        split_batches(inputs, 4, seed=0)
