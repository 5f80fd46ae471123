import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hopejax.data.holdout import compute_holdout_mask


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 2**64 - 1), st.integers(0, 3)), min_size=1),
    st.floats(0.01, 0.99),
)
def test_holdout_mask_any_keys_retains_each_class_and_groups_duplicates(images, fraction):
    keys, labels = np.array(images, np.uint64).T
    is_held_out = compute_holdout_mask(keys, labels.astype(int), fraction)
    assert set(labels[~is_held_out]) == set(labels) and not set(keys[is_held_out]) & set(
        keys[~is_held_out]
    )
    assert is_held_out.any() or len(set(keys)) <= len(set(labels))
