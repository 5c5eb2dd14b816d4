"""Hyperparameters of the networks and of their training."""

from dataclasses import dataclass, replace

METHODS = ("cyclegan", "supervised", "supervised-physics")
DEVICES = ("auto", "cpu", "cuda")
REFINEMENTS = ("blind", "none")
# Of the architectures. A stored model or checkpoint keeps the revision that it was trained with.
FIRST_REVISION, CURRENT_REVISION = 1, 2
_FIRST_REVISION_STEP_COUNT, _FIRST_REVISION_PATCH_SIZE = 4000, 48

# The paper's constants, by the model's parameter names: extended Tofts, then Patlak.
PAPER_MAP_SCALES: dict[tuple[str, ...], tuple[float, ...]] = {
    ("ktrans", "ve", "vp"): (20.0, 4.0, 40.0),
    ("ktrans", "vp"): (40.0, 8.0),
}
PAPER_AIF_WEIGHTS: dict[tuple[str, ...], float] = {
    ("ktrans", "ve", "vp"): 1.0,
    ("ktrans", "vp"): 0.1,
}
PAPER_EPOCH_COUNT = 200


@dataclass(frozen=True, kw_only=True)
class Preset:
    """With `is_published`, everything follows the paper; docs/learning.md lists the differences.

    A `step_count` of None means `PAPER_EPOCH_COUNT` epochs of one patch per training slice.
    `focus` is the fraction of patches that is sampled in proportion to enhancement.
    """

    is_published: bool
    generator_width: int
    head_widths: tuple[int, int]
    discriminator_width: int
    batch_size: int
    learning_rate: float
    adam_betas: tuple[float, float]
    step_count: int | None
    cycle_weight: float
    focus: float
    patch_size: int
    is_first_revision: bool = False

    @property
    def has_t1_head(self) -> bool:
        """Whether the generator predicts T1 and accepts an AIF, as refinement requires."""
        return not (self.is_published or self.is_first_revision)


PRESETS = {
    "small": Preset(
        is_published=False,
        generator_width=16,
        head_widths=(64, 48),
        discriminator_width=8,
        batch_size=4,
        learning_rate=2e-3,
        adam_betas=(0.9, 0.99),
        step_count=2000,
        cycle_weight=100.0,
        focus=0.6,
        patch_size=32,
    ),
    "paper": Preset(
        is_published=True,
        generator_width=128,
        head_widths=(1024, 512),
        discriminator_width=32,
        batch_size=32,
        learning_rate=1e-5,
        adam_betas=(0.5, 0.999),
        step_count=None,
        cycle_weight=10.0,
        focus=0.0,
        patch_size=48,
    ),
}


def get_preset(name: str, revision: int) -> Preset:
    preset = PRESETS[name]
    if revision != FIRST_REVISION:
        return preset
    step_count = None if preset.is_published else _FIRST_REVISION_STEP_COUNT
    return replace(
        preset, is_first_revision=True, step_count=step_count, patch_size=_FIRST_REVISION_PATCH_SIZE
    )
