"""Even and odd tomograms from tilt series."""

from __future__ import annotations

from typing import Any

from emrestore_plugin.protocols.reconstructing import ReconstructsSeries


class ProtEmrestoreHalfTomograms(ReconstructsSeries):
    """Reconstructs tomograms that carry their even and odd halves, as IMOD would, without IMOD.

    A series without even and odd frames is split by pixels, or else by alternate tilts.
    """

    _label = "even/odd tomograms"

    def _defineParams(self, form: Any) -> None:
        self._define_series_params(form)
        self._define_tomogram_params(form, "split", "filter")
        self._define_compute_params(form)
