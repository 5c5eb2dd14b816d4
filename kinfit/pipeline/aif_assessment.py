"""The scale, verdict and uncertainty of an AIF that was estimated from tissue curves."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kinfit.aif.anchor import Anchor
from kinfit.aif.blind.uncertainty import Uncertainty
from kinfit.aif.blind.verdict import Verdict
from kinfit.pipeline.aif_sources.base import InputFunction


class AifAssessment(NamedTuple):
    """`anchor` combines `anchors`."""

    anchor: Anchor
    anchors: tuple[Anchor, ...]
    verdict: Verdict
    uncertainty: Uncertainty


@dataclass(frozen=True, kw_only=True)
class AssessedInputFunction(InputFunction):
    """An AIF that has an assessment without being a blind estimate."""

    assessment: AifAssessment = field(repr=False)

    @property
    def anchor_kind(self) -> str:
        return self.assessment.anchor.kind


def get_assessment(input_function: InputFunction) -> AifAssessment | None:
    """Return None for a measured or a population AIF."""
    if isinstance(input_function, AssessedInputFunction):
        return input_function.assessment
    if (estimate := input_function.estimate) is None:
        return None
    return AifAssessment(estimate.anchor, estimate.anchors, estimate.verdict, estimate.uncertainty)
