"""The input of the protocols on half tomograms: one set with half maps, or two sets."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pyworkflow.protocol import params
from tomo.objects import SetOfTomograms

from emrestore.contract.errors import UserError
from emrestore.contract.options.training import CheckOptions
from emrestore.contract.pairing import PairPaths
from emrestore_plugin.conversion import file_name, half_maps, link_halves, path_of
from emrestore_plugin.forms import read_options
from emrestore_plugin.protocols.base import Offer, ProtEmrestoreBase, Work

ONE_SET, TWO_SETS = range(2)


class ProtEmrestoreHalvesBase(ProtEmrestoreBase):
    """Offers one pair of halves for each tsId. A work's `detail` is its `PairPaths`."""

    def _define_halves_params(self, form: Any) -> None:
        form.addSection("Input")
        form.addParam(
            "halves_from",
            params.EnumParam,
            choices=["one set with half maps", "two sets"],
            default=ONE_SET,
            display=params.EnumParam.DISPLAY_HLIST,
            label="Halves from",
            help="A set marked +oe carries its halves. Two sets are matched by tsId.",
        )
        for name, label, choice, about in (
            ("tomograms", "Tomograms", ONE_SET, "Tomograms with even and odd half maps."),
            (
                "even_tomograms",
                "Even tomograms",
                TWO_SETS,
                "Results take their metadata from these.",
            ),
            ("odd_tomograms", "Odd tomograms", TWO_SETS, "The other halves, with the same tsIds."),
        ):
            form.addParam(
                name,
                params.PointerParam,
                pointerClass="SetOfTomograms",
                condition=f"halves_from == {choice}",
                important=True,
                label=label,
                help=f"{about} The set may still be growing.",
            )

    @property
    def _main_set(self) -> Any:
        return (self.tomograms if self.halves_from.get() == ONE_SET else self.even_tomograms).get()

    def _check_settings(self, model: Any) -> dict[str, Any]:
        """Give the engine's check options. Scipion's sampling rate overrules the files' headers."""
        values = read_options(self, CheckOptions)
        values["voxel_size_angstrom"] = self._main_set.getSamplingRate()
        if model is not None:
            checks = CheckOptions.from_mapping(values)
            model.check_suits(checks, "volume", self._method_wanted(model))
        return {**values, "kind": "volume"}

    def _method_wanted(self, model: Any) -> str:
        return "cryocare"

    def _link(self, work: Work) -> PairPaths:
        return link_halves(work.detail, Path(self._getExtraPath("halves")))

    def _new_set(self, name: str) -> Any:
        tomograms = SetOfTomograms.create(self._getPath(), prefix=name)
        tomograms.copyInfo(self._main_set)
        return tomograms

    def _offer_pairs(self) -> Offer:
        if self.halves_from.get() == TWO_SETS:
            return self._match_two_sets()
        snapshot, work = self._read("tomograms"), {}
        for ts_id, tomogram in snapshot.items.items():
            try:
                work[ts_id] = _pair(ts_id, tomogram, *half_maps(tomogram))
            except UserError as error:
                work[ts_id] = Work(source=tomogram, problem=str(error))
        return Offer(work, snapshot.is_open)

    def _match_two_sets(self) -> Offer:
        even_set, odd_set = self.even_tomograms.get(), self.odd_tomograms.get()
        if even_set.getFileName() == odd_set.getFileName():
            raise UserError("The even and the odd tomograms are the same set.")
        rates = even_set.getSamplingRate(), odd_set.getSamplingRate()
        if max(rates) > 1.01 * min(rates):
            raise UserError(f"The even set has {rates[0]:g} Å/px but the odd set has {rates[1]:g}.")
        evens, odds = self._read("even_tomograms"), self._read("odd_tomograms")
        work = {}
        for ts_id, tomogram in {**evens.items, **odds.items}.items():
            even, odd = evens.items.get(ts_id), odds.items.get(ts_id)
            if even is not None and odd is not None:
                work[ts_id] = _pair(ts_id, even, *(path_of(t.getFileName()) for t in (even, odd)))
            elif not (evens if even is None else odds).is_open:
                lacking = "even" if even is None else "odd"
                problem = f"The {lacking} set has no tomogram with the tsId {ts_id}."
                work[ts_id] = Work(source=tomogram, problem=problem)
        return Offer(work, evens.is_open or odds.is_open)


def _pair(ts_id: str, tomogram: Any, even: Any, odd: Any) -> Work:
    return Work([even, odd], tomogram, PairPaths(file_name(ts_id), even, odd))
