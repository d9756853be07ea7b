"""A trained model as a Scipion object."""

from __future__ import annotations

from typing import Any, Mapping

from pwem.objects import EMFile
from pyworkflow.object import Boolean, Float, Integer, String

from emrestore.contract.checks import check_voxel_sizes
from emrestore.contract.errors import UserError
from emrestore.contract.options.training import CheckOptions

_METHODS = {
    "cryocare": ("cryoCARE", "Buchholz2019"),
    "cryocare-pairs": ("cryoCARE on image pairs", "Buchholz2019"),
    "cryocare-tilts": ("cryoCARE on neighbouring tilts", "Buchholz2019"),
    "dewedge": ("dewedge", "Wiedemann2024"),
    "care": ("CARE", "Buchholz2021"),
    "noise2void": ("Noise2Void", "Krull2019"),
    "segment": ("segmentation", "Buchholz2021"),
    "fit-trec": ("FIT: TRec", "Buchholz2021"),
    "fit-sres": ("FIT: SRes", "Buchholz2021"),
}
_PROTOCOLS = {
    "cryocare": "cryoCARE predict",
    "dewedge": "dewedge predict",
    "segment": "segment",
    "fit-trec": "FIT reconstruct",
    "fit-sres": "FIT super-resolution",
}


class EmrestoreModel(EMFile):
    """A trained restoration model."""

    def __init__(self, filename: str | None = None, **kwargs: Any) -> None:
        super().__init__(filename, **kwargs)
        self._method = String()
        self._preset = String()
        self._axes = Integer()
        self._voxel_size_angstrom = Float()
        self._snr_gain_db = Float()
        self._corrects_ctf = Boolean(False)

    @classmethod
    def from_figures(cls, filename: str, figures: Mapping[str, Any]) -> EmrestoreModel:
        """Describe a model file by the figures of the engine's record."""
        model = cls(filename)
        model._method.set(figures["method"])
        model._axes.set(
            figures["architecture"].get("axes", 2 if figures["method"][:4] == "fit-" else 3)
        )
        model._preset.set(figures["options"].get("preset"))
        model._voxel_size_angstrom.set(figures["voxel_size_angstrom"])
        model._snr_gain_db.set(figures["snr"]["gain"]["db"] if figures["snr"] else None)
        model._corrects_ctf.set(bool(figures["wedge"] and figures["wedge"]["corrects_ctf"]))
        return model

    @property
    def method(self) -> str:
        """The engine's name of the method that trained it."""
        return str(self._method.get("cryocare"))

    @property
    def corrects_ctf(self) -> bool:
        """Whether it needs each tomogram's defocus."""
        return bool(self._corrects_ctf.get())

    @property
    def voxel_size_angstrom(self) -> float | None:
        """The voxel size that the model was trained at, if it is known."""
        size: float | None = self._voxel_size_angstrom.get()
        return size

    @property
    def method_name(self) -> str:
        """What the method that trained it is called."""
        return _METHODS[self.method][0]

    @property
    def reference(self) -> str:
        """The key of that method's paper."""
        return _METHODS[self.method][1]

    def check_method(self, method: str) -> None:
        """Refuse a model that another protocol applies than the one for that method."""
        own, wanted = (_PROTOCOLS.get(m, "denoise images") for m in (self.method, method))
        if own != wanted:
            raise UserError(f'This is a {self.method_name} model. Use it in "{own}".')

    def check_suits(self, checks: CheckOptions, kind: str, method: str = "for images") -> None:
        """Refuse an input, of the engine's `kind`, that the model is not for."""
        self.check_method(method)
        if self._axes.get() == 3 and kind != "volume":
            raise UserError("This model was trained in 3D, so it needs tomograms or stacks.")
        sizes = {"The input": checks.voxel_size_angstrom, "the model": self.voxel_size_angstrom}
        check_voxel_sizes(sizes, checks)

    def __str__(self) -> str:
        preset, size, gain = self._preset.get(), self.voxel_size_angstrom, self._snr_gain_db.get()
        quality = "quality not measured" if gain is None else f"SNR {gain:+.1f} dB"
        parts = [
            self.method_name,
            f"{preset} preset" if preset else "imported",
            f"{size:.2f} Å/px" if size else "unknown voxel size",
            quality if self._method.get() == "cryocare" else f"{self._axes.get()}D",
            *["corrects the CTF"] * self.corrects_ctf,
        ]
        return f"Restoration model ({', '.join(parts)})"
