"""Training a Fourier Image Transformer on references, or on simulated cells."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from emrestore.commands.progress import Meter, log
from emrestore.commands.session import SessionFiles, run_training, training_figures
from emrestore.contract.errors import UserError
from emrestore.contract.options.fit import FitSettings, FitTrainOptions
from emrestore.io.images import Image
from emrestore.learning.devices import choose_device, describe_device
from emrestore.learning.methods.fit import SResMethod, TRecMethod
from emrestore.learning.model import Model
from emrestore.learning.references import Reference, References
from emrestore.simulation.slabs import VOXEL_RANGE, cell_slab

_SLABS, _STEPS_A_SLAB = 24, 20
_SLAB_NOISE = 1.5


def train_transformer(
    images: Sequence[Image],
    angles_deg: Sequence[float],
    options: FitTrainOptions,
    files: SessionFiles,
) -> tuple[Model, dict[str, Any]]:
    """Give the model, and the figures for its record."""
    device, settings = choose_device(options.device), options.only(FitSettings)
    method: SResMethod | TRecMethod
    if settings.super_resolution:
        references = References([Reference(str(image.path), image, 0) for image in images])
        method, task = SResMethod(references, settings, device), "super-resolution"
    else:
        sources = [Reference(str(i.path), i, int(i.kind == "volume")) for i in images]
        references = References(sources or _simulated(settings), either_sign=not sources)
        axes = {source.axis for source in sources} or {1}
        if settings.specimen == "auto" and len(axes) > 1:
            raise UserError(
                "The references are images and volumes. Give --specimen object or slab."
            )
        is_slab = axes == {1} if settings.specimen == "auto" else settings.specimen == "slab"
        noise = _SLAB_NOISE * is_slab if settings.noise is None else settings.noise
        method = TRecMethod(references, angles_deg, is_slab, noise, settings, device)
        task = (
            f"{len(angles_deg)} views of {'slabs' if is_slab else 'objects'}, noise up to {noise:g}"
        )
    log.info(
        "Training the %s preset on %s, with %d %s images: %s.",
        *(settings.preset, describe_device(device), references.count),
        *("reference" if images else "simulated", task),
    )
    trainer = run_training(method, method.budget(), device, files)
    sizes = [image.pixel_size_angstrom for image in images if image.pixel_size_angstrom]
    model = method.model(
        trainer.curve,
        statistics.median(sizes) if sizes else None,
        voxel_range=None if images else VOXEL_RANGE,
    )
    log.info("Trained %d steps in %.0f s.", trainer.step, trainer.seconds)
    return model, training_figures(model, trainer) | {"images": references.count, "task": task}


def _simulated(settings: FitSettings) -> list[Reference]:
    rng, slabs = np.random.default_rng(settings.seed), []
    count = min(_SLABS, 1 + settings.steps // _STEPS_A_SLAB) if settings.steps else _SLABS
    with Meter("Simulating cells") as meter:
        for index in range(count):
            slabs.append(Reference("a simulated cell", cell_slab(rng), 1))
            meter.update((index + 1) / count)
    return slabs
