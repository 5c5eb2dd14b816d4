"""The loss functions of the training methods."""

import torch
from torch import Tensor, nn

from kinfit.learn.augmentation import compute_vessel_vp
from kinfit.learn.forward_model import ForwardModel, compute_spgr_signal
from kinfit.learn.model_card import ModelCard
from kinfit.learn.networks import Discriminator, GeneratorOutput, build_generator
from kinfit.learn.presets import PAPER_AIF_WEIGHTS
from kinfit.learn.sampling import TrainingBatch


class TrainingObjective(nn.Module):
    """The networks and the forward model. Losses are weighted, and keyed by history.csv column.

    The attribute names of the submodules are the keys of a checkpoint.
    """

    def __init__(self, card: ModelCard) -> None:
        super().__init__()
        self.preset = preset = card.hyperparameters
        self.aif_weight = PAPER_AIF_WEIGHTS[card.parameters]
        self.generator = build_generator(preset, len(card.times), len(card.parameters))
        self.discriminator = Discriminator(preset.discriminator_width, len(card.parameters))
        self.tracer = ForwardModel(card.model, card.times)

    def compute_cyclegan_losses(
        self, series_batch: TrainingBatch, label_batch: TrainingBatch
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return the generator's losses, and its detached maps for the discriminator's update.

        The maps and AIF of `series_batch`, and the series of `label_batch`, are never read.
        """
        output = self._run_generator(series_batch.series)
        with torch.no_grad():
            synthetic = self.simulate_signal(label_batch.maps, label_batch.aif, label_batch)
            if not self.preset.is_published:
                noisy = torch.addcmul(synthetic, label_batch.noise_sd, torch.randn_like(synthetic))
                synthetic = (noisy.square() + label_batch.noise_sd.square()).sqrt()
        cycled = self._run_generator(synthetic, label_batch.aif)
        losses = self._compute_label_losses(cycled, label_batch)
        losses["signal"] = self._compute_signal_loss(output.maps, output.aif, series_batch)
        fake_maps = output.maps * series_batch.is_fitted
        losses["adversarial"] = (self._run_discriminator(fake_maps) - 1).square().mean()
        return losses, fake_maps.detach()

    def compute_discriminator_loss(self, fake_maps: Tensor, label_batch: TrainingBatch) -> Tensor:
        """Return the discriminator's least-squares GAN loss."""
        maps = torch.cat([label_batch.maps * self.generator.scales, fake_maps])
        real_scores, fake_scores = self._run_discriminator(maps).chunk(2)
        return ((real_scores - 1).square().mean() + fake_scores.square().mean()) / 2

    def compute_supervised_losses(
        self, batch: TrainingBatch, *, include_signal_loss: bool
    ) -> dict[str, Tensor]:
        output = self._run_generator(batch.series, batch.aif)
        losses = self._compute_label_losses(output, batch)
        if self.preset.is_published and not self.preset.is_first_revision:
            del losses["aif"]  # The paper's supervised networks estimate no AIF.
        if include_signal_loss:
            losses["signal"] = self._compute_signal_loss(output.maps, batch.aif, batch)
        return losses

    def simulate_signal(self, maps: Tensor, aif: Tensor, batch: TrainingBatch) -> Tensor:
        """Return the signal of unscaled `maps` and `aif`, with the S0, T1 and B1 of `batch`."""
        conc = self.tracer(maps, aif)
        if batch.vessel_offset is not None:
            conc = conc + batch.vessel_offset
        return compute_spgr_signal(
            conc, batch.s0, batch.tr_over_t1, batch.tr_times_r1, batch.cos_flip
        )

    def _run_generator(self, series: Tensor, aif: Tensor | None = None) -> GeneratorOutput:
        with self._enable_mixed_precision(series):
            output: GeneratorOutput = self.generator(series, aif)
        return output

    def _run_discriminator(self, maps: Tensor) -> Tensor:
        with self._enable_mixed_precision(maps):
            scores: Tensor = self.discriminator(maps)
        return scores.float()

    def _enable_mixed_precision(self, tensor: Tensor) -> torch.autocast:
        # The other generators subtract nearly equal signals, which bfloat16 cannot resolve.
        is_enabled = tensor.is_cuda and self.preset.is_published
        return torch.autocast(tensor.device.type, torch.bfloat16, is_enabled, cache_enabled=False)

    def _compute_label_losses(
        self, output: GeneratorOutput, batch: TrainingBatch
    ) -> dict[str, Tensor]:
        # The tail determines the scale of the maps, but the first pass dominates an error in mM.
        frame_weights = self.aif_weight if self.preset.is_published else 2 / (1 + batch.aif.abs())
        scaled_targets = batch.maps * self.generator.scales
        losses = {
            "maps": self._compute_l1(output.maps, scaled_targets, batch.is_fitted),
            "aif": self.preset.cycle_weight
            * (frame_weights * (output.aif - batch.aif).abs()).mean(),
        }
        if output.log_limit is not None:
            losses["t1"] = self._compute_l1(output.log_limit, batch.log_limit, batch.is_fitted)
        return losses

    def _compute_signal_loss(self, maps: Tensor, aif: Tensor, batch: TrainingBatch) -> Tensor:
        maps = maps / self.generator.scales * batch.is_fitted
        # The forward model has no delay, so it would fit a vein with leakage.
        is_tissue = batch.is_fitted * (compute_vessel_vp(maps.detach()) == 0)
        return self._compute_l1(self.simulate_signal(maps, aif, batch), batch.series, is_tissue)

    def _compute_l1(self, values: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        """Return the weighted mean absolute error: in `mask` or, as published, in all voxels."""
        errors = self.preset.cycle_weight * (values - targets).abs().mean(-1, keepdim=True)
        if self.preset.is_published:
            return errors.mean()
        return (errors * mask).sum() / mask.sum().clamp(min=1)
