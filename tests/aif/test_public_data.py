import nibabel
import numpy as np
import pytest

import kinfit


def read_volume(path):
    return nibabel.load(path).get_fdata()


def test_glioblastoma_estimate_agrees_with_the_measured_aif_or_is_doubtful(data):
    differences = []
    for visit in sorted((data / "glioblastoma").glob("0*")):
        conc = read_volume(visit / "dce.nii.gz")[read_volume(visit / "mask.nii.gz") > 0]
        times, plasma = np.loadtxt(visit / "measured_aif.csv", delimiter=",", skiprows=1).T
        assert kinfit.find_vessels(conc, times, hct=0.4) is None
        estimate = kinfit.estimate_aif(conc, times, plasma[-5:].mean())
        measured, blind = (kinfit.fit(conc, times, aif).ktrans for aif in (plasma, estimate.aif))
        enhancing = (conc[:, -5:].mean(axis=1) > 0.03) & (measured > 0.005)
        differences.append(np.nanmedian(np.abs(blind[enhancing] / measured[enhancing] - 1)))
        assert differences[-1] < 0.2 or estimate.verdict.level == "doubtful"
    assert len(differences) == 4
    assert np.median(differences) < 0.1


@pytest.fixture(scope="module")
def abdomen(data):
    return kinfit.analyse(data / "abdomen")


def test_abdomen_estimate_is_anchored_on_the_aorta(data, abdomen):
    input_function = abdomen.input_function
    aorta = read_volume(data / "abdomen" / "aorta.nii.gz").ravel("F") > 0
    assert input_function.estimate.anchor.kind == "vessels"
    assert aorta[input_function.vessel_voxels].mean() > 0.6


def test_abdomen_ktrans_does_not_depend_on_the_mask(data, abdomen):
    mask = data / "abdomen" / "tumour.nii.gz"
    whole, masked = (
        np.nanmedian(analysis.volume("ktrans")[read_volume(mask) > 0])
        for analysis in (abdomen, kinfit.analyse(data / "abdomen", mask=mask))
    )
    assert masked == pytest.approx(whole, rel=0.01)


def test_breast_estimate_is_a_doubtful_bolus_at_the_tissue_arrival(data):
    analysis = kinfit.analyse(data / "breast")
    estimate = analysis.input_function.estimate
    assert (estimate.anchor.kind, estimate.verdict.shape_level) == ("population", "doubtful")
    assert abs(analysis.fit.shared_delay) < 5
    assert analysis.input_function.plasma.max() > 6 * estimate.anchor.tail


def test_qiba_vessel_detection_finds_the_arteries(data):
    supplied = np.loadtxt(data / "qiba/v6/supplied_aif.csv", delimiter=",", skiprows=1)
    for name, tolerance in (("v6", 0.01), ("v12", 0.15)):
        input_function = kinfit.analyse(data / "qiba" / name, aif="auto").input_function
        artery = read_volume(data / "qiba" / name / "artery.nii.gz").ravel("F") > 0
        assert artery[input_function.vessel_voxels].all()
        late = input_function.times[input_function.times > 150]
        assert (
            abs(input_function.aif(late).mean() / np.interp(late, *supplied.T).mean() - 1)
            < tolerance
        )
