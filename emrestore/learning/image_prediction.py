"""Applying a model to images, or to a single volume."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch

from emrestore.contract.volumes import Box, box_shape, grown
from emrestore.learning import devices
from emrestore.learning.model import Model, on_device
from emrestore.learning.planes import Array, Plane
from emrestore.learning.prediction import tiling_for
from emrestore.learning.tiling import Tile, apply_tiled

# Streaks that differ by this factor from those in training are another kind of noise.
_OTHER_STREAKS = 1.5


class ImagePredictor:
    """A model for images on a device. Each plane is scaled to the noise that the model knows."""

    def __init__(self, model: Model, device: torch.device, tile_memory_gb: float | None) -> None:
        self._network, self._device = on_device(model.network, device).eval(), device
        self._info, self._memory_gb = model.info, tile_memory_gb
        self._dtype = torch.float16 if device.type == "cuda" else torch.float32

    def restore(self, views: Sequence[Plane]) -> Iterator[tuple[Box, Array]]:
        """Yield the mean of the restored `views` of one plane, in `(z, y, x)` boxes."""
        tiling = tiling_for(self._network, views[0].shape, self._device, self._memory_gb)
        for box, values in apply_tiled(partial(self._mean_tile, views), tiling):
            place = views[0].in_stack(box)
            yield place, values.reshape(box_shape(place))

    def knows_noise(self, plane: Plane) -> bool:
        """Tell whether a plane's noise is correlated as the training images' was."""
        known = (self._info.noise or {}).get("streaks")
        if not (known and plane.look):
            return True
        return bool(
            np.abs(np.log(np.divide(plane.look.streaks, known))).max() < np.log(_OTHER_STREAKS)
        )

    def _mean_tile(self, views: Sequence[Plane], tile: Tile) -> Array:
        return np.mean([self._tile(view, tile) for view in views], axis=0, dtype=np.float32)  # type: ignore[no-any-return]

    @torch.inference_mode()
    def _tile(self, plane: Plane, tile: Tile) -> Array:
        if (look := plane.look) is None:
            return plane.read(tile.target)
        unit = look.unit(self._info.normalisation or {})
        values = (plane.read_marked(grown(tile.source, 0, plane.shape)) - look.level) / unit
        padding = np.isnan(values[tile.keep])
        overhang = [(0, n) for n in np.subtract(box_shape(tile.source), values.shape)]
        inputs = torch.from_numpy(np.pad(values, overhang, "symmetric")).to(self._device)
        with devices.precision(self._device, self._dtype):
            restored = self._network(inputs.nan_to_num_(0)[None, None], tile.keep)[0, 0]
        result: Array = restored.float().mul(unit).add_(look.level).cpu().numpy()
        return np.where(padding, plane.read(tile.target), result) if padding.any() else result
