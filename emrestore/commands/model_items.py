"""A model as an item of the batch runner, and the order of checking, training and applying."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from emrestore.commands.batch import Item, identities
from emrestore.commands.inputs import load_model, model_digest
from emrestore.commands.progress import log
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.jobs import Outcome, Record
from emrestore.contract.options.denoising import DenoiseOptions, TrainOptions
from emrestore.contract.options.fit import FitTrainOptions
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
        options: TrainOptions | FitTrainOptions,
        place: tuple[Path, Path],
        sources: dict[str, Any],
    ) -> None:
        self._options, (self.model_path, self._log_path) = options, place
        self._start = options.model if isinstance(options, TrainOptions) else None
        sources = sources | {
            "start": self._start and model_digest(self._start),
            "options": dataclasses.asdict(options.only(TrainingOptions)),
            "voxel_size_angstrom": getattr(options, "voxel_size_angstrom", None),
        }
        record = self.model_path.with_suffix(".training.json")
        outputs = {"model": self.model_path, "progress": self._log_path}
        self.item = Item(self.model_path.stem, record, outputs, sources)

    def check(self, files: Sequence[Path], problems: Problems) -> None:
        """Check the output place, given the `files` that the run reads besides a model."""
        self.item.check_place(_read(files, self._start), self._options.overwrite, problems)

    def run(self) -> Record:
        """Train and write the model, unless it is up to date."""
        record = self.item.run(self._train)
        if record.status != "done":
            raise UserError(record.message)
        return record

    def _fit(self, start: "Model | None", files: "SessionFiles") -> tuple["Model", dict[str, Any]]:
        raise NotImplementedError

    def _train(self) -> dict[str, Any]:
        from emrestore.commands.session import SessionFiles
        from emrestore.io.models import write_model

        start = load_model(self._start) if self._start else None
        checkpoint = self.model_path.with_suffix(".checkpoint")
        model, figures = self._fit(
            start, SessionFiles(self._log_path, checkpoint, self.item.sources)
        )
        write_model(self.model_path, model)
        checkpoint.unlink(missing_ok=True)
        log.info("Wrote %s", self.model_path)
        return figures


def only_train(training: ModelItem, files: Sequence[Path], outcome: Outcome) -> None:
    """Check, and then train."""
    problems = Problems()
    training.check(files, problems)
    problems.raise_any()
    outcome.model = training.run()


def ready_model(
    training: ModelItem,
    options: DenoiseOptions,
    files: Sequence[Path],
    items: Callable[[str | None], list[Item]],
    outcome: Outcome,
) -> Path:
    """Check where everything will go, train if that is asked for, and give the model to apply.

    `items` gives the results, for the digest of a model.
    """
    problems, path = Problems(), options.model
    trains = path is None or options.fine_tune
    if path is None or trains:
        training.check(files, problems)
        path = training.model_path
    elif (
        options.mask
        or options.target
        or options.only(TrainingOptions) != TrainingOptions(seed=options.seed)
        or options.only(MaskingOptions) != MaskingOptions()
    ):
        log.warning(
            "Masks and training options are not used with --model. Add --fine-tune to train."
        )
    digest = None if trains and not training.item.finished() else model_digest(path)
    inputs = _read(files, options.model)
    for item in items(digest):
        item.check_place(inputs, options.overwrite, problems)
    if problems.messages and trains and path.exists() and digest is None:
        problems.add(f"To keep that model and its results, add --model {path}")
    problems.raise_any()
    if trains:
        outcome.model = training.run()
    return path


def _read(files: Sequence[Path], model: Path | None) -> set[tuple[int, int]]:
    return identities([*files, *filter(None, [model])])
