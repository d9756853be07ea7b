"""A model as an item of the batch runner, and the order of checking, training and applying."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from emrestore.commands.batch import Item, identities
from emrestore.commands.context import Stop, current
from emrestore.commands.inputs import load_model, model_digest
from emrestore.commands.progress import log
from emrestore.commands.stamps import files_in
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.jobs import Outcome, Record, to_json
from emrestore.contract.options.denoising import LearningOptions, RestoringOptions, TrainOptions
from emrestore.contract.options.fit import FitTrainOptions
from emrestore.contract.options.segmentation import SegmentOptions
from emrestore.contract.options.training import MaskingOptions, TrainingOptions

if TYPE_CHECKING:
    from emrestore.commands.session import SessionFiles
    from emrestore.learning.model import Model

_MODEL_SUFFIX = ".safetensors"


def model_place(output: Path) -> tuple[Path, Path]:
    """Give the paths of the model and its log, for an `output` that is a model or a folder."""
    if output.suffix.lower() == _MODEL_SUFFIX:
        return output, output.with_name(f"{output.stem}_progress.jsonl")
    return in_folder(output)


def in_folder(folder: Path, prefix: str = "") -> tuple[Path, Path]:
    """Give the model and its log their usual names."""
    return folder / f"{prefix}model{_MODEL_SUFFIX}", folder / f"{prefix}progress.jsonl"


class ModelItem:
    """Training a model, as an item that can be checked, skipped and resumed."""

    def __init__(
        self,
        options: LearningOptions | FitTrainOptions | SegmentOptions,
        place: tuple[Path, Path],
        sources: dict[str, Any],
    ) -> None:
        self._options, (self.model_path, self._log_path) = options, place
        self._start = None if isinstance(options, FitTrainOptions) else options.model
        sources = sources | {
            "start": self._start and model_digest(self._start),
            "options": dataclasses.asdict(options.only(TrainingOptions)),
            "voxel_size_angstrom": getattr(options, "voxel_size_angstrom", None),
        }
        record = self.model_path.with_suffix(".training.json")
        outputs = {"model": self.model_path, "progress": self._log_path}
        self.item = Item(self.model_path.stem, record, outputs, sources)
        self._checkpoint = self.model_path.with_suffix(".checkpoint")
        if current().keeps_model:
            self.item = _as_first_trained(self.item)

    def check(self, files: Sequence[Path], problems: Problems) -> None:
        """Check the output place, given the `files` that the run reads besides a model."""
        self.item.check_place(_read(files, self._start), self._options.overwrite, problems)

    def run(self) -> Record:
        """Train and write the model, unless it is up to date or another process is doing so."""
        context = current()
        if context.options.stage == "halves":
            raise Stop
        context.begin([self.item], "model", "all")
        if context.rendezvous:
            from emrestore.commands.teamwork import train_together

            record = train_together(self.item, self._train, self._options.devices[0])
        else:
            record = self.item.run(partial(self._train, writes=True))
        if record.status != "done":
            raise UserError(record.message)
        # Only now, so that a run killed before the record was written need not train again.
        if context.rank == 0 and not record.skipped:
            self._checkpoint.unlink(missing_ok=True)
        return record

    def _fit(self, start: "Model | None", files: "SessionFiles") -> tuple["Model", dict[str, Any]]:
        raise NotImplementedError

    def _train(self, writes: bool) -> dict[str, Any]:
        from emrestore.commands.session import SessionFiles
        from emrestore.io.models import write_model

        start = load_model(self._start) if self._start else None
        files = SessionFiles(self._log_path, self._checkpoint, self.item.sources, writes)
        model, figures = self._fit(start, files)
        if writes:
            write_model(self.model_path, model)
            log.info("Wrote %s", self.model_path)
        return figures


def _as_first_trained(item: Item) -> Item:
    """Let a model stand that differs from `item` only in the files that it was trained on."""
    record = item.earlier_record()
    settings = {key: value for key, value in item.sources.items() if not files_in(value)}
    if record and json.loads(to_json(settings)).items() <= record.sources.items():
        earlier = dataclasses.replace(item, sources=record.sources)
        return earlier if earlier.finished() else item
    return item


def only_train(training: ModelItem, files: Sequence[Path], outcome: Outcome) -> None:
    """Check, and then train. Only the first rank goes on from here."""
    problems = Problems()
    training.check(files, problems)
    problems.raise_any()
    outcome.model = training.run()
    if current().rank:
        raise Stop


def ready_model(
    training: ModelItem,
    options: RestoringOptions,
    files: Sequence[Path],
    items: Callable[[str | None], list[Item]],
    outcome: Outcome,
) -> Path:
    """Check where everything will go, train if that is asked for, and give the model to apply.

    `items` gives the results, for the digest of a model.
    """
    trains = options.model is None or options.fine_tune
    if not trains and (
        options.mask
        or options.only(TrainingOptions) != TrainingOptions(seed=options.seed)
        or (
            isinstance(options, TrainOptions)
            and (options.target or options.only(MaskingOptions) != MaskingOptions())
        )
    ):
        log.warning(
            "Masks and training options are not used with --model. Add --fine-tune to train."
        )
    return model_to_apply(training if trains else None, options, files, items, outcome)


def model_to_apply(
    training: ModelItem | None,
    options: RestoringOptions | SegmentOptions,
    files: Sequence[Path],
    items: Callable[[str | None], list[Item]],
    outcome: Outcome,
) -> Path:
    """Do as `ready_model` does. Without a `training`, the model is that of the options."""
    problems, path = Problems(), training.model_path if training else options.model
    assert path
    if training:
        training.check(files, problems)
    digest = None if training and not training.item.finished() else model_digest(path)
    inputs, places = _read(files, options.model), Problems()
    for item in items(digest):
        item.check_place(inputs, options.overwrite, places)
    if places.messages and digest is None and training and training.item.finished():
        # Another shard has trained the model meanwhile, and begun to apply it.
        return model_to_apply(training, options, files, items, outcome)
    problems.messages += [one for one in places.messages if one not in problems.messages]
    if problems.messages and path.exists() and digest is None:
        problems.add(f"To keep that model and its results, add --model {path}")
    problems.raise_any()
    if training:
        outcome.model = training.run()
    return path


def _read(files: Sequence[Path], model: Path | None) -> set[tuple[int, int]]:
    return identities([*files, *filter(None, [model])])
