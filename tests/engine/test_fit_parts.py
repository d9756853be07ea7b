import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_projection import geometry_of
from tilt_scenes import correlation

from emrestore.learning import fourier
from emrestore.learning.model import new_network
from emrestore.learning.networks import attention
from emrestore.learning.overlaps import Overlaps
from emrestore.tomography.projection import Projector
from emrestore.tomography.slices import Agreement, Slices, circle, noise_level
from emrestore.tomography.slicing import Slicing

CPU = torch.device("cpu")
SIDES = st.integers(1, 20).map(lambda half: 2 * half + 1)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(SIDES)
def test_the_encoding_round_trips_through_amplitudes_and_phases(side):
    rings, images, log_range = (
        fourier.rings_of(side, CPU),
        random(2, side, side),
        torch.tensor([-3, 6.0]),
    )
    words = fourier.to_words(rings.encode(images), log_range)
    assert torch.allclose(
        rings.decode(torch.polar(*fourier.from_words(words, log_range))), images, atol=1e-4
    )
    assert words[..., 1].abs().max() <= 1
    assert (rings.radii.diff() >= 0).all()


@given(SIDES, st.integers(1, 12))
def test_a_prefix_is_a_low_pass_image(side, count):
    rings, image = fourier.rings_of(side, CPU), random(side, side)
    radii = np.hypot(*np.ix_(*[np.fft.fftfreq(side, 1 / side)] * 2))
    expected = np.fft.ifft2(np.fft.fft2(image) * (radii.round() < count)).real
    assert np.allclose(rings.decode(rings.encode(image)[: rings.count(count)]), expected, atol=1e-5)


def test_the_sequence_has_the_thesis_lengths_and_each_place_its_own_code():
    rings = fourier.rings_of(27, CPU)
    assert (rings.count(5), rings.count(fourier.all_rings(27))) == (39, 378)
    code = fourier.position_code(rings.radii, rings.angles, 128)
    assert torch.pdist(code).min() > 0.1
    assert [fourier.share_of_rings(f) for f in (0, 0.2, 0.9, None)] == [0.25, 0.5, 1, 1]


def test_the_coefficient_loss_takes_linear_amplitudes_and_radians():
    targets = torch.polar(torch.tensor([2.0, 5.0]), torch.tensor([3.0, -1.0]))
    assert fourier.coefficient_loss(targets.abs(), targets.angle() - 2 * math.pi, targets) == 1
    wrong = fourier.coefficient_loss(targets.abs() + 2, targets.angle() + math.pi, targets)
    assert float(wrong) == pytest.approx(5 * 3)


@given(st.integers(1, 150), st.booleans())
def test_linear_attention_equals_its_quadratic_form(count, causal):
    queries, keys, values = random(3, 2, count, 8)
    similarity = (torch.nn.functional.elu(queries) + 1) @ (torch.nn.functional.elu(keys) + 1).mT
    similarity = similarity.tril() if causal else similarity
    expected = similarity / similarity.sum(-1, keepdim=True) @ values
    attend = attention.attend_causally if causal else attention.attend
    assert torch.allclose(attend(queries, keys, values), expected, atol=1e-4)


@pytest.mark.parametrize("paper", [{}, {"paper": 1}])
def test_generation_step_by_step_equals_the_causal_pass(paper):
    sizes = {"name": "sres", "window": 13, "width": 16, "heads": 2, "decoder": 2, **paper}
    network = new_network(sizes, None, 0).eval()
    for parameter in network.parameters():
        parameter.data += 0.1 * random(*parameter.shape)
    sequences, sums = network.standardised(random(2, 13, 13))[0][:, :-1], [[], []]
    with torch.no_grad():
        steps = [
            network.predict(sequences[:, n : n + 1], n, sums) for n in range(sequences.shape[1])
        ]
        for whole, parts in zip(network.predict(sequences), zip(*steps)):
            assert torch.allclose(whole, torch.cat(parts, 1), rtol=1e-3, atol=1e-3)


def test_the_paper_preset_has_the_published_size():
    sizes = {"window": 27, "rings": 21, "width": 256, "heads": 8, "encoder": 4, "decoder": 4}
    network = new_network({"name": "trec", **sizes}, None, 0)
    assert sum(p.numel() for p in network.parameters()) == pytest.approx(7.4e6, rel=0.01)


@given(st.tuples(st.integers(1, 60), st.integers(1, 60)), SIDES)
def test_windows_blend_back_to_their_image(shape, side):
    overlaps, images = Overlaps(shape, side), random(2, *shape)
    assert torch.allclose(overlaps.blend(overlaps.cut(images)), images, atol=1e-5)


def disc_and_its_sinogram(angles):
    """A disc of radius 9 at x = 5, z = -3, in slices of 40 by 44."""
    z, x = np.ogrid[:40, :44]
    disc = (9.5 - np.hypot(x - 21.5 - 5, z - 19.5 + 3)).clip(0, 1)
    turns = np.deg2rad(angles)[:, None]
    off = np.arange(44) - 21.5 - 5 * np.cos(turns) + 3 * np.sin(turns)
    return (torch.tensor(v[None]).float() for v in (disc, 2 * np.sqrt((81 - off**2).clip(min=0))))


def test_slices_are_measured_and_reconstructed_in_their_own_units():
    angles = np.arange(0, 180, 3.0)
    slices, (disc, sinogram) = Slices.centred(angles, (40, 44), 44), disc_and_its_sinogram(angles)
    assert (slices.measure(disc) - sinogram).abs().mean() < 0.01 * sinogram.max()
    assert (slices.back_project(slices.filtered(sinogram)) - disc)[
        0, circle((40, 44)) > 0
    ].abs().mean() < 0.04


def test_the_gradient_of_projection_is_back_projection():
    slices, image = Slices.centred([-40, 10, 75], (9, 12), 15), random(2, 9, 12).requires_grad_()
    slices.project(image).backward(weights := random(2, 3, 15))
    assert torch.allclose(image.grad, slices.back_project(weights))


def test_agreement_converges_to_the_regularised_solution():
    slices, noise = Slices.centred([-50, -10, 20, 60], (10, 12), 12), torch.tensor([0.7])
    agreement, start, data = (
        Agreement(slices, False, False, CPU, 1),
        random(1, 10, 12),
        random(1, 4, 12),
    )
    matrix = slices.project(torch.eye(120).view(120, 10, 12)).flatten(1).T
    system = matrix @ matrix.T + 0.49 * torch.eye(48)
    expected = matrix.T @ torch.linalg.solve(system, data.flatten() - matrix @ start.flatten())
    few, many = (
        agreement.correction(start, data, noise, torch.tensor([0, -99, 0.0]), n) for n in (3, 30)
    )
    assert torch.allclose(many.flatten(), expected, atol=1e-3)
    assert correlation(few, expected) > 0.98


def test_the_noise_is_told_from_a_smooth_signal():
    sinograms = 50 * torch.linspace(0, 9, 200).sin() + 2 * random(1, 40, 200)
    assert float(noise_level(sinograms)) == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("bends", [(0, 0), (8, 0), (-3, 1.0)])
def test_slicing_gives_the_tomogram_of_any_geometry(bends):
    geometry = geometry_of((20, 50, 40), np.linspace(-50, 50, 9), *bends)
    images = torch.nn.functional.avg_pool2d(random(9, 54, 44), 5, 1)
    slicing, box = Slicing(geometry), np.s_[0:20, 10:40, 0:40]
    rows = slicing.needed(box)
    made = slicing.slices.back_project(
        slicing.sinograms(images.numpy(), np.arange(rows.start, rows.stop))
    )
    ours = np.array([slicing.plane(made[:, z].numpy(), rows.start, z, box[1]) for z in range(20)])
    expected = Projector(geometry).back_project(images)[box]
    assert slicing.error_px < (0.5 if bends[1] else 1e-6)
    assert correlation(ours[..., 8:-8], expected[..., 8:-8]) > (0.97 if bends[1] else 0.995)
