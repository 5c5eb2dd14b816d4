import numpy as np
import pytest

from kinfit.preprocessing.row_order import merge_rows


@pytest.mark.parametrize("fraction", [0, 0.001, 0.3, 0.5, 0.999, 1])
def test_merge_rows_sorts_within_its_block_and_restores_after_an_error(fraction):
    is_first = np.random.default_rng(0).random(5000) < fraction
    keys = np.r_[np.flatnonzero(is_first), np.flatnonzero(~is_first)]
    curves = np.c_[keys, -keys].astype(np.float32)
    with pytest.raises(InterruptedError), merge_rows(curves, keys, is_first.sum()) as sorted_keys:
        np.testing.assert_array_equal(sorted_keys, np.arange(5000))
        np.testing.assert_array_equal(curves, np.c_[sorted_keys, -sorted_keys])
        raise InterruptedError
    np.testing.assert_array_equal(curves, np.c_[keys, -keys])
