"""The job of `kinfit demo`: a default fit of a simulated study with known parameters."""

from pathlib import Path

import numpy as np

from kinfit.io.atomic_output import stage_directory
from kinfit.pipeline.analysis import Analysis, analyse
from kinfit.simulate.cohort import write_phantom
from kinfit.simulate.phantom import simulate_subject
from kinfit.type_aliases import ProgressCallback, ignore_progress
from kinfit.workflows.study import write_result


def demo(
    out: str | Path = "kinfit-demo", progress: ProgressCallback = ignore_progress
) -> tuple[Analysis, dict[str, tuple[float, float]]]:
    """Simulate a sarcoma study, and fit it with the default options.

    Parameters
    ----------
    out : str or path, default "kinfit-demo"
        The output directory. The simulated study is written to its subdirectory ``study``.
    progress : callable, optional
        Called with a stage name, its completed step count and its total step count.

    Returns
    -------
    analysis : Analysis
        The fit.
    medians : dict of str to (float, float)
        Fitted and true median in the enhancing tumour, of ``ktrans`` (1/min), ``ve`` and ``vp``.
    """
    phantom = simulate_subject("sarcoma", 0, "small", progress=progress)
    with stage_directory(Path(out), "demo") as directory:
        study_directory = directory / "study"
        write_phantom(study_directory, phantom)
        roi = study_directory / "tumour.nii.gz"
        analysis = analyse(study_directory, progress=progress, roi=roi)
        write_result(directory, analysis, progress)
    rows = np.intersect1d(analysis.scan.find_rows(analysis.regions["tumour"]), analysis.enhancing)
    voxels = analysis.voxels[rows]
    return analysis, {
        name: (
            float(np.nanmedian(analysis.maps[name][rows])),  # ve is NaN where nothing leaks.
            float(np.median(phantom.truth[name].ravel(order="F")[voxels])),
        )
        for name in ("ktrans", "ve", "vp")
    }
