"""`kinfit train`, `kinfit predict` and `kinfit evaluate`."""

from pathlib import Path
from typing import Any

import click

from kinfit import learn
from kinfit.cli.options import (
    add_output_option,
    add_prediction_options,
    select_provided_options,
    show_progress_bars,
)
from kinfit.cli.output import format_note_lines
from kinfit.learn.presets import DEVICES, METHODS, PRESETS, REFINEMENTS
from kinfit.workflows.startup import prefetch_study

_add_device_option = click.option(
    "--device", type=click.Choice(DEVICES), default="auto", help="The PyTorch device."
)


@click.command("train", context_settings={"show_default": True})
@click.argument("labels", type=Path)
@click.option(
    "--method",
    type=click.Choice(METHODS),
    default="cyclegan",
    help="The CycleGAN takes its series and its maps from different subjects.",
)
@click.option(
    "--preset",
    type=click.Choice(list(PRESETS)),
    default="small",
    help="small trains in minutes on a CPU; paper is the published network, for a GPU.",
)
@click.option("--steps", type=int, metavar="N", help="Number of batches. Default: the preset's.")
@click.option("--seed", default=0, metavar="N", help="Seeds the split, patches and weights.")
@click.option("--overwrite", is_flag=True, help="Replace a network trained on other series.")
@_add_device_option
@add_output_option(metavar="MODEL")
def run_train_command(labels: Path, out: Path, **arguments: Any) -> None:
    """Train a network on the output of kinfit labels. Repeat the command to resume it."""
    from kinfit.cli.learn_output import format_training

    with show_progress_bars() as progress:
        training = learn.train(labels, out, progress=progress, **arguments)
    click.echo(format_training(training))
    click.echo(f"Wrote {out}; loss.png plots the training history.")


@click.command("predict")
@click.argument("network", metavar="MODEL", type=Path)
@click.argument("source", metavar="INPUT", type=Path)
@add_output_option()
@click.option(
    "--refinement",
    type=click.Choice(REFINEMENTS),
    default="blind",
    show_default=True,
    help="blind refines the maps against the series, with the blind AIF estimate.",
)
@click.option(
    "--allow-out-of-distribution",
    is_flag=True,
    help="Predict a study that is unlike the training studies.",
)
@_add_device_option
@add_prediction_options
def run_predict_command(network: Path, source: Path, out: Path, **options: Any) -> None:
    """Predict maps and an AIF from a series with a trained network."""
    with show_progress_bars() as progress, prefetch_study(source):
        from kinfit.cli.learn_output import format_prediction

        prediction = learn.predict(
            network, source, out, progress=progress, **select_provided_options(options)
        )
    lines = [format_prediction(prediction), *format_note_lines(prediction.notes), f"Wrote {out}"]
    click.echo("\n".join(lines))


@click.command("evaluate")
@click.argument("predicted", type=Path)
@click.argument("reference", type=Path)
@click.option("--mask", type=Path, metavar="MASK", help="Score only these voxels.")
@click.option("--lesion", type=Path, metavar="MASK", help="Also report the error inside this mask.")
@click.option(
    "--data-range",
    type=(str, float),
    multiple=True,
    metavar="MAP RANGE",
    help="The peak value for PSNR and SSIM, such as ktrans 0.5. Default: the reference's range.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of the table.")
def run_evaluate_command(
    predicted: Path,
    reference: Path,
    data_range: tuple[tuple[str, float], ...],
    as_json: bool,
    **masks: Path | None,
) -> None:
    """Score maps against reference maps or a simulation's ground truth."""
    from kinfit.cli.learn_output import format_evaluation, format_evaluation_json
    from kinfit.evaluation import evaluate

    evaluation = evaluate(predicted, reference, data_ranges=dict(data_range), **masks)
    click.echo(format_evaluation_json(evaluation) if as_json else format_evaluation(evaluation))
