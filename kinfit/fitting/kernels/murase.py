"""Murase's linear fit: C = (Ktrans + kep vp) int Cp - kep int C + vp Cp."""

import numpy as np

from kinfit.fitting.plan import MuraseDesign
from kinfit.numerics.lanes import DOUBLE_LANE_COUNT, Lanes, broadcast_like
from kinfit.numerics.tracing import LaneSlice, Variables, iterate


def solve_murase(curve: Lanes, design: MuraseDesign) -> tuple[Lanes, Lanes, Lanes]:
    """Return Ktrans, kep and vp of `curve` (frame, lane).

    With a = int Cp, b = int C, c = Cp and y = C, a two-letter name is an inner product. The normal
    equations are solved by eliminating a and c, which are the same for all voxels.
    """
    half_intervals, regressors, gram = design
    lanes = LaneSlice(0, DOUBLE_LANE_COUNT)
    zero = broadcast_like(0.0, curve[0, lanes])
    previous, products = Variables(zero, zero), Variables(*[zero] * 6)
    for frame in iterate(curve.shape[0]):
        y, a, c = curve[frame, lanes], regressors[0, frame], regressors[1, frame]
        b = previous[0] + half_intervals[frame] * (y + previous[1])
        previous.assign(b, y)
        for index, product in enumerate((b * b, b * y, b * a, b * c, y * a, y * c)):
            products[index] += product
    bb, by, ba, bc, ya, yc = products
    aa, ac, cc = gram[0, 0], gram[0, 1], gram[1, 1] + 1e-30
    inverse_determinant = 1 / (aa * cc - ac * ac)
    b_on_a = (cc * ba - ac * bc) * inverse_determinant
    b_on_c = (aa * bc - ac * ba) * inverse_determinant
    # A negative kep or vp is fixed at zero, and the remaining unknowns are solved without it.
    kep = np.maximum((b_on_a * ya + b_on_c * yc - by) / (bb - b_on_a * ba - b_on_c * bc), 0)
    vp = (aa * yc - ac * ya) * inverse_determinant + kep * b_on_c
    kep = np.where(vp < 0, np.maximum((ba * ya - aa * by) / (aa * bb - ba * ba), 0), kep)
    vp = np.maximum(vp, 0)
    return (ya + kep * ba - vp * ac) / aa - kep * vp, kep, vp
