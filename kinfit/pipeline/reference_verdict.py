"""The verdict on a reference tissue's input function: whether it gives Ktrans within 25%."""

import math

from kinfit.aif.anchor import POPULATION_RELATIVE_SD, REFERENCE_RELATIVE_SD, Anchor
from kinfit.aif.blind.uncertainty import MAX_RELATIVE_SD, RelativeUncertainty, Uncertainty
from kinfit.aif.blind.verdict import MAX_KTRANS_SD, MAX_SHAPE_SD, Verdict
from kinfit.kinetics.reference_tissue import ReferenceAif
from kinfit.pipeline.aif_assessment import AifAssessment
from kinfit.pipeline.aif_sources.base import InputFunction

# Relative SDs. Those of the model are from finite flow, mixed tissue and motion in the reference.
_MODEL_SDS = {"ktrans": 0.1, "ve": 0.05, "vp": 0.3}
_TAIL_SDS = {"population": POPULATION_RELATIVE_SD, "vessels": 0.1}


def get_scale_sd(tail: InputFunction | None) -> float:
    """Return the relative SD of the scale that `tail` sets, or else the reference tissue's ve."""
    if tail is None:
        return REFERENCE_RELATIVE_SD
    return tail.estimate.anchor.relative_sd if tail.estimate else _TAIL_SDS.get(tail.kind, 0.0)


def assess_reference_aif(aif: ReferenceAif, anchor: Anchor) -> AifAssessment:
    """Combine the errors of the reference tissue's curve and kinetics with that of `anchor`."""
    errors = {}
    for name, model_sd in _MODEL_SDS.items():
        shape_sd = math.hypot(aif.relative_sds.get(name, math.inf), model_sd)
        shape_sd = shape_sd if shape_sd < MAX_RELATIVE_SD else MAX_RELATIVE_SD  # Also if NaN.
        errors[name] = RelativeUncertainty(shape=shape_sd, anchor=anchor.relative_sd)
    ktrans, reasons = errors["ktrans"], []
    if is_shape_doubtful := ktrans.shape > MAX_SHAPE_SD:
        reasons.append(
            f"The reference tissue leaves the median Ktrans uncertain by {ktrans.shape:.0%}; a "
            "larger, uniform region that does not move, or faster frames, would help."
        )
    if (anchor.relative_sd if is_shape_doubtful else ktrans.total) > MAX_KTRANS_SD:
        cause = ", as a tissue's ve differs between subjects" if anchor.kind == "reference" else ""
        reasons.append(
            f"The scale is uncertain by {anchor.relative_sd:.0%}{cause}; a measured tail "
            "(--aif-tail) would fix it."
        )
    verdict = Verdict(tuple(reasons), is_shape_doubtful=is_shape_doubtful)
    return AifAssessment(anchor, (anchor,), verdict, Uncertainty(**errors))
