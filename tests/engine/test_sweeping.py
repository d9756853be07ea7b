"""Layers on a stream of planes, against torch's own on the whole volume."""

import pytest
import torch
from helpers import random_network
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import conv3d, interpolate

from emrestore.contract.volumes import whole
from emrestore.learning.networks import subvoxel
from emrestore.learning.networks.base import cropped
from emrestore.learning.networks.sweeping import Sweep


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


@given(
    shape=st.tuples(*[st.integers(1, 11)] * 3),
    axis=st.integers(0, 2),
    kernel=st.sampled_from([1, 3, 3, 5, 7]),
    channels=st.sampled_from([1, 3]),
    lead=st.integers(-1, 4),
)
def test_convolutions_are_torch_s(shape, axis, kernel, channels, lead):
    volumes, bias = random(2, channels, *shape), random(4)
    weight = random(4, channels, *[kernel] * 3)
    sweep, enlarged = Sweep(axis), interpolate(volumes, scale_factor=2)
    for planes, expected in (
        (
            sweep.convolved(sweep.planes(volumes), weight, bias, lead),
            conv3d(volumes, weight, bias, padding="same"),
        ),
        (
            sweep.enlarged_and_convolved(sweep.planes(volumes), weight),
            conv3d(enlarged, weight, padding="same"),
        ),
    ):
        result = torch.stack(list(planes), 2 + axis)
        assert result.shape == expected.shape
        assert (result - expected).abs().max() < 1e-5 * expected.abs().max()


@pytest.mark.parametrize(
    "architecture",
    [
        {"name": "subvoxel", "channels": 4, "coarse_channels": 8, "blocks": 2},
        {"name": "unet", "depth": 2, "channels": 4, "batch_norm": True},
        {"name": "unet-classifier", "axes": 3, "depth": 2, "channels": 4, "outputs": 3},
    ],
)
@torch.no_grad()
def test_a_swept_network_gives_any_box_of_the_whole(architecture, monkeypatch):
    monkeypatch.setattr(subvoxel, "SMALL_PLANE", 0)
    network, volumes = random_network(**architecture), random(2, 1, 16, 36, 24)
    for name, statistic in network.named_buffers():
        statistic.fill_(2 if "var" in name else 0.1)
    expected = network(volumes)
    for box in (whole((16, 36, 24)), (slice(3, 4), slice(9, 30), slice(0, 5))):
        with torch.inference_mode():
            error = network(volumes, box) - cropped(expected, box)
        assert error.abs().max() < 1e-5 * expected.abs().max()
