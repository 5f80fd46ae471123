import numpy as np
import pytest

from hopejax.data import ArraySplit, Dataset, from_arrays
from hopejax.errors import HopejaxError

IMAGES = np.random.default_rng(0).integers(0, 256, (30, 6, 5, 3), np.uint8)
LABELS = np.arange(30) % 3
CLASS_NAMES = np.array(["ant", "bee", "cat"])


def create_dataset(images=IMAGES, labels=LABELS, **options):
    return from_arrays((images[:21], labels[:21]), (images[21:], labels[21:]), **options)


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (IMAGES / 255, LABELS),
        (np.float16(IMAGES / 255), np.uint8(LABELS)),
        (np.float32(IMAGES), np.float32(LABELS)),
        (np.int64(IMAGES), LABELS[:, None]),
        (np.asfortranarray(IMAGES), np.eye(3)[LABELS]),
        (list(IMAGES), LABELS.tolist()),
        (IMAGES, LABELS.astype(object)),
        (IMAGES, LABELS.astype(str)),
    ],
)
def test_from_arrays_equivalent_dtypes_and_layouts_give_same_dataset(images, labels):
    dataset = create_dataset(images, labels)
    assert dataset.fingerprint == create_dataset().fingerprint
    assert dataset.class_names == ("0", "1", "2")
    np.testing.assert_array_equal(dataset.train.images, IMAGES[:21], strict=True)
    np.testing.assert_array_equal(dataset.test.labels, np.int32(LABELS[21:]), strict=True)


def test_from_arrays_string_or_integer_labels_map_to_class_indices():
    names = CLASS_NAMES[LABELS]
    expected = create_dataset(class_names=CLASS_NAMES).fingerprint
    for labels in (names, names.astype(object), names.astype(bytes)):
        assert create_dataset(labels=labels).fingerprint == expected
    reordered = create_dataset(labels=names, class_names=CLASS_NAMES[::-1])
    assert reordered.train.labels[:3].tolist() == [2, 1, 0]
    one_based = create_dataset(labels=LABELS + 1)
    assert one_based.train.labels[:3].tolist() == [1, 2, 3] and "'0'" in one_based.notes[0]


def test_from_arrays_boolean_grayscale_images_scale_to_255():
    dataset = create_dataset(IMAGES[..., 0] > 127)
    assert dataset.image_shape == (6, 5, 1) and np.unique(dataset.train.images).tolist() == [0, 255]


def test_from_arrays_holdout_or_duplicates_gives_disjoint_splits():
    dataset = from_arrays((IMAGES, LABELS), validation=0.3)
    assert len(dataset.train) + len(dataset.test) == 30 and 3 < len(dataset.test) < 16
    assert len(from_arrays((IMAGES[:24], LABELS[:24]), (IMAGES[21:], LABELS[21:])).train) == 21


def replace_element(array, index, value):
    array = np.array(array, type(value))
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("create_fn", "message"),
    [
        (lambda: from_arrays((IMAGES, LABELS[:29])), r"each of the 30 images, got shape \(29,\)"),
        (lambda: from_arrays((LABELS, IMAGES)), r"must have shape \(N, H, W, C\)"),
        (lambda: from_arrays(IMAGES), "must be a pair"),
        (lambda: from_arrays((IMAGES, LABELS), (IMAGES, LABELS)), "splits must be disjoint"),
        (
            lambda: from_arrays((IMAGES, LABELS), (IMAGES[:, :4], LABELS)),
            r"train images, \(6, 5, 3\), got \(4, 5, 3\)",
        ),
        (
            lambda: from_arrays((IMAGES, LABELS), (IMAGES / 255, LABELS)),
            r"only the test images are in \[0, 1\]",
        ),
        (
            lambda: from_arrays(([IMAGES[0], IMAGES[1, :3]], [0, 1])),
            "train images must be convertible",
        ),
        (lambda: create_dataset(IMAGES.transpose(0, 3, 1, 2)), "channels first"),
        (lambda: create_dataset(IMAGES.reshape(30, -1)), r"got \(21, 90\)"),
        (lambda: create_dataset(IMAGES / 127.5 - 1), r"in \[-1, 1\].*Do not normalize"),
        (lambda: create_dataset(np.int32(IMAGES) * 257), r"in \[0, 65535\]"),
        (lambda: create_dataset(IMAGES / 100), r"at least 64 .* becomes 2\.\d+"),
        (lambda: create_dataset(IMAGES / 255 / 255), r"at least 64 .* becomes (1|0\.\d+)"),
        (lambda: create_dataset(replace_element(IMAGES, 3, np.nan)), "finite"),
        (
            lambda: create_dataset(labels=replace_element(LABELS, 0, -1)),
            r"train labels must be in \[0, 2\], got '-1'",
        ),
        (
            lambda: create_dataset(labels=replace_element(LABELS, 29, 3)),
            r"test labels must be in \[0, 2\], got '3'",
        ),
        (lambda: create_dataset(labels=replace_element(LABELS, 0, 10**9)), "maximum of 1000000000"),
        (
            lambda: create_dataset(labels=LABELS + 1, class_names=CLASS_NAMES),
            r"in \[0, 2\], got '3'",
        ),
        (lambda: create_dataset(labels=replace_element(LABELS, 0, np.nan)), "all integers"),
        (
            lambda: create_dataset(labels=np.array([None, *CLASS_NAMES[LABELS][1:]], object)),
            "none missing",
        ),
        (lambda: create_dataset(labels=np.eye(3)[LABELS] * 0.9), "not one-hot"),
        (lambda: create_dataset(labels=LABELS * 0), "at least 2 classes, got only '0'"),
        (lambda: create_dataset(class_names=["a", "a", "b"]), "distinct, got duplicates of 'a'"),
    ],
)
def test_from_arrays_invalid_input_raises_with_cause(create_fn, message):
    with pytest.raises(HopejaxError, match=message):
        create_fn()


@pytest.mark.parametrize(
    ("images", "labels"), [(IMAGES / 255, LABELS), (IMAGES, LABELS + 1), (IMAGES, LABELS[1:])]
)
def test_dataset_invalid_array_split_raises(images, labels):
    with pytest.raises(HopejaxError, match="from_arrays"):
        Dataset(
            ArraySplit(images, labels),
            ArraySplit(IMAGES, LABELS),
            tuple(CLASS_NAMES),
            IMAGES.shape[1:],
            (),
            "",
        )
