"""FIT: TRec, from sinograms to slices: the thesis's network, and ours."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, pixel_shuffle

from emrestore.learning import fourier
from emrestore.learning.networks.attention import Layer, draw_weights
from emrestore.learning.networks.base import Block, Network
from emrestore.learning.overlaps import Overlaps
from emrestore.tomography.slices import Agreement, noise_level

_GRADIENT_STEPS = 3
_BLUR = (0.018, 0.965, 0.018)


class Estimate(NamedTuple):
    """Slices, in units in which their back-projection has a spread of 1 about a `level` of 0."""

    slices: Tensor
    #: `(batch, 1, 1)`: the result is `slices * scale + level`.
    scale: Tensor
    level: Tensor
    #: The thesis's network also gives each window's amplitudes and phases, for its loss.
    polar: tuple[Tensor, Tensor] | None


class TRec(Network):
    """An encoder reads a window's sinogram, and a decoder gives the window's coefficients.

    In the thesis those are all of them, and one small convolution block follows. Ours corrects only
    the back-projection's first `rings`. Then come `stages` of a convolution block and a step back
    to the measured projections.
    """

    axes = 2

    def __init__(
        self,
        window: int,
        rings: int,
        width: int,
        heads: int,
        encoder: int = 0,
        decoder: int = 0,
        reads_fbp: int = 0,
        stages: int = 0,
        channels: int = 8,
    ) -> None:
        super().__init__()
        self.window, self._rings, self._width = window, rings, width
        self.is_paper, self._reads_fbp = not stages, bool(reads_fbp)
        paper, features = self.is_paper, 2 if self.is_paper else 3
        self.encoder = nn.ModuleList(Layer(width, heads, paper) for _ in range(encoder))
        self.decoder = nn.ModuleList(
            Layer(width, heads, paper, decodes=bool(encoder)) for _ in range(decoder)
        )
        if encoder:
            self.measured, self.encoded = nn.Linear(features, width // 2), nn.LayerNorm(width)
        if decoder:
            self.asked, self.decoded = nn.Linear(features, width // 2), nn.LayerNorm(width)
            self.head = nn.Linear(width, 2)
        self.log_range: Tensor
        self.register_buffer("log_range", torch.empty(2))
        if paper:
            self.block = nn.Sequential(
                nn.Conv2d(1, channels, 3, padding=1),
                nn.ReLU(),
                nn.BatchNorm2d(channels),
                nn.Conv2d(channels, 1, 1),
            )
        else:
            self.stages = nn.ModuleList(_Stage(channels) for _ in range(stages))
            self.trust = nn.Parameter(torch.empty(3 * (stages + 1)))
        tokens = min(1, 2 * (rings / window) ** 2) * (encoder + decoder) * width
        self.prediction_bytes_per_voxel = 8 * channels + 40 * tokens / max(1, decoder) + 100
        self.training_bytes_per_voxel = 25 * channels * max(1, stages) + 200 * tokens

    def initialise(self, generator: torch.Generator) -> None:
        """Draw the first weights. Amplitudes of slices with a spread of 1 lie in a known range."""
        draw_weights(self, generator)
        self.log_range.copy_(torch.tensor([-3.0, 2 * math.log(self.window)]))
        if not self.is_paper:
            self.trust.data.zero_()

    def estimate(self, sinograms: Tensor, agreement: Agreement, share: float = 1) -> Estimate:
        """Reconstruct `(batch, view, cell)` sinograms, with that `share` of the rings."""
        with torch.autocast(sinograms.device.type, enabled=False):
            paths, support = agreement.slab_lengths, agreement.support
            level = (sinograms * paths).mean((1, 2), keepdim=True) / (paths**2).mean().clamp(
                min=1e-9
            )
            sinograms = sinograms - level * paths
            filtered = agreement.slices.filtered(sinograms)
            first = agreement.slices.back_project(filtered) * support
            scale = first.square().mean((1, 2), keepdim=True).sqrt().clamp(min=1e-30)
            sinograms, filtered, first = sinograms / scale, filtered / scale, first / scale
        noise, slices, polar = noise_level(sinograms), first, None
        if self.decoder:
            seen = sinograms if self.is_paper else filtered / agreement.slices.gap_rad
            slices, polar = self._transformed(seen, first, agreement, share)
        if self.is_paper:
            slices = slices + self.block(slices[:, None])[:, 0].float()
        else:
            hidden = None
            for stage, trust in zip([*self.stages, None], 10 * self.trust.view(-1, 3)):
                with torch.autocast(sinograms.device.type, enabled=False):
                    step = agreement.correction(slices, sinograms, noise, trust, _GRADIENT_STEPS)
                slices = slices + step
                if stage is not None:
                    level_map = noise[:, None, None].log1p().expand_as(step) * support + support
                    change, hidden = stage(torch.stack([slices, step, level_map], 1), hidden)
                    slices = slices + change
        return Estimate(slices * support, scale, level, polar)

    def _transformed(
        self, sinograms: Tensor, first: Tensor, agreement: Agreement, share: float
    ) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        overlaps = Overlaps(first.shape[1:], self.window)
        rings, used = fourier.rings_of(self.window, first.device), max(2, self._rings * share)
        count, memory = rings.count(used), None
        if self.encoder:
            memory = self._encoded(sinograms, agreement, overlaps, used)
        radii, start = rings.radii[:count], first * self._reads_fbp
        coefficients = rings.encode(overlaps.cut(start).flatten(0, 1))[:, :count]
        tokens = self._tokens(self.asked, coefficients, radii, rings.angles[:count])
        for layer in self.decoder:
            tokens = layer(tokens, memory)
        words, polar = self.head(self.decoded(tokens)).float(), None
        if self.is_paper:
            words = torch.stack([words[..., 0], words[..., 1].tanh()], -1)
            polar = fourier.from_words(words, self.log_range)
            windows, start = _blurred(rings.decode(torch.polar(*polar))), 0 * start
        else:
            windows = rings.decode(torch.view_as_complex(words) * self._typical(radii))
        return start + overlaps.blend(windows.unflatten(0, (len(first), -1))), polar

    def _encoded(
        self, sinograms: Tensor, agreement: Agreement, overlaps: Overlaps, rings: float
    ) -> Tensor:
        """Read the stretch of each view that is centred on a window: a line of its spectrum."""
        lines, half = agreement.slices.lines, self.window // 2
        centres = np.column_stack([overlaps.centres[:, ::-1], np.ones(len(overlaps.centres))])
        places = (centres @ lines.T)[..., None] + np.fft.ifftshift(np.arange(-half, half + 1)) + 1
        cells = torch.tensor(places.clip(0, sinograms.shape[2] + 1)).to(sinograms)
        padded, views = pad(sinograms, (1, 2)), torch.arange(len(lines)).to(cells.device)[:, None]
        below = cells.long()
        stretches = torch.lerp(padded[:, views, below], padded[:, views, below + 1], cells.frac())
        count = min(math.ceil(rings - 0.5), half + 1)
        coefficients = torch.fft.rfft(stretches)[..., :count].flatten(0, 1).mT.flatten(1)
        radii = torch.arange(count).to(cells).repeat_interleave(len(lines))
        angles = torch.tensor(agreement.slices.angles_rad).to(cells).repeat(count)
        if not self.is_paper:
            # The ramp that confined the views to the window is taken out again.
            coefficients = coefficients * self.window / radii.clamp(min=0.5)
        tokens = self._tokens(self.measured, coefficients, radii, angles)
        for layer in self.encoder:
            tokens = layer(tokens)
        result: Tensor = self.encoded(tokens)
        return result

    def _tokens(
        self, embed: nn.Linear, coefficients: Tensor, radii: Tensor, angles: Tensor
    ) -> Tensor:
        words = fourier.to_words(coefficients, self.log_range)
        if not self.is_paper:
            # Real and imaginary parts, unlike a phase, have no jump.
            parts = torch.view_as_real(coefficients / self._typical(radii))
            words = torch.cat([words[..., :1], parts], -1)
        code = fourier.position_code(radii, angles, self._width // 2)
        return torch.cat([embed(words), code.expand(len(words), -1, -1)], -1)

    def _typical(self, radii: Tensor) -> Tensor:
        return self.window**2 / (4 + 4 * radii)


class _Stage(nn.Module):
    """A small two-level network at half resolution. Its features go on to the next stage."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, channels, 4, stride=2, padding=1)
        self.before, self.coarse, self.after = (Block(channels, n, 1, axes=2) for n in (1, 2, 1))
        self.down = nn.Conv2d(channels, channels, 2, stride=2)
        self.up = nn.ConvTranspose2d(channels, channels, 2, stride=2)
        self.head = nn.Conv2d(channels, 4, 3, padding=1)

    def forward(self, inputs: Tensor, hidden: Tensor | None) -> tuple[Tensor, Tensor]:
        height, width = inputs.shape[2:]
        inputs = pad(inputs, (0, -width % 4, 0, -height % 4))
        features = self.stem(inputs.contiguous(memory_format=torch.channels_last))
        features = self.before(features if hidden is None else features + hidden)
        features = self.after(features + self.up(self.coarse(self.down(features))))
        return pixel_shuffle(self.head(features), 2)[:, 0, :height, :width].float(), features


def _blurred(windows: Tensor) -> Tensor:
    """Apply the slight blur that the authors' code does."""
    for axis in (-2, -1):
        windows = _BLUR[1] * windows + _BLUR[0] * (windows.roll(1, axis) + windows.roll(-1, axis))
    return windows
