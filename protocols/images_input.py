"""Protocols that take micrographs, tilt series or volumes, and give the same back."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pyworkflow.protocol import params
from tomo.objects import SetOfTiltSeries, SetOfTomograms, Tomogram

from emrestore.contract.image_names import MRC_ENDING, ending_of
from emrestore_plugin.conversion import Series, path_of, read_set
from emrestore_plugin.protocols.base import Offer, ProtEmrestoreBase, Work

IMAGE_SETS = "SetOfMicrographs,SetOfTomograms,SetOfTiltSeries"


class ImagesInput(ProtEmrestoreBase):
    """Adds a field for a set of images of any kind, and makes output sets like it."""

    failed_name = "failed_images"

    def _define_images(self, form: Any, name: str = "images", **param: Any) -> None:
        about = "Micrographs, tilt series, or tomograms and other stacks."
        defaults = {"label": "Images", "help": about, "pointerClass": IMAGE_SETS, "important": True}
        form.addParam(name, params.PointerParam, **{**defaults, **param})

    def _define_in_3d(self, form: Any) -> None:
        form.addParam(
            "in_3d",
            params.BooleanParam,
            default=True,
            label="Take stacks as volumes?",
            help="Yes works in 3D on tomograms and stacks. Say no if their slices are thick or "
            "not aligned. Micrographs and tilt series are always taken image by image.",
        )

    def _chosen_kind(self) -> str:
        """Give the engine's `kind`, for a form that has `_define_in_3d`."""
        return "volume" if self.in_3d.get() and self._kind() == "volume" else "images"

    def _offer_images(self, name: str = "images") -> Offer:
        """Offer each item of a set, with its file first in `files`."""
        snapshot = self._read(name)
        work = {item_name: _work(item_name, item) for item_name, item in snapshot.items.items()}
        return Offer(work, snapshot.is_open)

    def _kind(self, name: str = "images") -> str:
        """Give the engine's `kind` for a set's files."""
        given = getattr(self, name).get()
        if isinstance(given, SetOfTiltSeries):
            return "tilt-series"
        return "volume" if isinstance(given, SetOfTomograms) else "images"

    def _result_file(self, name: str, tag: str, work: Work) -> Path:
        """Give a result's place, with the extension of its input's format."""
        source = work.files[0]
        ending = ending_of(source).lower()
        if MRC_ENDING.search(source.name):
            ending = ".mrcs" if ending.startswith(".mrcs") else ".mrc"
        return Path(self._getExtraPath(f"{name}_{tag}{ending}"))

    def _restored(self, work: Work, path: Path) -> Any:
        """Give a copy of the input item that points at `path`, and not at noisy halves."""
        item = work.source.clone()
        for image in item.views if isinstance(item, Series) else [item]:
            image.setLocation(image.getIndex(), str(path))
            if isinstance(item, Series):
                image.getOddEven().clear()
            elif isinstance(item, Tomogram):
                image.setHalfMaps([])
        return item

    def _new_set(self, name: str) -> Any:
        given = self.images.get()
        output = type(given).create(self._getPath(), prefix=name)
        output.copyInfo(given)
        return output


class RestoresImages(ImagesInput):
    """A protocol whose output is its `images`, restored. The image viewer shows such runs."""

    def beforeAndAfter(self) -> dict[str, tuple[Path, Path]]:
        """Give each result's input file and its own, by name."""
        output = getattr(self, self.output_name, None)
        if output is None:
            return {}
        before = read_set(self.images.get()).items
        return {
            name: (path_of(before[name].getFileName()), path_of(item.getFileName()))
            for name, item in read_set(output).items.items()
            if name in before
        }


def _work(name: str, item: Any) -> Work:
    views = item.views if isinstance(item, Series) else [item]
    paths = list(dict.fromkeys(path_of(view.getFileName()) for view in views))
    problem = ""
    if len(paths) > 1:
        problem = f"The views of {name} are in {len(paths)} files. Stack them in one."
    elif not paths[0].is_file():
        problem = f"{paths[0]} does not exist."
    return Work(paths, item, problem=problem)


def pixel_size_nm(work: Work) -> float | None:
    """Give the pixel size that Scipion has for an item, which its file may lack."""
    item = work.source.series if isinstance(work.source, Series) else work.source
    return item.getSamplingRate() / 10 if item.getSamplingRate() else None
