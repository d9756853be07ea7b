"""Enlarging an image, with the detail that an SRes network infers."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import fft
from torch import Tensor

from emrestore.contract.errors import UserError
from emrestore.contract.volumes import pieces
from emrestore.learning import fourier
from emrestore.learning.networks.sres import FEWEST_RINGS, SRes
from emrestore.learning.overlaps import Overlaps

# Each coefficient is a step, so many windows must share one.
_WINDOWS_AT_ONCE = 1024


def known_coefficients(
    network: SRes, factor: int, rings: int | None, device: torch.device
) -> Tensor:
    """Mark what pixels `factor` times as large hold of a window, in `rings` at most."""
    table = fourier.rings_of(network.window, device)
    known = torch.maximum(table.down.abs(), table.across) < network.window / factor / 2
    known[table.count(rings) if rings else len(known) :] = False
    if not known[: table.count(FEWEST_RINGS)].all() or known.all():
        raise UserError(
            f"The model's windows of {network.window} pixels need from {FEWEST_RINGS} of their "
            f"{fourier.all_rings(network.window)} rings to be given. Change --factor or --rings."
        )
    return known


@torch.inference_mode()
def upsampled(
    network: SRes, images: NDArray[np.float32], factor: int, known: Tensor
) -> Iterator[NDArray[np.float32]]:
    """Yield `(batch, y, x)` images one by one, with what is not `known` of a window inferred."""
    shape = images.shape[1] * factor, images.shape[2] * factor
    if factor > 1:
        # A cosine series enlarges about the pixels' centres, and joins no edge to its opposite.
        spectra = fft.dctn(images, axes=(1, 2), norm="ortho") * factor
        images = fft.idctn(spectra, s=shape, axes=(1, 2), norm="ortho")
    table, overlaps = (
        fourier.rings_of(network.window, known.device),
        Overlaps(shape, network.window),
    )
    windows = overlaps.cut(torch.from_numpy(images).to(known.device))
    flat = windows.flatten(0, 1)
    for part in pieces(slice(0, len(flat)), _WINDOWS_AT_ONCE):
        flat[part] = table.decode(table.encode(flat[part]) * known) + network.added_detail(
            flat[part], known
        )
    results = overlaps.blend(windows).cpu().numpy()
    if factor > 1 and known.sum() == known_coefficients(network, factor, None, known.device).sum():
        # What was measured is put back exactly.
        own = fft.dctn(results, axes=(1, 2), norm="ortho")
        own[:, : spectra.shape[1], : spectra.shape[2]] = spectra
        results = fft.idctn(own, axes=(1, 2), norm="ortho", overwrite_x=True)
    yield from results
