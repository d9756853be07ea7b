"""The wedge's geometry, the CTF's filters and IMOD's defocus files, each against an oracle."""

import numpy as np
import pytest
import torch
from helpers import random_network, scene, surveyed

from emrestore import UserError
from emrestore.bindings.imod.defocus import defocus_text, read_defocus
from emrestore.contract.geometry import TiltGeometry
from emrestore.contract.imaging import Ctf, Imaging
from emrestore.learning.methods.wedge import Turn, _spectra
from emrestore.learning.networks.filling import with_filters
from emrestore.learning.pairs import held_out_rows
from emrestore.learning.patches import WholePatches
from emrestore.learning.tiling import Tiling, apply_tiled
from emrestore.learning.wedge_check import confirmed_range
from emrestore.quality.reprojection import reprojection_fits
from emrestore.tomography import deconvolution
from emrestore.tomography.projection import Projector
from emrestore.tomography.wedge import wedge_filter

LOPSIDED = (-35, 60, 33)
CPU = torch.device("cpu")


@pytest.mark.parametrize("number", range(0, 2048, 65))
def test_a_turned_patch_has_its_noise_where_the_loss_looks(number):
    pair, turn = scene(tilts=LOPSIDED), Turn.numbered(number)
    noise = torch.tensor(pair.even - pair.odd)[None, :, :40, :48]
    for axis, side in enumerate(noise.shape[1:], start=1):
        noise = (noise.movedim(axis, -1) * torch.hann_window(side)).movedim(-1, axis)
    power = torch.fft.rfftn(turn(noise)[0]).abs().square()
    spectra = _spectra(Imaging(LOPSIDED[:2]), (32, 40, 48), turn, CPU)
    unscored = spectra.scored == 0
    assert 0.3 < unscored.float().mean() < 0.55
    assert power[unscored].sum() < 0.03 * power.sum()
    assert ((spectra.measured == 0) & ~unscored).float().mean() > 0.1


def test_whole_patches_never_score_the_other_rows():
    shape = (8, 200, 8)
    rows = np.broadcast_to(np.arange(200.0)[:, None], shape)
    noise = np.random.default_rng(0).normal(0, 1e-3, (2, *shape))
    pair = surveyed(rows + noise[0], rows + noise[1], trust=True)
    held = {row for part in held_out_rows(shape) for row in range(part.start, part.stop)}
    for held_out in (False, True):
        patches = WholePatches([pair], (64,) * 3, 4, held_out).draw(40, np.random.default_rng(0))
        seen = (patches[:, 0] * pair.levels[0].std + pair.levels[0].mean).round()
        scored = set(seen[patches[:, 2] > 0].int().tolist())
        assert patches.shape[2:] == (8, 64, 8)
        assert scored == (held if held_out else set(range(200)) - held)


@pytest.mark.parametrize("given", [(-35, 60), (-60, 35)])
def test_the_spectrum_settles_the_sense_of_a_lopsided_range(given):
    assert confirmed_range(surveyed(*scene(tilts=LOPSIDED)[:2]), given, "it") == (-35, 60)


@pytest.mark.parametrize(
    ("order", "given", "cause"),
    [
        ((1, 0, 2), (-60, 60), "_full_rec"),
        ((0, 2, 1), (-60, 60), "tilt axis along x"),
        ((0, 1, 2), (-45, 45), r"about -6\d° to 6\d°, not -45° to 45°"),
        ((0, 1, 2), (-60, 75), r"about -6\d° to 6\d°"),
    ],
)
def test_a_wedge_that_lies_elsewhere_is_named(order, given, cause):
    pair = surveyed(*(half.transpose(order) for half in scene()[:2]))
    with pytest.raises(UserError, match=cause):
        confirmed_range(pair, given, "it")


def test_white_noise_has_no_wedge():
    pair = surveyed(*np.random.default_rng(0).normal(size=(2, 32, 48, 48)), trust=True)
    with pytest.raises(UserError, match="no missing wedge"):
        confirmed_range(pair, (-60, 60), "it")


@pytest.mark.parametrize("voxel_size", [6.0, 10.0, 20.0])
def test_the_filter_has_the_published_response(voxel_size):
    """Warp's formula, with frequency as a share of Nyquist's."""
    ctf, x = Ctf(voxel_size, 4.0, snr_falloff=0.8), torch.arange(200.0)
    radial = deconvolution.radial_filter(deconvolution.wiener_response, ctf)
    gains, wanted = [], []
    for cycles in (0.02, 0.05, 0.1, 0.15, 0.25):
        wave = torch.cos(2 * np.pi * cycles * x)
        gains.append(float(radial(wave.expand(1, 2, 2, -1))[0, 0, 0, 100]) / float(wave[100]))
        k = cycles / voxel_size
        phase = np.pi * 0.019687 * k**2 * (4e4 - 0.5 * 2.7e7 * (0.019687 * k) ** 2)
        transfer = np.sqrt(1 - 0.07**2) * np.sin(phase) + 0.07 * np.cos(phase)
        snr = np.exp(-2 * cycles * 0.8 * 100 / voxel_size) * 10**3 * 2
        wanted.append(transfer / (transfer**2 + 1 / snr))
    assert gains == pytest.approx(wanted, rel=0.12, abs=0.1)


@pytest.mark.parametrize(("degrees", "passes"), [(10, 0), (30, 0), (75, 1), (110, 1), (140, 1)])
def test_only_the_wedge_may_change_a_result(degrees, passes):
    z, x = torch.meshgrid(*[torch.arange(-24.0, 25)] * 2, indexing="ij")
    angle = np.deg2rad(degrees)
    wave = torch.cos(2 * np.pi * 0.15 * (x * np.cos(angle) + z * np.sin(angle)))
    filtered = wedge_filter((-30, 65))(wave[None, :, None])
    assert float(filtered[0, 24, 0, 24]) == pytest.approx(passes, abs=0.12)


@pytest.mark.parametrize("in_loss", [False, True])
def test_tiles_leave_no_seam_between_the_filters(in_loss):
    filling = random_network(name="filling", channels=4, coarse_channels=4, blocks=1)
    network = with_filters(filling, Imaging((-50, 60), Ctf(14.0, 3.0)), in_loss)
    volume = torch.randn(8, 12, 400, generator=torch.Generator().manual_seed(0))
    tiling, tiled = Tiling(volume.shape, network.stride, network.reach, 96 * 240), volume * 0
    with torch.no_grad():
        untiled = network(volume[None, None])[0, 0]
        for box, piece in apply_tiled(
            lambda t: network(volume[t.source][None, None], t.keep), tiling
        ):
            tiled[box] = piece[0, 0]
    assert len(tiling.plan()) > 2
    assert (tiled - untiled).abs().max() < 1e-4 * untiled.std()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 41 -60 60 3500\n", (3.5, None)),
        ("1 1 -60 -60 3000 2\r\n\r\n2 2 0 0 4000\r\n3\t3\t60\t60\t9000", (4.0, None)),
        ("1 0 0. 0. 0 3\n1 1 -60 -60 3200 2800 45\n", (3.0, None)),
        ("1 0 0. 0. 0 3\n1 1 -60 -60 3200 0 0\n", (3.2, None)),
        ("45 0 0. 0. 0 3\n1 1 -60 -60 600 400 45 1.5707963 0.02\n", (0.5, 90)),
        (defocus_text(0.0, 80.0), (0.0, 80.0)),
    ],
)
def test_defocus_files_of_each_version(text, expected, tmp_path):
    (tmp_path / "a.defocus").write_bytes(text.encode())
    assert tuple(read_defocus(tmp_path / "a.defocus")) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 41 -60 60 3.5\n", "nanometres"),
        ("1 41 -60 60 -3500\n", "underfocus positive"),
        ("-60\n0\n60\n", "line 1"),
        ("1 0 0. 0. 0 3\n", "no defocus"),
        ("1 35000 34000 45 0 0.1 8\n", "line 1"),
    ],
)
def test_other_files_are_no_defocus_files(text, cause, tmp_path):
    (tmp_path / "a.defocus").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_defocus(tmp_path / "a.defocus")


def test_a_whole_object_predicts_its_views_and_a_moved_one_does_not():
    volume = torch.tensor(scene().truth)
    geometry = TiltGeometry.single_axis((-45.0, 50.0), volume.shape)
    images = Projector(geometry).project(volume - volume.mean()).numpy() + 100
    assert reprojection_fits(volume.numpy(), geometry, images).min() > 0.999
    assert abs(reprojection_fits(volume.roll(12, 0).numpy(), geometry, images)).max() < 0.3
