"""Even and odd tomograms from tilt series."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tomo.objects import SetOfTomograms

from emrestore.contract.errors import UserError
from emrestore.contract.options.tomography import TomogramOptions
from emrestore_plugin.forms import add_options, read_options
from emrestore_plugin.protocols.base import Work
from emrestore_plugin.protocols.reconstructing import ProtEmrestoreReconstructingBase
from emrestore_plugin.protocols.series_input import ProtEmrestoreSeriesBase

_FIELDS = ("thickness", "bin", "split", "filter")


class ProtEmrestoreHalfTomograms(ProtEmrestoreReconstructingBase, ProtEmrestoreSeriesBase):
    """Reconstructs tomograms that carry their even and odd halves, as IMOD would, without IMOD.

    A series without even and odd frames is split by pixels, or else by alternate tilts.
    """

    _label = "even/odd tomograms"
    _possibleOutputs = {"tomograms": SetOfTomograms}
    output_name = "tomograms"

    def _defineParams(self, form: Any) -> None:
        self._define_series_params(form)
        add_options(form, TomogramOptions, only=_FIELDS)
        form.getParam("thickness").help.set("The tomograms' thickness, in the tilt series' pixels.")
        self._define_compute_params(form)

    def _settings(self) -> dict[str, Any]:
        values = read_options(self, TomogramOptions)
        if TomogramOptions.from_mapping(values).thickness is None:
            raise UserError("Give --thickness.")
        return values

    def _process(self, name: str, work: Work) -> Any:
        files = work.detail.lay_out(Path(self._getExtraPath("series", name)), name)
        return self._reconstruct(name, work.source, **files, **self._settings())

    def _new_set(self, name: str) -> Any:
        if name == self.failed_name:
            return super()._new_set(name)
        return self._new_tomograms(self.tilt_series.get().getAcquisition())
