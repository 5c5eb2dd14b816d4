import numpy as np
import pytest

from kinfit.fitting.kernels.linear_solve import (
    compute_bounded_step,
    compute_variances,
    list_upper_indices,
)
from kinfit.numerics.lanes import DOUBLE_LANE_COUNT as LANE_COUNT
from kinfit.numerics.tracing import LaneSlice
from tests.support.tracing import compile_uncached

UNKNOWN_COUNTS = [1, 2, 3, 5]
LANES = LaneSlice(0, LANE_COUNT)


def load_normal(array, n):
    return {(p, q): array[p, q, LANES] for p, q in list_upper_indices(n + 1)}


@compile_uncached
def solve_systems(normal, damping, limits, fixed_index, vectors, results, *, n):
    """`vectors` are the point and the derived gradient."""
    point, gradient = ([vectors[row, p, LANES] for p in range(n)] for row in range(2))
    normal = load_normal(normal, n)
    trial, *others = compute_bounded_step(point, normal, damping, limits, fixed_index)
    for row, result in enumerate((*trial, *others, *compute_variances(normal, gradient))):
        results[row, LANES] = result


class LinearSystems:
    """One random least-squares problem in each lane. Arrays have the lane as their first axis."""

    def __init__(self, n):
        augmented = np.random.default_rng(n).normal(size=(LANE_COUNT, 12, n + 1))
        normal = augmented.mT @ augmented
        self.n, self.hessian, self.right_side = n, normal[:, :n, :n], normal[:, :n, n]
        self.packed_normal = np.moveaxis(np.triu(normal), 0, -1).copy()
        self.gradient = np.random.default_rng(9).normal(size=(n, LANE_COUNT))

    def solve(self, fixed_index=-1, damping=0.0, last_limits=(-np.inf, np.inf)):
        limits = np.repeat([[-np.inf], [np.inf]], self.n, axis=1)
        limits[:, -1] = last_limits
        vectors, results = (
            np.stack([0 * self.gradient, self.gradient]),
            np.zeros((2 * self.n + 3, LANE_COUNT)),
        )
        solve_systems(self.packed_normal, damping, limits, fixed_index, vectors, results, n=self.n)
        return results

    def compute_step(self, **settings):
        """Return the step from the origin, the predicted reduction and the truncation flag."""
        results = self.solve(**settings)
        return results[: self.n].T, results[self.n], results[self.n + 1]

    def solve_with_last_fixed(self, last_values):
        right_side = self.right_side[:, :-1] - self.hessian[:, :-1, -1] * last_values[:, None]
        return np.c_[solve_batch(self.hessian[:, :-1, :-1], right_side), last_values]


def solve_batch(matrices, vectors):
    return np.linalg.solve(matrices, vectors[..., None])[..., 0]


@pytest.mark.parametrize("damping", [0.0, 0.5])
@pytest.mark.parametrize("n", UNKNOWN_COUNTS)
def test_bounded_step_without_active_bounds_matches_numpy(n, damping):
    systems = LinearSystems(n)
    step, reduction, is_truncated = systems.compute_step(damping=damping)
    expected = solve_batch(systems.hessian * (1 + damping * np.eye(n)), systems.right_side)
    np.testing.assert_allclose(step, expected, atol=1e-12)
    np.testing.assert_allclose(reduction, np.vecdot(expected, systems.right_side), atol=1e-12)
    assert not is_truncated.any()


def test_bounded_step_keeps_fixed_unknown():
    systems = LinearSystems(3)
    step, _, _ = systems.compute_step(fixed_index=2)
    expected = systems.solve_with_last_fixed(np.zeros(LANE_COUNT))
    np.testing.assert_allclose(step, expected, atol=1e-12)


def test_bounded_step_solves_again_after_reaching_bound():
    systems = LinearSystems(3)
    unbounded = solve_batch(systems.hessian, systems.right_side)[:, -1]
    limit = np.median(np.abs(unbounded))
    step, _, is_truncated = systems.compute_step(last_limits=(-limit, limit))
    expected = systems.solve_with_last_fixed(unbounded.clip(-limit, limit))
    np.testing.assert_allclose(step, expected, atol=1e-12)
    np.testing.assert_array_equal(is_truncated, np.abs(unbounded) > limit)


def test_bounded_step_stays_on_bound_if_gradient_points_outward():
    systems = LinearSystems(3)
    step, _, is_truncated = systems.compute_step(last_limits=(0, np.inf))
    is_outward = systems.right_side[:, -1] < 0
    expected = systems.solve_with_last_fixed(np.zeros(LANE_COUNT))
    assert is_outward.any()
    np.testing.assert_allclose(step[is_outward], expected[is_outward], atol=1e-12)
    assert not is_truncated[is_outward].any()


@pytest.mark.parametrize("n", UNKNOWN_COUNTS)
def test_variances_match_inverse_and_delta_method(n):
    systems = LinearSystems(n)
    variances, gradient = systems.solve()[n + 2 :].T, systems.gradient
    covariance = np.linalg.inv(systems.hessian)
    np.testing.assert_allclose(variances[:, :n], covariance.diagonal(axis1=1, axis2=2), rtol=1e-10)
    derived_variance = np.einsum("il,lij,jl->l", gradient, covariance, gradient)
    np.testing.assert_allclose(variances[:, n], derived_variance, rtol=1e-10)
