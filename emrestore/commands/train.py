"""`emrestore train`, and the training that `emrestore denoise` does first."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from emrestore.commands.batch import Item, fingerprint, identities
from emrestore.commands.inputs import Halves, model_digest, open_halves
from emrestore.commands.progress import log
from emrestore.contract.checks import check_voxel_sizes
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.jobs import Outcome, Record
from emrestore.contract.options.denoising import TrainOptions
from emrestore.contract.options.training import TrainingOptions
from emrestore.contract.pairing import PairPaths, pair_halves

_MODEL_SUFFIX = ".safetensors"


def run(options: TrainOptions, outcome: Outcome) -> None:
    """Train one model on all the pairs."""
    if options.input:
        from emrestore.commands import denoise_images

        return denoise_images.train(options, outcome)
    pairs = pair_halves(options.even, options.odd, options.mask)
    output = options.destination
    if output.suffix.lower() == _MODEL_SUFFIX:
        training = Training(
            pairs, options, output, output.with_name(f"{output.stem}_progress.jsonl")
        )
    else:
        training = Training.in_folder(pairs, options, output)
    problems = Problems()
    training.check(problems)
    problems.raise_any()
    outcome.model = training.run()


def input_files(pairs: Sequence[PairPaths], options: TrainOptions) -> list[Path]:
    """List every file that a run reads."""
    return [path for pair in pairs for path in pair.files] + [*filter(None, [options.model])]


class Training:
    """Training a model on some pairs, as an item that can be checked, skipped and resumed."""

    def __init__(
        self, pairs: Sequence[PairPaths], options: TrainOptions, model_path: Path, log_path: Path
    ) -> None:
        self._pairs, self._options = pairs, options
        self._halves: list[Halves] = []
        self.model_path, self._log_path = model_path, log_path
        sources = {
            "pairs": [fingerprint(pair.files) for pair in pairs],
            "start": options.model and model_digest(options.model),
            "options": dataclasses.asdict(options.only(TrainingOptions)),
            "voxel_size_angstrom": options.voxel_size_angstrom,
        }
        outputs = {"model": model_path, "progress": log_path}
        self.item = Item(
            model_path.stem, model_path.with_suffix(".training.json"), outputs, sources
        )

    @classmethod
    def in_folder(
        cls, pairs: Sequence[PairPaths], options: TrainOptions, folder: Path, prefix: str = ""
    ) -> "Training":
        """Give the files their usual names."""
        model_path = folder / f"{prefix}model{_MODEL_SUFFIX}"
        return cls(pairs, options, model_path, folder / f"{prefix}progress.jsonl")

    def check(self, problems: Problems) -> None:
        """Check the headers and the output place."""
        for paths in self._pairs:
            with problems.gather():
                self._halves.append(open_halves(paths, self._options))
        with problems.gather():
            sizes = {halves.names[0]: halves.voxel_size_angstrom for halves in self._halves}
            check_voxel_sizes(sizes, self._options)
        inputs = identities(input_files(self._pairs, self._options))
        self.item.check_place(inputs, self._options.overwrite, problems)

    def run(self) -> Record:
        """Train and write the model, unless it is up to date."""
        record = self.item.run(self._train)
        if record.status != "done":
            raise UserError(record.message)
        return record

    def _train(self) -> dict[str, Any]:
        from emrestore.commands import session
        from emrestore.commands.inputs import load_model
        from emrestore.io.models import write_model

        options = self._options
        start = load_model(options.model) if options.model else None
        checkpoint = self.model_path.with_suffix(".checkpoint")
        files = session.SessionFiles(self._log_path, checkpoint, self.item.sources)
        model, figures = session.train_model(self._halves, options, start, files)
        write_model(self.model_path, model)
        checkpoint.unlink(missing_ok=True)
        log.info("Wrote %s", self.model_path)
        return figures
