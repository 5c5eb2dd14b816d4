"""The contract of every AIF source. A new source needs one entry in `CASES`."""

import shutil

import numpy as np
import pytest

from kinfit import KinfitError, Options
from kinfit.io.reader import read_study
from kinfit.options import AIF_KEYWORDS
from kinfit.pipeline.aif_resolution import build_aif_context
from kinfit.pipeline.aif_sources import AIF_SOURCES, describe_aif_method, select_aif_source
from kinfit.type_aliases import ignore_progress
from tests.support.reference_models import compute_parker_plasma
from tests.support.studies import TIMES, SyntheticStudy

# Options by source kind. File names are relative to the study directory.
CASES = [
    ("blind", {"aif": "blind"}),
    ("blind", {"aif_tail": "aif.csv", "blind_mask": "tumour.nii"}),
    ("blind", {"aif_tail": "artery.nii"}),
    ("population", {"aif": "parker"}),
    ("table", {"aif": "aif.csv"}),
    ("vessels", {"aif": "auto"}),
    ("vessels", {"aif": "artery.nii"}),
]


def format_case(case):
    return "-".join((case[0], *case[1].values()))


def build_options(directory, values):
    return Options(**{k: directory / v if "." in v else v for k, v in values.items()})


@pytest.fixture(scope="module", params=CASES, ids=format_case)
def resolved_case(request, tmp_path_factory):
    """The kind, the options and the AIF. Every file is deleted after `read_inputs`."""
    kind, values = request.param
    directory = SyntheticStudy().write(tmp_path_factory.mktemp("study"))
    source, options = AIF_SOURCES[kind], build_options(directory, values)
    study = read_study(directory, options)
    inputs = source.read_inputs(study, options)
    shutil.rmtree(directory)
    whole_body = source.requires_whole_body(options)
    context = build_aif_context(study, options, ignore_progress, whole_body=whole_body)
    return kind, options, source.resolve_aif(inputs, context)


def test_cases_cover_every_source():
    assert {kind for kind, _ in CASES} == set(AIF_SOURCES)


@pytest.mark.parametrize("aif", [*AIF_KEYWORDS, "a.csv", "a.xyz", "a.nii", "a.NII.GZ"])
def test_matches_selects_exactly_one_source(aif):
    assert sum(source.matches(Options(aif=aif)) for source in AIF_SOURCES.values()) == 1


def test_select_aif_source_returns_the_source_of_the_result(resolved_case):
    kind, options, input_function = resolved_case
    assert select_aif_source(options) is AIF_SOURCES[kind]
    assert input_function.kind == kind
    assert input_function.description and input_function.anchor and input_function.label


def test_resolve_aif_returns_plasma_samples_in_time_order(resolved_case):
    *_, input_function = resolved_case
    times, plasma = input_function.times, input_function.plasma
    assert times.shape == plasma.shape and (np.diff(times) > 0).all()
    assert np.isfinite(plasma).all()
    np.testing.assert_allclose(input_function.aif(times), plasma, atol=1e-9)
    expected_tail = compute_parker_plasma(TIMES[-5:]).mean()
    assert input_function.aif.tail(TIMES) == pytest.approx(expected_tail, rel=0.1)


def test_describe_method_returns_sentences_without_paths(resolved_case):
    _, options, input_function = resolved_case
    sentences = describe_aif_method(input_function, options)
    assert sentences[0].startswith("The arterial input function (AIF) was ")
    assert all(sentence.endswith(".") for sentence in sentences)
    text = " ".join([*sentences, input_function.description, input_function.anchor])
    for path in options.list_paths():
        assert path.name not in text and path.parent.name not in text


@pytest.mark.parametrize("case", CASES, ids=format_case)
def test_read_inputs_validates_every_file(case, tmp_path):
    kind, values = case
    options = build_options(SyntheticStudy().write(tmp_path), values)
    study = read_study(tmp_path, options)
    AIF_SOURCES[kind].read_inputs(study, options)
    for path in options.list_paths():
        content = path.read_bytes()
        path.write_text("neither a table nor an image")
        with pytest.raises(KinfitError, match=path.name):
            AIF_SOURCES[kind].read_inputs(study, options)
        path.write_bytes(content)
