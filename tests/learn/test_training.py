import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from kinfit import KinfitError, simulate_subject  # noqa: E402
from kinfit.labels.dataset import LabelSet  # noqa: E402
from kinfit.learn import ForwardModel, LabelDataset, load_network, presets, sampling, train  # noqa: E402
from kinfit.learn.data_split import plan_training  # noqa: E402
from kinfit.learn.distribution import check_distribution  # noqa: E402
from kinfit.learn.inference import run_inference  # noqa: E402
from kinfit.learn.refinement import refine_maps  # noqa: E402
from kinfit.learn.signal_model import SignalModel  # noqa: E402
from kinfit.learn.trainer import Trainer  # noqa: E402
from kinfit.simulate.protocols import PROTOCOLS  # noqa: E402
from tests.support.truth_labels import write_truth_labels  # noqa: E402

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    return write_truth_labels(tmp_path_factory.mktemp("labels"), 7)


@pytest.fixture(autouse=True, scope="module")
def reduced_presets():
    with pytest.MonkeyPatch.context() as patch:
        for name, preset in presets.PRESETS.items():
            patch.setitem(presets.PRESETS, name, replace(preset, patch_size=24, batch_size=2))
        yield


@pytest.fixture(scope="module")
def model_directory(labels, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    train(labels, directory, steps=150)
    return directory


@pytest.fixture(scope="module")
def network(model_directory):
    return load_network(model_directory)


def create_trainer(labels, method="cyclegan", preset="small", steps=10):
    return Trainer(plan_training(labels, method, preset, steps, 0), torch.device("cpu"))


def test_cyclegan_learns_ktrans_of_an_unseen_subject(network):
    phantom = simulate_subject("brain", 9, "tiny")
    ktrans = run_inference(network, phantom.series).maps[phantom.body, 0]
    truth = phantom.truth["ktrans"][phantom.body]
    assert np.sqrt(np.mean((ktrans - truth) ** 2)) < truth.std() / 2


def test_refine_maps_corrects_a_biased_estimate(network):
    phantom = simulate_subject("brain", 9, "tiny")
    truth = np.nan_to_num(np.stack([phantom.truth[name] for name in network.card.parameters], -1))
    t1 = np.where(phantom.body, phantom.t1, 1)[phantom.tumour]
    limit = np.ones_like(phantom.t1)
    limit[phantom.tumour] = phantom.acquisition.sequence.signal(
        np.array([1e6]), phantom.baseline[phantom.tumour], t1
    )[:, 0]
    estimate = replace(
        run_inference(network, phantom.series), maps=1.3 * truth, saturation_limit=limit
    )
    model, aif = SignalModel(network, phantom.series), phantom.aif.shifted(1.0)
    refined = replace(estimate, maps=refine_maps(model, estimate, phantom.tumour, aif))
    ratios = np.median(refined.maps[phantom.tumour] / truth[phantom.tumour], axis=0)
    np.testing.assert_allclose(ratios[:2], 1, atol=0.05)
    before, after = (
        np.nanmedian(model.compute_residual(item, phantom.tumour, aif))
        for item in (estimate, refined)
    )
    assert before > 1.1 and after == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("seed", range(20, 24))
def test_check_distribution_accepts_brain_and_refuses_limb(network, seed, monkeypatch):
    limb = replace(PROTOCOLS["brain"], build_anatomy=PROTOCOLS["sarcoma"].build_anatomy)
    monkeypatch.setitem(PROTOCOLS, "limb", limb)
    for protocol in ("brain", "limb"):
        series = simulate_subject(protocol, seed, "tiny").series
        model, estimate = SignalModel(network, series), run_inference(network, series)
        check = check_distribution(network.card, series, model, estimate)
        assert bool(check.list_failures()) == (protocol == "limb"), check


def test_validation_stops_training_at_a_constant_map(labels):
    trainer = create_trainer(labels, preset="paper")
    trainer.validation_batch = trainer.series_sampler.sample_batch(1)
    trainer.generator.map_head[-2].bias.data[1] = -100
    with pytest.raises(KinfitError, match="step 200: the ve map is constant at 0"):
        trainer.compute_validation_errors(200)


def test_batch_sampler_replaces_slices_that_exceed_its_memory(labels, monkeypatch):
    monkeypatch.setitem(sampling._MAX_RESIDENT_BYTES, "cpu", 1)
    preset = replace(presets.PRESETS["small"], patch_size=32)  # An entire slice
    sampler = sampling.BatchSampler(labels, preset, torch.device("cpu"))
    sums = []
    for period in (0, 1, 2, 0):
        sampler.load_slices(0, period)
        sums.append(sampler.sample_batch(1).series.double().sum().round(decimals=3).item())
    assert sums[0] == sums[3] and len(set(sums)) == 3


def test_label_dataset_gives_the_same_batches_with_workers(labels):
    dataset = LabelDataset(labels, 40, length=4)
    serial, parallel = (
        list(torch.utils.data.DataLoader(dataset, 2, num_workers=count)) for count in (0, 1)
    )
    torch.testing.assert_close(parallel, serial)
    batch = serial[0]
    assert (batch["series"].shape, batch["valid"].shape) == ((2, 65, 40, 40), (2, 1, 40, 40))
    model = ForwardModel.from_labels(labels, channel_axis=1)
    signal = model(*(batch[name] for name in ("maps", "aif", "s0", "t1", "b1")))
    assert signal.isfinite().all()
    assert (signal - batch["series"]).masked_select(batch["valid"]).abs().median() < 0.06
    dataset.set_epoch(1)
    assert not torch.equal(dataset[0]["series"], batch["series"][0])
    with pytest.raises(IndexError):
        dataset[4]


@pytest.mark.parametrize("preset", ["small", "paper"])
def test_update_networks_has_no_host_transfer(labels, preset):
    """On a GPU, an operator that reads a tensor or copies Python data to one stalls the step."""
    trainer, names = create_trainer(labels, preset=preset), set()
    trainer.run_step(1)

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            names.add(operator.overloadpacket.__name__)
            if operator is torch.ops.aten.index.Tensor:
                assert all(index is None or index.dtype != torch.bool for index in arguments[1])
            return operator(*arguments, **keywords or {})

    with OperatorRecorder():
        trainer.update_networks()
    assert {"convolution_backward", "_fused_adam_"} <= names
    assert not names & {"_local_scalar_dense", "lift_fresh", "nonzero", "masked_select", "equal"}


def test_refine_maps_removes_leakage_of_vessels_only(network):
    phantom = simulate_subject("brain", 9, "tiny")
    estimate = run_inference(network, phantom.series)
    estimate.maps[:] = 0.1, 0.2, 0.02
    estimate.maps[phantom.artery] = 0.1, 0.05, 0.5
    model, no_voxels = SignalModel(network, phantom.series), np.zeros_like(phantom.body)
    maps = refine_maps(model, estimate, no_voxels, phantom.aif, np.zeros(phantom.body.shape))
    assert phantom.artery.any() and (maps[phantom.artery] == (0, 0, 0.5)).all()
    assert np.array_equal(maps[~phantom.artery], estimate.maps[~phantom.artery])


@requires_cuda
@pytest.mark.parametrize("preset", ["small", "paper"])
@pytest.mark.parametrize("method", presets.METHODS)
def test_cuda_steps_have_finite_losses(labels, method, preset):
    trainer = Trainer(plan_training(labels, method, preset, 8, 0), torch.device("cuda"))
    assert np.isfinite([list(trainer.run_step(step).values()) for step in range(1, 9)]).all()


@requires_cuda
def test_cuda_inference_matches_the_cpu(labels, tmp_path):
    network = train(labels, tmp_path, steps=150, device="cuda").network
    phantom, results = simulate_subject("brain", 9, "tiny"), []
    for device in ("cpu", "cuda"):
        network.generator.to(device)
        estimate = run_inference(network, phantom.series)
        model = SignalModel(network, phantom.series)
        results.append(refine_maps(model, estimate, phantom.tumour, phantom.aif)[phantom.tumour])
    np.testing.assert_allclose(*results, atol=1e-3)


@requires_cuda
@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_cuda_checkpoint_resumes_on_the_other_device(labels, tmp_path, first, second):
    def interrupt_training(stage, step, step_count):
        if step == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(
            labels,
            tmp_path,
            steps=12,
            device=first,
            checkpoint_every=0,
            progress=interrupt_training,
        )
    assert train(labels, tmp_path, steps=12, device=second).resumed_at == 6


def test_cyclegan_uses_no_paired_data(labels):
    trainer = create_trainer(labels)
    parts = trainer.card.subjects.values()
    assert sorted(index for part in parts for index in part) == list(range(len(labels.subjects)))
    series_batch, label_batch = (
        trainer.series_sampler.sample_batch(2),
        trainer.label_sampler.sample_batch(2),
    )
    nan = torch.tensor(np.nan)
    series_batch = replace(series_batch, maps=nan, aif=nan, log_limit=nan)
    losses, fake_maps = trainer.objective.compute_cyclegan_losses(
        series_batch, replace(label_batch, series=nan)
    )
    assert set(losses) == {"maps", "aif", "t1", "signal", "adversarial"}
    assert all(term.isfinite() for term in (*losses.values(), fake_maps.sum()))


def test_forward_model_reproduces_batch_signal_within_noise(labels):
    trainer = create_trainer(labels)
    batch = trainer.label_sampler.sample_batch(4)
    residual = (
        trainer.objective.simulate_signal(batch.maps, batch.aif, batch) - batch.series
    ) / batch.noise_sd
    tumour = batch.maps[..., 0] > 0.06
    assert residual[tumour].abs().median() == pytest.approx(0.6745, rel=0.2)


@pytest.mark.parametrize("preset", ["small", "paper"])
@pytest.mark.parametrize("method", presets.METHODS)
def test_run_step_updates_the_heads(labels, method, preset):
    trainer = create_trainer(labels, method, preset)
    heads = [trainer.generator.map_head[-2:], trainer.generator.aif_head]
    if preset == "paper" and method != "cyclegan":
        del heads[1]  # As published, these estimate no AIF.
    before = [torch.nn.utils.parameters_to_vector(head.parameters()) for head in heads]
    losses = trainer.run_step(1)
    assert ("signal" in losses) == (method != "supervised")
    assert ("discriminator" in losses) == (method == "cyclegan")
    for head, initial_weights in zip(heads, before, strict=True):
        assert not torch.equal(
            torch.nn.utils.parameters_to_vector(head.parameters()), initial_weights
        )


def test_paper_preset_has_the_published_scales_and_schedule(labels):
    trainer = create_trainer(labels, preset="paper", steps=None)
    steps = 200 * 18 // 2
    assert trainer.card.steps == steps
    assert trainer.generator.scales.tolist() == [20, 4, 40]
    assert trainer.optimizers[0].defaults["betas"] == (0.5, 0.999)
    rates = [trainer.compute_learning_rate(step) for step in (1, steps // 2, steps * 3 // 4, steps)]
    assert rates == pytest.approx([1e-5, 1e-5, 5e-6, 0], abs=2e-8)


def test_train_resumes_to_identical_network(labels, tmp_path):
    def interrupt_training(stage, step, step_count):
        if step == 3:
            raise KeyboardInterrupt

    labels = LabelSet(labels.studies[:3])
    complete, resumed = tmp_path / "complete", tmp_path / "resumed"
    train(labels, complete, steps=6, device="cpu")
    with pytest.raises(KeyboardInterrupt):
        train(
            labels, resumed, steps=6, device="cpu", checkpoint_every=0, progress=interrupt_training
        )
    with pytest.raises(KinfitError, match="finished kinfit train"):
        load_network(resumed)
    with pytest.raises(KinfitError, match="other labels or settings"):
        train(labels, resumed, steps=7)
    assert train(labels, resumed, steps=6, device="cpu").resumed_at == 3
    assert {path.name for path in resumed.iterdir()} == {path.name for path in complete.iterdir()}
    for name in ("weights.safetensors", "history.csv"):
        assert (complete / name).read_bytes() == (resumed / name).read_bytes()


def test_load_network_rejects_pickle_and_newer_format(model_directory, network, tmp_path):
    shutil.copytree(model_directory, tmp_path, dirs_exist_ok=True)
    torch.save(network.generator.state_dict(), tmp_path / "weights.safetensors")
    with pytest.raises(KinfitError, match=r"weights\.safetensors is missing or damaged"):
        load_network(tmp_path)
    card = tmp_path / "model.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | {"format_version": 99}))
    with pytest.raises(KinfitError, match="format 99"):
        load_network(tmp_path)


def test_train_keeps_network_of_other_series(labels, tmp_path):
    labels, subset = LabelSet(labels.studies[:4]), LabelSet(labels.studies[:3])
    train(labels, tmp_path, steps=1)
    train(LabelSet(labels.studies[::-1]), tmp_path, steps=1, seed=1)
    with pytest.raises(KinfitError, match="--overwrite"):
        train(subset, tmp_path, steps=1, progress=pytest.fail)
    assert load_network(tmp_path).card.seed == 1
    train(subset, tmp_path, steps=1, overwrite=True)
    assert load_network(tmp_path).card.seed == 0


def test_train_rejects_invalid_label_sets_and_steps(labels, tmp_path):
    with pytest.raises(KinfitError, match="needs 3 subjects"):
        train(LabelSet(labels.studies[:2]), tmp_path / "model")
    other = write_truth_labels(tmp_path / "other", 1, "leakage")
    with pytest.raises(KinfitError, match=r"60 frames, not 65.*the model patlak"):
        train(LabelSet(labels.studies + other.studies), tmp_path / "model")
    with pytest.raises(KinfitError, match="steps must be from 1"):
        train(labels, tmp_path / "model", steps=0)
    assert not (tmp_path / "model").exists()
