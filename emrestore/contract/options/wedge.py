"""The options of CTF correction, and of filling the missing wedge."""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal, Optional, Tuple

from emrestore.contract.errors import Problems
from emrestore.contract.imaging import checked_range
from emrestore.contract.options.base import Options, flag, option


@dataclass(frozen=True)
class CtfOptions(Options):
    """The CTF of half tomograms. Without a defocus it is left as it is."""

    defocus_um: Optional[float] = option(
        None,
        "Correct the CTF of this underfocus, which takes away the halos beside membranes.",
        within=(0, 50),
        unit="µm",
        label="Defocus",
    )
    defocus_file: Optional[Path] = option(
        None, "Take the defocus from IMOD's file, or from a folder with a NAME.defocus for each."
    )
    voltage_kv: float = option(
        300.0, "The microscope's.", within=(20, 3000), unit="kV", advanced=True, label="Voltage"
    )
    spherical_aberration_mm: float = option(
        2.7,
        "The microscope's.",
        within=(0, 20),
        unit="mm",
        advanced=True,
        label="Spherical aberration",
    )
    amplitude_contrast: float = option(
        0.07, "Its share of the contrast.", within=(0.01, 1), advanced=True
    )
    phase_shift_deg: float = option(
        0.0,
        "A phase plate's shift, unless the defocus file has it.",
        within=(0, 180),
        unit="degrees",
        advanced=True,
        label="Phase shift",
    )
    phase_flipped: bool = option(
        False, "The phases were corrected before reconstruction, as by ctfphaseflip.", advanced=True
    )
    deconvolution_strength: float = option(
        1.0,
        "The Wiener-like filter's, as in Warp and IsoNet. Lower is gentler.",
        within=(0, 2),
        advanced=True,
    )
    snr_falloff: float = option(
        1.0,
        "How fast that filter falls with frequency, as in Warp and IsoNet. Higher is smoother.",
        within=(0, 5),
        advanced=True,
        label="SNR falloff",
    )

    @property
    def has_defocus(self) -> bool:
        """Whether the CTF is to be corrected."""
        return self.defocus_um is not None or self.defocus_file is not None

    @property
    def ctf_is_in_loss(self) -> bool:
        """Whether training is to know of it."""
        return False

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if self.defocus_um is not None and self.defocus_file:
            problems.add("Give either --defocus-um or --defocus-file.")
        if self.defocus_um == 0 and not self.phase_shift_deg:
            problems.add(
                "--defocus-um 0 needs a --phase-shift-deg. Leave it out for no correction."
            )
        for field in () if self.has_defocus else fields(CtfOptions):
            if getattr(self, field.name) != field.default:
                problems.add(f"{flag(field.name)} needs --defocus-um or --defocus-file.")


@dataclass(frozen=True)
class WedgeOptions(CtfOptions):
    """Where the wedge lies."""

    tilt_range: Optional[Tuple[float, float]] = option(
        None,
        "The lowest and highest tilt of all the tomograms, in degrees. By default each has its "
        "own, from its tilt series or from its angles.",
    )
    trust_tilt_range: bool = option(
        False, "Go on although the spectrum shows the wedge elsewhere.", advanced=True
    )
    ctf_correction: Literal["loss", "filter"] = option(
        "loss",
        "With a defocus, train the network to undo the CTF, or apply the Wiener-like filter to its "
        "result. A trained model keeps its own way.",
        advanced=True,
        label="CTF correction",
    )

    @property
    def ctf_is_in_loss(self) -> bool:
        """Whether training is to know of the CTF."""
        return self.ctf_correction == "loss"

    def _check_together(self, problems: Problems) -> None:
        super()._check_together(problems)
        if self.tilt_range:
            with problems.gather():
                checked_range(*self.tilt_range, "--tilt-range")
