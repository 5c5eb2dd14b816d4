"""Small symmetric linear systems in `n` unknowns, solved with the sweep operator.

A `Symmetric` matrix maps (row, column) of its upper triangle to a SIMD vector.
`normal` is [J r]'[J r], whose row and column `n` hold the right-hand side and the squared error.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement

import numpy as np

from kinfit.numerics.lanes import Lanes, clip
from kinfit.numerics.tracing import Variables, run_if

type Symmetric = dict[tuple[int, int], Lanes]

_BOUND_TOLERANCE = 1e-12
_MIN_PIVOT = 1e-30
_COVARIANCE_DAMPING = 1e-13  # Keeps the variances of a singular system finite.


def list_upper_indices(size: int) -> list[tuple[int, int]]:
    """Return the keys of a `Symmetric` matrix with `size` rows."""
    return list(combinations_with_replacement(range(size), 2))


def get_element(matrix: Symmetric, row: int, column: int) -> Lanes:
    """Return an element from either triangle."""
    return matrix[min(row, column), max(row, column)]


def compute_bounded_step(
    point: Sequence[Lanes], normal: Symmetric, damping: Lanes, limits: Lanes, fixed_index: Lanes
) -> tuple[list[Lanes], Lanes, Lanes]:
    """Return `point` plus the damped Gauss-Newton step, within `limits` (2, n).

    The unknown at `fixed_index` does not change. Also returns the predicted reduction of the
    squared error, and the mask of steps that a bound truncated.
    """
    n = len(point)
    lows, highs = ([limits[side, p] for p in range(n)] for side in range(2))
    is_free = [
        ((point[p] > lows[p] + _BOUND_TOLERANCE) | (normal[p, n] > 0))
        & ((point[p] < highs[p] - _BOUND_TOLERANCE) | (normal[p, n] < 0))
        & ((fixed_index < p) | (fixed_index > p))
        for p in range(n)
    ]
    system = _add_damping(normal, n, damping)
    swept = _sweep_free_unknowns(system, is_free)
    trial = []
    is_truncated: Lanes = False
    for p in range(n):
        unbounded = point[p] + swept[p, n]
        crosses_bound = (unbounded < lows[p]) | (unbounded > highs[p])
        trial.append(clip(unbounded, lows[p], highs[p]))
        is_free[p], is_truncated = is_free[p] & ~crosses_bound, is_truncated | crosses_bound

    result = Variables(*trial)
    with run_if(is_truncated.any()):
        # Fix the unknowns that reached a bound, and solve again for the remaining ones.
        for p in range(n):
            fixed_step = np.where(is_free[p], 0.0, trial[p] - point[p])
            for q in range(n):
                system[q, n] -= get_element(normal, p, q) * fixed_step
        steps = _sweep_free_unknowns(system, is_free)
        for p in range(n):
            updated = clip(point[p] + steps[p, n], lows[p], highs[p])
            result[p] = np.where(is_free[p] & is_truncated, updated, trial[p])
    return list(result), normal[n, n] - swept[n, n], is_truncated


def compute_variances(normal: Symmetric, derived_gradient: Sequence[Lanes]) -> list[Lanes]:
    """Return the unknowns' variances for unit noise variance, then the derived quantity's."""
    n = len(derived_gradient)
    system = _add_damping(normal, n, _COVARIANCE_DAMPING)
    system |= {(p, n): value for p, value in enumerate((*derived_gradient, 0))}
    swept = _sweep_free_unknowns(system, [True] * n)
    return [-swept[p, p] for p in range(n + 1)]


def _add_damping(normal: Symmetric, n: int, damping: Lanes) -> Symmetric:
    return normal | {(p, p): normal[p, p] * (1 + damping) + _MIN_PIVOT for p in range(n)}


def _sweep_free_unknowns(system: Symmetric, is_free: Sequence[Lanes]) -> Symmetric:
    """Return the negated inverse of the free block, with the solution in column `n`."""
    size = len(is_free) + 1
    for k, is_pivot_free in enumerate(is_free):
        inverse_pivot = np.where(is_pivot_free, 1 / np.maximum(system[k, k], _MIN_PIVOT), 0.0)
        row = [get_element(system, p, k) for p in range(size)]
        scaled = [element * inverse_pivot for element in row]
        system = {(p, q): element - row[p] * scaled[q] for (p, q), element in system.items()}
        system |= {(min(p, k), max(p, k)): scaled[p] for p in range(size)}
        system[k, k] = -inverse_pivot
    return system
