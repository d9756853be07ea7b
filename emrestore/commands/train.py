"""`emrestore train`, and the training that `emrestore denoise` does first."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from emrestore.commands import denoise_images
from emrestore.commands.batch import fingerprint
from emrestore.commands.half_tomograms import half_tomograms, is_for_images
from emrestore.commands.inputs import Halves, open_halves
from emrestore.commands.model_items import ModelItem, model_place, only_train
from emrestore.contract.checks import check_voxel_sizes
from emrestore.contract.errors import Problems
from emrestore.contract.jobs import Outcome
from emrestore.contract.options.denoising import LearningOptions, TrainOptions
from emrestore.contract.pairing import PairPaths

if TYPE_CHECKING:
    from emrestore.commands.session import SessionFiles
    from emrestore.learning.model import Model


def run(options: TrainOptions, outcome: Outcome) -> None:
    """Train one model on all the pairs."""
    if is_for_images(options):
        return denoise_images.train(options, outcome)
    pairs = half_tomograms(options, outcome)
    training = Training(pairs, options, model_place(options.destination))
    only_train(training, input_files(pairs), outcome)


def input_files(pairs: Sequence[PairPaths]) -> list[Path]:
    """List the files of all the pairs."""
    return [path for pair in pairs for path in pair.files]


class Training(ModelItem):
    """Training a model on some pairs of half tomograms."""

    def __init__(
        self, pairs: Sequence[PairPaths], options: LearningOptions, place: tuple[Path, Path]
    ) -> None:
        sources = [[fingerprint(pair.files), asdict(pair.imaging)] for pair in pairs]
        super().__init__(options, place, {"pairs": sources, "from_scratch": options.from_scratch})
        self._pairs, self._checks = pairs, options
        self._halves: list[Halves] = []

    def check(self, files: Sequence[Path], problems: Problems) -> None:
        """Check the headers and the output place."""
        for paths in self._pairs:
            with problems.gather():
                self._halves.append(open_halves(paths, self._checks))
        with problems.gather():
            sizes = {halves.names[0]: halves.voxel_size_angstrom for halves in self._halves}
            check_voxel_sizes(sizes, self._checks)
        super().check(files, problems)

    def _fit(self, start: "Model | None", files: "SessionFiles") -> tuple["Model", dict[str, Any]]:
        from emrestore.commands.session import train_model

        return train_model(self._halves, self._options, start, files)
