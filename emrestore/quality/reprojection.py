"""How well a tomogram predicts tilt images that it was not made from."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage

from emrestore.contract.geometry import TiltGeometry
from emrestore.tomography.projection import Projector

LOW_PASSES_PX = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12)
_SHADING_PX = 16


def reprojection_fits(
    volume: NDArray[np.float32],
    geometry: TiltGeometry,
    images: NDArray[np.float32],
    low_passes_px: Sequence[float] = (0,),
    detail: bool = False,
) -> NDArray[np.float64]:
    """Give `(low-pass, view)` correlations of Gaussian-blurred reprojections with the images.

    Only rays that cross the whole slab count. The others also pass through what lies beside it.
    With `detail`, the broad shading is taken off both first, since any volume predicts that.
    """
    projector = Projector(geometry, exact=False)
    lengths = projector.project(torch.ones(volume.shape)).numpy()
    # Without its mean, the volume's own outline casts no shadow.
    projected = projector.project(torch.from_numpy(volume - volume.mean())).numpy()
    if detail:
        shading = (0, _SHADING_PX, _SHADING_PX)
        projected, images = (v - ndimage.gaussian_filter(v, shading) for v in (projected, images))
    fits = np.zeros((len(low_passes_px), len(images)))
    for view, (length, ours, image) in enumerate(zip(lengths, projected, images, strict=True)):
        # At 45°, rounding alone makes a ray's length vary by a third from pixel to pixel.
        length = ndimage.uniform_filter(length, 7)
        inside = length > 0.9 * length.max()
        for row, sigma in zip(fits, low_passes_px, strict=True):
            row[view] = np.corrcoef(ndimage.gaussian_filter(ours, sigma)[inside], image[inside])[
                0, 1
            ]
    return np.nan_to_num(fits)
