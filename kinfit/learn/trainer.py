"""One optimisation step, and the state that a checkpoint stores."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kinfit.errors import KinfitError
from kinfit.kinetics.models import MODELS
from kinfit.learn.augmentation import LabelAugmenter
from kinfit.learn.data_split import TrainingPlan
from kinfit.learn.initialization import initialize_buffers
from kinfit.learn.losses import TrainingObjective
from kinfit.learn.sampling import BatchSampler

VALIDATION_COLUMN_PREFIX = "validation_"  # In history.csv

_INITIALIZATION_PATCH_COUNT = 96
_VALIDATION_PATCH_COUNT = 32
_WARMUP_FRACTION = 0.02
_MAX_GRADIENT_NORM = 1.0
_STEPS_PER_SLICE_SET = 250  # For a label set that is too large to be resident
_MIN_CLIPPED_MAP_STEP = 100  # Before it, a map may still be outside its bounds everywhere.


class Trainer:
    """Every step reseeds the random number generators, so resuming does not change the result."""

    def __init__(self, plan: TrainingPlan, device: torch.device) -> None:
        self.card = card = plan.card
        self.preset = preset = card.hyperparameters
        self.device = device
        self._seed_step(0)
        self.objective = TrainingObjective(card).to(device)
        self.generator = self.objective.generator
        validation_sampler = BatchSampler(plan.validation, preset, device)
        validation_sampler.load_slices(card.seed, 0)
        self.validation_batch = validation_sampler.sample_batch(_VALIDATION_PATCH_COUNT)
        del validation_sampler
        self.series_sampler = self.label_sampler = BatchSampler(plan.series, preset, device)
        if card.method == "cyclegan":
            self.label_sampler = BatchSampler(plan.maps, preset, device)
        self.augmenter = None if preset.is_published else LabelAugmenter(plan.maps, device)
        self._load_slices(0)
        series_batch = self.series_sampler.sample_batch(_INITIALIZATION_PATCH_COUNT)
        label_batch = self.label_sampler.sample_batch(_INITIALIZATION_PATCH_COUNT)
        initialize_buffers(self.generator, card, series_batch, label_batch)
        self.optimizers = [
            torch.optim.Adam(
                network.parameters(),
                torch.tensor(preset.learning_rate, device=device),
                preset.adam_betas,
                fused=True,
            )
            for network in (self.generator, self.objective.discriminator)
        ]

    def run_step(self, step: int) -> dict[str, float]:
        """Run `step`, counted from 1, and return its losses by name."""
        self._load_slices(step)
        self._seed_step(step)
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"].fill_(self.compute_learning_rate(step))
        losses = self.update_networks()
        return dict(zip(losses, torch.stack(list(losses.values())).tolist(), strict=True))

    def update_networks(self) -> dict[str, Tensor]:
        """Sample a batch, update the weights, and return the detached losses."""
        generator_optimizer, discriminator_optimizer = self.optimizers
        series_batch = self.series_sampler.sample_batch(self.preset.batch_size)
        if self.card.method == "cyclegan":
            label_batch = self.label_sampler.sample_batch(self.preset.batch_size)
            if self.augmenter:
                label_batch = self.augmenter.augment_batch(label_batch)
            losses, fake_maps = self.objective.compute_cyclegan_losses(series_batch, label_batch)
            self._update_weights(generator_optimizer, *losses.values())
            discriminator_loss = self.objective.compute_discriminator_loss(fake_maps, label_batch)
            self._update_weights(discriminator_optimizer, discriminator_loss)
            losses["discriminator"] = discriminator_loss
        else:
            losses = self.objective.compute_supervised_losses(
                series_batch, include_signal_loss=self.card.method == "supervised-physics"
            )
            self._update_weights(generator_optimizer, *losses.values())
        return {name: loss.detach() for name, loss in losses.items()}

    def compute_learning_rate(self, step: int) -> float:
        """Return a rate that is constant after any warm-up, then decays linearly from halfway."""
        step_count = self.card.steps
        warmup = 1 if self.preset.is_published else step / (_WARMUP_FRACTION * step_count)
        return self.preset.learning_rate * min(warmup, 1, 2 * (step_count + 1 - step) / step_count)

    @torch.no_grad()
    def compute_validation_errors(self, step: int) -> dict[str, float]:
        """Return the mean absolute errors on the held-out subjects, by history.csv column.

        Raises KinfitError if a map is constant after `step`.
        """
        batch = self.validation_batch
        output, is_fitted = self.generator(batch.series), batch.is_fitted[..., 0] > 0
        maps = (output.maps / self.generator.scales)[is_fitted]
        self._require_varying_maps(maps, step)
        errors = (maps - batch.maps[is_fitted]).abs()
        values = [*errors.mean(0).tolist(), (output.aif - batch.aif).abs().mean().item()]
        columns = (VALIDATION_COLUMN_PREFIX + name for name in (*self.card.parameters, "aif"))
        return dict(zip(columns, values, strict=True))

    def get_state(self) -> list[dict[str, Any]]:
        """Return the state dictionaries of the objective and of both optimisers."""
        return [self.objective.state_dict(), *(item.state_dict() for item in self.optimizers)]

    def restore_state(self, state: list[dict[str, Any]]) -> None:
        """Restore the result of `get_state`, which may come from another device."""
        state[0].pop("tracer.table", None)  # A constant that the first revision stored
        self.objective.load_state_dict(state[0])
        for optimizer, optimizer_state in zip(self.optimizers, state[1:], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": optimizer_state["state"]})

    def _require_varying_maps(self, maps: Tensor, step: int) -> None:
        for parameter, values in zip(MODELS[self.card.model].parameters, maps.T, strict=True):
            if step >= _MIN_CLIPPED_MAP_STEP:
                values = values.clamp(parameter.low, parameter.high)
            if len(values) > 1 and values.min() == values.max():
                raise KinfitError(
                    f"Training stopped at step {step}: the {parameter.label} map is constant at "
                    f"{values[0]:g} in the validation subjects. Check that the labels' "
                    f"{parameter.label} varies; if it does, train with a seed other than "
                    f"{self.card.seed} in an empty output directory."
                )

    def _update_weights(self, optimizer: torch.optim.Optimizer, *losses: Tensor) -> None:
        weights = optimizer.param_groups[0]["params"]
        optimizer.zero_grad()
        torch.autograd.backward(torch.stack(losses).sum(), inputs=weights)
        if not self.preset.is_published:
            torch.nn.utils.clip_grad_norm_(weights, _MAX_GRADIENT_NORM, foreach=True)
        optimizer.step()

    def _load_slices(self, step: int) -> None:
        for sampler in (self.series_sampler, self.label_sampler):
            sampler.load_slices(self.card.seed, step // _STEPS_PER_SLICE_SET)

    def _seed_step(self, step: int) -> None:
        # torch.manual_seed would also format a stack trace for each backend that is not in use.
        seed = int(np.random.default_rng([self.card.seed, step]).integers(2**62))
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
