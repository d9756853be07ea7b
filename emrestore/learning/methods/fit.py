"""Training the Fourier Image Transformer: TRec on projected references, and SRes on windows."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from emrestore.contract.options.fit import FitSettings
from emrestore.contract.volumes import Shape
from emrestore.learning import fourier, optimisers
from emrestore.learning.model import Model, ModelInfo, new_network, on_device
from emrestore.learning.networks.sres import FEWEST_RINGS, SRes
from emrestore.learning.networks.trec import TRec
from emrestore.learning.overlaps import Overlaps
from emrestore.learning.references import References
from emrestore.learning.training import Budget, Point, is_due_evenly
from emrestore.tomography.slices import Agreement, Slices, flatness, noise_over_signal

_Network = TypeVar("_Network", TRec, SRes)
# Larger references are cut into pieces.
_LARGEST_WHOLE, _PIECE = 128, 96
_WINDOW = {"default": 55, "paper": 111, "sres": 27}
_VALIDATION_SAMPLES = 64
_PAPER_EPOCHS = {"fit-trec": 300, "fit-sres": 100}
_PAPER_EPOCH_STEPS = 55_000 // 32
_SECONDS = {"cpu": 300.0, "cuda": 120.0}


class _Fit(Generic[_Network]):
    """What TRec and SRes share. A sample is a reference, with whatever else the loss needs."""

    name: str
    fewest_planes = 3
    #: The rate of our own network's optimisers.
    base_rate: float

    def __init__(
        self,
        references: References,
        settings: FitSettings,
        architecture: dict[str, Any],
        device: torch.device,
    ) -> None:
        self.references, self.settings, self.device = references, settings, device
        self._architecture = {name: size for name, size in architecture.items() if size}
        network = new_network(self._architecture, None, settings.seed)
        self.network: _Network = cast(_Network, on_device(network, device))
        self.is_paper, self.batch, self._step = settings.preset == "paper", settings.batch or 32, 0

    def budget(self) -> Budget:
        """Give the user's budget, or else the preset's."""
        steps = _PAPER_EPOCHS[self.name] * _PAPER_EPOCH_STEPS
        own = Budget(steps=steps) if self.is_paper else Budget(seconds=_SECONDS[self.device.type])
        return own.unless(self.settings.steps, self.settings.train_seconds)

    def optimisers(self) -> list[torch.optim.Optimizer]:
        """Give the thesis's RAdam, or ours."""
        if self.is_paper:
            return [torch.optim.RAdam(self.network.parameters(), 1e-4, weight_decay=0.01)]
        return optimisers.muon_and_adam(self.network, self.base_rate)

    def rate(self, fraction: float, curve: Sequence[Point]) -> float:
        """Scale the learning rates."""
        if not self.is_paper:
            return optimisers.trapezoid(fraction)
        return optimisers.halved_on_plateaus([p.validation_loss or p.training_loss for p in curve])

    def validation_is_due(self, step: int, fraction: float, curve: Sequence[Point]) -> bool:
        """Validate after each of the thesis's epochs, or evenly."""
        return (
            step % _PAPER_EPOCH_STEPS == 0
            if self.is_paper
            else is_due_evenly(step, fraction, curve)
        )

    def draw(self, step: int) -> Tensor:
        """Give a step's batch."""
        self._step = step
        return self._samples(np.random.default_rng([self.settings.seed, step]), self.batch, False)

    def validation_samples(self) -> Tensor:
        """Give samples of the held-out references."""
        if not self.references.has_held_out:
            return torch.empty(0)
        return self._samples(np.random.default_rng(0), _VALIDATION_SAMPLES, True)

    def facts(self) -> dict[str, Any]:
        """Give what the model's header says of the training data."""
        return {}

    def model(
        self, curve: Sequence[Point], voxel_size_angstrom: float | None, **more: Any
    ) -> Model:
        """Give the trained model."""
        self.network.eval()
        options = dataclasses.asdict(self.settings) | self.facts() | more
        info = ModelInfo(
            self._architecture, self.name, voxel_size_angstrom=voxel_size_angstrom, options=options
        )
        return Model(self.network, dataclasses.replace(info, curve=[*map(list, curve)]))

    def _samples(self, rng: np.random.Generator, count: int, held_out: bool) -> Tensor:
        raise NotImplementedError

    @contextlib.contextmanager
    def _pass(self, fraction: float | None) -> Iterator[float]:
        """Set the mode and dropout's seed, and give the share of the rings that are in use."""
        self.network.train(fraction is not None)
        with torch.random.fork_rng(
            [self.device] * (self.device.type == "cuda"), enabled=self.is_paper
        ):
            if self.is_paper:
                torch.manual_seed(self.settings.seed << 31 | self._step)
            gradual = {"auto": self.is_paper, "yes": True, "no": False}[
                self.settings.coarse_to_fine
            ]
            yield fourier.share_of_rings(fraction) if gradual else 1


class TRecMethod(_Fit[TRec]):
    """Learns to reconstruct references from their projections. A sample is the two, flattened."""

    name, base_rate = "fit-trec", 0.01

    def __init__(
        self,
        references: References,
        angles_deg: Sequence[float],
        is_slab: bool,
        noise: float,
        settings: FitSettings,
        device: torch.device,
    ) -> None:
        whole = max(references.shape) <= _LARGEST_WHOLE and not is_slab
        side = settings.patch or (_LARGEST_WHOLE if whole else _PIECE)
        self.shape: Shape = tuple(min(size, side) for size in references.shape)
        super().__init__(references, settings, _trec_sizes(self.shape, settings), device)
        if not (self.is_paper or settings.batch):
            self.batch = min(32, max(8, 2**16 // math.prod(self.shape))) * (
                4 if device.type == "cuda" else 1
            )
        self._noise, width = noise, self.shape[1]
        is_round = not is_slab and self.shape == references.shape and references.are_round()
        slices = Slices.centred(angles_deg, self.shape, width)
        self.agreement = Agreement(slices, is_slab, is_round, device, self.batch)
        # A slab's rays also cross what lies to either side.
        steepest = min(np.abs(np.deg2rad(angles_deg)).max(), math.radians(70))
        reach = (width / math.cos(steepest) + self.shape[0] * math.tan(steepest) - width) / 2
        self._margin = math.ceil(reach) * is_slab
        self._wide = Slices.centred(angles_deg, (self.shape[0], width + 2 * self._margin), width)
        self._facts = {
            "angles_deg": sorted(angles_deg),
            "specimen": "slab" if is_slab else "object",
            "noise": noise,
            "round_shape": self.shape if is_round else None,
        }

    def facts(self) -> dict[str, Any]:
        """Describe the training data, so that other data can be told from them."""
        rng, count = np.random.default_rng(0), math.ceil(_VALIDATION_SAMPLES / self.batch)
        samples = torch.cat([self._samples(rng, self.batch, False) for _ in range(count)])
        sinograms = self._parts(samples)[1]
        noise, level = (float(f(sinograms).quantile(0.95)) for f in (noise_over_signal, flatness))
        return self._facts | {"most_noise": noise, "most_flatness": level}

    @property
    def bytes_per_sample(self) -> float:
        """The memory that one sample takes."""
        return self.network.training_bytes_per_voxel * math.prod(self.shape)

    def loss(self, samples: Tensor, fraction: float | None) -> Tensor:
        """Give the squared error, and for the thesis's network its Fourier loss too."""
        truth, sinograms = self._parts(samples)
        with self._pass(fraction) as share:
            estimate = self.network.estimate(sinograms, self.agreement, share)
        truth = (truth - estimate.level) / estimate.scale
        errors = (estimate.slices - truth).square().mean((1, 2))
        if not self.is_paper:
            # The mean of the logarithms is the mean PSNR, in which no slice outweighs the others.
            return (errors + 1e-6).log().mean().exp()
        if estimate.polar is None:
            return errors.mean()
        windows = Overlaps(self.shape, self.network.window).cut(truth).flatten(0, 1)
        targets = fourier.rings_of(self.network.window, self.device).encode(windows)
        count = estimate.polar[0].shape[1]
        return errors.mean() + fourier.coefficient_loss(*estimate.polar, targets[:, :count])

    def _parts(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Give the slices and their sinograms."""
        pixels, width = math.prod(self.shape), self.shape[1]
        return samples[:, :pixels].unflatten(1, self.shape), samples[:, pixels:].unflatten(
            1, (-1, width)
        )

    def _samples(self, rng: np.random.Generator, count: int, held_out: bool) -> Tensor:
        wide = self.references.draw(rng, count, self._wide.shape, held_out).to(self.device)
        if self._margin:
            wide -= wide.mean((1, 2), keepdim=True)
        sinograms = self._wide.measure(wide)
        if self._noise:
            noise = rng.standard_normal(sinograms.shape) * rng.uniform(
                0, self._noise, (count, 1, 1)
            )
            sinograms += torch.from_numpy(noise).to(sinograms) * sinograms.std((1, 2), keepdim=True)
        truth = wide[..., self._margin : self._margin + self.shape[1]]
        return torch.cat([truth.flatten(1), sinograms.flatten(1)], dim=1)


class SResMethod(_Fit[SRes]):
    """Learns to continue the sequences of windows of the references."""

    name, base_rate = "fit-sres", 0.02

    def __init__(self, references: References, settings: FitSettings, device: torch.device) -> None:
        window = _odd(min(*references.shape, settings.patch or _WINDOW["sres"], _WINDOW["paper"]))
        sizes = {"width": 256, "heads": 8, "decoder": 8, "paper": 1}
        sizes = sizes if settings.preset == "paper" else {"width": 64, "heads": 2, "decoder": 2}
        super().__init__(references, settings, {"name": "sres", "window": window, **sizes}, device)
        sequences, _ = self.network.standardised(
            self._samples(np.random.default_rng(0), 256, False)
        )
        # The median, since a window whose first rings are nearly empty has huge later ones.
        self.network.typical.copy_(sequences.abs().median(0).values.clamp(min=1e-3))

    @property
    def bytes_per_sample(self) -> float:
        """The memory that one sample takes."""
        return self.network.training_bytes_per_voxel * self.network.window**2

    def loss(self, samples: Tensor, fraction: float | None) -> Tensor:
        """Score the prediction of each coefficient from the true ones before it."""
        network, rings = self.network, fourier.rings_of(self.network.window, self.device)
        with self._pass(fraction) as share:
            count = rings.count(max(FEWEST_RINGS + 1, share * fourier.all_rings(network.window)))
            sequences = network.standardised(samples)[0][:, :count]
            first, second = network.predict(sequences[:, :-1])
        later = slice(rings.count(FEWEST_RINGS) - 1, None)
        first, second, targets = first[:, later], second[:, later], sequences[:, 1:][:, later]
        if self.is_paper:
            return fourier.coefficient_loss(first, second, targets)
        typical = network.typical[1:count][later]
        errors = ((first - targets.real) ** 2 + (second - targets.imag) ** 2) / typical
        return (errors.mean(1) / typical.mean() + 1e-6).log().mean().exp()

    def _samples(self, rng: np.random.Generator, count: int, held_out: bool) -> Tensor:
        return self.references.draw(rng, count, (self.network.window,) * 2, held_out).to(
            self.device
        )


def _trec_sizes(shape: Shape, settings: FitSettings) -> dict[str, Any]:
    variant, is_paper = settings.variant, settings.preset == "paper"
    window = min(max(shape) | 1, _WINDOW[settings.preset])
    if is_paper:
        sizes = {
            "rings": fourier.all_rings(window),
            "width": 256,
            "heads": 8,
            "encoder": 4,
            "decoder": 4,
        }
    else:
        sizes = {"rings": 6, "width": 48, "heads": 2, "encoder": 1, "decoder": 1}
        sizes |= {"stages": 4, "channels": 48}
    sizes["encoder"] *= variant in ("trec-fbp", "trec")
    sizes["decoder"] *= variant != "only-conv"
    return {"name": "trec", "window": window, "reads_fbp": int(variant != "trec"), **sizes}


def _odd(size: int) -> int:
    return size - 1 + size % 2
