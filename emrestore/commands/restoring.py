"""Getting a model ready for one tomogram, and the figures that describe the result."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from emrestore.commands.inputs import Halves
from emrestore.commands.progress import log
from emrestore.contract.checks import check_voxel_sizes
from emrestore.contract.errors import UserError
from emrestore.contract.options.base import DeviceOptions, Options, PredictionOptions
from emrestore.contract.options.training import CheckOptions
from emrestore.learning.devices import choose_device, describe_device
from emrestore.learning.model import Model
from emrestore.learning.prediction import Predictor
from emrestore.quality.snr import estimate_snr


def prepare(halves: Halves, model: Model, options: Options) -> tuple[Predictor, dict[str, Any]]:
    """Check that a model suits two halves, and estimate what it will do for them."""
    device, checks = choose_device(options.only(DeviceOptions).device), options.only(CheckOptions)
    check_is_for_halves(model)
    name, size = halves.names[0], halves.voxel_size_angstrom
    check_voxel_sizes({name: size, "the model": model.info.voxel_size_angstrom}, checks)
    memory_gb = options.only(PredictionOptions).tile_memory_gb
    predictor = Predictor(model, halves.survey(checks), device, memory_gb)
    figures = snr_figures([predictor])
    figures |= {
        "device": describe_device(device),
        "shape": halves.shape,
        "voxel_size_angstrom": size,
    }

    notes = []
    if not (size and model.info.voxel_size_angstrom):
        notes.append(
            f"The {'model' if size else 'tomogram'} has no voxel size, so none was compared."
        )
    if halves.split == "pixels":
        notes.append("In a pixel split, noise that neighbours share counts as signal in the SNR.")
    if predictor.renormalised:
        notes.append(
            "Its values are unlike those that cryoCARE trained on, and were scaled to suit."
        )
    if model.info.normalisation:
        notes.append("If cryoCARE trained on this very tomogram, the SNR after may be too high.")
    if (snr := figures["snr"]) and snr["gain"]["db"] < 0:
        notes.append("The result is WORSE than its input. Train longer, or on data like this.")
    for note in notes:
        log.warning("%s: %s", name, note)
    return predictor, figures | {"notes": notes}


def check_is_for_halves(model: Model) -> None:
    """Refuse a model that was trained on images or on a single volume."""
    if model.info.method != "cryocare":
        raise UserError(f"The model is a {model.info.method} one, and not for half tomograms.")


def snr_figures(predictors: Sequence[Predictor]) -> dict[str, Any]:
    """Estimate the SNR over some tomograms' held-out rows, or say why that cannot be done."""
    if not all(predictor.pair.same_views for predictor in predictors):
        reason = "the halves seem to come from alternate tilts, so their signal differs"
    elif snr := estimate_snr([part for p in predictors for part in p.held_out_sums()]):
        return {"snr": asdict(snr)}
    else:
        reason = "the held-out voxels are too few to measure so weak a signal or error"
    return {"snr": None, "no_snr_because": reason}
