"""Train the default denoiser's starting weights on simulated scenes, against their truth.

With the defaults, this made emrestore/io/start.safetensors in eight minutes on one core.
No scene shares a seed or a species of particle with those of the benchmarks or the tests.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from emrestore.commands.session import run_training
from emrestore.io.models import write_tensors
from emrestore.learning.methods.cryocare import Recorrupted
from emrestore.learning.model import ModelInfo, new_network, on_device
from emrestore.learning.optimisers import muon_and_adam, trapezoid
from emrestore.learning.training import Budget
from emrestore.simulation.cell import cell_density
from emrestore.simulation.microscope import image_halves

SEED, SHAPE, PATCH, BATCH = 9000, (64, 48, 160), (48, 24, 48), 4


def log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def lump(voxel, rng):
    """A particle of random size, shape and grain."""
    radii = log_uniform(rng, 35, 140) * rng.uniform(0.6, 1, 3) / voxel
    side = 2 * int(1.3 * radii.max()) + 5
    distance = np.sqrt(sum((a / r) ** 2 for a, r in zip(np.indices([side] * 3) - side // 2, radii)))
    grain = ndimage.gaussian_filter(rng.normal(size=[side] * 3), rng.uniform(10, 25) / voxel)
    inside = (1 + 0.3 * grain / grain.std() > distance) & (distance < 1.3) | (distance < 0.3)
    texture = inside * (1 + rng.uniform(0, 0.4) * grain / grain.std())
    return ndimage.gaussian_filter(texture.clip(0).astype(np.float32), max(0.5, 8 / voxel))


def draw_scene(number):
    """Give the truth and two independent noises, each with a standard deviation of 1."""
    rng = np.random.default_rng([SEED, number])
    voxel, widest = log_uniform(rng, 7, 22), rng.uniform(45, 64)
    content = {name: log_uniform(rng, 0.1, 4) for name in ("membranes", "filaments", "particles")}
    maps = [lump(voxel, rng) for _ in range(5)]
    density = cell_density(SHAPE, voxel, rng, maps=maps, **content)
    # Ice and cytoplasm are not smooth.
    grain = ndimage.gaussian_filter(rng.standard_normal(SHAPE, np.float32), rng.uniform(0.5, 2))
    density += grain * (log_uniform(rng, 0.02, 0.5) * density.std() / grain.std())
    angles = np.arange(-widest, widest + 1, rng.choice([2, 3, 3])) + rng.normal(0, 3)
    even, odd, truth = image_halves(density, tuple(angles), voxel, rng.uniform(1.5, 6), 0.3, rng)
    volumes = torch.from_numpy(np.stack([truth, even - truth, odd - truth]))
    if rng.integers(3):
        # Alignment's interpolation and the reconstruction's filter weaken fine detail.
        z, y, x = torch.meshgrid(*map(torch.fft.fftfreq, SHAPE), indexing="ij")
        radial = torch.hypot(z, x)
        damping = rng.uniform(0, 5) * (radial**2 + y**2)
        damping += rng.integers(2) * 0.5 * ((radial - 0.35).clamp(min=0) / 0.035) ** 2
        volumes = torch.fft.ifftn(torch.fft.fftn(volumes, SHAPE) * (-damping).exp(), SHAPE).real
    return volumes / volumes.std((1, 2, 3), keepdim=True)


class Pretraining:
    """A method for the trainer. Each patch gets its own noise level, and counts alike in dB."""

    fewest_planes = PATCH[0] // 4
    bytes_per_sample = 1.0

    def __init__(self, scenes, device):
        self._scenes, self._device = scenes, device
        self.network = on_device(new_network(Recorrupted.architecture, None, SEED), device)

    def optimisers(self):
        return muon_and_adam(self.network, 0.007)

    def rate(self, fraction, curve):
        return trapezoid(fraction)

    def validation_is_due(self, step, fraction, curve):
        return step % 500 == 0

    def validation_samples(self):
        return torch.empty(0)

    def draw(self, step):
        rng = np.random.default_rng([SEED, 1, step])
        return torch.stack([self._patch(rng) for _ in range(BATCH)]).to(self._device)

    def _patch(self, rng):
        scene = self._scenes[rng.integers(len(self._scenes))]
        starts = rng.integers(np.subtract(SHAPE, PATCH) + 1)
        patch = scene[(slice(None), *(slice(a, a + n) for a, n in zip(starts, PATCH)))]
        truth, first, second = patch.flip([axis for axis in (1, 2, 3) if rng.integers(2)])
        snr, mixing = log_uniform(rng, 0.04, 2), rng.uniform(0, 2 * np.pi)
        # A half has a standard deviation of 1, and an input has between its noise and the mean's.
        noise = np.sqrt(1 / (2 + snr))
        truth = truth * (noise * np.sqrt(snr) * (-1 if rng.uniform() < 0.15 else 1))
        noise *= rng.uniform(1, 1.3)
        noisy = truth + first * (noise * np.cos(mixing)) + second * (noise * np.sin(mixing))
        return torch.stack([noisy, truth])

    def loss(self, samples, fraction):
        noisy, truth = samples.split(1, dim=1)
        errors = (self.network(noisy) - truth).square().mean((1, 2, 3, 4))
        # Without a floor, empty patches would count most.
        return (errors + 0.005).log().mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the .safetensors file to write")
    parser.add_argument("--scenes", type=int, default=160)
    parser.add_argument("--steps", type=int, default=8000)
    parser.add_argument("--device", type=torch.device, default="cpu")
    arguments = parser.parse_args()
    method = Pretraining(list(map(draw_scene, range(arguments.scenes))), arguments.device)
    run_training(method, Budget(arguments.steps), arguments.device, None)
    options = {"scenes": arguments.scenes, "steps": arguments.steps}
    info = ModelInfo(Recorrupted.architecture, applied_to="mean", options=options)
    weights = {name: value.half() for name, value in method.network.state_dict().items()}
    write_tensors(arguments.output, weights, vars(info))


if __name__ == "__main__":
    main()
