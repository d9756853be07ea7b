"""Export to IMOD."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from pyworkflow.protocol import params

from emrestore.bindings.imod.geometry import aligned_shape
from emrestore.bindings.mrc.header import read_header
from emrestore.contract.errors import UserError
from emrestore.contract.options.tomography import GeometryOptions
from emrestore_plugin.conversion import path_of
from emrestore_plugin.engine import run_engine
from emrestore_plugin.forms import add_options, read_options
from emrestore_plugin.protocols.base import Offer, Work
from emrestore_plugin.protocols.series_input import ProtEmrestoreSeriesBase


class ProtEmrestoreExportImod(ProtEmrestoreSeriesBase):
    """Writes each tilt series as an IMOD project, with its halves and its denoised tomogram.

    Models that are drawn in 3dmod then fit both that tomogram and the one that IMOD makes.
    """

    _label = "export to IMOD"

    def _defineParams(self, form: Any) -> None:
        self._define_series_params(form)
        form.addParam(
            "tomograms",
            params.PointerParam,
            pointerClass="SetOfTomograms",
            allowsNull=True,
            label="Denoised tomograms (optional)",
            help='From these series by "even/odd tomograms". They set the thickness and binning.',
        )
        add_options(form, GeometryOptions, only=("thickness", "bin"), condition="tomograms is None")
        form.addParam(
            "folder",
            params.PathParam,
            label="Folder (optional)",
            help="Each project gets a folder in this one, where nothing is replaced. The default "
            "is this run's extra/imod.",
        )

    def _settings(self) -> dict[str, Any]:
        values = read_options(self, GeometryOptions)
        if GeometryOptions.from_mapping(values).thickness is None and self.tomograms.get() is None:
            raise UserError("Give --thickness, or the denoised tomograms.")
        return values

    def _offer(self) -> Offer:
        offer = super()._offer()
        if self.tomograms.get() is None:
            return offer
        tomograms, work = self._read("tomograms"), {}
        for ts_id, one in offer.work.items():
            if ts_id in tomograms.items:
                work[ts_id] = one
            elif not tomograms.is_open:
                work[ts_id] = replace(one, problem=f"No tomogram has the tsId {ts_id}.")
        return Offer(work, offer.is_open or tomograms.is_open)

    def _process(self, name: str, work: Work) -> None:
        views = self._used_views(work)
        options = {
            **self._settings(),
            **views.lay_out(Path(self._getExtraPath("series", name)), name),
        }
        if self.tomograms.get() is not None:
            tomogram = self._snapshots["tomograms"].items[work.source.getTsId()]
            path = path_of(tomogram.getFileName())
            shape, raw = read_header(path).shape, read_header(options["input"]).shape[1:]
            binning = max(1, round(tomogram.getSamplingRate() / views.pixel_size_angstrom))
            # The pixel split of an unbinned series has a grid that IMOD's binning does not give.
            is_imods = aligned_shape(raw, views.transforms, binning) == shape[1:]
            options.update(
                tomogram=path, thickness=shape[0] * binning, bin=binning if is_imods else 1
            )
        is_own = not self.folder.get("").strip()
        run_engine(self, "export", name, output=self._folder() / name, overwrite=is_own, **options)

    def _folder(self) -> Path:
        return Path(self.folder.get("").strip() or self._getExtraPath("imod")).expanduser()

    def _summary(self) -> list[str]:
        count = len(list(Path(self._getExtraPath("items")).glob("*.done")))
        return [f"{count} project(s) in {self._folder().absolute()}", *self._failure_summary()]

    def _methods(self) -> list[str]:
        return ["The tilt series and their alignments were exported as IMOD projects."]
