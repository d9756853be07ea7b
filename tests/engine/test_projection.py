from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.transform.radon_transform import _get_fourier_filter
from tilt_scenes import correlation

from emrestore.contract.geometry import TiltGeometry, imod_centre, translation, view_matrices
from emrestore.contract.tilt_series import RampFilter, reduced_axis
from emrestore.contract.volumes import whole
from emrestore.tomography import pixel_split, reconstruction
from emrestore.tomography.filters import ramp_weights
from emrestore.tomography.projection import Projector
from emrestore.tomography.resampling import reduce_image

ANGLES = np.linspace(-60, 60, 9)


def geometry_of(shape, angles=ANGLES, x_tilt_deg=0.0, local_px=0.0):
    """A geometry with an X tilt, and three by two patches that are shifted at random."""
    matrices = view_matrices(angles, x_tilt_deg) @ translation(-imod_centre(shape))
    matrices[..., 3] += (np.array(shape[:0:-1]) - 1) / 2
    matrices = np.tile(matrices, (3, 2, 1, 1, 1))
    matrices[..., 3] += np.random.default_rng(0).normal(0, local_px, matrices.shape[:-1])
    to_patches = np.array([[1 / shape[2], 0, 0, 0], [0, 2 / shape[1], 0, 0]])
    return TiltGeometry(shape, shape[1:], matrices, to_patches)


@given(
    st.tuples(st.integers(1, 70), st.integers(1, 12), st.integers(1, 70)),
    st.lists(st.floats(-90, 90), min_size=1, max_size=4),
    st.sampled_from([(0, 0), (7, 0), (0.01, 0), (-3, 2)]),
    st.booleans(),
)
def test_back_projection_is_the_adjoint(shape, angles, bends, exact):
    generator = torch.Generator().manual_seed(0)
    projector = Projector(geometry_of(shape, angles, *bends), exact)
    volume = torch.rand(shape, generator=generator)
    images = torch.rand(len(angles), *shape[1:], generator=generator)
    forward = (projector.project(volume) * images).sum()
    assert torch.isclose(forward, (volume * projector.back_project(images)).sum(), rtol=1e-4)


def test_a_point_is_seen_where_imod_sees_it():
    volume = torch.zeros(21, 1, 41)
    volume[18, 0, 25] = 1
    row = Projector(TiltGeometry.single_axis([30.0], volume.shape)).project(volume)[0, 0]
    x, z = 25 - 19.5, 18 - 10.5
    assert row @ torch.arange(41.0) == pytest.approx(20 + x * 3**0.5 / 2 + z / 2, abs=1e-4)


@pytest.mark.parametrize("bends", [(0, 0), (5, 0), (-2, 1.5)])
def test_back_projection_reads_each_voxels_own_place(bends):
    geometry = geometry_of((35, 67, 70), ANGLES, *bends)
    images = np.random.default_rng(0).normal(size=(9, 67, 70)).astype(np.float32)
    z, y, x = np.ogrid[:35, :67, :70]
    places = geometry.positions(x, y, z)[..., ::-1].transpose(3, 4, 0, 1, 2)
    sampled = (
        ndimage.map_coordinates(i, p, order=1, mode="grid-constant") for i, p in zip(images, places)
    )
    ours = Projector(geometry).back_project(torch.from_numpy(images)).numpy()
    assert np.abs(ours - sum(sampled)).max() < 1e-3


def reconstructed(geometry, images, exact):
    channel = reconstruction.Channel(images, np.ones(len(images)), 0.0)
    maker = reconstruction.Reconstructor(
        geometry, [channel], RampFilter(), torch.device("cpu"), exact
    )
    volume = np.full(geometry.shape, np.nan, np.float32)
    for piece in maker.pieces():
        for box, values in maker.make(piece):
            volume[box] = values[0].numpy()
    return volume, maker


@pytest.mark.parametrize(("bends", "least"), [((0, 0.3), 0.998), ((6, 0), 0.96), ((-4, 0.3), 0.96)])
def test_the_fast_way_agrees_with_the_exact_one(bends, least, monkeypatch):
    monkeypatch.setattr(reconstruction, "_ALWAYS_EXACT", 0)
    geometry = geometry_of((70, 150, 40), ANGLES, *bends)
    noise = np.random.default_rng(0).normal(size=(9, 150, 40)).astype(np.float32)
    for images, needed in ((noise, least), (ndimage.gaussian_filter(noise, (0, 2, 2)), 0.999)):
        (fast, maker), (exact, _) = (reconstructed(geometry, images, e) for e in (False, True))
        assert maker._projector.run_rows >= 8
        assert correlation(fast[20:50, 10:-10, 15:25], exact[20:50, 10:-10, 15:25]) > needed


@pytest.mark.parametrize("x_tilt", [-25, 3, 12])
def test_upright_slabs_leave_no_seams(x_tilt, monkeypatch):
    monkeypatch.setattr(reconstruction, "_ALWAYS_EXACT", 0)
    geometry = geometry_of((90, 120, 20), ANGLES, x_tilt, 0)
    images = np.random.default_rng(0).normal(size=(9, 120, 20)).astype(np.float32)
    volume, maker = reconstructed(geometry, images, False)
    assert maker._to_upright is not None
    for name in ("_TURNED_BAND_ROWS", "_UPRIGHT_PLANES", "_TURNED_PLANES"):
        monkeypatch.setattr(reconstruction, name, 200)
    assert np.abs(reconstructed(geometry, images, False)[0] - volume).max() < 1e-3 * volume.std()


def test_small_pieces_give_the_same_tomogram(monkeypatch):
    geometry = TiltGeometry.single_axis(ANGLES, (140, 30, 20))
    images = np.random.default_rng(0).normal(size=(9, 30, 20)).astype(np.float32)
    expected, _ = reconstructed(geometry, images, False)
    monkeypatch.setattr(reconstruction, "_PIECE_BYTES", 0)
    volume, maker = reconstructed(geometry, images, False)
    assert len(maker.pieces()) == 12
    assert np.allclose(volume, expected, atol=1e-3)


@pytest.mark.parametrize("x_tilt_deg", [0, 20])
def test_a_piece_of_the_largest_tomograms_fits_in_memory(x_tilt_deg):
    geometry = geometry_of((6000, 11520, 8184), np.linspace(-60, 60, 121), x_tilt_deg)
    channels = [reconstruction.Channel(None, np.ones(121), 0.0)] * 3
    maker = reconstruction.Reconstructor(geometry, channels, RampFilter(), torch.device("cpu"))
    assert maker.bytes_needed(maker.pieces()[0]) < 1.3e9


@pytest.mark.parametrize("window", ["shepp-logan", "cosine", "hamming", "hann"])
def test_the_windows_are_the_usual_ones(window):
    ramp, ours = (ramp_weights(974, RampFilter(name, cutoff=None)) for name in ("ramp", window))
    theirs = (_get_fourier_filter(1024, window) / _get_fourier_filter(1024, "ramp"))[:513, 0]
    assert np.allclose(ramp[1:], np.arange(1, 513))
    assert np.allclose(ours / ramp, theirs, atol=4e-3)


@given(st.integers(8, 60), st.integers(8, 60), st.integers(2, 6), st.integers(0, 6))
def test_reducing_keeps_a_slope_in_its_place(height, width, binning, antialias):
    y, x = torch.meshgrid(torch.arange(height + 40.0), torch.arange(width + 40.0), indexing="ij")
    reduced = reduce_image(y + 2 * x, binning, antialias)
    down, across = (
        first + binning * np.arange(length) + (binning - 1) / 2
        for length, first in (reduced_axis(size, binning) for size in y.shape)
    )
    assert np.allclose(reduced[4:-4, 4:-4], (down[:, None] + 2 * across)[4:-4, 4:-4], atol=1e-3)


@pytest.mark.parametrize(("binning", "antialias"), [(2, 0), (2, 6), (3, 0), (4, 6)])
def test_split_pixels_share_the_specimen_and_not_the_noise(binning, antialias):
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(601, 600, generator=generator)
    even, odd = pixel_split.split_pixels(noise + 1000, binning, antialias)
    assert abs(correlation(even, odd)) < 0.02
    assert abs(even.std() / odd.std() - 1) < 0.03
    assert torch.allclose((even + odd) / 2, reduce_image(noise + 1000, binning, antialias))
    specimen = torch.from_numpy(ndimage.gaussian_filter(noise.numpy(), 6))
    assert correlation(*pixel_split.split_pixels(specimen, binning, antialias)) > 0.999


def test_whiteness_tells_interpolated_noise():
    noise = np.random.default_rng(0).normal(size=(300, 300)).astype(np.float32)
    assert pixel_split.whiteness([torch.from_numpy(noise)]) == pytest.approx(1, abs=0.07)
    turned = torch.from_numpy(ndimage.rotate(noise, 85, reshape=False, order=3))
    assert pixel_split.whiteness([turned]) < pixel_split.NEARLY_WHITE[0]


def test_coarser_voxels_are_seen_at_the_middle_of_the_fine_ones():
    geometry = replace(geometry_of((20, 30, 40), ANGLES, 3, 1), image_shape=(30, 40))
    fine = geometry.cropped(whole(geometry.shape)).positions(6.5, 4.5, 2.5)
    assert np.allclose(2 * geometry.coarsened(2).positions(3, 2, 1) + 0.5, fine)
