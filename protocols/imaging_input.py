"""Giving the engine each tomogram's CTF, and its tilt range, from what Scipion knows of them."""

from __future__ import annotations

import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyworkflow.protocol import params

from emrestore.bindings.imod.defocus import defocus_text
from emrestore.contract.errors import UserError
from emrestore.contract.imaging import checked_range
from emrestore.contract.options.wedge import CtfOptions, WedgeOptions
from emrestore.contract.pairing import PairPaths
from emrestore_plugin.conversion import Series
from emrestore_plugin.forms import add_options, read_options
from emrestore_plugin.protocols.base import Offer, Work
from emrestore_plugin.protocols.halves_input import ProtEmrestoreHalvesBase

_OF_ACQUISITION = {
    "voltage_kv": "getVoltage",
    "spherical_aberration_mm": "getSphericalAberration",
    "amplitude_contrast": "getAmplitudeContrast",
}


class CorrectsCtf(ProtEmrestoreHalvesBase):
    """A work's `more` holds the text of the small files that go beside its halves, by ending."""

    def _define_ctf_params(self, form: Any, leave_out: tuple[str, ...] = ()) -> None:
        form.addSection("CTF (optional)")
        form.addParam(
            "ctf_series",
            params.PointerParam,
            pointerClass="SetOfCTFTomoSeries",
            allowsNull=True,
            label="CTF series",
            help="Correct each tomogram's CTF, with the median defocus of the series that has its "
            "tsId. The voltage, aberration and amplitude contrast are the tomograms' own.",
        )
        add_options(form, CtfOptions, leave_out=["defocus_file", *_OF_ACQUISITION, *leave_out])

    @property
    def _corrects_ctf(self) -> bool:
        return self.ctf_series.get() is not None or self.defocus_um.get() is not None

    def _imaging_settings(self) -> dict[str, Any]:
        if not self._corrects_ctf:
            return {}
        values, acquisition = read_options(self, CtfOptions), self._main_set.getAcquisition()
        if self.ctf_series.get() is not None:
            if values["defocus_um"] is not None:
                raise UserError("Give either CTF series or a defocus.")
            values["defocus_file"] = self._getExtraPath("halves")
        values.update({name: getattr(acquisition, get)() for name, get in _OF_ACQUISITION.items()})
        if any(values[name] is None for name in _OF_ACQUISITION):
            raise UserError(
                "The tomograms' acquisition lacks the voltage, the spherical aberration or the "
                "amplitude contrast, which the CTF needs. Import them with these."
            )
        values["phase_flipped"] = values["phase_flipped"] or bool(self._main_set.ctfCorrected())
        CtfOptions.from_mapping(values)
        return values

    def _offer_pairs(self) -> Offer:
        pairs = super()._offer_pairs()
        if self.ctf_series.get() is None:
            return pairs
        ctfs, work = self._read("ctf_series"), {}
        for ts_id, pair in pairs.work.items():
            text = _defocus_file(ctfs.items.get(ts_id), self.phase_shift_deg.get())
            if text or pair.problem:
                work[ts_id] = replace(pair, more={".defocus": text})
            elif ts_id in ctfs.items or not ctfs.is_open:
                work[ts_id] = replace(pair, problem=f"The CTF series have no defocus for {ts_id}.")
        return Offer(work, pairs.is_open or len(work) < len(pairs.work))

    def _link(self, work: Work) -> PairPaths:
        links = super()._link(work)
        for ending, text in (work.more or {}).items():
            Path(self._getExtraPath("halves", links.name + ending)).write_text(text)
        return links


class FillsWedge(CorrectsCtf):
    """Takes each tomogram's tilt range from its acquisition, unless the form has one."""

    command = "dewedge"
    _references = ["Wiedemann2024"]

    def _define_range_params(self, form: Any) -> None:
        line = form.addLine(
            "Tilt range (degrees)",
            help="Leave it empty to take each tomogram's own, from its acquisition. Either way it "
            "is checked against the tomogram's spectrum.",
        )
        line.addParam("tilt_min_deg", params.FloatParam, allowsNull=True, label="Lowest")
        line.addParam("tilt_max_deg", params.FloatParam, allowsNull=True, label="Highest")
        add_options(form, WedgeOptions, only=["trust_tilt_range"])

    def _imaging_settings(self) -> dict[str, Any]:
        if (self.tilt_min_deg.get() is None) != (self.tilt_max_deg.get() is None):
            raise UserError("Give both ends of the tilt range, or neither.")
        return {**super()._imaging_settings(), "trust_tilt_range": self.trust_tilt_range.get()}

    def _offer_pairs(self) -> Offer:
        pairs = super()._offer_pairs()
        return Offer(
            {name: self._with_range(one) for name, one in pairs.work.items()}, pairs.is_open
        )

    def _with_range(self, work: Work) -> Work:
        ts_id, own = work.source.getTsId(), work.source.getAcquisition()
        ranges = [(self.tilt_min_deg.get(), self.tilt_max_deg.get(), "The form")] + [
            (one.getAngleMin(), one.getAngleMax(), f"The acquisition of {ts_id}")
            for one in (own, self._main_set.getAcquisition())
            if one is not None
        ]
        known = [one for one in ranges if None not in one]
        try:
            if not known:
                raise UserError(f"The acquisition of {ts_id} has no tilt range. Give one.")
            text = "{}\n{}\n".format(*checked_range(*known[0]))
        except UserError as error:
            return replace(work, problem=work.problem or str(error))
        return replace(work, more={**(work.more or {}), ".tlt": text})


def _defocus_file(series: Series | None, phase_shift_deg: float) -> str:
    """Write a series' median. Scipion has Ångström and degrees, and no valid estimate below 0."""
    views = [
        v for v in (series.views if series else ()) if v.isEnabled() and (v.getDefocusU() or 0) > 0
    ]
    if not views:
        return ""
    defocus_um = statistics.median((v.getDefocusU() + v.getDefocusV()) / 2e4 for v in views)
    shifts = [view.getPhaseShift() or phase_shift_deg for view in views]
    return defocus_text(defocus_um, statistics.median(shifts))
