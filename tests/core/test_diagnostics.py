import numpy as np
import pytest
from numpy.testing import assert_allclose

import hopejax

pytestmark = pytest.mark.slow


def test_orthogonality_report_with_degenerate_kernels_is_defined():
    report = hopejax.orthogonality_report([np.zeros((6, 4)), 1e20 * np.eye(6, 4)], True)
    assert_allclose(report["0"], (0, 0, 0, np.inf))
    assert_allclose(report["1"], (0, 0, 0, 1))
