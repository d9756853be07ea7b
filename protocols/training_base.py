"""What the training protocols share: their model's records, and training on sets of images."""

from __future__ import annotations

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping, Sequence

from pyworkflow.protocol import params

from emrestore.contract.errors import UserError
from emrestore.contract.image_names import ending_of
from emrestore.contract.jobs import Record, read_record
from emrestore.contract.options.training import CheckOptions, TrainingOptions
from emrestore.contract.plots import noise_text
from emrestore_plugin.conversion import file_name, link
from emrestore_plugin.engine import run_engine
from emrestore_plugin.forms import add_options, checked_options, read_options
from emrestore_plugin.objects import EmrestoreModel
from emrestore_plugin.protocols.base import Offer, ProtEmrestoreBase, Work
from emrestore_plugin.protocols.images_input import ImagesInput

MODEL = "(model)"  # The one real item. No tsId has brackets.


def choose_for_training(items: Offer, wanted: int | None) -> tuple[dict[str, Work], Offer]:
    """Give the first `wanted` sound items, and an offer of the bad ones. It is open if too few."""
    if wanted is not None and wanted < 1:
        raise UserError('"Train on the first" must be at least 1, or empty.')
    chosen = dict([item for item in items.work.items() if not item[1].problem][:wanted])
    if len(chosen) == wanted:
        return chosen, Offer()
    # Items that are known to be bad stop a launch, unless enough others are there.
    return chosen, Offer({n: work for n, work in items.work.items() if work.problem}, items.is_open)


class TrainsModel(ProtEmrestoreBase):
    """A protocol whose output is a model. The training viewer shows such runs."""

    _possibleOutputs = {"model": EmrestoreModel}
    output_name, command = "model", "train"

    def _define_start_model(self, form: Any) -> None:
        form.addParam(
            "start_model",
            params.PointerParam,
            pointerClass="EmrestoreModel",
            allowsNull=True,
            label="Fine-tune (optional)",
            help="Start from this model's weights.",
        )

    def _start_files(self) -> list[Path]:
        start = self.start_model.get()
        return [] if start is None else [Path(start.getFileName())]

    def _train_on(self, **files: Any) -> EmrestoreModel:
        extra = Path(self._getExtraPath())
        outcome = run_engine(
            self, self.command, "train", output=extra, overwrite=True, **files, **self._settings()
        )
        figures = outcome.model.figures if outcome.model else {}
        return EmrestoreModel.from_figures(str(extra / "model.safetensors"), figures)

    def curve(self) -> list[list[Any]]:
        """Give the loss curve so far."""
        log = Path(self._getExtraPath("progress.jsonl"))
        # What follows the last line end is still being written.
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [list(json.loads(line).values()) for line in lines]

    def figures(self) -> dict[str, Any]:
        """Give the figures of the trained model, or none while there is no model."""
        path = Path(self._getExtraPath("model.training.json"))
        record = read_record(path) if path.exists() else Record("")
        # A record whose curve is not the log's belongs to a model that is being replaced.
        is_current = record.figures.get("curve") == self.curve()
        return {**record.figures, "version": record.version} if is_current else {}

    def _progress_line(self) -> str:
        curve = self.curve()
        return f"Step {curve[-1][0]}, loss {curve[-1][1]:.4f}." if curve else "No model yet."


@dataclass(frozen=True)
class Example:
    """One item's files, by the engine's option that takes them, and perhaps its tilt angles."""

    files: Mapping[str, Sequence[Path]]
    angles_deg: Sequence[float] = ()


class TrainsOnImages(TrainsModel, ImagesInput):
    """A subclass gives `_examples`: work whose `detail` is an `Example`."""

    def _examples(self) -> Offer:
        raise NotImplementedError

    def _define_training(self, form: Any, leave_out: Sequence[str] = ()) -> None:
        form.addParam(
            "first_images",
            params.IntParam,
            allowsNull=True,
            label="Train on the first",
            help="Start as soon as this many items are there. Leave it empty to train on all, "
            "which for a stream means waiting for its end.",
        )
        self._define_start_model(form)
        add_options(form, TrainingOptions, leave_out=["cryocare"])
        add_options(form, CheckOptions, leave_out=["voxel_size_angstrom", *leave_out])

    def _settings(self) -> dict[str, Any]:
        values, start = checked_options(self, TrainingOptions), self.start_model.get()
        checks = read_options(self, CheckOptions)
        checks["voxel_size_angstrom"] = self.images.get().getSamplingRate() or None
        if start is not None:
            start.check_suits(CheckOptions.from_mapping(checks), self._kind())
        return {**values, **checks, "model": start and start.getFileName()}

    def _offer(self) -> Offer:
        chosen, bad = choose_for_training(self._examples(), self.first_images.get())
        if bad.is_open:
            return Offer(is_open=True)
        files = [path for work in chosen.values() for path in work.files] + self._start_files()
        problem = "" if chosen else "There is nothing to train on."
        return Offer({**bad.work, MODEL: Work(files, detail=chosen, problem=problem)})

    def _process(self, name: str, work: Work) -> EmrestoreModel:
        # The engine pairs files by name, so each is linked under its item's.
        folder = Path(self._getExtraPath("images"))
        links: dict[str, list[Path]] = {}
        shutil.rmtree(folder, ignore_errors=True)
        for number, (item_name, item) in enumerate(work.detail.items(), start=1):
            stem = f"{number}_{file_name(item_name)}"
            for role, paths in item.detail.files.items():
                for repeat, path in enumerate(paths, start=1):
                    tag = f"_scan{repeat}" * (role == "target")
                    place = folder / role / f"{stem}{tag}{ending_of(path)}"
                    links.setdefault(role, []).append(link(path, place))
            if item.detail.angles_deg:
                lines = "".join(f"{angle}\n" for angle in item.detail.angles_deg)
                (folder / "input" / f"{stem}.tlt").write_text(lines)
        return self._train_on(**links)

    def _summary(self) -> list[str]:
        figures = self.figures()
        if not figures:
            return [self._progress_line(), *self._failure_summary()]
        return [
            f"Trained on {figures['images']} image(s) or volume(s): {figures['steps']} steps in "
            f"{figures['train_seconds']:.0f} s on {figures['device']}.",
            noise_text(figures),
            *figures["notes"],
            *self._failure_summary(),
        ]

    def _methods(self) -> list[str]:
        figures = self.figures()
        if not figures:
            return []
        network = (
            "published U-Net" if figures["options"]["preset"] == "paper" else "compact network"
        )
        return [
            f"A denoiser was trained on {figures['images']} image(s) or volume(s), after "
            f"[{self._references[0]}], with emrestore {figures['version']} "
            f"({figures['noise']['training']}; {network}, {figures['steps']} steps)."
        ]
