"""FIT: SRes, which continues a window's sequence of Fourier coefficients."""

import math

import torch
from torch import Tensor, nn

from emrestore.learning import fourier
from emrestore.learning.networks.attention import Layer, draw_weights
from emrestore.learning.networks.base import Network

#: A window's scale is taken from so many rings, which must therefore be given.
FEWEST_RINGS = 3


class SRes(Network):
    """A causal transformer that predicts each coefficient from those before it.

    The thesis's reads and gives amplitudes and phases. Ours takes real and imaginary parts, through
    weights of each position's own.
    """

    axes = 2

    def __init__(self, window: int, width: int, heads: int, decoder: int, paper: int = 0) -> None:
        super().__init__()
        self.window, self._width, self.is_paper = window, width, bool(paper)
        self.layers = nn.ModuleList(
            Layer(width, heads, self.is_paper, causal=True) for _ in range(decoder)
        )
        self.decoded = nn.LayerNorm(width)
        count = window * (window // 2 + 1)
        if paper:
            self.embed, self.head = nn.Linear(2, width // 2), nn.Linear(width, 2)
        else:
            self.reading = nn.Parameter(torch.empty(count, 2, width))
            self.writing = nn.Parameter(torch.empty(count, 2, width))
        self.log_range: Tensor
        self.typical: Tensor
        self.register_buffer("log_range", torch.empty(2))
        #: Each coefficient's RMS in the training windows.
        self.register_buffer("typical", torch.empty(count))
        self.prediction_bytes_per_voxel = 100 + 8 * decoder * width**2 / heads / window**2
        self.training_bytes_per_voxel = 100 * decoder * width

    def initialise(self, generator: torch.Generator) -> None:
        """Draw the first weights."""
        draw_weights(self, generator)
        self.log_range.copy_(torch.tensor([-3.0, 2 * math.log(self.window)]))
        self.typical.fill_(1)
        if not self.is_paper:
            nn.init.normal_(self.reading, generator=generator)
            self.writing.data.zero_()

    def standardised(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """Give `(batch, side, side)` windows' sequences without their mean and scale, and that."""
        rings = fourier.rings_of(self.window, windows.device)
        sequences = rings.encode(windows - windows.mean((1, 2), keepdim=True))
        sequences[:, 0] = 0
        first = sequences[:, : rings.count(FEWEST_RINGS)]
        scale = (2 * first.abs().square().sum(1, keepdim=True)).sqrt() / self.window**2
        return sequences / scale.clamp(min=1e-30), scale

    def predict(
        self, sequences: Tensor, start: int = 0, sums: list[list[Tensor]] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Give the amplitudes and phases, or our two parts, of what follows each coefficient.

        With `sums`, a list for each layer, there is one coefficient, which is number `start`.
        """
        rings, here = (
            fourier.rings_of(self.window, sequences.device),
            slice(start, start + sequences.shape[1]),
        )
        following = slice(here.start + 1, here.stop + 1)
        width = self._width // 2 if self.is_paper else self._width
        code = fourier.position_code(rings.radii[here], rings.angles[here], width)
        if self.is_paper:
            words = self.embed(fourier.to_words(sequences, self.log_range))
            tokens = torch.cat([words, code.expand(len(words), -1, -1)], -1)
        else:
            parts = torch.view_as_real(sequences / self.typical[here])
            tokens = code + torch.einsum("bnp,npw->bnw", parts, self.reading[here])
        for index, layer in enumerate(self.layers):
            tokens = layer(tokens, sums=sums and sums[index])
        tokens = self.decoded(tokens)
        if self.is_paper:
            amplitudes, phases = self.head(tokens).float().unbind(-1)
            return fourier.from_words(torch.stack([amplitudes, phases.tanh()], -1), self.log_range)
        parts = torch.einsum("bnw,npw->pbn", tokens, self.writing[following]).float()
        real, imaginary = parts * self.typical[following] / math.sqrt(self._width)
        return real, imaginary

    def added_detail(self, windows: Tensor, known: Tensor) -> Tensor:
        """Give the images of the coefficients that are not `known`, inferred one after another."""
        sequences, scale = self.standardised(windows)
        sums: list[list[Tensor]] = [[] for _ in self.layers]
        join = torch.polar if self.is_paper else torch.complex
        for index, is_known in enumerate(known.tolist()[1:]):
            following = join(*self.predict(sequences[:, index : index + 1], index, sums))
            if not is_known:
                sequences[:, index + 1] = following[:, 0]
        return fourier.rings_of(self.window, windows.device).decode(sequences * scale * ~known)
