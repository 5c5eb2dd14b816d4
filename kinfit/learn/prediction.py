"""Predict maps and an AIF from a DCE series with a trained network."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from kinfit.errors import KinfitError, require_choice
from kinfit.fitting.status import Status
from kinfit.io.atomic_output import check_writable, stage_directory
from kinfit.io.input_digest import compute_input_digest
from kinfit.io.ownership import OverwriteGuard
from kinfit.io.study import Study
from kinfit.kinetics.models.base import KEP
from kinfit.kinetics.models.tofts import compute_kep
from kinfit.learn.blind_start import estimate_blind_start
from kinfit.learn.distribution import check_distribution
from kinfit.learn.inference import run_inference
from kinfit.learn.model_card import ModelCard, Network, load_network, select_device
from kinfit.learn.prediction_result import Prediction, write_prediction
from kinfit.learn.presets import FIRST_REVISION, REFINEMENTS
from kinfit.learn.protocol_match import TimedProtocol
from kinfit.learn.refinement import refine_maps
from kinfit.learn.signal_model import SignalModel
from kinfit.options import PREDICTION_OPTIONS, Options
from kinfit.pipeline.inputs import apply_motion_option, read_study_files
from kinfit.preprocessing.body_mask import BodyMask
from kinfit.preprocessing.frame_selection import FrameSelection
from kinfit.preprocessing.inspection import resolve_conversion
from kinfit.preprocessing.voxel_index import (
    compute_mean_image,
    interpolate_dropped_frames,
)
from kinfit.type_aliases import (
    IntArray,
    NumericArray,
    ProgressCallback,
    ignore_progress,
)

_UNUSED_SETTINGS = ("t1", "b1", "vfa", "vfa_tr", "blood_t1", "hct", "noise_correction")
_ANATOMY_FRAME_COUNT = 5
_BASELINE_FRAME_TOLERANCE = 1


def predict(
    model: str | PathLike[str] | Network,
    source: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    refinement: str = "blind",
    allow_out_of_distribution: bool = False,
    device: str = "auto",
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> Prediction:
    """Apply a trained network to a study.

    Parameters
    ----------
    model : path-like or Network
        Output directory of `train`, or the ``network`` of its result.
    source : path-like
        A study directory or a signal series, acquired with the network's training protocol.
    out : path-like, optional
        Output directory. By default nothing is written.
    refinement : {"blind", "none"}
        "blind" replaces the network's AIF by the blind estimate, then refines its maps against the
        measured signal. The ``paper`` preset and models of release 0.1.0 use "none".
    allow_out_of_distribution : bool
        Return the maps of a study that is unlike the training studies, with a note.
    device : {"auto", "cpu", "cuda"}
        PyTorch device.
    progress : callable, optional
        Called with the stage name, the number of completed steps and the total.
    **options
        The fields of `Options` that describe a series (such as ``tr``, ``flip`` and ``times``),
        and ``mask``, ``roi``, ``motion``, ``report`` and ``overwrite``.

    Returns
    -------
    Prediction

    Raises
    ------
    KinfitError
        If the study has another protocol, or is out of the training distribution.
    """
    require_choice("refinement", refinement, REFINEMENTS)
    for name in options:
        require_choice("An option of predict", name, PREDICTION_OPTIONS)
    network = model if isinstance(model, Network) else load_network(model)
    network.generator.to(select_device(device))
    if out is not None:
        check_writable(Path(out), ("fit.json", "aif.csv", "ktrans.nii.gz"), "prediction")
    # The reader requires T1 and B1; the prediction does not depend on these placeholders.
    study_options = Options.from_mapping(options | {"t1": 1.0, "b1": 1.0})
    study = read_study_files(Path(source), study_options, progress)
    _validate_protocol(study, network.card)
    input_digest = compute_input_digest(study)
    if out is not None:
        overwrite = study_options.overwrite
        guard = OverwriteGuard.for_directory(Path(out), "prediction", overwrite=overwrite)
        guard.register_input(input_digest)
    study = apply_motion_option(study, study_options, progress)
    prediction = _predict_study(
        network,
        study,
        study_options,
        progress,
        input_digest=input_digest,
        refinement=refinement if network.card.hyperparameters.has_t1_head else "none",
        allow_out_of_distribution=allow_out_of_distribution,
    )
    if out is not None:
        with stage_directory(Path(out), "prediction", guard) as directory:
            write_prediction(directory, prediction, study_options.report, progress)
    return prediction


def _predict_study(
    network: Network,
    study: Study,
    options: Options,
    progress: ProgressCallback,
    *,
    input_digest: str,
    refinement: str,
    allow_out_of_distribution: bool,
) -> Prediction:
    body, converter, inspection = resolve_conversion(study, options)
    _validate_arrival(converter.frames, network.card)
    series = interpolate_dropped_frames(study, converter.frames.kept)
    status, card = _compute_status(study, body, series), network.card
    estimate, signal_model = run_inference(network, series, progress), SignalModel(network, series)
    check = check_distribution(card, series, signal_model, estimate)
    notes = [*inspection.notes, *_list_limitations(study, card)]
    if check and (failures := " and ".join(check.list_failures())):
        if not allow_out_of_distribution:
            raise KinfitError(
                f"{study.source} is out of the network's training distribution: {failures}. Use "
                "kinfit fit, or train on such studies; --allow-out-of-distribution predicts anyway."
            )
        notes.insert(0, f"Do not rely on these maps. The study is out of distribution: {failures}.")

    blind_start, aif, mask = None, None, status == 0
    if refinement == "blind":
        try:
            t1 = signal_model.compute_t1(estimate)
            blind_start = estimate_blind_start(study, t1, card, options, progress)
        except KinfitError as error:
            refinement = "none"
            notes.append(f"The maps are unrefined, because the blind AIF estimate failed: {error}")
        else:
            aif, probability = blind_start.aif, blind_start.leakage_probability
            estimate = run_inference(network, series, progress, aif(study.times))
            refined_maps = refine_maps(signal_model, estimate, mask, aif, probability)
            estimate = replace(estimate, maps=refined_maps)
            notes += [f"Blind AIF: {reason}" for reason in blind_start.estimate.verdict.reasons]
    maps = dict(zip(card.parameters, np.moveaxis(estimate.maps, -1, 0).copy(), strict=True))
    for values in maps.values():
        values[status > 0] = np.nan
    if "ve" in maps:
        status[maps["ve"] + maps["vp"] > 1] |= int(Status.VOLUME_OVER_ONE)
        maps["kep"] = compute_kep(maps["ktrans"], maps["ve"], 0, 0).clip(KEP.low, KEP.high)
    maps["residual"] = signal_model.compute_residual(estimate, mask, aif)
    unused_names = _UNUSED_SETTINGS + (() if study.protocol.r1 else ("r1",))
    return Prediction(
        card=network.card,
        grid=study.grid,
        maps=maps,
        status=status,
        times=study.times,
        plasma=estimate.plasma,
        anatomy=compute_mean_image(study, converter.frames.kept[-_ANATOMY_FRAME_COUNT:]),
        regions=study.regions,
        region_coverage=study.region_coverage,
        settings={
            name: setting
            for name, setting in inspection.settings.items()
            if name not in unused_names
        },
        notes=tuple(notes),
        refinement=refinement,
        distribution_check=check,
        blind_start=blind_start,
        input_digest=input_digest,
    )


def _validate_protocol(study: Study, card: ModelCard) -> None:
    if study.is_concentration or not study.is_image:
        raise KinfitError(f"{study.source} is not a series of signal images; use kinfit fit.")
    timed_protocol = TimedProtocol(study.protocol, study.times)
    if differences := timed_protocol.list_differences(card.timed_protocol):
        raise KinfitError(
            f"{study.source} does not match the network's training protocol: it has "
            f"{'; '.join(differences)}. Use kinfit fit, or train on this protocol."
        )


def _validate_arrival(frames: FrameSelection, card: ModelCard) -> None:
    min_count, max_count = card.baseline_frames
    count = int(frames.baseline[-1]) + 1
    if not min_count - _BASELINE_FRAME_TOLERANCE <= count <= max_count + _BASELINE_FRAME_TOLERANCE:
        raise KinfitError(
            f"The series has {count} frames before the bolus, but the network was trained on "
            f"{min_count} to {max_count}. Use kinfit fit, or train on this protocol."
        )


def _compute_status(study: Study, body: BodyMask, series: NumericArray) -> IntArray:
    status = np.zeros(study.grid.shape, np.uint32)
    for z in range(status.shape[2]):
        status[~np.isfinite(series[:, :, z]).all(axis=-1), z] = Status.NO_DATA
    status[~body.has_signal] = Status.NO_SIGNAL
    status[~(body.inside if study.mask is None else study.mask)] = Status.OUTSIDE_MASK
    if status.all():
        raise KinfitError("No voxel in the mask has signal in every frame; check the mask.")
    return status


def _list_limitations(study: Study, card: ModelCard) -> list[str]:
    notes = ["These maps are a network's estimate, without standard errors."]
    if card.distribution is None:
        notes.append(
            "The model has no record of its training distribution, so the anatomy was not "
            "checked; train it again to have that check."
        )
    if card.preset == "paper" and card.method != "cyclegan" and card.revision != FIRST_REVISION:
        notes.append("This network estimates no AIF; aif.csv is the training labels' mean.")
    if not study.protocol.r1:
        notes.append(
            f"The relaxivity is not stated; the network assumes {card.protocol.r1:g} /mM/s."
        )
    return notes
