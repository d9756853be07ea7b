"""Getting a model ready for one tomogram, and the figures that describe the result."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from emrestore.commands.inputs import Halves
from emrestore.commands.progress import log
from emrestore.contract.checks import check_model_suits, check_voxel_sizes
from emrestore.contract.imaging import Imaging, TiltRange, range_text
from emrestore.contract.options.base import DeviceOptions, Options, PredictionOptions
from emrestore.contract.options.training import CheckOptions
from emrestore.learning.devices import choose_device, describe_device
from emrestore.learning.model import Model
from emrestore.learning.networks.filling import with_filters
from emrestore.learning.prediction import Predictor
from emrestore.quality.snr import estimate_snr

_ALIKE_DEG = 8


def prepare(
    halves: Halves, model: Model, options: Options
) -> tuple[Predictor, Callable[[], dict[str, Any]]]:
    """Check that a model suits two halves. Gives its predictor, and the result's figures.

    Those cost less once the result has been made.
    """
    device, checks = choose_device(options.only(DeviceOptions).device), options.only(CheckOptions)
    check_model(model, halves.imaging, is_start=False)
    name, size = halves.names[0], halves.voxel_size_angstrom
    check_voxel_sizes({name: size, "the model": model.info.voxel_size_angstrom}, checks)
    memory_gb = options.only(PredictionOptions).tile_memory_gb
    pair = halves.survey(checks)
    predictor = plain = Predictor(model, pair, device, memory_gb)
    if pair.imaging != Imaging():
        network = with_filters(model.network, pair.imaging, _ctf_is_in_loss(model))
        predictor = Predictor(Model(network, model.info), pair, device, memory_gb)
    return predictor, partial(_figures, halves, model, plain)


def _ctf_is_in_loss(model: Model) -> bool:
    return bool(model.info.wedge and model.info.wedge["corrects_ctf"])


def _figures(halves: Halves, model: Model, predictor: Predictor) -> dict[str, Any]:
    pair, name, size = predictor.pair, halves.names[0], halves.voxel_size_angstrom
    figures = snr_figures([predictor])
    figures |= {
        "device": describe_device(predictor.device),
        "shape": halves.shape,
        "voxel_size_angstrom": size,
    }

    notes = []
    if not (size and model.info.voxel_size_angstrom):
        notes.append(
            f"The {'model' if size else 'tomogram'} has no voxel size, so none was compared."
        )
    if halves.split == "pixels" and figures["snr"]:
        notes.append("In a pixel split, noise that neighbours share counts as signal in the SNR.")
    if predictor.renormalised:
        notes.append(
            "Its values are unlike those that cryoCARE trained on, and were scaled to suit."
        )
    if model.info.normalisation:
        notes.append("If cryoCARE trained on this very tomogram, the SNR after may be too high.")
    if (snr := figures["snr"]) and snr["gain"]["db"] < 0:
        notes.append("The result is WORSE than its input. Train longer, or on data like this.")
    if wedge := model.info.wedge:
        figures["tilt_range_deg"] = pair.imaging.tilt_range_deg
        notes += _wedge_notes(halves.imaging, pair.imaging, wedge["tilt_ranges_deg"])
    if ctf := pair.imaging.ctf:
        in_loss = _ctf_is_in_loss(model)
        figures["ctf"] = asdict(ctf) | {"corrected_by": "loss" if in_loss else "filter"}
        notes += ["The SNR is that before deconvolution."] * bool(figures["snr"])
    for note in notes:
        log.warning("%s: %s", name, note)
    return figures | {"notes": notes}


def _wedge_notes(given: Imaging, found: Imaging, trained: Sequence[TiltRange]) -> list[str]:
    tilts, notes = found.tilt_range_deg or (0, 0), []
    if tilts != given.tilt_range_deg:
        notes.append(f"Its spectrum shows the mirrored tilt range, so {range_text(tilts)} is used.")
    if np.abs(np.subtract(trained, tilts)).max(axis=1).min() > _ALIKE_DEG:
        notes.append(
            f"The model was trained on no range like {range_text(tilts)}, and will fill less of "
            "this wedge. Add --fine-tune."
        )
    return notes


def check_model(model: Model, imaging: Imaging, is_start: bool) -> None:
    """Refuse a model that is not for what `imaging` asks."""
    fills, has_ctf = imaging.tilt_range_deg is not None, imaging.ctf is not None
    check_model_suits(model.info.method, model.info.wedge, fills, has_ctf, is_start)


def snr_figures(predictors: Sequence[Predictor]) -> dict[str, Any]:
    """Estimate the SNR over some tomograms' held-out rows, or say why that cannot be done."""
    if predictors[0].pair.imaging.tilt_range_deg:
        reason = "the halves cannot tell the error of an inferred wedge"
    elif not all(predictor.pair.same_views for predictor in predictors):
        reason = "the halves seem to come from alternate tilts, so their signal differs"
    elif snr := estimate_snr([part for p in predictors for part in p.held_out_sums()]):
        return {"snr": asdict(snr)}
    else:
        reason = "the held-out voxels are too few to measure so weak a signal or error"
    return {"snr": None, "no_snr_because": reason}
