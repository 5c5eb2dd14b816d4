"""Every input is read and validated before any computation."""

import weakref
from unittest.mock import Mock

import pytest

import kinfit
from kinfit.pipeline import aif_comparison, aif_resolution, analysis, inputs
from tests.support.studies import SyntheticStudy

JOBS = ("fit_study", "find_aif", "compare_aifs")


class ComputationStartedError(Exception):
    pass


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return SyntheticStudy().write(tmp_path_factory.mktemp("study"))


@pytest.fixture
def disabled_computation(study, monkeypatch):
    """Motion correction and conversion raise `ComputationStartedError`."""
    monkeypatch.chdir(study)
    raise_error = Mock(side_effect=ComputationStartedError)
    monkeypatch.setattr(inputs, "require_motion_extra", Mock())
    monkeypatch.setattr(inputs, "apply_motion_option", raise_error)
    monkeypatch.setattr(aif_comparison, "apply_motion_option", raise_error)
    monkeypatch.setattr(aif_resolution, "prepare_concentration", raise_error)


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aif": "mistyped.csv"}, "mistyped.csv does not exist"),
        ({"aif": "mistyped.nii"}, "mistyped.nii does not exist"),
        ({"aif_tail": "mistyped.csv"}, "mistyped.csv does not exist"),
        ({"aif_tail": "mistyped.nii"}, "mistyped.nii does not exist"),
        ({"reference": "mistyped.nii", "reference_ve": 0.1}, "mistyped.nii does not exist"),
        ({"blind_mask": "mistyped.nii"}, "mistyped.nii does not exist"),
        ({"roi": "mistyped.nii"}, "mistyped.nii does not exist"),
        ({"model": "toft"}, "'toft'; choose one of"),
    ],
)
def test_invalid_input_fails_before_motion_correction_and_conversion(
    disabled_computation, tmp_path, job, options, message
):
    with pytest.raises(kinfit.KinfitError, match=message):
        getattr(kinfit, job)(".", tmp_path / "out", motion="rigid", **options)


@pytest.mark.parametrize("job", JOBS)
def test_valid_input_reaches_computation(disabled_computation, tmp_path, job):
    with pytest.raises(ComputationStartedError):
        getattr(kinfit, job)(".", tmp_path / "out", motion="rigid", aif="aif.csv")


@pytest.mark.parametrize("options", [{"aif": "aif.csv"}, {"aif": "parker"}, {"aif_tail": 0.9}])
def test_missing_relaxivity_fails_before_computation(disabled_computation, tmp_path, options):
    study = SyntheticStudy().write(tmp_path, Relaxivity=None)
    with pytest.raises(kinfit.KinfitError, match="--r1"):
        kinfit.analyse(study, **options)


def test_analyse_frees_the_stored_series_before_fitting(study, monkeypatch):
    read_study, references = inputs.read_study, []

    def read_and_track_study(*arguments):
        result = read_study(*arguments)
        references.append(weakref.ref(result.series))
        return result

    def assert_series_is_freed(*arguments):
        assert [reference() is None for reference in references] == [True]
        raise ComputationStartedError

    monkeypatch.setattr(inputs, "read_study", read_and_track_study)
    monkeypatch.setattr(analysis, "fit_series", assert_series_is_freed)
    with pytest.raises(ComputationStartedError):
        kinfit.analyse(study, aif=study / "aif.csv")
