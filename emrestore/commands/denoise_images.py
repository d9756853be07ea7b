"""`emrestore denoise` and `emrestore train`, for images, stacks and single volumes."""

import contextlib
import dataclasses
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from emrestore import __version__
from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.commands.batch import Item, fingerprint, run_items
from emrestore.commands.image_files import result_item, write_result
from emrestore.commands.image_inputs import Input, open_scenes, pairing_of
from emrestore.commands.inputs import load_model, model_digest
from emrestore.commands.model_items import (
    ModelItem,
    in_folder,
    model_place,
    only_train,
    ready_model,
)
from emrestore.commands.progress import log
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.image_names import IMAGE_ENDING, MRC_ENDING, find_images, stem_of
from emrestore.contract.jobs import Outcome
from emrestore.contract.options.denoising import DenoiseOptions, TrainOptions
from emrestore.contract.options.training import MaskingOptions
from emrestore.io.model_header import is_for_images

if TYPE_CHECKING:
    from emrestore.commands.session import SessionFiles
    from emrestore.learning.model import Model


def takes(options: TrainOptions) -> bool:
    """Tell whether the options, the model or the halves' files ask for a method for images."""
    if (
        options.target
        or options.method != "auto"
        or (options.model and is_for_images(options.model))
    ):
        return True
    if not options.even or options.kind != "auto":
        return bool(options.even) and options.kind != "volume"
    files = find_images(options.even, "--even", Problems())
    # A folder of tomograms may hold pictures too.
    first = next((path for path in files if MRC_ENDING.search(path.name)), None)
    if first is None:
        return any(IMAGE_ENDING.search(path.name) for path in files)
    with contextlib.suppress(UserError):
        volume = MrcVolume(first)
        if volume.shape[0] == 1:
            return True
        if volume.header.is_stack or first.suffix.lower() in (".mrcs", ".st", ".ali"):
            log.info("Taking %s as images. --kind says otherwise.", first)
            return True
    return False


def train(options: TrainOptions, outcome: Outcome) -> None:
    """Train one model on all the inputs."""
    inputs = open_scenes(options)
    only_train(
        _Training(inputs, options, model_place(options.destination)), _files(inputs), outcome
    )


def denoise(options: DenoiseOptions, outcome: Outcome) -> None:
    """Train unless there is a model to apply, then denoise each input."""
    inputs, output = open_scenes(options), options.destination
    is_file = IMAGE_ENDING.search(output.name)
    place = in_folder(output.parent, f"{stem_of(output)}_") if is_file else in_folder(output)

    def items(model: str | None) -> list[Item]:
        return [
            result_item(
                one.image, "denoised", output, _sources(one, model), options, len(inputs) == 1
            )
            for one in inputs
        ]

    path = ready_model(_Training(inputs, options, place), options, _files(inputs), items, outcome)
    model = cache(partial(load_model, path))

    def restore(one: Input, item: Item) -> dict[str, Any]:
        from emrestore.commands.image_session import Restoration

        restoration = Restoration(one.scene, model(), options)
        label = f"emrestore {__version__}: denoised. Not for reconstruction or averaging."
        write_result(item, restoration.pieces(), one.image, options, label)
        log.info("Wrote %s, on %s.", item.outputs["result"], restoration.figures["device"])
        return restoration.figures

    both = zip(inputs, items(model_digest(path)), strict=True)
    outcome.items += run_items((item, partial(restore, one, item)) for one, item in both)


def _sources(one: Input, model: str | None) -> dict[str, Any]:
    return {"odd": fingerprint(one.partners if one.scene.odd else []), "model": model}


def _files(inputs: Sequence[Input]) -> list[Path]:
    return [path for one in inputs for path in (*one.image.paths, *one.partners)]


class _Training(ModelItem):
    def __init__(
        self, inputs: Sequence[Input], options: TrainOptions, place: tuple[Path, Path]
    ) -> None:
        self._pairing = pairing_of(options)
        used = [one for one in inputs if one.scene.targets or self._pairing != "targets"]
        self._scenes = [one.scene for one in used]
        sources = {
            "images": [
                [
                    fingerprint(_files([one])),
                    one.image.shape,
                    one.scene.is_volume,
                    one.scene.pixel_size_angstrom,
                ]
                for one in used
            ],
            "pairing": self._pairing,
            "masking": dataclasses.asdict(options.only(MaskingOptions)),
        }
        super().__init__(options, place, sources)

    def _fit(self, start: "Model | None", files: "SessionFiles") -> tuple["Model", dict[str, Any]]:
        from emrestore.commands.image_session import train_on_scenes

        return train_on_scenes(self._scenes, self._pairing, self._options, start, files)
