"""The viewer of a segmentation run."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping

from matplotlib.image import imread
from matplotlib.widgets import Slider
from pyworkflow.gui.plotter import Plotter
from pyworkflow.protocol import params
from pyworkflow.viewer import DESKTOP_TKINTER, ProtocolViewer

from emrestore.contract.image_names import natural_key
from emrestore.contract.overlays import class_colour, rings, tinted
from emrestore.contract.positions import Positions
from emrestore_plugin.protocols import ProtEmrestoreSegment
from emrestore_plugin.viewers.slices import BeforeAndAfter


class EmrestoreOverlayViewer(ProtocolViewer):
    """Shows each mask and its particles on their image, and their scores."""

    _label = "segmentation"
    _targets = [ProtEmrestoreSegment]
    _environments = [DESKTOP_TKINTER]

    def _defineParams(self, form: Any) -> None:
        self._records = self.protocol.records()
        form.addSection("Results")
        if not self._records:
            form.addParam("nothing", params.LabelParam, label="There is no result yet.")
            return
        names = sorted(self._records, key=natural_key)
        form.addParam("image", params.EnumParam, choices=names, default=0, label="Image")
        about = "A colour for each class. The wheel moves through a stack."
        form.addParam("overlay", params.LabelParam, label="Mask and particles", help=about)
        if any(map(self.protocol.score_records, names)):
            about = "What was found, missed and false, and the curve over the size threshold."
            form.addParam("score", params.LabelParam, label="Precision and recall", help=about)

    def _getVisualizeDict(self) -> dict[str, Any]:
        views = {"overlay": self._overlay, "score": self._score}
        return {name: view for name, view in views.items() if self.getParam(name)}

    def _overlay(self, _name: str) -> list[Any]:
        name = self.getEnumText("image")
        image, mask, particles = self.protocol.overlay(name)
        return [Overlay(name, image, mask, particles, self._records[name].figures)]

    def _score(self, _name: str) -> list[Any]:
        name = self.getEnumText("image")
        records = self.protocol.score_records(name)
        if not records:
            return [self.errorMessage(f"{name} has no true labels.", title="No score")]
        plotter = Plotter(figsize=(12, 6.5), windowTitle=name)
        plotter.tightLayoutOn = False
        axes = plotter.figure.add_axes([0, 0, 1, 1])
        axes.imshow(imread(records[0].with_suffix(".png")))
        axes.set_axis_off()
        return [plotter]


class Overlay(BeforeAndAfter):
    """An image beside itself with its mask in colour, and a ring for each particle."""

    def __init__(
        self, title: str, image: Path, mask: Path, particles: Positions, figures: Mapping[str, Any]
    ) -> None:
        self.tint: Any = None
        super().__init__(title, image, mask, titles=("Input", "Mask and particles"))
        self._labels, self._is_volume = list(map(int, figures["classes"])), figures["axes"] == 3
        self._particles = [particles[particles.labels == label] for label in self._labels]
        panel = self.panels[1]
        self.tint = panel.imshow([[[0, 0, 0, 0]]], origin="lower", interpolation="nearest")
        self.rings = [
            panel.plot([], [], color=class_colour(index), linewidth=1, label=f"class {label}")[0]
            for index, label in enumerate(self._labels)
        ]
        panel.legend(loc="upper right", fontsize=8)
        self.contrast.ax.set_position((0.2, 0.03, 0.27, 0.04))
        self.opacity = Slider(
            self.figure.add_axes([0.63, 0.03, 0.27, 0.04]), "Mask", 0, 1, valinit=0.35
        )
        self.opacity.on_changed(self._draw)
        self._choose_plane()

    def _read(self, axis: int, index: int, sides: list[slice]) -> list[Any]:
        image, self._mask = super()._read(axis, index, sides)
        self._place = axis, index
        return [image, image]

    def _draw(self, changed: Any) -> None:
        super()._draw(changed)
        if self.tint is not None:
            self.tint.set_data(tinted(self._mask, self._labels, self.opacity.val))
            self.tint.set_extent(self.images[1].get_extent())
            for line, particles in zip(self.rings, self._particles):
                line.set_data(*rings(particles, *self._place, self._is_volume))
