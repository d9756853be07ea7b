"""Import of SEM images and stacks."""

from __future__ import annotations

import os
import uuid
from pathlib import Path
from typing import Any

from pwem.objects import Acquisition, Micrograph, SetOfMicrographs
from pyworkflow.protocol import STEPS_SERIAL, params
from tomo.objects import SetOfTomograms, TomoAcquisition, Tomogram

from emrestore.contract.errors import Problems, UserError
from emrestore.contract.image_names import find_images
from emrestore.contract.jobs import Record
from emrestore.contract.options.images import ImageOptions
from emrestore.contract.score_plots import length_text
from emrestore_plugin.conversion import file_name
from emrestore_plugin.engine import run_engine
from emrestore_plugin.forms import add_options, checked_options, in_form_words
from emrestore_plugin.protocols.base import Offer, ProtEmrestoreBase, Work

# A set has one pixel size, and a scan's calibration varies a little with the working distance.
_SIZE_TOLERANCE = 0.005


class ProtEmrestoreImportSem(ProtEmrestoreBase):
    """Imports TIFF, PNG and MRC images as micrographs, and stacks of them as tomograms.

    The pixel size is read from the tags of Zeiss, Thermo Fisher, Tescan, ImageJ and OME. Images
    of different pixel sizes go to different sets. A data bar stays, and is left out of all work.
    """

    _label = "import SEM images"
    _possibleOutputs = {"micrographs": SetOfMicrographs, "stacks": SetOfTomograms}
    stepsExecutionMode = STEPS_SERIAL

    def _defineParams(self, form: Any) -> None:
        form.addSection("Input")
        form.addParam(
            "filesPath",
            params.PathParam,
            important=True,
            label="Files",
            help="A file, a folder, or a pattern such as /data/slice_*.tif.",
        )
        form.addParam(
            "slices_are_stack",
            params.BooleanParam,
            default=False,
            label="Are the images slices of a stack?",
            help="Yes joins the images of each folder, in natural order: 2 comes before 10.",
        )
        add_options(form, ImageOptions)

    def _settings(self) -> dict[str, Any]:
        values = checked_options(self, ImageOptions)
        return {**values, "kind": "volume" if self.slices_are_stack.get() else "images"}

    def _offer(self) -> Offer:
        given, problems = (self.filesPath.get() or "").strip(), Problems()
        if not given:
            raise UserError('"Files" is empty. Give a file, a folder or a pattern.')
        files = find_images([Path(given).expanduser()], '"Files"', problems)
        problems.raise_any()
        return Offer({"images": Work(files)})

    def _insertAllSteps(self) -> None:
        # One job does them all: the sets are known only once every file has been read.
        self._insertFunctionStep(self.import_step, uuid.uuid4().hex, needsGPU=False)

    def _stepsCheck(self) -> None:
        pass

    def import_step(self, _launch: str) -> None:
        """Convert the files, and give a set for each kind and pixel size."""
        files = {"input": self._offer().work["images"].files, "output": self._getExtraPath()}
        try:
            done = run_engine(
                self, "convert", "images", overwrite=True, **files, **self._settings()
            )
        except UserError as error:
            raise UserError(in_form_words(self, str(error))) from error
        stale = {name for name, _ in self.iterOutputAttributes()}
        for name in stale:
            getattr(self, name).close()
        groups: dict[str, list[Record]] = {}
        for record in done.items:
            groups.setdefault(_set_name(record, groups), []).append(record)
        sets = {name: self._set_of(name, group) for name, group in groups.items()}
        # After Continue, a set that is no longer needed stays in the project, so it is emptied.
        for name in stale.difference(sets):
            sets[name] = self._set_of(name, [])
        self._defineOutputs(**sets)

    def _set_of(self, name: str, records: list[Record]) -> Any:
        is_stack = name.startswith("stacks")
        output = (SetOfTomograms if is_stack else SetOfMicrographs).create(
            self._getPath(), prefix=name
        )
        # Scipion takes an acquisition without a magnification for none, and cannot copy that.
        output.setAcquisition((TomoAcquisition if is_stack else Acquisition)(magnification=1.0))
        output.setSamplingRate(records[0].figures["pixel_size_angstrom"] if records else 1.0)
        for record in records:
            item = (Tomogram if is_stack else Micrograph)()
            item.setLocation(os.path.relpath(record.outputs["result"]))
            item.setSamplingRate(output.getSamplingRate())
            item.setAcquisition(output.getAcquisition().clone())
            if is_stack:
                item.setTsId(file_name(record.name))
                item.setOrigin(None)
            else:
                item.setMicName(record.name)
            output.append(item)
        return output

    def _summary(self) -> list[str]:
        return [
            f"{name}: {output.getSize()} at {length_text(output.getSamplingRate())} a pixel."
            for name, output in self.iterOutputAttributes()
            if output.getSize()
        ]

    def _methods(self) -> list[str]:
        return self._summary()


def _set_name(record: Record, groups: dict[str, list[Record]]) -> str:
    """Give the set that an image belongs in: `micrographs`, `micrographs_2`, `stacks`..."""
    kind = "stacks" if record.figures["shape"][0] > 1 else "micrographs"
    names = [name for name in groups if name.startswith(kind)]
    for name in names:
        sizes = [one.figures["pixel_size_angstrom"] for one in (record, groups[name][0])]
        if abs(sizes[0] / sizes[1] - 1) < _SIZE_TOLERANCE:
            return name
    return f"{kind}_{len(names) + 1}" if names else kind
