"""A trained model as a Scipion object."""

from __future__ import annotations

from typing import Any, Mapping

from pwem.objects import EMFile
from pyworkflow.object import Float, String


class EmrestoreModel(EMFile):
    """A trained restoration model."""

    def __init__(self, filename: str | None = None, **kwargs: Any) -> None:
        super().__init__(filename, **kwargs)
        self._method = String()
        self._preset = String()
        self._voxel_size_angstrom = Float()
        self._snr_gain_db = Float()

    @classmethod
    def from_figures(cls, filename: str, figures: Mapping[str, Any]) -> EmrestoreModel:
        """Describe a model file by the figures of the engine's record."""
        model = cls(filename)
        model._method.set(figures["method"])
        model._preset.set(figures["options"].get("preset"))
        model._voxel_size_angstrom.set(figures["voxel_size_angstrom"])
        model._snr_gain_db.set(figures["snr"]["gain"]["db"] if figures["snr"] else None)
        return model

    @property
    def voxel_size_angstrom(self) -> float | None:
        """The voxel size that the model was trained at, if it is known."""
        size: float | None = self._voxel_size_angstrom.get()
        return size

    def __str__(self) -> str:
        preset, size, gain = self._preset.get(), self.voxel_size_angstrom, self._snr_gain_db.get()
        parts = [
            {"cryocare": "cryoCARE"}.get(self._method.get(), str(self._method.get())),
            f"{preset} preset" if preset else "imported",
            f"{size:.2f} Å/px" if size else "unknown voxel size",
            "quality not measured" if gain is None else f"SNR {gain:+.1f} dB",
        ]
        return f"Restoration model ({', '.join(parts)})"
