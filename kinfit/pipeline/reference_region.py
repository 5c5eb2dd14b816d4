"""The input function of a model that needs a reference tissue. The AIF source only scales it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kinfit.aif.anchor import Anchor
from kinfit.errors import KinfitError
from kinfit.fitting.api import select_frame_indices
from kinfit.fitting.driver import FitDriver
from kinfit.fitting.reference_aif import derive_reference_aif
from kinfit.io.study import Study
from kinfit.kinetics.aif import Aif
from kinfit.kinetics.models import MODELS, requires_reference
from kinfit.kinetics.reference_tissue import ReferenceAif
from kinfit.options import AifOptions, Options
from kinfit.pipeline.aif_assessment import AssessedInputFunction
from kinfit.pipeline.aif_sources import AifContext, AifSource, InputFunction, select_aif_source
from kinfit.pipeline.aif_sources.base import read_mask_input, sample_aif
from kinfit.pipeline.reference_verdict import assess_reference_aif, get_scale_sd
from kinfit.type_aliases import IntArray, ignore_progress


@dataclass(frozen=True, kw_only=True)
class ReferenceInputFunction(AssessedInputFunction):
    """The input function `derived_aif` of a reference tissue, and the AIF that gave its `tail`."""

    derived_aif: ReferenceAif = field(repr=False)
    tail: InputFunction | None = field(repr=False)

    @cached_property
    def aif(self) -> ReferenceAif:
        curve = Aif.from_samples(self.times, self.plasma)
        return replace(self.derived_aif, shape=curve.shape, start=curve.start)

    def describe_method(self) -> list[str]:
        """Return the sentences that describe it in a methods paragraph."""
        sentences = [
            f"The input function was {self.description}.",
            "Its kep, the ratio of its vp to its Ktrans, and its curve between frames were fitted "
            "jointly with the other tissues.",
            f"Its scale was set by {self.anchor}.",
        ]
        if reasons := self.assessment.verdict.reasons:
            sentences.append(f"The estimate was judged doubtful: {' '.join(reasons)}")
        return sentences


@dataclass(frozen=True, kw_only=True)
class ReferenceInputs:
    """The reference tissue's flat voxel indices, and what the source of the tail has read."""

    voxels: IntArray
    tail_source: AifSource[Any] | None  # None if the tissue's ve sets the scale.
    tail_inputs: Any


class ReferenceSource(AifSource[ReferenceInputs]):
    """It is in no registry, because the model selects it, not `--aif`."""

    kind = "reference"

    def matches(self, options: AifOptions) -> bool:
        model_name = getattr(options, "model", "")  # An invalid one is reported elsewhere.
        return model_name in MODELS and requires_reference(model_name)

    def read_inputs(self, study: Study, options: Options) -> ReferenceInputs:
        voxels = read_reference_voxels(study, options)
        if _is_scaled_by_ve(options):
            return ReferenceInputs(voxels=voxels, tail_source=None, tail_inputs=None)
        options = get_source_options(options)
        source = select_aif_source(options)
        tail_inputs = source.read_inputs(study, options)
        return ReferenceInputs(voxels=voxels, tail_source=source, tail_inputs=tail_inputs)

    def resolve_aif(self, inputs: ReferenceInputs, context: AifContext) -> InputFunction:
        tail = None
        if inputs.tail_source:
            tail_context = replace(context, options=get_source_options(context.options))
            tail = inputs.tail_source.resolve_aif(inputs.tail_inputs, tail_context)
        return derive_input_function(inputs.voxels, tail, context)

    def describe_method(self, input_function: InputFunction, options: AifOptions) -> list[str]:
        assert isinstance(input_function, ReferenceInputFunction)
        return input_function.describe_method()

    def requires_whole_body(self, options: AifOptions) -> bool:
        return True


REFERENCE_SOURCE = ReferenceSource()


def select_input_source(options: Options) -> AifSource[Any]:
    """Return the source of the input function that the model of `options` is fitted with."""
    return REFERENCE_SOURCE if REFERENCE_SOURCE.matches(options) else select_aif_source(options)


def get_source_options(options: Options) -> Options:
    """Return the options for an AIF source: without the reference tissue, if the model takes it."""
    if not REFERENCE_SOURCE.matches(options):
        return options
    return replace(options, reference=None, reference_ve=None)


def validate_input_options(options: Options) -> None:
    """Raise KinfitError if the options of the input function conflict, or lack a needed one."""
    if REFERENCE_SOURCE.matches(options) and options.reference is None:
        raise KinfitError(
            f"--model {options.model} needs --reference, a mask of a tissue such as muscle."
        )
    get_source_options(options).validate_aif_options()


def read_reference_voxels(study: Study, options: Options) -> IntArray:
    """Return the flat indices of `options.reference`: a mask or, in a table, a column's name."""
    assert options.reference is not None
    if study.is_image:
        return read_mask_input(options.reference, study).voxels
    names = study.curve_names or ()
    if (name := Path(options.reference).name) not in names:
        raise KinfitError(f"--reference is {name!r}; the table's curves are {list(names)}.")
    return np.array([names.index(name)])


def derive_input_function(
    voxels: IntArray, tail: InputFunction | None, context: AifContext
) -> InputFunction:
    """Derive it from the tissue at `voxels`, scaled by `tail` or else by `--reference-ve`."""
    scan, options, search_data = context.scan, context.options, context.search_data
    reference = search_data.curves[np.isin(search_data.voxels, voxels)]
    if not len(reference):
        raise KinfitError("--reference selects no voxel of the body; check the mask.")
    driver = FitDriver(
        curves=scan.curves,
        times=scan.times,
        frame_indices=select_frame_indices(scan.times, (), options.window),
        method=options.method,
        threads=1,
        progress=ignore_progress,
    )
    reference_ve, tail_aif = (None, tail.aif) if tail else (options.reference_ve, None)
    aif = derive_reference_aif(driver, reference, reference_ve, tail_aif, options.delay)
    times, plasma = sample_aif(aif, scan.frame_times)
    anchor = Anchor(
        kind=tail.anchor_kind if tail else ReferenceSource.kind,
        tail=aif.tail(scan.times),
        relative_sd=get_scale_sd(tail),
        description=_describe_scale(tail, options),
    )
    return ReferenceInputFunction(
        kind=ReferenceSource.kind,
        description=(
            f"derived from a reference tissue with Ktrans {aif.ktrans:.3g} /min, ve {aif.ve:.3g} "
            f"and vp {aif.vp:.2g}"
        ),
        anchor=anchor.description,
        times=times,
        plasma=plasma,
        label="from the reference tissue",
        is_measured=False,
        derived_aif=aif,
        tail=tail,
        gains=tail.gains if tail else None,
        assessment=assess_reference_aif(aif, anchor),
    )


def _is_scaled_by_ve(options: Options) -> bool:
    """A tail that the user supplies comes first: it is better known than a tissue's ve."""
    has_tail = options.aif != Options.aif or options.aif_tail is not None
    return options.reference_ve is not None and not has_tail


def _describe_scale(tail: InputFunction | None, options: Options) -> str:
    if tail is None:
        return f"the reference tissue's specified ve of {options.reference_ve:g}"
    description = f"the tail of an AIF ({tail.description}; {tail.anchor})"
    if tail.estimate:
        relative_sd = tail.estimate.anchor.relative_sd
        description = tail.anchor + (f", with an SD of {relative_sd:.0%}" if relative_sd else "")
    return description + (", not by the specified ve" if options.reference_ve else "")
