"""Deconvolution of SEM images."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pwem.objects import SetOfMicrographs
from pyworkflow.protocol import params

from emrestore.contract.errors import UserError
from emrestore.contract.jobs import Record, read_record
from emrestore.contract.options.base import PredictionOptions
from emrestore.contract.options.sem import BlurOptions, RestorationOptions
from emrestore.contract.psf_file import read_psf
from emrestore_plugin.engine import run_engine
from emrestore_plugin.forms import add_options, checked_options, read_options
from emrestore_plugin.protocols.base import Offer, Work
from emrestore_plugin.protocols.images_input import RestoresImages, pixel_size_nm

MEASURED, FROM_FILE, SIGMA, NO_BLUR = range(4)
# The summary reads no more records than this, to stay quick on a large set.
_MOST_RECORDS = 50


class ProtEmrestoreDeconvolve(RestoresImages):
    """Removes the blur and the noise of SEM images and stacks, with a non-local prior (NLMS-SCD).

    The noise is measured on each image, and sets the strength. Stacks go slice by slice.
    """

    _label = "deconvolve"
    _possibleOutputs = {"restored_images": SetOfMicrographs}
    _references = ["Roels2016"]
    output_name = "restored_images"

    def _defineParams(self, form: Any) -> None:
        form.addSection("Input")
        self._define_images(
            form, pointerClass="SetOfMicrographs,SetOfTomograms", help="Micrographs or stacks."
        )
        form.addParam(
            "blur_from",
            params.EnumParam,
            choices=["a measured PSF", "a PSF file", "a sigma", "none: only denoise"],
            default=MEASURED,
            label="Blur",
            help="A PSF from another pixel size is rescaled. With none, the method is NLMS-SC.",
        )
        form.addParam(
            "psf",
            params.PointerParam,
            pointerClass="EmrestorePsf",
            condition=f"blur_from == {MEASURED}",
            important=True,
            label="PSF",
            help='From "estimate PSF".',
        )
        form.addParam(
            "psf_file",
            params.PathParam,
            condition=f"blur_from == {FROM_FILE}",
            label="PSF file",
            help="The psf.json of another project, or of the command emrestore psf.",
        )
        form.addParam(
            "sigma",
            params.FloatParam,
            allowsNull=True,
            condition=f"blur_from == {SIGMA}",
            label="Sigma (pixels)",
            help="The standard deviation of a Gaussian blur.",
        )
        add_options(form, RestorationOptions, leave_out=["method", "sigma"])
        add_options(form, PredictionOptions)
        self._define_compute_params(form)

    def _settings(self) -> dict[str, Any]:
        values, source = read_options(self, RestorationOptions), self.blur_from.get()
        values["method"] = "nlms-sc" if source == NO_BLUR else "nlms-scd"
        if source != SIGMA:
            values["sigma"] = None
        elif values["sigma"] is None:
            raise UserError("Give a --sigma.")
        if source == MEASURED:
            values["psf"] = Path(self.psf.get().getFileName())
        elif source == FROM_FILE:
            if not self.psf_file.get("").strip():
                raise UserError("Give a --psf-file.")
            values["psf"] = Path(self.psf_file.get().strip()).expanduser()
            read_psf(values["psf"])
        BlurOptions.from_mapping(values)
        return {**values, **checked_options(self, PredictionOptions)}

    def _offer(self) -> Offer:
        offer, psf = self._offer_images(), self._settings().get("psf")
        return offer if psf is None else offer.also_reading(psf)

    def _process(self, name: str, work: Work) -> Any:
        result = self._result_file(name, "restored", work)
        values = {"input": work.files[0], "output": result, "pixel_size_nm": pixel_size_nm(work)}
        settings = {"kind": self._kind(), "overwrite": True, **self._settings()}
        run_engine(self, "deconvolve", name, **values, **settings)
        return self._restored(work, result)

    def _records(self) -> list[Record]:
        paths = sorted(Path(self._getExtraPath()).glob("*_restored.result.json"))
        records = (read_record(path) for path in paths[:_MOST_RECORDS])
        return [record for record in records if record.status == "done"]

    def _summary(self) -> list[str]:
        count, records = self._published_count(), self._records()
        notes = dict.fromkeys(note for record in records for note in record.figures["notes"])
        return [f"{count} image(s) restored.", *notes, *self._failure_summary()]

    def _methods(self) -> list[str]:
        records = self._records()
        if not records:
            return []
        blur = records[0].figures["blur"]
        how = "denoised by NLMS-SC"
        if blur:
            widths = " by ".join(dict.fromkeys(f"{blur[axis]:.2f}" for axis in ("major", "minor")))
            how = f"deconvolved by NLMS-SCD with a Gaussian PSF of sigma {widths} pixels"
        return [f"The images were {how}, after [Roels2016], in emrestore {records[0].version}."]
