"""The viewer of a run that restores images."""

from __future__ import annotations

from typing import Any

from pyworkflow.protocol import params
from pyworkflow.viewer import DESKTOP_TKINTER, ProtocolViewer

from emrestore.contract.image_names import natural_key
from emrestore_plugin.protocols.images_input import RestoresImages
from emrestore_plugin.viewers.slices import BeforeAndAfter


class EmrestoreImagesViewer(ProtocolViewer):
    """Shows each restored image, tilt series or volume beside its input."""

    _label = "restored images"
    _targets = [RestoresImages]
    _environments = [DESKTOP_TKINTER]

    def _defineParams(self, form: Any) -> None:
        self._files = self.protocol.beforeAndAfter()
        form.addSection("Results")
        if not self._files:
            form.addParam("nothing", params.LabelParam, label="There is no result yet.")
            return
        names = sorted(self._files, key=natural_key)
        form.addParam("image", params.EnumParam, choices=names, default=0, label="Image")
        about = "Side by side, with one zoom and one grey scale. The wheel moves through a stack."
        form.addParam("sides", params.LabelParam, label="Before and after", help=about)
        about = "Adds what was taken away, which should show noise or blur and no lost structure."
        form.addParam("difference", params.LabelParam, label="With their difference", help=about)

    def _getVisualizeDict(self) -> dict[str, Any]:
        return dict.fromkeys(("sides", "difference") if self._files else (), self._show)

    def _show(self, view: str) -> list[Any]:
        name = self.getEnumText("image")
        return [BeforeAndAfter(name, *self._files[name], difference=view == "difference")]
