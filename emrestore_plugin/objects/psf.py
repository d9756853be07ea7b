"""A measured PSF as a Scipion object."""

from __future__ import annotations

from typing import Any, Mapping

from pwem.objects import EMFile
from pyworkflow.object import Boolean, Float, Integer


class EmrestorePsf(EMFile):
    """The blur and the noise of an SEM, in the file that `emrestore psf` writes."""

    def __init__(self, filename: str | None = None, **kwargs: Any) -> None:
        super().__init__(filename, **kwargs)
        self._sigma_px = Float()
        self._sigma_nm = Float()
        self._edges = Integer()
        self._astigmatic = Boolean()
        self._rough = Boolean()

    @classmethod
    def from_figures(cls, filename: str, figures: Mapping[str, Any]) -> EmrestorePsf:
        """Describe a PSF file by its fields."""
        psf = cls(filename)
        psf._sigma_px.set(figures["gaussian_sigma_px"])
        psf._sigma_nm.set(figures["gaussian_sigma_nm"])
        psf._edges.set(figures["edges"])
        psf._astigmatic.set(figures["elliptical"] is not None)
        psf._rough.set(not figures["on_target"])
        return psf

    def __str__(self) -> str:
        nm = self._sigma_nm.get()
        parts = [
            f"sigma {self._sigma_px.get(0):.2f} px" + (f" or {nm:.3g} nm" if nm else ""),
            "astigmatic" if self._astigmatic else "",
            f"{self._edges.get()} edges",
            "rough" if self._rough else "",
        ]
        return f"SEM PSF ({', '.join(filter(None, parts))})"
