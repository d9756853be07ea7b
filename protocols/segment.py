"""Applying a segmentation model."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import emtable
import numpy as np
from pyworkflow.object import Set
from pyworkflow.protocol import params
from tomo.constants import BOTTOM_LEFT_CORNER
from tomo.objects import Coordinate3D, SetOfCoordinates3D, SetOfTomoMasks, TomoMask

from emrestore.contract import positions
from emrestore.contract.errors import UserError
from emrestore.contract.jobs import Record, read_record
from emrestore.contract.options.base import PredictionOptions
from emrestore.contract.options.scoring import TruthOptions
from emrestore.contract.options.segmentation import DetectionOptions, HoldOutOptions, LabelOptions
from emrestore.contract.options.training import CheckOptions
from emrestore.contract.overlays import class_lines
from emrestore.contract.positions import POSITIONS_ENDING, Positions
from emrestore_plugin.conversion import file_name, path_of, read_set
from emrestore_plugin.engine import run_engine
from emrestore_plugin.forms import add_options, checked_options, in_form_words
from emrestore_plugin.protocols.base import Offer, Work, shortened
from emrestore_plugin.protocols.images_input import pixel_size_nm
from emrestore_plugin.protocols.labels_input import NO_LABELS, LabelsInput


class ProtEmrestoreSegment(LabelsInput):
    """Segments tomograms, stacks or micrographs with a model, and detects the particles.

    It follows a set that is still growing. Given true labels, it also scores the result.
    """

    _label = "segment"
    _possibleOutputs = {"masks": SetOfTomoMasks, "coordinates": SetOfCoordinates3D}
    _references = ["Buchholz2021"]
    output_name = "masks"

    def _defineParams(self, form: Any) -> None:
        form.addSection("Input")
        about = "Tomograms, stacks or micrographs, restored as those in training were."
        self._define_images(form, pointerClass="SetOfTomograms,SetOfMicrographs", help=about)
        self._define_model_field(form, 'From "segment train" or "import model".')
        add_options(form, LabelOptions, only=["zero_background"])
        add_options(form, DetectionOptions)
        add_options(form, HoldOutOptions, leave_out=["hold_out"])
        add_options(form, PredictionOptions)
        form.addSection("Score")
        self._define_labels(form, "True labels", "What to score against.", optional=True)
        line = form.addLine(
            "Rows to score",
            condition=f"labels_from != {NO_LABELS}",
            help="From the first row of y, counted from 0, to just before the second. Leave out "
            "the rows that were trained on. Empty means all.",
        )
        line.addParam("first_row", params.IntParam, allowsNull=True, label="From")
        line.addParam("stop_row", params.IntParam, allowsNull=True, label="To")
        self._define_compute_params(form)

    def _segment_settings(self) -> dict[str, Any]:
        values, model = checked_options(self, DetectionOptions), self.model.get()
        memory = checked_options(self, PredictionOptions)
        allowed = self.allow_other_voxel_size.get()
        checks = CheckOptions(self.images.get().getSamplingRate() or None, allowed)
        model.check_suits(checks, self._kind(), "segment")
        values.update(allow_other_voxel_size=allowed, zero_background=self.zero_background.get())
        return {**values, **memory, "model": model.getFileName(), "kind": self._kind()}

    def _score_settings(self) -> dict[str, Any]:
        first, stop = self.first_row.get(), self.stop_row.get()
        rows = None if first is None and stop is None else (first or 0, stop or 2**31)
        values = {**self._label_settings(), "rows": rows}
        TruthOptions.from_mapping(values)
        return values

    def _settings(self) -> dict[str, Any]:
        return {**self._segment_settings(), "score": self._score_settings()}

    def _offer(self) -> Offer:
        return self._with_labels(self._offer_images()).also_reading(self.model.get().getFileName())

    def _process(self, name: str, work: Work) -> Any:
        mask = self._result_file(name, "mask", work)
        values: dict[str, Any] = {"input": work.files[0], "output": mask, "overwrite": True}
        values["pixel_size_nm"] = pixel_size_nm(work)
        (record,) = run_engine(self, "segment", name, **values, **self._segment_settings()).items
        folder = Path(self._getExtraPath("scores", name))
        shutil.rmtree(folder, ignore_errors=True)
        if work.detail:
            truth = work.detail.placed(folder, "truth")
            roles = ["candidates", "particles"] if POSITIONS_ENDING.search(truth.name) else ["mask"]
            results = [record.outputs[role] for role in roles]
            values.update(input=results, output=folder, image=work.files[0])
            values["kind"] = "volume" if record.figures["axes"] == 3 else "images"
            run_engine(
                self, "score", f"{name}_score", labels=truth, **values, **self._score_settings()
            )
        if self._kind() != "volume":
            return self._restored(work, mask)
        self._add_coordinates(work.source, self._particles(name, record))
        result = TomoMask()
        result.copy(self._restored(work, mask), copyId=False)
        result.setVolName(work.source.getFileName())
        return result

    def _new_set(self, name: str) -> Any:
        if name == "coordinates":
            output = SetOfCoordinates3D.create(self._getPath(), prefix=name)
            output.setPrecedents(self.images)
            output.setSamplingRate(self.images.get().getSamplingRate())
            return output
        if name != self.output_name or self._kind() != "volume":
            return super()._new_set(name)
        output = SetOfTomoMasks.create(self._getPath(), prefix=name)
        output.copyInfo(self.images.get())
        return output

    def _add_coordinates(self, tomogram: Any, particles: Positions) -> None:
        if not len(particles):
            return
        with self._lock:
            output: Any = getattr(self, "coordinates", None)
            is_new = output is None
            if is_new:
                output = self._new_set("coordinates")
            else:
                output.enableAppend()
            if not output.getSize():
                # A box of three radii leaves room around the particle.
                output.setBoxSize(2 * round(1.5 * float(np.median(particles.radii))))
            coordinate = Coordinate3D()
            coordinate.setVolume(tomogram)
            for point, label, score in zip(particles.points, particles.labels, particles.scores):
                coordinate.cleanObjId()
                coordinate.setPosition(*point[::-1].tolist(), BOTTOM_LEFT_CORNER)
                coordinate.setGroupId(int(label))
                coordinate.setScore(float(score))
                output.append(coordinate)
            output.write()
            self._updateOutputSet("coordinates", output, Set.STREAM_OPEN)
            if is_new:
                self._defineSourceRelation(self.images, output)

    def _keep_current(self, offer: Offer) -> None:
        super()._keep_current(offer)
        if self.hasAttribute("coordinates"):
            rows = self.coordinates.iterItems()
            box = self.coordinates.getBoxSize()
            self._refill("coordinates", [r.clone() for r in rows if r.getTomoId() in self._taken])
            self.coordinates.setBoxSize(box)

    def _particles(self, name: str, record: Record) -> Positions:
        """Read the engine's STAR file, which is found from the run, in case the project moved."""
        classes = record.figures["classes"]
        if not any(one["particles"] for one in classes.values()):
            return Positions.at([])
        path = self._getExtraPath(f"{name}_particles.star")
        try:
            rows = emtable.Table(fileName=path, tableName="particles", guessType=False)
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from error
        labels = [row.get(positions.LABEL_COLUMN) for row in rows]
        radii = [classes[label]["radius"] for label in labels]
        if not record.figures["from_positions"]:
            sizes = [float(row.get(positions.SIZE_COLUMN)) for row in rows]
            radii = positions.ball_radii(sizes, record.figures["axes"])
        return Positions.at(
            [[float(row.get(column, 0)) for column in positions.PLAIN_COLUMNS] for row in rows],
            list(map(int, labels)),
            radii,
            scores=[float(row.get(positions.SCORE_COLUMN)) for row in rows],
        )

    def records(self) -> dict[str, Record]:
        """Give the engine's record of each item, by name."""
        return {
            name: read_record(Path(self._getExtraPath(f"{file_name(name)}_mask.result.json")))
            for name in self._published()
        }

    def score_records(self, name: str) -> list[Path]:
        """Give an item's scores, if any: that of its mask, or of its candidates and particles."""
        return sorted(Path(self._getExtraPath("scores", file_name(name))).glob("*.score.json"))

    def _score_lines(self, name: str) -> list[str]:
        """Describe the output, with the best size filter from among all the candidates."""
        scores = [read_record(path).figures for path in self.score_records(name)]
        if not (scores and all("classes" in figures for figures in scores)):
            return []
        for label, one in scores[-1]["classes"].items():
            one["objects"]["best"] = scores[0]["classes"][label]["objects"]["best"]
        return [f"{name}, {line}" for line in class_lines(scores[-1])]

    def overlay(self, name: str) -> tuple[Path, Path, Positions]:
        """Give an item's image, its mask and its particles."""
        image, mask = (read_set(one).items[name] for one in (self.images.get(), self.masks))
        particles = self._particles(file_name(name), self.records()[name])
        return path_of(image.getFileName()), path_of(mask.getFileName()), particles

    def _summary(self) -> list[str]:
        records = self.records()
        found = sum(c["particles"] for r in records.values() for c in r.figures["classes"].values())
        notes = dict.fromkeys(note for one in records.values() for note in one.figures["notes"])
        scores = [line for name in records for line in self._score_lines(name)]
        first = f"{len(records)} item(s) segmented, with {found} objects."
        lines = [
            in_form_words(self, line) for line in (*shortened(list(notes)), *shortened(scores))
        ]
        return [first, *lines, *self._failure_summary()]

    def _methods(self) -> list[str]:
        records = list(self.records().values())
        if not records:
            return []
        sizes = " and ".join(str(one["min_size"]) for one in records[0].figures["classes"].values())
        threshold = self.threshold.get() or "Otsu's threshold"
        return [
            f"{len(records)} item(s) were segmented with emrestore {records[0].version}. As in "
            f"[Buchholz2021], objects are the connected components above {threshold} that have at "
            f"least {sizes} voxels."
        ]
