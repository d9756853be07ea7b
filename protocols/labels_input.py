"""Protocols that take labels: a set of masks, a set of coordinates, or files."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Sequence

import numpy as np
from pyworkflow.protocol import params
from tomo.constants import BOTTOM_LEFT_CORNER, SCIPION

from emrestore.contract.errors import Problems, UserError
from emrestore.contract.image_names import ending_of, find_images, find_partners, stem_of
from emrestore.contract.options.segmentation import LabelOptions
from emrestore.contract.positions import FIRST_CLASS, LABELS_ENDING, Grid, Positions, star_text
from emrestore_plugin.conversion import link
from emrestore_plugin.forms import add_options, checked_options
from emrestore_plugin.protocols.base import Offer, Work
from emrestore_plugin.protocols.images_input import ImagesInput

MASKS, COORDINATES, FILES, NO_LABELS = range(4)


@dataclass(frozen=True)
class Labels:
    """One item's labels: a file, or the text of a STAR file."""

    path: Path | None = None
    star: str = ""

    def placed(self, folder: Path, stem: str) -> Path:
        """Put them in a folder under their item's name, by which the engine pairs them."""
        if self.path:
            return link(self.path, folder / f"{stem}{ending_of(self.path)}")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{stem}.star").write_text(self.star, "utf-8")
        return folder / f"{stem}.star"


class LabelsInput(ImagesInput):
    """Adds fields for the labels of `images`."""

    def _define_labels(self, form: Any, label: str, help: str, optional: bool) -> None:
        form.addParam(
            "labels_from",
            params.EnumParam,
            choices=["a set of masks", "a set of coordinates", "files", *["none"] * optional],
            default=NO_LABELS if optional else MASKS,
            label=label,
            help=help,
        )
        form.addParam(
            "label_masks",
            params.PointerParam,
            pointerClass="SetOfTomograms,SetOfMicrographs",
            condition=f"labels_from == {MASKS}",
            label="Masks",
            help="Tomogram masks, or labels imported as images. They are paired with the images "
            "by name. 0 is unlabelled, 1 is the background, and 2 and up are classes.",
        )
        form.addParam(
            "label_coordinates",
            params.PointerParam,
            pointerClass="SetOfCoordinates3D",
            condition=f"labels_from == {COORDINATES}",
            label="Coordinates",
            help="Pick all the particles of one region. The box that holds a tomogram's picks is "
            "taken as background. They may come from tomograms at another binning.",
        )
        form.addParam(
            "groups_are_classes",
            params.BooleanParam,
            default=False,
            condition=f"labels_from == {COORDINATES}",
            label="Groups are classes",
            help="Yes makes the lowest group class 2, the next class 3, and so on.",
        )
        form.addParam(
            "label_files",
            params.PathParam,
            condition=f"labels_from == {FILES}",
            label="Files",
            help="A file, a folder or a pattern: a mask, a STAR file or an IMOD model for each "
            "labelled image, paired by name.",
        )
        positions = f"labels_from in ({COORDINATES}, {FILES})"
        add_options(form, LabelOptions, only=["radius"], condition=positions)
        files = f"labels_from == {FILES}"
        add_options(form, LabelOptions, only=["positions_pixel_angstrom"], condition=files)

    def _label_settings(self) -> dict[str, Any]:
        values = checked_options(self, LabelOptions)
        values = {name: value for name, value in values.items() if self.evalParamCondition(name)}
        if self.labels_from.get() == COORDINATES and values["radius"] is None:
            raise UserError("Give the particles' --radius, in voxels of these tomograms.")
        return values

    def _with_labels(self, images: Offer) -> Offer:
        """Give each image that has labels those as its `detail`."""
        source = self.labels_from.get()
        if source == NO_LABELS or not images.work:
            return images
        if source == COORDINATES:
            found = self._picks(images)
        else:
            files = self._label_files() if source == FILES else self._mask_files()
            partners = find_partners(list(files), list(images.work))
            if images.is_open and len(images.work) == 1:
                # The one image so far need not be the one that is labelled.
                partners = [0 if name in images.work else None for name in files]
            names = [None if index is None else list(images.work)[index] for index in partners]
            found = {name: Labels(path) for name, path in zip(names, files.values()) if name}
            if len(found) < len(list(filter(None, names))):
                raise UserError("Two of the labels have the name of one image. Join them.")
        if not (found or images.is_open):
            raise UserError("None of the labels has the name of one of the images.")
        work = {name: _labelled(one, found.get(name)) for name, one in images.work.items()}
        return Offer(work, images.is_open)

    def _mask_files(self) -> dict[str, Path]:
        masks = self._offer_images("label_masks")
        if masks.is_open:
            raise UserError("The masks are still being written. Wait until they are complete.")
        return {name: work.files[0] for name, work in masks.work.items()}

    def _label_files(self) -> dict[str, Path]:
        given, problems = self.label_files.get("").strip(), Problems()
        if not given:
            raise UserError("Give the --label-files.")
        paths = find_images([Path(given).expanduser()], "--label-files", problems, LABELS_ENDING)
        problems.raise_any()
        if len(set(map(stem_of, paths))) < len(paths):
            raise UserError("Two of the --label-files have the same name. Give a pattern.")
        return {stem_of(path): path for path in paths}

    def _picks(self, images: Offer) -> dict[str, Labels]:
        picks = self.label_coordinates.get()
        if self._kind() != "volume":
            raise UserError("Coordinates label tomograms or stacks. Give masks or files.")
        groups = sorted(picks.getUniqueValues("_groupId"), key=lambda group: group or 0)
        tomograms, found = picks.getPrecedentsInvolved(), {}
        for ts_id, index in zip(tomograms, _partners(list(tomograms), list(images.work))):
            if index is None:
                continue
            name, picked = list(images.work)[index], picks.getPrecedent(ts_id).clone()
            image = images.work[name].source
            rows = [
                (
                    *one.getPosition(SCIPION),
                    groups.index(one.getGroupId()),
                    *one.getPosition(BOTTOM_LEFT_CORNER),
                )
                for one in picks.iterCoordinates(picked)
            ]
            table, size = np.array(rows, float), image.getSamplingRate()
            points = table[:, 4:]
            if picked.getDim() != image.getDim():
                angstroms = table[:, :3] * picked.getSamplingRate()
                points = (angstroms - image.getShiftsFromOrigin()) / size
            labels = FIRST_CLASS + table[:, 3] * self.groups_are_classes.get()
            positions, grid = Positions.at(points[:, ::-1], labels), Grid(image.getDim()[::-1])
            positions.check_inside(grid.shape, "the coordinates", name)
            found[name] = Labels(star=star_text(positions, name, grid))
        return found


def _partners(ts_ids: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Picks belong to a tsId, so one lone name is not taken for another."""
    if len(ts_ids) == len(names) == 1:
        return [0 if ts_ids[0] in names[0] or names[0] in ts_ids[0] else None]
    return find_partners(ts_ids, names)


def _labelled(work: Work, labels: Labels | None) -> Work:
    if labels is None:
        return work
    files = [*work.files, *filter(None, [labels.path])]
    digest = hashlib.sha256(labels.star.encode()).hexdigest()
    return replace(work, files=files, detail=labels, more=digest)
