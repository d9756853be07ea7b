"""cryoCARE training."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pyworkflow.protocol import params

from emrestore.contract.errors import UserError
from emrestore.contract.options.training import CheckOptions, StartOptions, TrainingOptions
from emrestore.contract.pairing import PairPaths
from emrestore.contract.plots import snr_text
from emrestore_plugin.conversion import path_of
from emrestore_plugin.forms import add_options, checked_options, read_options
from emrestore_plugin.objects import EmrestoreModel
from emrestore_plugin.protocols.base import Offer, Work
from emrestore_plugin.protocols.halves_input import ProtEmrestoreHalvesBase
from emrestore_plugin.protocols.training_base import MODEL, TrainsModel, choose_for_training

_ROLES = ("even", "odd", "mask")


class ProtEmrestoreCryocareTrain(TrainsModel, ProtEmrestoreHalvesBase):
    """Trains a denoiser on even and odd half tomograms. It needs no ground truth and no tuning.

    A few typical tomograms are enough for a whole data set. A stopped run goes on from its
    checkpoint with Continue.
    """

    _label = "cryoCARE train"
    _references = ["Buchholz2019"]

    def _defineParams(self, form: Any) -> None:
        self._define_halves_params(form)
        form.addParam(
            "first_tomograms",
            params.IntParam,
            allowsNull=True,
            label="Train on the first",
            help="Start as soon as this many tomograms are there. Leave it empty to train on all, "
            "which for a stream means waiting for its end.",
        )
        form.addParam(
            "masks",
            params.PointerParam,
            pointerClass="SetOfTomoMasks,SetOfTomograms",
            allowsNull=True,
            label="Masks (optional)",
            help="Training looks only where a mask is above zero. Masks are matched by tsId, and "
            "tomograms without one are left out.",
        )
        self._define_start_model(form)
        self._define_method_params(form)
        add_options(form, StartOptions)
        add_options(form, CheckOptions, leave_out=["voxel_size_angstrom"])
        self._define_compute_params(form)

    def _define_method_params(self, form: Any) -> None:
        add_options(form, TrainingOptions, leave_out=["paper"])

    def _settings(self) -> dict[str, Any]:
        values, start = checked_options(self, TrainingOptions), self.start_model.get()
        values.update(read_options(self, StartOptions))
        return {**values, **self._check_settings(start), "model": start and start.getFileName()}

    def _offer(self) -> Offer:
        pairs = self._offer_pairs()
        if self.masks.get() is not None:
            pairs = self._with_masks(pairs)
        chosen, bad = choose_for_training(pairs, self.first_tomograms.get())
        if bad.is_open:
            return Offer(is_open=True)
        files = [path for work in chosen.values() for path in work.files] + self._start_files()
        problem = "" if chosen else "No tomogram has two halves, and a mask if masks are given."
        return Offer({**bad.work, MODEL: Work(files, detail=chosen, problem=problem)})

    def _with_masks(self, pairs: Offer) -> Offer:
        masks, work = self._read("masks"), {}
        for ts_id, pair in pairs.work.items():
            if pair.problem:
                work[ts_id] = pair
            elif ts_id in masks.items:
                paths = replace(pair.detail, mask=path_of(masks.items[ts_id].getFileName()))
                work[ts_id] = replace(pair, files=paths.files, detail=paths)
        return Offer(work, pairs.is_open or masks.is_open)

    def _process(self, name: str, work: Work) -> EmrestoreModel:
        chosen: dict[str, Work] = dict(work.detail)
        while True:
            try:
                return self._train(chosen)
            except UserError as error:
                # A message about a file names it. Without those files, the others may train.
                bad = {
                    ts_id: line
                    for ts_id, pair in chosen.items()
                    for line in str(error).splitlines()
                    if _is_about(line, pair.detail)
                }
                if len(bad) in (0, len(chosen)):
                    raise
                for ts_id, message in bad.items():
                    self._set_aside(ts_id, chosen.pop(ts_id).source, message)

    def _train(self, chosen: dict[str, Work]) -> EmrestoreModel:
        links = [self._link(work) for work in chosen.values()]
        files = {role: [getattr(p, role) for p in links if getattr(p, role)] for role in _ROLES}
        return self._train_on(**files)

    def _summary(self) -> list[str]:
        figures = self.figures()
        if not figures:
            lines = [self._progress_line()]
        else:
            lines = [
                f"Trained on {figures['tomograms']} tomogram(s): {figures['steps']} steps in "
                f"{figures['train_seconds']:.0f} s on {figures['device']}.",
                f"{snr_text(figures)}, on voxels that training never saw."
                if figures["snr"]
                else snr_text(figures),
            ]
        return lines + self._failure_summary()

    def _methods(self) -> list[str]:
        figures = self.figures()
        if not figures:
            return []
        recipe = {
            "default": "a compact network and recorruption of the halves",
            "cryocare": "the published U-Net and recipe",
        }[figures["options"]["preset"]]
        if figures["options"].get("from_scratch") is False:
            recipe += ", from weights pretrained on simulated cells"
        return [
            f"A denoiser was trained on the even and odd halves of {figures['tomograms']} "
            f"tomogram(s) at {figures['voxel_size_angstrom']:g} Å per voxel, after cryoCARE "
            f"[Buchholz2019], with emrestore {figures['version']} "
            f"({recipe}, {figures['steps']} steps)."
        ]


def _is_about(message: str, pair: PairPaths) -> bool:
    names = [*map(str, pair.files), *(f"/halves/{pair.name}_{role}.mrc" for role in _ROLES)]
    return any(name in message for name in names)
