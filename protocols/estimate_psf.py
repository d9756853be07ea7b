"""Estimation of an SEM's PSF and noise."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from emrestore.contract.errors import UserError
from emrestore.contract.options.sem import MAX_SCANS
from emrestore.contract.psf_file import read_psf
from emrestore.contract.psf_plots import blur_text, noise_text
from emrestore_plugin.engine import run_engine
from emrestore_plugin.objects import EmrestorePsf
from emrestore_plugin.protocols.base import Offer, Work
from emrestore_plugin.protocols.images_input import ImagesInput, pixel_size_nm


class ProtEmrestoreEstimatePsf(ImagesInput):
    """Measures the blur and the noise of an SEM on sharp edges, such as those of a milled cross.

    Repeated scans are registered and averaged. Images without usable edges are refused.
    """

    _label = "estimate PSF"
    _possibleOutputs = {"psf": EmrestorePsf}
    _references = ["Roels2016"]
    output_name = "psf"

    def _defineParams(self, form: Any) -> None:
        form.addSection("Input")
        self._define_images(
            form,
            label="Scans",
            pointerClass="SetOfMicrographs,SetOfTomograms",
            help="One scan, or repeated scans of one field, as micrographs or as a stack. Use the "
            "voltage, current and working distance of the images that you will deconvolve.",
        )

    def _offer(self) -> Offer:
        offer = self._offer_images()
        scans = list(offer.work.values())
        if offer.is_open or not scans:
            return Offer({}, offer.is_open)
        if len(scans) > MAX_SCANS:
            raise UserError(
                f"The set has {len(scans)} images, over the limit of {MAX_SCANS}. Make a subset "
                "of the scans of one field."
            )
        files = list(dict.fromkeys(scan.files[0] for scan in scans))
        problem = "\n".join(scan.problem for scan in scans if scan.problem)
        return Offer({"psf": Work(files, detail=pixel_size_nm(scans[0]), problem=problem)})

    def _process(self, name: str, work: Work) -> EmrestorePsf:
        path = self._getExtraPath("psf.json")
        values = {"input": work.files, "output": path, "pixel_size_nm": work.detail}
        outcome = run_engine(self, "psf", name, overwrite=True, **values)
        return EmrestorePsf.from_figures(path, outcome.items[0].figures)

    def _fields(self) -> dict[str, Any]:
        return read_psf(Path(self.psf.getFileName())) if self.hasAttribute("psf") else {}

    def _summary(self) -> list[str]:
        psf = self._fields()
        lines = [f"{blur_text(psf)}.", f"{noise_text(psf['noise'])}.", *psf["notes"]] if psf else []
        return [*lines, *self._failure_summary()]

    def _methods(self) -> list[str]:
        psf = self._fields()
        if not psf:
            return []
        return [
            f"The PSF was measured with emrestore on the edges in {len(psf['shifts_px'])} scan(s), "
            f"after [Roels2016]: {blur_text(psf)}."
        ]
