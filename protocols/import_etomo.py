"""Import of eTomo projects."""

from __future__ import annotations

import glob
import math
from pathlib import Path
from typing import Any

import numpy as np
from pwem.objects import Transform
from pyworkflow.protocol import params
from tomo.convert.mdoc import normalizeTSId
from tomo.objects import SetOfTiltSeries, SetOfTomograms, TiltImage, TiltSeries

from emrestore.bindings.imod.project import projects_in, read_project
from emrestore.bindings.imod.stacks import check_images
from emrestore.bindings.mrc.header import read_header
from emrestore.contract import tilt_series as described
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.options.tomography import TomogramOptions
from emrestore_plugin.acquisition import MICROSCOPE, add_acquisition, read_acquisition
from emrestore_plugin.conversion import Series, link
from emrestore_plugin.forms import add_options, checked_options
from emrestore_plugin.protocols.base import Offer, Work
from emrestore_plugin.protocols.reconstructing import ProtEmrestoreReconstructingBase


class ProtEmrestoreImportEtomo(ProtEmrestoreReconstructingBase):
    """Imports eTomo projects as aligned tilt series, and makes their tomograms with halves.

    The tomograms overlay the projects' own. The tilt series cannot hold a project's X tilt, shifts
    and local alignments, so another reconstruction from them may lie differently.
    """

    _label = "import eTomo project"
    _possibleOutputs = {"tilt_series": SetOfTiltSeries, "tomograms": SetOfTomograms}
    output_name, other_output_names, failed_name = "tilt_series", ("tomograms",), ""

    def _defineParams(self, form: Any) -> None:
        form.addSection("Input")
        form.addParam(
            "projects",
            params.PathParam,
            important=True,
            label="Projects",
            help="A folder with a tilt.com, a folder of such folders, or a pattern with *. "
            "AreTomo's _Imod folders count. The name of each raw stack becomes the tsId.",
        )
        form.addParam(
            "reconstruct",
            params.BooleanParam,
            default=True,
            label="Make tomograms",
            help="No imports only the tilt series, for instance to lend their alignment to others.",
        )
        add_options(
            form, TomogramOptions, only=("split", "bin", "imod_version"), condition="reconstruct"
        )
        add_options(form, TomogramOptions, only=("pixel_size_angstrom",))
        add_acquisition(form, MICROSCOPE)
        self._define_compute_params(form)

    def _settings(self) -> dict[str, Any]:
        values = checked_options(self, TomogramOptions)
        return {**values, "reconstruct": self.reconstruct.get()}

    def _offer(self) -> Offer:
        given = Path(self.projects.get("").strip()).expanduser()
        matches = [given] if given.exists() else map(Path, sorted(glob.glob(str(given))))
        files = [com for path in matches for com in projects_in(path.absolute())]
        if not (files and self.projects.get("").strip()):
            raise UserError(f'"Projects" ({given}) holds no folder with a tilt.com.')
        problems = Problems()
        work: dict[str, Work] = {}
        for tilt_com in files:
            with problems.gather():
                project = read_project(tilt_com)
                check_images(project)
                series = self._describe(project)
                if series.getTsId() in work:
                    raise UserError(f"{tilt_com} would get the tsId of another project.")
                work[series.getTsId()] = Work(project.files, series, project)
        problems.raise_any()
        rates = sorted((one.source.series.getSamplingRate(), ts_id) for ts_id, one in work.items())
        if rates[-1][0] > 1.001 * rates[0][0]:
            raise UserError(
                f"{rates[0][1]} and {rates[-1][1]} differ in pixel size. Import them separately."
            )
        return Offer(work)

    def _describe(self, project: described.TiltSeries) -> Series:
        stack, alignment = project.full[0].path, project.alignment
        size = self.pixel_size_angstrom.get() or read_header(stack).voxel_size_angstrom
        if not size:
            raise UserError(f"{stack} has no pixel size. Give --pixel-size-angstrom.")
        angles, used = project.reconstruction.angles_deg, project.used
        turns = alignment.transforms[used[len(used) // 2]] if alignment else (1, 0, 0)
        acquisition = read_acquisition(
            self,
            MICROSCOPE,
            angleMin=angles[used[0]],
            angleMax=angles[used[-1]],
            step=float(np.median(np.diff(angles[used]))),
            tiltAxisAngle=-math.degrees(math.atan2(turns[2], turns[0])),
        )
        series, views = TiltSeries(tsId=normalizeTSId(project.name)), []
        for index, angle in enumerate(angles.tolist()):
            view = TiltImage((index + 1, str(stack)), tiltAngle=angle, acquisitionOrder=index + 1)
            view.setEnabled(index in used)
            if alignment:
                a, b, c, d, x, y = alignment.transforms[index]
                view.setTransform(Transform(np.array([[a, b, x], [c, d, y], [0, 0, 1]])))
            views.append(view)
        for item in (series, *views):
            item.setSamplingRate(size)
            item.setAcquisition(acquisition.clone())
        series.setInterpolated(alignment is None)
        if alignment:
            series.setAlignment2D()
        return Series(series, views)

    def _process(self, name: str, work: Work) -> Any:
        series, project, settings = work.source.clone(), work.detail, self._settings()
        if settings.pop("reconstruct"):
            self._publish(
                "tomograms", self._reconstruct(name, series, input=project.source, **settings)
            )
        # Scipion tells a stack from a volume by its ending.
        full, *halves = (
            link(stack[0].path, Path(self._getExtraPath(name, f"{name}{mark}.mrcs")))
            for mark, stack in zip(("", "_even", "_odd"), project.stacks)
        )
        for view in series.views:
            view.setFileName(str(full))
            view.setOddEven([f"{view.getIndex()}@{half}" for half in halves[::-1]])
        return series

    def _new_set(self, name: str) -> Any:
        first = next(iter(self._offer().work.values())).source.series
        if name == "tomograms":
            return self._new_tomograms(first.getAcquisition())
        tilt_series = SetOfTiltSeries.create(self._getPath(), prefix=name)
        tilt_series.setSamplingRate(first.getSamplingRate())
        tilt_series.setAcquisition(first.getAcquisition())
        return tilt_series

    def _summary(self) -> list[str]:
        count = self._published_count()
        order = "Their acquisition order is the stack's, and they have no doses."
        return [f"{count} tilt series. {order}", *super()._summary()]
