"""A methods paragraph, generated from the parameters of an analysis."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from kinfit.kinetics.models import AUTO, MODELS, is_linear
from kinfit.kinetics.models.base import DELAY
from kinfit.kinetics.prepared_spgr import FatSuppressedSpgr, SaturationRecovery
from kinfit.kinetics.spgr import Spgr
from kinfit.pipeline.aif_sources import describe_aif_method
from kinfit.pipeline.analysis import Analysis
from kinfit.pipeline.reference_region import REFERENCE_SOURCE
from kinfit.pipeline.roi_statistics import compute_voxel_size
from kinfit.preprocessing.enhancement import select_phases
from kinfit.preprocessing.signal_conversion import ConversionParameters
from kinfit.report.formatting import format_count, format_list, format_value
from kinfit.report.references import (
    AHMED,
    AIF_CITATIONS,
    FLUCKIGER,
    MODEL_CITATIONS,
    MURASE,
    TOFTS,
    cite,
    list_references,
)
from kinfit.version import __version__

_MAX_INTERVAL_VARIATION = 0.1  # Above this fraction of their mean, frame intervals are a range.


def methods_paragraph(analysis: Analysis) -> str:
    """Describe an analysis for the methods section of a paper.

    Parameters
    ----------
    analysis : Analysis
        The result of `analyse` or `fit_study`.

    Returns
    -------
    str
        One paragraph on the data, the signal conversion, the AIF and the fit, followed by its
        references.
    """
    text = " ".join(list_method_sentences(analysis))
    return f"{text} References: {' '.join(list_references(text))}"


def list_method_sentences(analysis: Analysis) -> list[str]:
    """Return the sentences of `methods_paragraph`, without the references."""
    sections = _describe_data, _describe_conversion, _describe_aif, _describe_fit
    return list(chain.from_iterable(describe(analysis) for describe in sections))


def describe_model(model_name: str) -> str:
    """Return a noun phrase for `model_name`, which may be "auto"."""
    if model_name == AUTO:
        return "voxelwise model selection"
    return f"the {MODELS[model_name].title} model"


def _describe_data(analysis: Analysis) -> Iterator[str]:
    scan = analysis.scan
    intervals = np.diff(scan.frame_times)
    if np.ptp(intervals) > _MAX_INTERVAL_VARIATION * intervals.mean():
        interval_text = f"{intervals.min():.3g} to {intervals.max():.3g}"
    else:
        interval_text = f"{intervals.mean():.3g}"
    sampling = f"{scan.frame_times.size} frames, {interval_text} s apart"
    if scan.is_image:
        edges = " \N{MULTIPLICATION SIGN} ".join(
            f"{mm:.3g}" for mm in compute_voxel_size(scan.grid)
        )
        sampling += f"; voxels of {edges} mm"
    if field_strength := scan.protocol.field_strength:
        sampling = f"{field_strength:.3g} T; {sampling}"
    yield f"DCE-MRI data ({sampling}) were analysed with kinfit {__version__}."
    if analysis.options.motion != "none":
        yield f"Motion was corrected by {analysis.options.motion} registration."
    if omitted_count := scan.frame_times.size - scan.times.size:
        yield f"The analysis omitted {format_count(omitted_count, 'frame')} as excluded or corrupt."
    if drift := scan.conversion.drift:
        origin = (
            ", measured in a reference region," if analysis.options.drift == "reference" else ""
        )
        yield f"A signal drift of {drift:.2g}% per minute{origin} was removed."


def _describe_conversion(analysis: Analysis) -> Iterator[str]:
    scan = analysis.scan
    conversion, protocol = scan.conversion, scan.protocol
    if (sequence := conversion.sequence) is None:
        yield "The data were supplied as concentration."
        return
    yield from _describe_t1_and_b1(conversion)
    relaxivity = f"r1 {sequence.r1:g} /mM/s"
    if protocol.r1 is None:
        relaxivity += ", nominal"
    if conversion.agent:
        relaxivity += f" for {conversion.agent}"
    equation, terms = _describe_sequence(sequence)
    terms.append(relaxivity)
    if protocol.r2 and protocol.te:
        terms.append(f"T2* decay with r2* {protocol.r2:g} /mM/s at TE {protocol.te * 1000:.3g} ms")
    correction = ", after Rician bias correction" if conversion.corrects_noise_bias else ""
    yield (
        f"Signal was converted to concentration with the {equation} equation "
        f"({'; '.join(terms)}) and a baseline of "
        f"{format_count(scan.frames.baseline.size, 'frame')}{correction}."
    )


def _describe_sequence(sequence: Spgr) -> tuple[str, list[str]]:
    """Return the name of the signal equation, and its timing and flip angle."""
    terms = [f"TR {sequence.tr * 1000:.4g} ms", f"flip angle {sequence.flip:g}°"]
    if not isinstance(sequence, SaturationRecovery | FatSuppressedSpgr):
        return "spoiled gradient echo", terms
    terms.append(f"k-space centre at excitation {sequence.center_index + 1}")
    if isinstance(sequence, SaturationRecovery):
        timing = f"saturation time {sequence.saturation_time * 1000:.4g} ms"
        readout = terms if sequence.center_index else ["centric ordering"]
        return "saturation recovery", [timing, *readout]
    timing = f"{sequence.shot_length} excitations every {sequence.shot_interval * 1000:.4g} ms"
    return "fat-suppressed spoiled gradient echo", [timing, *terms]


def _describe_t1_and_b1(conversion: ConversionParameters) -> Iterator[str]:
    if conversion.constant_t1 is not None:
        yield f"Pre-contrast T1 was taken as {conversion.constant_t1:.4g} s."
    elif conversion.vfa_flips:
        angles = format_list([f"{angle:g}°" for angle in dict.fromkeys(conversion.vfa_flips)])
        yield f"Pre-contrast T1 was fitted to images at flip angles of {angles}."
    else:
        yield "Pre-contrast T1 was supplied."
    if conversion.constant_b1 is None:
        yield "Flip angles were corrected with a B1 map."
    elif conversion.constant_b1 != 1:
        factor = format_value(conversion.constant_b1)
        yield f"Flip angles were corrected with a B1 factor of {factor}."


def _describe_aif(analysis: Analysis) -> Iterator[str]:
    is_reference = analysis.input_function.kind == REFERENCE_SOURCE.kind
    describe = REFERENCE_SOURCE.describe_method if is_reference else describe_aif_method
    first, *others = describe(analysis.input_function, analysis.options)
    if is_reference:
        first = cite(first, AHMED)
    elif analysis.input_function.estimate is not None:
        first = cite(first, FLUCKIGER)
    else:
        first = cite(first, AIF_CITATIONS.get(str(analysis.options.aif)))
    yield from (first, *others)
    hct = analysis.scan.protocol.hct
    yield f"Wherever blood was converted to plasma, the haematocrit was {hct:g}."


def _describe_fit(analysis: Analysis) -> Iterator[str]:
    fit, options = analysis.fit, analysis.options
    noun = "voxel" if analysis.is_image else "curve"
    titles = format_list([MODELS[name].title for name in fit.models])
    method = "linear" if options.method == "lls" or is_linear(fit.model) else "nonlinear"
    delay = {
        "none": "no delay between AIF and tissue",
        "shared": f"one fitted delay between AIF and tissue ({fit.shared_delay or 0:.2g} s)",
        "voxel": f"a delay fitted per {noun}",
    }[options.delay]
    yield cite(
        f"The {titles} {'models were' if len(fit.models) > 1 else 'model was'} fitted to "
        f"{format_count(int(fit.fitted.sum()), noun)} by {method} least squares, with {delay}.",
        *(MODEL_CITATIONS.get(MODELS[name].title) for name in fit.models),
        MURASE if options.method == "lls" and not is_linear(fit.model) else None,
    )
    if fit.signal_model:
        yield "It was fitted to the signal, with water exchange between cells and the interstitium."
    if fit.choice is not None:
        yield f"The model with the lowest Bayesian information criterion was selected per {noun}."
        if analysis.fit.leakage_probability is not None:
            yield f"Ktrans, ve, vp and kep were those of the extended Tofts model in every {noun}."
    yield from _describe_prior(analysis, noun)
    if fit.frame_indices.size < fit.times.size:
        start, end = fit.times[fit.frame_indices[[0, -1]]]
        frames = format_count(fit.frame_indices.size, "frame")
        exclusion = ", without the first pass" if options.skip_first_pass else ""
        yield f"The fit used {frames} from {start:.0f} to {end:.0f} s{exclusion}."
    yield f"The fit constrained {format_list(_describe_bounds(analysis))}."
    yield cite("Quantities and symbols are the standard ones", TOFTS)
    yield from _describe_enhancement(analysis)
    if analysis.is_image:
        yield "Region statistics include every voxel in which the parameter is defined."


def _describe_prior(analysis: Analysis, noun: str) -> Iterator[str]:
    if analysis.options.prior == "spatial" and analysis.is_image:
        yield "Each curve was first averaged with similar neighbours, which preserves edges."
    if analysis.fit.leakage_probability is None or is_linear(analysis.fit.model):
        return
    yield (
        "Where the data did not determine a parameter, its posterior mean was used, under a "
        "mixture prior (no enhancement, a vessel with a lag, or leakage) that was learned from "
        "the study by empirical Bayes."
    )
    if "ve" in analysis.fit.values:
        yield f"In a {noun} that probably did not leak, ve was left undefined."


def _describe_enhancement(analysis: Analysis) -> Iterator[str]:
    scan = analysis.scan
    phases = select_phases(scan.frame_times, scan.frames)
    if scan.is_concentration or not phases.late.size:
        return
    early, late = (
        scan.frame_times[frames].mean() - scan.frames.arrival
        for frames in (phases.early, phases.late)
    )
    yield (
        "Percent enhancement, washout and the signal enhancement ratio were computed from the "
        f"signal at baseline and {early:.0f} and {late:.0f} s after the bolus arrival, and wash-in "
        "from its initial peak."
    )


def _describe_bounds(analysis: Analysis) -> list[str]:
    """List the bounds of every fitted parameter; an infinite end is the parameter's default."""
    parameters = [item for name in analysis.fit.models for item in MODELS[name].parameters]
    if analysis.options.delay != "none":
        parameters.append(DELAY)
    phrases = []
    for parameter in parameters:
        defaults = parameter.low, parameter.high
        provided = (analysis.options.bounds or {}).get(parameter.name, defaults)
        low, high = np.where(np.isinf(provided), defaults, provided)
        unit = parameter.unit.replace("1/", "/")
        phrases.append(f"{parameter.label} to [{low:g}, {high:g}] {unit}".rstrip())
    return list(dict.fromkeys(phrases))
