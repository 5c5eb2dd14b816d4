"""The generator and the discriminator. Their inputs and outputs are (batch, x, y, channels).

The attribute names of submodules and buffers are the keys of ``weights.safetensors``: renaming one
changes the stored format.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kinfit.learn.presets import Preset

COMPONENT_COUNT = 24
_ATTENTION_PRIOR_EXPONENTS = (10.0, 4.0)  # One for each attention head
_ATTENTION_HEAD_COUNT = len(_ATTENTION_PRIOR_EXPONENTS)
_MIN_BASELINE = 0.1  # In units of the signal scale

# Output multipliers of the small generator's zero-initialised branches.
_CONDITIONING_SHIFT_GAIN, _CONDITIONING_LOG_SCALE_GAIN = 0.2, 0.1
_AIF_HEAD_GAIN, _AIF_FILTER_GAIN = 0.03, 0.5
_T1_HEAD_WIDTH = 32

# The published heads.
_HEAD_NEGATIVE_SLOPE = 0.01
_INITIAL_MAP_BIAS = 0.5  # In scaled units: starts every map above the final activation's kink.


class GeneratorOutput(NamedTuple):
    """The scaled maps, the AIF in mM at each frame, and any `Generator.predict_log_limit`."""

    maps: Tensor
    aif: Tensor
    log_limit: Tensor | None


class Generator(nn.Module):
    """The published generator: a local and a dilated global path, then a map and an AIF head.

    The input must be divided by `compute_signal_scale`. The output maps are multiplied by `scales`.
    """

    scales: Tensor

    def __init__(self, preset: Preset, frame_count: int, parameter_count: int) -> None:
        super().__init__()
        width, head_widths = preset.generator_width, preset.head_widths
        self.stem: nn.Module = nn.Sequential(nn.Conv2d(frame_count, width, 3, padding=1), nn.ReLU())
        self.local_path = _build_convolution_path(width, (1, 1, 1))
        self.global_path = _build_convolution_path(width, (2, 4, 8))
        slope = 0 if preset.is_first_revision else _HEAD_NEGATIVE_SLOPE
        self.map_head = _build_mlp(2 * width, *head_widths, parameter_count, negative_slope=slope)
        self.map_head.append(nn.LeakyReLU(slope))
        self.aif_head = _build_mlp(2 * width, *head_widths, frame_count, negative_slope=slope)
        self.register_buffer("scales", torch.ones(parameter_count))
        self.accepts_aif = preset.has_t1_head
        if preset.is_published:
            _initialize_xavier(self)
            nn.init.constant_(self.map_head[-2].get_parameter("bias"), _INITIAL_MAP_BIAS)

    def forward(self, series: Tensor, aif: Tensor | None = None) -> GeneratorOutput:
        """Estimate maps and an AIF. If `accepts_aif`, the maps are those for a provided `aif`."""
        features = self.extract_features(series)
        estimated_aif = self.predict_aif(self.pool_features(features)[0]).float()
        if aif is None or not self.accepts_aif:
            aif = estimated_aif.detach()
        maps = self.predict_maps(features, aif).float()
        return GeneratorOutput(maps, estimated_aif, self.predict_log_limit(features))

    def extract_features(self, series: Tensor) -> Tensor:
        stem = self.stem(series.permute(0, 3, 1, 2))
        return torch.cat([self.local_path(stem), self.global_path(stem)], 1).permute(0, 2, 3, 1)

    def pool_features(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return each image's context, (batch, heads, channels), and its log pooling weight."""
        context = features.mean((1, 2))[:, None]
        return context, torch.zeros_like(context[..., :1])

    def predict_maps(self, features: Tensor, aif: Tensor) -> Tensor:
        maps: Tensor = self.map_head(features)
        return maps

    def predict_aif(self, context: Tensor) -> Tensor:
        aif: Tensor = self.aif_head(context.flatten(1))
        return aif

    def predict_log_limit(self, features: Tensor) -> Tensor | None:
        """Return the logarithm of the signal's saturation limit, which with S0 determines T1."""
        return None


class SmallGenerator(Generator):
    """The same two paths and two heads, preconditioned to train in minutes on a CPU.

    The input is each curve's baseline and whitened principal components, with a skip connection
    around the paths. Pooling is by attention, and the map head is conditioned on an AIF.
    A third head predicts the saturation limit, which varies less between tissues than T1.
    """

    projection: Tensor
    reconstruction: Tensor
    mean_aif: Tensor
    prior_exponents: Tensor

    def __init__(self, preset: Preset, frame_count: int, parameter_count: int) -> None:
        super().__init__(preset, frame_count, parameter_count)
        width, (hidden_width, _) = preset.generator_width, preset.head_widths
        channel_count = COMPONENT_COUNT + 1 + 2 * width
        self.stem = nn.Sequential(nn.Conv2d(COMPONENT_COUNT + 1, width, 1), nn.LeakyReLU(0.1))
        self.attention = nn.Linear(channel_count, _ATTENTION_HEAD_COUNT)
        self.aif_head = _build_mlp(_ATTENTION_HEAD_COUNT * channel_count, 128, 128, frame_count)
        self.aif_filter = nn.Sequential(
            nn.Conv1d(2 * _ATTENTION_HEAD_COUNT + 1, 32, 5, padding=2, padding_mode="replicate"),
            nn.ReLU(),
            nn.Conv1d(32, 32, 1),
            nn.ReLU(),
            nn.Conv1d(32, 1, 1),
        )
        self.conditioning = nn.Linear(frame_count, hidden_width + parameter_count)
        self.map_entry = nn.Linear(channel_count, hidden_width)
        self.map_head = nn.Sequential(nn.ReLU(), *_build_mlp(*preset.head_widths, parameter_count))
        for layer in (self.aif_head[-1], self.aif_filter[-1], self.conditioning, self.attention):
            for weights in layer.parameters():
                nn.init.zeros_(weights)
        self.t1_head = None
        if preset.has_t1_head:
            self.t1_head = _build_mlp(channel_count, _T1_HEAD_WIDTH, _T1_HEAD_WIDTH, 1)
        self.register_buffer("projection", torch.zeros(frame_count, COMPONENT_COUNT + 1))
        self.register_buffer("reconstruction", torch.zeros(COMPONENT_COUNT + 1, frame_count))
        self.register_buffer("mean_aif", torch.zeros(frame_count))
        exponents = torch.tensor(_ATTENTION_PRIOR_EXPONENTS)
        self.register_buffer("prior_exponents", exponents, persistent=False)

    def extract_features(self, series: Tensor) -> Tensor:
        components = series @ self.projection
        return torch.cat([components, super().extract_features(components)], -1)

    def pool_features(self, features: Tensor) -> tuple[Tensor, Tensor]:
        voxels = features.flatten(1, 2)
        # The prior favours curves with a large whitened norm, which are mostly vessels.
        norms = voxels[..., 1 : COMPONENT_COUNT + 1].detach().norm(dim=-1, keepdim=True)
        log_prior = torch.log1p(norms) * self.prior_exponents
        logits = (self.attention(voxels) + log_prior).transpose(1, 2)
        return logits.softmax(-1) @ voxels, logits.logsumexp(-1, keepdim=True)

    def predict_maps(self, features: Tensor, aif: Tensor) -> Tensor:
        modulation = self.conditioning(aif - self.mean_aif)[:, None, None]
        shift, log_scale = modulation.split([self.map_entry.out_features, self.scales.numel()], -1)
        maps: Tensor = self.map_head(self.map_entry(features) + _CONDITIONING_SHIFT_GAIN * shift)
        return maps * torch.exp(_CONDITIONING_LOG_SCALE_GAIN * log_scale)

    def predict_aif(self, context: Tensor) -> Tensor:
        # The temporal convolution learns the signal's saturation with weights common to all
        # frames; the dense head adds the dependence on the entire curve.
        curves = context[..., : COMPONENT_COUNT + 1] @ self.reconstruction
        baselines = context[..., :1].clamp(min=_MIN_BASELINE)
        log_mean_aif = torch.log1p(self.mean_aif).expand(len(context), 1, -1)
        channels = torch.cat(
            [curves / baselines - 1, baselines.expand_as(curves), 2 * log_mean_aif], 1
        )
        head_term = _AIF_HEAD_GAIN * super().predict_aif(context)
        residual: Tensor = head_term + _AIF_FILTER_GAIN * self.aif_filter(channels)[:, 0]
        return self.mean_aif + residual * (1 + self.mean_aif)

    def predict_log_limit(self, features: Tensor) -> Tensor | None:
        if self.t1_head is None:
            return None
        log_limit: Tensor = self.t1_head(features)
        return log_limit


def build_generator(preset: Preset, frame_count: int, parameter_count: int) -> Generator:
    generator_class = Generator if preset.is_published else SmallGenerator
    return generator_class(preset, frame_count, parameter_count)


class Discriminator(nn.Module):
    """A PatchGAN: a grid of scores, each classifying one receptive field as label or generated."""

    def __init__(self, width: int, parameter_count: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(parameter_count, width, 4, 2, 1), nn.LeakyReLU(0.2))
        for factor, stride in ((1, 2), (2, 2), (4, 1)):
            self.layers.append(nn.Conv2d(factor * width, 2 * factor * width, 4, stride, 1))
            self.layers.extend([nn.InstanceNorm2d(2 * factor * width), nn.LeakyReLU(0.2)])
        self.layers.append(nn.Conv2d(8 * width, 1, 4, 1, 1))
        _initialize_xavier(self)

    def forward(self, maps: Tensor) -> Tensor:
        scores: Tensor = self.layers(maps.permute(0, 3, 1, 2))
        return scores


def _build_convolution_path(width: int, dilations: tuple[int, ...]) -> nn.Sequential:
    layers = nn.Sequential()
    for dilation in dilations:
        layers.extend([nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation), nn.ReLU()])
    return layers


def _initialize_xavier(network: nn.Module) -> None:
    for name, weights in network.named_parameters():
        (nn.init.zeros_ if name.endswith("bias") else nn.init.xavier_normal_)(weights)


def _build_mlp(*widths: int, negative_slope: float = 0) -> nn.Sequential:
    """Return linear layers on the last axis (1x1 convolutions of an image), with ReLU between."""
    layers = nn.Sequential()
    for input_width, output_width in pairwise(widths):
        layers.extend([nn.Linear(input_width, output_width), nn.LeakyReLU(negative_slope)])
    del layers[-1]
    return layers
