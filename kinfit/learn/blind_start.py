"""The blind AIF estimate of a study, from the T1 that a network predicts."""

from dataclasses import dataclass, replace

import numpy as np

from kinfit.aif.blind.result import AifEstimate
from kinfit.io.study import Study
from kinfit.kinetics.aif import Aif
from kinfit.labels.extraction import compute_tissue_delay
from kinfit.learn.model_card import ModelCard
from kinfit.options import Options
from kinfit.pipeline.analysis import analyse_inputs
from kinfit.pipeline.inputs import load_inputs
from kinfit.preprocessing.voxel_index import to_volume
from kinfit.type_aliases import FloatArray, ProgressCallback


@dataclass(frozen=True, kw_only=True)
class BlindStart:
    """`aif` is shifted by the tissue's delay, like a label's. `anchor` describes its scale.

    `leakage_probability`, (x, y, z), is that of the fit with this AIF; None without a prior.
    """

    aif: Aif
    anchor: str
    estimate: AifEstimate
    leakage_probability: FloatArray | None


def estimate_blind_start(
    study: Study, t1: FloatArray, card: ModelCard, options: Options, progress: ProgressCallback
) -> BlindStart:
    """Estimate the AIF as `kinfit labels` does, from the whole body and `t1` (s)."""
    protocol = replace(study.protocol, r1=study.protocol.r1 or card.protocol.r1)
    study = replace(study, t1=t1, mask=None, protocol=protocol)
    options = options.with_overrides({"model": card.model})
    analysis = analyse_inputs(load_inputs(study, options), options, progress)
    input_function = analysis.input_function
    assert input_function.estimate is not None
    probability = analysis.fit.leakage_probability
    if probability is not None:
        probability = to_volume(probability, analysis.scan.voxels, study.grid, np.nan)
    return BlindStart(
        aif=analysis.aif.shifted(compute_tissue_delay(analysis)),
        anchor=input_function.anchor,
        estimate=input_function.estimate,
        leakage_probability=probability,
    )
