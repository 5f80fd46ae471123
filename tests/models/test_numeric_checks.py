import base64

import numpy as np

from hopejax.models.numeric_checks import are_checksums_close


def test_are_checksums_close_with_frozen_layer_fails_at_any_tolerance():
    def encode_checksum(*norms):
        rows = [[norm, 0, 0, 100] for norm in norms]
        return base64.b64encode(np.array(rows, "<f4").tobytes()).decode()

    assert are_checksums_close(encode_checksum(1, 1, 1e-4), encode_checksum(1, 2, 0))
    assert not are_checksums_close(encode_checksum(1, 1, 1e-4), encode_checksum(1, 0, 1e-4))
