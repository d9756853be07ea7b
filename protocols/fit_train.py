"""Training a Fourier Image Transformer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pyworkflow.protocol import params

from emrestore.bindings.imod.tables import table_text
from emrestore.contract.errors import UserError
from emrestore.contract.options.fit import FitSettings
from emrestore_plugin.forms import add_options, read_options
from emrestore_plugin.protocols.base import Offer, Work
from emrestore_plugin.protocols.images_input import ImagesInput
from emrestore_plugin.protocols.training_base import MODEL, TrainsModel

_FOR_TOMOGRAMS = ("specimen", "noise", "variant")


class ProtEmrestoreFitTrain(TrainsModel, ImagesInput):
    """Trains a Fourier Image Transformer, to reconstruct tilt series or to add fine detail.

    What it fills in is learnt from the references, which should be clean and like the specimen.
    """

    _label = "FIT train"
    _references = ["Buchholz2021"]
    command = "fit train"

    def _defineParams(self, form: Any) -> None:
        form.addSection("Input")
        add_options(form, FitSettings, only=["super_resolution"])
        self._define_images(
            form,
            label="References",
            pointerClass="SetOfMicrographs,SetOfTomograms",
            allowsNull=True,
            help="Clean images, or tomograms whose slices are taken. Without any, a model for "
            "reconstruction learns from simulated cells.",
        )
        form.addParam(
            "tilt_series",
            params.PointerParam,
            pointerClass="SetOfTiltSeries",
            condition="not super_resolution",
            important=True,
            label="Angles from",
            help="The model is for the angles of the first series, and for others like them.",
        )
        add_options(form, FitSettings, only=_FOR_TOMOGRAMS, condition="not super_resolution")
        add_options(form, FitSettings, leave_out=["super_resolution", *_FOR_TOMOGRAMS])
        self._define_compute_params(form)

    def _settings(self) -> dict[str, Any]:
        values, images = read_options(self, FitSettings), self.images.get()
        if values["super_resolution"]:
            values = {name: value for name, value in values.items() if name not in _FOR_TOMOGRAMS}
            if images is None:
                raise UserError('Super-resolution needs "References".')
        FitSettings.from_mapping(values)
        size = None if images is None else images.getSamplingRate()
        return {**values, "kind": self._kind(), "pixel_size_nm": size / 10 if size else None}

    def _offer(self) -> Offer:
        references, angles = Offer() if self.images.get() is None else self._offer_images(), []
        if not self.super_resolution.get():
            snapshot = self._read("tilt_series")
            if not snapshot.items:
                return Offer(is_open=snapshot.is_open)
            first = next(iter(snapshot.items.values()))
            angles = [view.getTiltAngle() for view in first.views if view.isEnabled()]
        if references.is_open:
            return Offer(is_open=True)
        files = [work.files[0] for work in references.work.values()]
        problem = next((work.problem for work in references.work.values() if work.problem), "")
        if self.images.get() is not None and not files:
            problem = '"References" is empty.'
        return Offer({MODEL: Work(files, detail=angles, problem=problem, more=angles)})

    def _process(self, name: str, work: Work) -> Any:
        path = Path(self._getExtraPath("angles.tlt")) if work.detail else None
        if path:
            path.write_text(table_text(work.detail))
        return self._train_on(input=list(work.files), angles=path)

    def _summary(self) -> list[str]:
        figures = self.figures()
        if not figures:
            return [self._progress_line(), *self._failure_summary()]
        return [
            f"For {figures['task']}. Trained on {figures['images']} image(s): {figures['steps']} "
            f"steps in {figures['train_seconds']:.0f} s on {figures['device']}."
        ]

    def _methods(self) -> list[str]:
        figures = self.figures()
        source = "simulated" if self.images.get() is None else "reference"
        return [
            f"A Fourier Image Transformer [Buchholz2021] was trained on {figures['images']} "
            f"{source} images with emrestore {figures['version']} ({figures['options']['preset']} "
            f"preset, {figures['steps']} steps; {figures['task']})."
            for _ in range(bool(figures))
        ]
