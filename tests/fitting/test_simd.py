import numba
import numpy as np
import pytest

from kinfit.fitting.kernels import simd
from kinfit.fitting.kernels.simd import LANE_COUNT, view_as_lanes, where
from kinfit.fitting.launcher import allocate_aligned, run_projection
from kinfit.fitting.status import Status
from kinfit.numerics.jit import compile_c_function

# Uncached, because the cache key does not cover the kernels of test modules.
compile_uncached = numba.njit(error_model="numpy", _nrt=False)


@compile_uncached
def apply_operations(left, right, output):
    a, b, results = view_as_lanes(left)[0], view_as_lanes(right)[0], view_as_lanes(output)[:, 0]
    results[0], results[1], results[2], results[3] = a + b, a - 2, 0.5 * a, a / b
    results[4], results[5], results[6], results[7] = -a, abs(a), np.exp(a), simd.broadcast(3)
    results[8], results[9] = np.sqrt(b), np.log(b)
    results[10], results[11] = np.maximum(a, b), np.minimum(a, b)
    results[12], results[13] = np.minimum(np.maximum(a, -1), 1), where(a == b, a, 7)
    return simd.sum_lanes(b)


@compile_uncached
def call_by_address(quad_address, lanes_address, arguments, output):
    x, results = view_as_lanes(arguments)[:, 0], view_as_lanes(output)[:, 0]
    quad = simd.call_quad_function(quad_address, x[0], x[1], x[2], x[3])
    results[0], results[1], results[2], results[3] = quad
    results[4] = simd.call_lanes_function(lanes_address, x[0], x[1], x[2], x[3])


def test_lane_operations_match_numpy():
    a = np.array([-2.5, -0.5, 0.0, 0.25, 1.0, 2.0, 3.5, np.nan])
    b = np.array([0.5, 3.0, 1.5, 2.0, 1.0, 0.1, 9.0, 4.0])
    actual = np.empty((14, LANE_COUNT))
    assert apply_operations(a, b, actual) == pytest.approx(b.sum())
    expected = [
        *(a + b, a - 2, 0.5 * a, a / b, -a, abs(a), np.exp(a), np.full(LANE_COUNT, 3)),
        *(np.sqrt(b), np.log(b), np.fmax(a, b), np.fmin(a, b), np.fmin(np.fmax(a, -1), 1)),
        np.where(a == b, a, 7),
    ]
    np.testing.assert_allclose(actual, expected, rtol=1e-14)


def test_view_as_lanes_rejects_other_dtypes():
    with pytest.raises(numba.TypingError):
        apply_operations(np.zeros(16), np.zeros(LANE_COUNT, np.float32), np.zeros((14, 8)))


def test_indirect_calls_match_numpy_formulas():
    from kinfit.kinetics.models.exchange import MODEL

    formulas = (MODEL.to_exponential_terms, simd.LANES_QUAD), (MODEL.compute_derived, simd.LANES)
    callbacks = [compile_c_function(formula, kind(*simd.LANES_QUAD)) for formula, kind in formulas]
    arguments = np.random.default_rng(0).uniform(0.1, 1, (4, LANE_COUNT)) * [[50], [1], [1], [1]]
    actual = np.empty((5, LANE_COUNT))
    call_by_address(*(callback.address for callback in callbacks), arguments, actual)
    expected = [*MODEL.to_exponential_terms(*arguments), MODEL.compute_derived(*arguments)]
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5, 6, 7, 11, 12])
@pytest.mark.parametrize("voxel_count", [1, 8, 19])
def test_projection_matches_matrix_product(rank, voxel_count):
    rng = np.random.default_rng(0)
    curves, axes = rng.normal(1, 1, (voxel_count, 13)), rng.normal(size=(rank, 13))
    projection = run_projection(curves, axes, max_rms=10.0)
    np.testing.assert_allclose(projection.coordinates[:, :voxel_count], axes @ curves.T, atol=1e-12)
    np.testing.assert_allclose(projection.sum_of_squares[:voxel_count], (curves**2).sum(1))
    np.testing.assert_allclose(projection.total_sum_of_squares[:voxel_count], 13 * curves.var(1))
    assert not projection.status.any()


def test_projection_flags_invalid_curves():
    curves = np.array([[0, 1, 2], [0, np.nan, 2], [0, np.inf, 2], [0, 99, 2], [3, 3, 3]])
    status = run_projection(curves, np.eye(3), max_rms=10.0).status
    assert status.tolist() == [0, Status.NO_DATA, Status.NO_DATA, Status.WILD, Status.FLAT]


def test_allocate_aligned_starts_on_cache_line():
    for row_count in range(1, 20):
        array = allocate_aligned(row_count, LANE_COUNT)
        assert (array.ctypes.data % 64, array.shape) == (0, (row_count, LANE_COUNT))
