"""What a release stored opens, is replaced, resumes and predicts."""

import json
import shutil

import nibabel
import numpy as np
import pytest

import kinfit
from tests.compatibility.comparison import assert_directories_match, assert_values_match, read_rows
from tests.compatibility.release import COMMANDS, STUDY, get_equivalent_command, run_command


@pytest.mark.parametrize("name", ["fit-blind", "fit-auto", "batch/sub-01", "prediction"])
def test_read_record_returns_every_stored_key(name, released):
    stored = json.loads((released / name / "fit.json").read_bytes())
    del stored["format_version"]
    assert_values_match(kinfit.read_record(released / name), stored, name)


def test_result_is_replaced_and_user_files_are_kept(working_copy):
    (working_copy / "fit-blind/notes.txt").write_text("mine")
    run_command(COMMANDS["fit-patlak"], "fit-blind")
    assert kinfit.read_record("fit-blind")["model"] == "patlak"
    assert not (working_copy / "fit-blind/ve.nii.gz").exists()
    assert (working_copy / "fit-blind/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["aif-vessels", "model", "prediction"])
def test_output_directory_is_replaced(name, working_copy):
    if name != "aif-vessels":
        pytest.importorskip("torch")
    path = next((working_copy / name).glob("*.csv"))
    earlier_inode = path.stat().st_ino
    run_command(COMMANDS[name], name)
    assert path.stat().st_ino != earlier_inode


def test_cohort_directory_resumes(working_copy, released):
    shutil.rmtree("batch/sub-02")
    run_command(get_equivalent_command("batch"), "batch")
    assert_directories_match(working_copy / "batch", released / "batch")


def test_label_set_resumes(working_copy, released):
    shutil.rmtree("labels/sub-02")
    run_command(get_equivalent_command("labels"), "labels")
    assert_directories_match(working_copy / "labels", released / "labels")


def test_label_set_opens(released):
    labels = kinfit.read_labels(released / "labels")
    assert [label.subject for label in labels] == ["sub-01", "sub-02", "sub-03"]
    description, images = labels[0].description, labels[0].images()
    assert tuple(description.parameters) == ("ktrans", "ve", "vp")
    assert np.array_equal(description.times, np.arange(65) * 6.5)
    assert description.aif(description.times).max() > 2
    series = nibabel.load(released / STUDY / "dce.nii.gz").get_fdata()
    assert np.array_equal(images.series, series)
    for name in ("maps", "errors", "body", "valid", "s0", "t1", "b1"):
        stored = np.moveaxis(np.load(released / f"labels/sub-01/{name}.npy"), 0, 2)
        assert np.array_equal(getattr(images, name), stored, equal_nan=True)
    assert images.status is None and images.leakage_probability is None
    assert next(labels.patches(size=16, seed=0)).valid.any()


def test_model_predicts_released_maps(released):
    pytest.importorskip("torch")
    from kinfit import learn

    prediction = learn.predict(released / "model", released / STUDY)
    expected = nibabel.load(released / "prediction/ktrans.nii.gz").get_fdata()
    np.testing.assert_allclose(prediction.maps["ktrans"], expected, rtol=1e-3, atol=1e-5)


def test_training_resumes_from_released_checkpoint(working_copy, monkeypatch):
    torch = pytest.importorskip("torch")
    from kinfit import learn
    from kinfit.learn.trainer import Trainer

    stored_weights, *stored_optimizers = torch.load("interrupted-model/checkpoint.pt")["state"]
    del stored_weights["tracer.table"]
    run_step = Trainer.run_step

    def check_state_and_run_step(trainer, step):
        if step == 3:
            weights, *optimizers = trainer.get_state()
            torch.testing.assert_close(weights, stored_weights, rtol=0, atol=0)
            for actual, expected in zip(optimizers, stored_optimizers, strict=True):
                torch.testing.assert_close(actual["state"], expected["state"], rtol=0, atol=0)
                assert actual["param_groups"][0]["betas"] == expected["param_groups"][0]["betas"]
        return run_step(trainer, step)

    monkeypatch.setattr(Trainer, "run_step", check_state_and_run_step)
    assert learn.train("labels", "interrupted-model", steps=4, device="cpu").resumed_at == 2
    actual, expected = (
        read_rows(working_copy / name / "history.csv") for name in ("interrupted-model", "model")
    )
    assert actual[:2] == expected[:2]
    assert_directories_match(working_copy / "interrupted-model", working_copy / "model")
    # The last two steps have other patches, but must move the weights towards the release's.
    resumed, released = (
        learn.load_network(name).generator.state_dict() for name in ("interrupted-model", "model")
    )
    initial_distance, final_distance = (
        torch.cat([(weights[prefix + key] - released[key]).flatten() for key in released]).norm()
        for weights, prefix in ((stored_weights, "generator."), (resumed, ""))
    )
    assert final_distance < 0.7 * initial_distance
