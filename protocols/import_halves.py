"""Import of even and odd half tomograms."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, Iterator

import numpy as np
from pyworkflow.protocol import params
from tomo.convert.mdoc import normalizeTSId
from tomo.objects import SetOfTomograms, Tomogram

from emrestore import __version__
from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.bindings.mrc.writing import Layout, stream
from emrestore.contract.checks import check_shapes
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.options.training import CheckOptions
from emrestore.contract.pairing import PairPaths, pair_halves
from emrestore.contract.volumes import whole
from emrestore_plugin.acquisition import MICROSCOPE, TILTS, add_acquisition, read_acquisition
from emrestore_plugin.conversion import file_name, link_halves, path_of
from emrestore_plugin.protocols.base import Offer, ProtEmrestoreBase, Work

_ACQUISITION = (*TILTS, *MICROSCOPE)


class ProtEmrestoreImportHalves(ProtEmrestoreBase):
    """Imports even and odd half tomograms, paired by name, as one set that carries its halves.

    The halves are linked. They are attached to existing tomograms, or else to their own mean.
    """

    _label = "import even/odd tomograms"
    _possibleOutputs = {"tomograms": SetOfTomograms}
    output_name = "tomograms"

    def _defineParams(self, form: Any) -> None:
        form.addSection("Input")
        for half in ("even", "odd"):
            form.addParam(
                f"{half}_files",
                params.PathParam,
                important=True,
                label=f"{half.capitalize()} halves",
                help="A file, a folder, or a pattern with *. Both fields may name one folder. "
                "Halves are paired by even/odd, EVN/ODD or half1/half2 in their names, or by one "
                "name in two folders. The rest of the name becomes the tsId.",
            )
        form.addParam(
            "full_tomograms",
            params.PointerParam,
            pointerClass="SetOfTomograms",
            allowsNull=True,
            label="Attach to (optional)",
            help="Full tomograms with the same tsIds, whose metadata are kept. Without them, the "
            "mean of each pair is written as its tomogram.",
        )
        form.addParam(
            "voxel_size_angstrom",
            params.FloatParam,
            allowsNull=True,
            condition="full_tomograms is None",
            label="Voxel size (Å)",
            help="Leave it empty to take it from the headers.",
        )
        add_acquisition(form, _ACQUISITION, condition="full_tomograms is None")

    @classmethod
    def validateInstallation(cls) -> list[str]:
        """Importing needs no engine."""
        return []

    def _offer(self) -> Offer:
        patterns = [self.even_files.get("").strip(), self.odd_files.get("").strip()]
        if not all(patterns):
            raise UserError("Give the even halves and the odd halves.")
        even, odd = ([Path(pattern).expanduser()] for pattern in patterns)
        problems = Problems()
        work: dict[str, Work] = {}
        for pair in pair_halves(even, odd, []):
            with problems.gather():
                tomogram = self._describe(pair)
                if tomogram.getTsId() in work:
                    raise UserError(f"{pair.even} would get the tsId of another pair. Rename it.")
                links = replace(pair, name=file_name(tomogram.getTsId()))
                work[tomogram.getTsId()] = Work(pair.files, tomogram, links)
        problems.raise_any()
        rates = sorted((one.source.getSamplingRate(), ts_id) for ts_id, one in work.items())
        if rates[-1][0] > 1.001 * rates[0][0]:
            listed = " but ".join(
                f"{ts_id} has {rate:g} Å/px" for rate, ts_id in (rates[0], rates[-1])
            )
            raise UserError(f"A set has one voxel size, and {listed}. Import them separately.")
        return Offer(work)

    def _describe(self, pair: PairPaths) -> Any:
        """Give the tomogram that a pair belongs to. A new one has no file yet."""
        even, odd = MrcVolume(pair.even), MrcVolume(pair.odd)
        check_shapes([even.shape, odd.shape], [str(pair.even), str(pair.odd)])
        if pair.even.samefile(pair.odd):
            raise UserError(f"{pair.even} and {pair.odd} are the same file.")
        if self.full_tomograms.get() is not None:
            known = self._read("full_tomograms").items
            full = known.get(pair.name, known.get(normalizeTSId(pair.name)))
            if full is None:
                raise UserError(f"No tomogram has the tsId {pair.name}, which {pair.even} needs.")
            path = path_of(full.getFileName())
            check_shapes([even.shape, MrcVolume(path).shape], [str(pair.even), str(path)])
            return full.clone()
        given = CheckOptions(voxel_size_angstrom=self.voxel_size_angstrom.get()).voxel_size_angstrom
        if not (given or even.header.voxel_size_angstrom):
            raise UserError(f"{pair.even} has no voxel size in its header. Give it in the form.")
        tomogram = Tomogram(tsId=normalizeTSId(pair.name))
        tomogram.setSamplingRate(given or even.header.voxel_size_angstrom)
        tomogram.setAcquisition(read_acquisition(self, _ACQUISITION))
        return tomogram

    def _process(self, name: str, work: Work) -> Any:
        links, tomogram = link_halves(work.detail, Path(self._getExtraPath())), work.source.clone()
        if not tomogram.getFileName():
            mean, even = Path(self._getExtraPath(f"{name}_mean.mrc")), MrcVolume(links.even)
            mean.unlink(missing_ok=True)
            label = f"emrestore {__version__}: mean of two halves"
            stream(mean, _mean_planes(even, MrcVolume(links.odd)), Layout.like(even, label))
            tomogram.setLocation(str(mean))
            tomogram.setOrigin(None)
        # Scipion's plugins store the odd half first.
        tomogram.setHalfMaps([str(links.odd), str(links.even)])
        return tomogram

    def _new_set(self, name: str) -> Any:
        tomograms = SetOfTomograms.create(self._getPath(), prefix=name)
        if self.full_tomograms.get() is not None:
            tomograms.copyInfo(self.full_tomograms.get())
        else:
            first = next(iter(self._offer().work.values())).source
            tomograms.setSamplingRate(first.getSamplingRate())
            tomograms.setAcquisition(first.getAcquisition())
        return tomograms

    def _summary(self) -> list[str]:
        count = self._published_count()
        return [f"{count} tomogram(s) with even and odd halves.", *self._failure_summary()]

    def _methods(self) -> list[str]:
        return ["Even and odd half tomograms were imported for cryoCARE [Buchholz2019]."]


def _mean_planes(even: MrcVolume, odd: MrcVolume) -> Iterator[Any]:
    for z in range(even.shape[0]):
        box = (slice(z, z + 1), *whole(even.shape)[1:])
        yield box, (even[box].astype(np.float32) + odd[box]) / 2
