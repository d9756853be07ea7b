import mrcfile
import numpy as np
import pytest
import torch
from helpers import scene, write

import emrestore
from emrestore.quality.snr import true_snr_db
from emrestore.simulation.cell import as_particle
from emrestore.tomography.filters import contrast_transfer


def test_the_ctf_has_its_first_zero_where_the_wavelength_puts_it():
    zero = torch.tensor((0.019687 * 30_000) ** -0.5)
    assert abs(contrast_transfer(zero, 3.0, spherical_aberration_mm=0, amplitude_contrast=0)) < 1e-3
    assert contrast_transfer(zero / 2, 3.0) > 0.7


@pytest.mark.parametrize("snr", [0.05, 2.0])
def test_the_halves_have_the_asked_snr_and_independent_noise(snr):
    even, odd, truth = scene((48, 96, 96), snr=snr)
    assert true_snr_db((even + odd) / 2, truth) == pytest.approx(10 * np.log10(snr), abs=0.15)
    assert abs(np.corrcoef((even - truth).ravel(), (odd - truth).ravel())[0, 1]) < 0.01


def test_a_seed_gives_one_scene(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        emrestore.simulate(tmp_path, name=name, seed=seed, shape=(16, 40, 33), beads=1)
    a, b, c = (mrcfile.read(tmp_path / f"{name}_even.mrc") for name in "abc")
    assert a.shape == (16, 40, 33)
    assert np.array_equal(a, b)
    assert not np.array_equal(a, c)
    assert mrcfile.validate(tmp_path / "a_truth.mrc")


@pytest.mark.parametrize("zoom", [0.4, 1.0, 1.7])
def test_a_users_map_keeps_its_size_in_angstroms(zoom):
    ball = (np.linalg.norm(np.indices((40, 44, 50)).T - (19.5, 21.5, 24.5), axis=-1) < 15).T
    particle = as_particle(7 * ball.astype(np.float32), zoom)
    assert (particle > particle.max() / 2).sum() == pytest.approx(ball.sum() * zoom**3, rel=0.1)


def test_a_users_map_becomes_the_particles(tmp_path):
    rod = write(tmp_path / "rod.mrc", np.pad(np.ones((4, 4, 30), "f4"), 2), 5.0)
    settings = {"shape": (32, 64, 64), "membranes": 0, "filaments": 0}
    emrestore.simulate(tmp_path, name="own", maps=rod, **settings)
    emrestore.simulate(tmp_path, name="plain", **settings)
    own, plain = (mrcfile.read(tmp_path / f"{name}_truth.mrc") for name in ("own", "plain"))
    assert abs(np.corrcoef(own.ravel(), plain.ravel())[0, 1]) < 0.5
    assert own.min() < -own.max(), "density is dark"
