"""Status flags: why a voxel was not fitted, or why its values are doubtful."""

from enum import IntFlag

import numpy as np

from kinfit.type_aliases import IntArray

MAX_VOLUME_FRACTION = 1.0001  # Of ve + vp.
MAX_RESOLVABLE_KEP = 10.0  # 1/min; a higher kep is indistinguishable from delayed plasma.


class Status(IntFlag):
    """Bit flags of a voxel's fit. Zero is a valid fit. The values are part of the output format.

    `OUTSIDE_MASK` to `FLAT` mark voxels that were not fitted. A ``DOUBTFUL_*`` flag names the
    parameter to which `AT_BOUND` or `UNDETERMINED` applies.
    """

    OUTSIDE_MASK = 1
    NO_SIGNAL = 2
    NO_T1 = 4
    NO_DATA = 8
    WILD = 16
    FLAT = 32

    MISSING_FRAMES = 64
    NOT_ENHANCING = 128
    POOR_FIT = 256
    AT_BOUND = 512
    UNDETERMINED = 1024
    VOLUME_OVER_ONE = 2048

    DOUBTFUL_KTRANS = 4096
    DOUBTFUL_VE = 8192
    DOUBTFUL_VP = 16384
    DOUBTFUL_KEP = 32768
    DOUBTFUL_FP = 65536
    DOUBTFUL_PS = 131072
    DOUBTFUL_DELAY = 262144


NOT_FITTED = (
    Status.OUTSIDE_MASK
    | Status.NO_SIGNAL
    | Status.NO_T1
    | Status.NO_DATA
    | Status.WILD
    | Status.FLAT
)

# These texts are stored in fit.json.
STATUS_DESCRIPTIONS: dict[Status, str] = {
    Status.OUTSIDE_MASK: "not fitted: outside the mask",
    Status.NO_SIGNAL: "not fitted: air",
    Status.NO_T1: "not fitted: no usable T1 or B1",
    Status.NO_DATA: "not fitted: most frames are NaN or above the sequence's ceiling",
    Status.WILD: "not fitted: far higher than the AIF allows",
    Status.FLAT: "not fitted: the same value in every frame",
    Status.MISSING_FRAMES: "fitted without frames that are NaN or above the sequence's ceiling",
    Status.NOT_ENHANCING: "the fitted curve is within the noise of zero",
    Status.POOR_FIT: "the model misses the curve's shape",
    Status.AT_BOUND: "a parameter is at its bound",
    Status.UNDETERMINED: "the data does not determine a parameter",
    Status.VOLUME_OVER_ONE: "ve + vp is over 1",
    **{
        flag: f"{name.removeprefix('DOUBTFUL_').lower()} is at its bound or undetermined"
        for name, flag in Status.__members__.items()
        if name.startswith("DOUBTFUL_")
    },
}


def get_doubtful_flag(parameter_name: str) -> Status:
    """Return the parameter's ``DOUBTFUL_*`` flag, or the general flags if it has none."""
    general_flags = Status.AT_BOUND | Status.UNDETERMINED
    return Status.__members__.get(f"DOUBTFUL_{parameter_name.upper()}", general_flags)


def count_flags(status: IntArray) -> dict[Status, int]:
    """Return, for each flag, the number of elements of `status` in which it is set."""
    combinations, counts = np.unique(status, return_counts=True)
    has_flag = combinations & np.array(list(Status))[:, None] > 0
    return dict(zip(Status, (has_flag @ counts).tolist(), strict=True))
