import numpy as np
import pytest
from scipy import stats

from hopejax.data.decoding.resized_crop import ResizedCrop


def sample_boxes(rows, columns, min_scale, count=2000):
    return np.array(
        [ResizedCrop(seed, min_scale).sample_box(rows, columns) for seed in range(count)]
    )


def test_sample_box_follows_torchvision_distribution():
    rng = np.random.default_rng(0)
    areas = 375 * 500 * rng.uniform(0.08, 1, 5000)
    ratios = np.exp(rng.uniform(np.log(3 / 4), np.log(4 / 3), 5000))
    sizes = np.sqrt([areas / ratios, areas * ratios]).T.round().astype(int)
    sizes = sizes[(sizes <= [375, 500]).all(axis=1)]
    expected = np.hstack([rng.integers(0, [375, 500] - sizes + 1), sizes])
    boxes = sample_boxes(375, 500, 0.08)
    assert stats.ks_2samp(boxes, expected, method="asymp").pvalue.min() > 0.001
    assert boxes[:, :2].min() == 0
    assert (boxes[:, :2] + boxes[:, 2:]).max(axis=0).tolist() == [375, 500]


@pytest.mark.parametrize(
    ("size", "expected"),
    [((30, 1000), [0, 480, 30, 40]), ((1000, 30), [480, 0, 40, 30]), ((1, 1), [0, 0, 1, 1])],
)
def test_sample_box_without_fitting_attempt_returns_center_crop(size, expected):
    assert sample_boxes(*size, min_scale=0.5, count=5).tolist() == [expected] * 5


def test_compute_min_image_side_is_tight_bound_for_all_boxes():
    side = ResizedCrop(0, 0.25).compute_min_image_side(224)
    assert 224 <= sample_boxes(side, side, 0.25)[:, 2:].min() < 235
