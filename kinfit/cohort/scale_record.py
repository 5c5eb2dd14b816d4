"""What a study stores about its scale, so that its visits can be compared without refitting."""

import msgspec

PLASMA_START, PLASMA_INTERVAL = 60.0, 30.0  # s; the start is after the AIF's onset.


class NormalTissue(msgspec.Struct, frozen=True, kw_only=True):
    """The tissue around the regions.

    `concentration` and `plasma` are means of its curve and of the AIF in mM, with the same
    exponential weights in time. `t1_quantiles` (s) is empty unless T1 was mapped.
    """

    concentration: float = msgspec.field(name="tissue_mM")
    plasma: float = msgspec.field(name="plasma_mM")
    t1_quantiles: list[float] = msgspec.field(name="t1_s")


class ScaleRecord(msgspec.Struct, frozen=True, kw_only=True):
    """One study's observations of its scale.

    Attributes
    ----------
    is_specified : bool
        Whether the user fixed the AIF's scale: by a table, a population curve or a tail.
    anchor_sd : float or None
        Relative SD of a blind AIF's scale; None for another AIF.
    shape_sds : dict of str to float
        Relative SD of a parameter's median from a blind AIF's shape, by parameter.
    plasma_levels : list of float
        Means of the AIF over consecutive intervals, in mM per mmol/kg of dose.
    normal_tissue : NormalTissue or None
    """

    is_specified: bool = msgspec.field(name="specified")
    anchor_sd: float | None = msgspec.field(name="anchor_sd")
    shape_sds: dict[str, float] = msgspec.field(name="shape_sd")
    plasma_levels: list[float] = msgspec.field(name="plasma_levels")
    normal_tissue: NormalTissue | None = msgspec.field(name="normal_tissue")
