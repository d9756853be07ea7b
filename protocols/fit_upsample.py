"""Super-resolution by a Fourier Image Transformer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pwem.objects import SetOfMicrographs

from emrestore.contract.options.fit import UpsamplingOptions
from emrestore_plugin.engine import run_engine
from emrestore_plugin.forms import add_options, checked_options
from emrestore_plugin.protocols.base import Offer, Work
from emrestore_plugin.protocols.fit_model import AppliesFit
from emrestore_plugin.protocols.images_input import ImagesInput, pixel_size_nm


class ProtEmrestoreFitUpsample(AppliesFit, ImagesInput):
    """Enlarges images, with fine detail that a Fourier Image Transformer infers.

    The added frequencies were not measured. Do not report them as resolution.
    """

    _label = "FIT super-resolution"
    _possibleOutputs = {"upsampled": SetOfMicrographs}
    output_name, method = "upsampled", "fit-sres"

    def _defineParams(self, form: Any) -> None:
        form.addSection("Input")
        self._define_images(form, pointerClass="SetOfMicrographs", help="The set may be growing.")
        self._define_model(form)
        add_options(form, UpsamplingOptions)
        self._define_compute_params(form)

    def _settings(self) -> dict[str, Any]:
        values = checked_options(self, UpsamplingOptions)
        return {**values, **self._model_settings()}

    def _offer(self) -> Offer:
        return self._with_model(self._offer_images())

    def _process(self, name: str, work: Work) -> Any:
        result = Path(self._getExtraPath(f"{name}_upsampled.mrc"))
        given = {"input": work.files[0], "output": result, "pixel_size_nm": pixel_size_nm(work)}
        run_engine(self, "fit upsample", name, overwrite=True, **given, **self._settings())
        return self._finer(self._restored(work, result))

    def _new_set(self, name: str) -> Any:
        output = super()._new_set(name)
        return self._finer(output) if name == self.output_name else output

    def _finer(self, images: Any) -> Any:
        images.setSamplingRate(images.getSamplingRate() / self.factor.get())
        return images

    def _summary(self) -> list[str]:
        count = f"{len(self.results())} image(s), enlarged {self.factor.get()} times."
        return [
            count,
            "The added frequencies are inferred, not measured.",
            *self._failure_summary(),
        ]

    def _methods(self) -> list[str]:
        return [
            f"Images were enlarged {self.factor.get()} times with a Fourier Image Transformer "
            "[Buchholz2021] in emrestore, which infers the added frequencies."
        ]
