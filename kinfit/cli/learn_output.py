"""Terminal output of `kinfit train`, `kinfit predict` and `kinfit evaluate`."""

import json
from typing import TYPE_CHECKING, Any

from kinfit.io.records import to_json_value
from kinfit.kinetics.models import PARAMETERS
from kinfit.report.formatting import format_count

if TYPE_CHECKING:
    from kinfit.evaluation import Evaluation, MapScore
    from kinfit.learn.prediction_result import Prediction
    from kinfit.learn.training import Training


def format_training(training: Training) -> str:
    card, last_row = training.network.card, training.history[-1]
    counts = {role: format_count(len(names), "subject") for role, names in card.subjects.items()}
    duration = format_count(card.steps, "step")
    if training.resumed_at:
        duration += f", resumed after step {training.resumed_at}"
    sources = (
        f"the series of {counts['series']} and, unpaired, the maps of {counts['maps']}"
        if card.method == "cyclegan"
        else f"the series and maps of {counts['series']}"
    )
    errors = ", ".join(
        f"{parameter.label} {last_row[f'validation_{parameter.name}']:.2g} {parameter.unit}".strip()
        for parameter in (PARAMETERS[name] for name in card.parameters)
    )
    return (
        f"Trained {card.method} ({card.preset}) for {duration}, on {sources}.\n"
        f"Mean absolute error against the labels of {counts['validation']} held out: {errors}, "
        f"AIF {last_row['validation_aif']:.2g} mM."
    )


def format_prediction(prediction: Prediction) -> str:
    card = prediction.card
    return (
        f"Predicted {prediction.voxels.size:,} voxels ({card.model}, {card.method}, refinement "
        f"{prediction.refinement}).\n"
        f"AIF: {prediction.input_function.description}; peak {prediction.plasma.max():.3g} mM, "
        f"tail {prediction.aif.tail(prediction.times):.3g} mM\n"
        f"Anchor: {prediction.anchor}"
    )


def format_evaluation(evaluation: Evaluation) -> str:
    table_lines = [f"{'Map':8}{'PSNR, dB':>10}{'SSIM':>8}{'Data range':>12}{'Coverage':>10}"]
    notes = []
    for name, score in evaluation.maps.items():
        label = PARAMETERS[name].label
        table_lines.append(
            f"{label:8}{score.psnr:10.1f}{score.ssim:8.3f}"
            f"{score.data_range:12.3g}{score.coverage:10.1%}"
        )
        if lesion := score.lesion:
            notes.append(
                f"Lesion {label}: median {lesion.median:.3g} against {lesion.reference_median:.3g};"
                f" the median voxel error is {lesion.voxel_error:.0%}."
            )
    if aif := evaluation.aif:
        notes.append(
            f"AIF: RMS error {aif.rmse:.3g} mM ({aif.relative_rmse:.0%}); "
            f"its area is {aif.area_ratio:.2f} of the reference's."
        )
    return "\n".join(table_lines + notes)


def format_evaluation_json(evaluation: Evaluation) -> str:
    """Return strict JSON, in which the infinite PSNR of identical maps is null."""
    maps = {name: _encode_map_score(score) for name, score in evaluation.maps.items()}
    document: dict[str, Any] = {"maps": maps, "aif": None}
    if aif := evaluation.aif:
        document["aif"] = {
            "rmse": aif.rmse,
            "relative_rmse": aif.relative_rmse,
            "area_ratio": aif.area_ratio,
        }
    return json.dumps(to_json_value(document), indent=2)


def _encode_map_score(score: MapScore) -> dict[str, Any]:
    document: dict[str, Any] = {
        "psnr": score.psnr,
        "ssim": score.ssim,
        "data_range": score.data_range,
        "coverage": score.coverage,
        "lesion": None,
    }
    if lesion := score.lesion:
        document["lesion"] = {
            "median": lesion.median,
            "reference_median": lesion.reference_median,
            "voxel_error": lesion.voxel_error,
        }
    return document
