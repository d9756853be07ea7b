import math

import numpy as np
import pytest
import torch
from helpers import CRYOCARE, random_network, scene, surveyed
from hypothesis import given
from hypothesis import strategies as st

import emrestore
from emrestore.contract.volumes import box_shape
from emrestore.learning.methods.cryocare import Published, Recorrupted
from emrestore.learning.model import Model, ModelInfo
from emrestore.learning.networks import sweeping
from emrestore.learning.networks.base import cropped
from emrestore.learning.prediction import Predictor
from emrestore.learning.tiling import Tiling, apply_tiled

CPU = torch.device("cpu")


@given(
    shape=st.lists(st.integers(1, 70), min_size=2, max_size=3),
    stride=st.sampled_from([1, 2, 4, 8]),
    reach=st.integers(0, 12),
    max_voxels=st.integers(500, 100_000),
)
def test_tiles_cover_once_sit_on_the_stride_and_have_their_margin(shape, stride, reach, max_voxels):
    covered = np.zeros(shape, int)
    for tile in Tiling(tuple(shape), stride, reach, max_voxels).plan():
        covered[tile.target] += 1
        for source, target, size in zip(tile.source, tile.target, shape):
            assert source.start % stride == source.stop % stride == 0
            assert 0 <= source.start <= max(0, target.start - reach)
            assert min(size, target.stop + reach) <= source.stop < size + stride
    assert (covered == 1).all()


@pytest.mark.parametrize(
    "architecture",
    [
        Recorrupted.architecture,
        {"name": "unet", "depth": 1, "channels": 4, "kernel": 5},
        {"name": "unet", "depth": 2, "channels": 4, "kernel": 3},
        {"name": "unet", "depth": 3, "channels": 4, "kernel": 3},
    ],
)
@pytest.mark.parametrize("shape", [(8, 16, 200), (8, 200, 16), (200, 8, 16)])
@torch.no_grad()
def test_tiled_equals_untiled(architecture, shape, monkeypatch):
    monkeypatch.setattr(sweeping, "SMALL_PLANE", 0)
    network = random_network(**architecture)
    volume = torch.randn(1, 1, *shape, generator=torch.Generator().manual_seed(0))
    expected, tiling = network(volume), Tiling(shape, network.stride, network.reach, 8 * 16 * 140)
    assert len(tiling.plan()) > 1
    for box, piece in apply_tiled(lambda t: network(cropped(volume, t.source), t.keep), tiling):
        assert (piece - cropped(expected, box)).abs().max() < 1e-5 * expected.abs().max()


@pytest.mark.parametrize("imported", [False, True])
def test_tile_memory_does_not_change_a_padded_odd_sized_result(model, imported):
    even, odd = (half[:29, :123, :127].copy() for half in scene((32, 128, 128))[:2])
    even[:, :70, :5] = odd[:, :70, :5] = even[:, -9:, 40:] = odd[:, -9:, 40:] = 7
    model = CRYOCARE / "tiny_depth2.tar.gz" if imported else model
    whole, tiled = (
        emrestore.denoise_arrays(even, odd, model=model, device="cpu", tile_memory_gb=memory)
        for memory in (1, 0.007)
    )
    assert np.abs(whole.volume - tiled.volume).max() < 1e-5 * np.abs(whole.volume).max()


def test_tiles_shrink_after_running_out_of_memory():
    covered = np.zeros((64, 128, 128), int)

    def function(tile):
        if math.prod(box_shape(tile.source)) > 48**3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return 1

    for box, piece in apply_tiled(function, Tiling(covered.shape, 4, 8, 2**30)):
        covered[box] += piece
    assert (covered == 1).all()


def test_no_memory_at_all_is_a_message_and_other_errors_pass():
    def raising(error):
        def function(tile):
            raise error

        return list(apply_tiled(function, Tiling((64, 64, 64), 4, 8, 2**30)))

    with pytest.raises(emrestore.UserError, match="not enough memory"):
        raising(MemoryError())
    with pytest.raises(RuntimeError, match="a bug"):
        raising(RuntimeError("a bug"))


@pytest.mark.parametrize("free_gb", [11, 40, 80, 800])
@pytest.mark.parametrize(("preset", "floats_per_voxel"), [(Recorrupted, 4), (Published, 2)])
def test_no_tensor_reaches_2_to_the_31(free_gb, preset, floats_per_voxel):
    model = Model(random_network(**preset.architecture), ModelInfo(preset.architecture))
    small = Predictor(model, surveyed(*scene()[:2]), CPU, free_gb).tiling
    tiles = Tiling((500, 1024, 1440), small.stride, small.reach, small.max_voxels).plan()
    assert max(math.prod(box_shape(tile.source)) for tile in tiles) * floats_per_voxel < 2**31


@torch.no_grad()
def test_a_network_with_swapped_axes_gives_the_swapped_result():
    network = random_network(**Recorrupted.architecture)
    network.grid.copy_(torch.linspace(0, 1, 64).view(4, 4, 4))
    volume = torch.randn(1, 1, 8, 12, 16, generator=torch.Generator().manual_seed(0))
    expected = network(volume).transpose(2, 3)
    network.swap_z_and_y()
    assert torch.allclose(network(volume.transpose(2, 3)), expected, atol=1e-3)


@pytest.mark.parametrize("imported", [False, True])
def test_the_snr_is_the_same_before_and_after_restoring(model, imported):
    model = emrestore.load_model(CRYOCARE / "tiny_depth2.tar.gz" if imported else model)
    predictor = Predictor(model, surveyed(*scene((32, 128, 128))[:2]), CPU, 0.007)
    before = np.array([part.totals for part in predictor.held_out_sums()])
    assert len(list(predictor.restore())) > 1
    assert np.allclose([part.totals for part in predictor.held_out_sums()], before, rtol=1e-3)
