import numpy as np
import pytest

from kinfit.numerics.lanes import DOUBLE_LANE_COUNT, SINGLE_LANE_COUNT, broadcast_like, clip
from kinfit.numerics.tracing import LaneSlice, Variables, iterate, iterate_lanes, run_if
from tests.support.tracing import compile_uncached


def apply_operations(a, b):
    return [
        *(a + b, a - 2, 0.5 * a, a / b, -a, abs(a), a**3, np.floor(a), np.exp(a), np.sqrt(b)),
        *(np.log(a), np.log(1e30 * b), np.log(1e-30 * b), np.hypot(a, b), np.isnan(a) * b),
        *(np.fmax(a, b), np.fmax(b, a), np.fmin(a, b), np.fmin(b, a)),
        np.where((a < b) & ~(a <= 0) | (a == b), a, 7),
    ]


@compile_uncached
def store_operations(left, right, results, *, lane_count):
    for lanes in iterate_lanes(left.shape[0], lane_count):
        a, b = left[lanes], right[lanes]
        for row, result in enumerate((*apply_operations(a, b), np.maximum(a, b), clip(a, -1, 1))):
            results[row, lanes] = result


@compile_uncached
def copy_elements(source, indices, target):
    rows, columns = (indices[axis, LaneSlice(0, DOUBLE_LANE_COUNT)] for axis in range(2))
    source.prefetch(1_000_000)
    target[rows, columns] = source.shift(0, 1)[rows, columns] + source[-1, -1]


@compile_uncached
def sum_rows_with_negative_element(matrix, total):
    lanes = LaneSlice(0, DOUBLE_LANE_COUNT)
    sums = Variables(broadcast_like(0.0, total[lanes]))
    for row in iterate(matrix.shape[0]):
        with run_if((matrix[row, lanes] < 0).any()):
            sums[0] += matrix[row, lanes]
    total[lanes] = sums[0]


@pytest.mark.parametrize(
    ("lane_count", "tolerance"), [(DOUBLE_LANE_COUNT, 1e-14), (SINGLE_LANE_COUNT, 1e-6)]
)
def test_traced_operations_match_numpy(lane_count, tolerance):
    a, b = np.random.default_rng(0).uniform(0.1, 9, (2, 64)).astype(np.float32).astype(float)
    a[:9] = -2.5, -0.5, 0.0, 0.25, 1.0, 2.0, b[6], np.nan, np.inf
    with np.errstate(all="ignore"):
        expected = np.array([*apply_operations(a, b), np.fmax(a, b), np.fmin(np.fmax(a, -1), 1)])
    actual = np.empty_like(expected)
    store_operations(a, b, actual, lane_count=lane_count)
    np.testing.assert_allclose(actual, expected, rtol=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_traced_gather_and_scatter_match_index_arrays(dtype):
    source = np.arange(100, 124, dtype=dtype).reshape(4, 6)
    rows, columns = indices = np.array(np.unravel_index([21, 0, 7, 3, 12, 9, 18, 4], source.shape))
    actual, expected = np.zeros((2, 4, 6))
    copy_elements(source, indices, actual)
    expected[rows, columns] = source[rows, columns + 1] + source[-1, -1]
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("row_count", [0, 1, 30])
def test_traced_control_flow_depends_on_run_time_values(row_count):
    matrix = np.random.default_rng(0).normal(1.5, 1, (row_count, DOUBLE_LANE_COUNT))
    actual = np.empty(DOUBLE_LANE_COUNT)
    sum_rows_with_negative_element(matrix, actual)
    np.testing.assert_allclose(actual, matrix[(matrix < 0).any(axis=1)].sum(axis=0))


def test_traced_kernel_rejects_strided_array():
    with pytest.raises(TypeError, match="C-contiguous"):
        sum_rows_with_negative_element(np.zeros((4, 16))[:, ::2], np.zeros(DOUBLE_LANE_COUNT))
