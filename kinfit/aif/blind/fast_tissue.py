"""The washout of the earliest-enhancing tissue, which substitutes for a vein if there is none.

Tissue curves confound a steep washout and a high Ktrans with a flat washout and a low one. The
voxels that enhance earliest do not: they soon equilibrate with plasma, and decay with it.
"""

import numpy as np

from kinfit.aif.vessels.measurement import LINEAR_SIGNAL, VesselCurve
from kinfit.aif.voxel_selection import TissueSample
from kinfit.numerics.statistics import estimate_noise_sd

EARLY_WINDOW_END, LATE_WINDOW_END, WASHOUT_START = 60, 200, 50  # s after the bolus arrival
MIN_WASHOUT_FRAME_COUNT = 4
MIN_LATE_CNR = 5
MAX_VOXEL_COUNT, MAX_VOXEL_FRACTION, MIN_VOXEL_COUNT = 40, 0.1, 5
TRANSIT_TIME = 6.0  # s
LEVEL = 0.1  # mM; low, as tissue has none of a vessel's saturation

# The early-to-late ratio of blood is 1.4 to 2.5. Below 1, tissue still takes up tracer.
EQUILIBRATED_RATIO, MIN_RATIO = 1.0, 0.7
RELATIVE_ERROR, MAX_DEPARTURE = 0.02, 0.04
MIN_WASHOUT_EXPONENT = 0.25  # That of blood is about 0.6.


def measure_fast_tissue(sample: TissueSample) -> VesselCurve | None:
    """Return the curve after its first pass, at the sample's frames; None if it lags plasma."""
    elapsed = sample.times - sample.bolus.arrival
    is_early = (elapsed >= 0) & (elapsed < EARLY_WINDOW_END)
    is_late = (elapsed >= EARLY_WINDOW_END) & (elapsed < LATE_WINDOW_END)
    is_washout = elapsed > WASHOUT_START
    if not (is_early.any() and is_late.any()) or is_washout.sum() < MIN_WASHOUT_FRAME_COUNT:
        return None
    early, late = sample.curves[:, is_early].mean(axis=1), sample.curves[:, is_late].mean(axis=1)
    eligible = np.flatnonzero(late > MIN_LATE_CNR * sample.noise_sd)
    ratios = early[eligible] / (late[eligible] + sample.noise_sd[eligible])
    count = min(MAX_VOXEL_COUNT, int(MAX_VOXEL_FRACTION * eligible.size))
    order = np.argsort(-ratios, kind="stable")[:count]
    if count < MIN_VOXEL_COUNT or (ratio := float(np.median(ratios[order]))) < MIN_RATIO:
        return None
    rows = eligible[order]
    curve = LEVEL * np.median(sample.curves[rows] / late[rows, None], axis=0)
    # Blood decays as a power of time. Motion, or continued uptake, departs from that.
    log_times, log_curve = np.log1p(elapsed[is_washout] / 60), np.log(curve[is_washout].clip(1e-9))
    line = np.polyfit(log_times, log_curve, 1)
    if -line[0] < MIN_WASHOUT_EXPONENT:
        return None
    departure = float(np.std(log_curve - np.polyval(line, log_times)))
    errors = [RELATIVE_ERROR, max(EQUILIBRATED_RATIO - ratio, 0), max(departure - MAX_DEPARTURE, 0)]
    return VesselCurve(
        enhancement=np.where(is_washout, curve, np.nan),
        noise_sd=np.full(curve.size, estimate_noise_sd(curve[None, is_washout])[0]),
        signal_curve=LINEAR_SIGNAL,
        blood=curve,
        indices=sample.indices[rows],
        lag=TRANSIT_TIME,
        transit_time=TRANSIT_TIME,
        relative_error=float(np.linalg.norm(errors)),
        is_tissue=True,
    )
