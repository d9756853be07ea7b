"""Scoring a filled tomogram against the tilt images that were withheld from it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emrestore.bindings.imod.geometry import make_plan
from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.commands.series import within_tilt
from emrestore.commands.tomograms import settled_series
from emrestore.commands.views import Views
from emrestore.contract.geometry import TiltGeometry
from emrestore.contract.jobs import read_record
from emrestore.contract.options.denoising import DewedgeOptions
from emrestore.contract.options.tomography import GeometryOptions
from emrestore.contract.pairing import PairPaths
from emrestore.contract.tilt_series import TiltSeries
from emrestore.contract.volumes import centred, whole
from emrestore.learning.devices import choose_device
from emrestore.quality.reprojection import LOW_PASSES_PX, reprojection_fits

_MOST_VOXELS = 2**26


class Withheld:
    """The images beyond `--withhold-beyond`, and the central rows of the tomogram that they see."""

    def __init__(self, series: TiltSeries, pair: PairPaths, options: DewedgeOptions) -> None:
        device = choose_device(options.device)
        series = settled_series(series, options.only(GeometryOptions), device, pair.even)
        settings, kept = series.reconstruction, within_tilt(series, options.withhold_beyond).used
        series = replace(
            series, reconstruction=replace(settings, excluded=settings.excluded | {*kept})
        )
        self._pair, self.angles_deg = pair, series.used_angles_deg.tolist()
        plan = make_plan(
            series, read_record(pair.even.with_suffix(".result.json")).figures["binning"]
        )
        roles = ["full"] if series.full else ["even", "odd"]
        with Views(series, device).aligned(plan, "none", roles, pair.even) as stacks:
            self._images: NDArray[np.float32] = np.mean(
                [stack[whole(stack.shape)] for stack in stacks.values()], axis=0
            )
        depth, _, width = shape = plan.geometry.shape
        self._box = centred(shape, (depth, max(32, _MOST_VOXELS // (depth * width)), width))
        self._geometry: TiltGeometry = plan.geometry.cropped(self._box)

    def fits(self, *volumes: Path, blurred: bool = False) -> dict[str, list[float]]:
        """Give each view's correlation with the mean of some volumes, perhaps at its best blur."""
        volume = np.stack([MrcVolume(path)[self._box] for path in volumes]).mean(0, np.float32)
        low_passes, found = LOW_PASSES_PX if blurred else (0,), {}
        for name, detail in (("whole", False), ("detail", True)):
            fits = reprojection_fits(volume, self._geometry, self._images, low_passes, detail)
            found[name] = fits[fits.mean(1).argmax()].round(4).tolist()
        return found

    def figures(self, result: Path) -> dict[str, Any]:
        """Score a result beside the back-projection that it was made from."""
        plain = self.fits(self._pair.even, self._pair.odd, blurred=True)
        views = {"filled": self.fits(result), "back_projection": plain}
        return {"withheld": {"angles_deg": self.angles_deg, **views}}
