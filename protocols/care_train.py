"""CARE training, on slow scans or on noisy pairs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pyworkflow.protocol import params

from emrestore.bindings.mrc.header import read_header
from emrestore.contract.errors import UserError
from emrestore.contract.image_names import MRC_ENDING, find_partners
from emrestore.contract.targets import find_owners
from emrestore_plugin.conversion import path_of
from emrestore_plugin.protocols.base import Offer, Work
from emrestore_plugin.protocols.training_base import Example, TrainsOnImages

SLOW_SCANS, TWO_SETS, OWN_HALVES, NEIGHBOURS = range(4)


class ProtEmrestoreCareTrain(TrainsOnImages):
    """Trains a denoiser on pairs of images: fast and slow scans, or two noisy ones of each field.

    Pairs are registered and brought to one contrast, and a pair that does not register is
    refused. For half tomograms, use "cryoCARE train".
    """

    _label = "CARE train"
    _references = ["Buchholz2021", "Buchholz2019"]

    def _defineParams(self, form: Any) -> None:
        form.addSection("Input")
        form.addParam(
            "learn_from",
            params.EnumParam,
            choices=[
                "slow scans of the same fields",
                "a second noisy set",
                "the tilt series' even and odd frames",
                "neighbouring tilts",
            ],
            default=SLOW_SCANS,
            label="Learn from",
            help="Slow scans train SEM-CARE, and the others cryoCARE. A second noisy set holds "
            "second exposures or odd frames. Neighbouring tilts differ a little, which blurs.",
        )
        self._define_images(form, help="The noisy images: fast scans, even frames or tilt series.")
        self._define_images(
            form,
            "partners",
            label="Slow scans, or second set",
            condition=f"learn_from in ({SLOW_SCANS}, {TWO_SETS})",
            help="Matched with the images by name. Slow scans that differ only in a last number "
            "are averaged, and images without a slow scan are left out.",
        )
        self._define_training(form)
        self._define_compute_params(form)

    def _settings(self) -> dict[str, Any]:
        method = "neighbours" if self.learn_from.get() == NEIGHBOURS else "auto"
        return {**super()._settings(), "method": method, "kind": "images"}

    def _examples(self) -> Offer:
        images, way = self._offer_images(), self.learn_from.get()
        if way in (SLOW_SCANS, TWO_SETS):
            return self._with_partners(images, way)
        if self._kind() != "tilt-series":
            raise UserError(f'"{self.getEnumText("learn_from")}" needs a set of tilt series.')
        make = _own_halves if way == OWN_HALVES else _neighbours
        return Offer({name: make(name, work) for name, work in images.work.items()}, images.is_open)

    def _with_partners(self, images: Offer, way: int) -> Offer:
        first, second = self.images.get(), self.partners.get()
        if first.getFileName() == second.getFileName():
            raise UserError("The images and their partners are the same set.")
        rates = first.getSamplingRate(), second.getSamplingRate()
        if all(rates) and max(rates) > 1.01 * min(rates):
            raise UserError(f"The images have {rates[0]:g} Å/px but their partners {rates[1]:g}.")
        partners = self._offer_images("partners")
        names, others = list(images.work), list(partners.work)
        is_open = images.is_open or partners.is_open
        if not (names and others):
            return Offer(is_open=is_open)
        owners = (find_owners if way == SLOW_SCANS else find_partners)(others, names)
        if is_open and len(names) == 1:
            # The one image so far need not be the partner of the others.
            owners = [0 if other == names[0] else None for other in others]
        work = {}
        for index, name in enumerate(names):
            own = [partners.work[other] for other, owner in zip(others, owners) if owner == index]
            if own:
                image, paths = images.work[name], [one.files[0] for one in own]
                roles = ("input", "target") if way == SLOW_SCANS else ("even", "odd")
                problem = next((one.problem for one in (image, *own) if one.problem), "")
                example = Example(dict(zip(roles, (image.files, paths))))
                work[name] = Work([*image.files, *paths], image.source, example, problem)
        for other, owner in zip(others, owners):
            if owner is None and not is_open:
                work[other] = Work(problem=f"{other} has the name of none of the images.")
        return Offer(work, is_open)


def _own_halves(name: str, work: Work) -> Work:
    # A half's location may begin with the view's index, as in 3@stack.mrc.
    stacks = {
        tuple(path_of(half.rpartition("@")[2]) for half in sorted(view.getOddEven()))
        for view in work.source.views
    }
    if len(stacks) != 1 or len(halves := stacks.pop()) != 2:
        return replace(
            work, problem=f"{name} has no even and odd stacks. Make them from its movies."
        )
    return Work(halves, work.source, Example({"even": halves[:1], "odd": halves[1:]}))


def _neighbours(name: str, work: Work) -> Work:
    angles = {view.getIndex(): view.getTiltAngle() for view in work.source.views}
    known = not work.problem and MRC_ENDING.search(work.files[0].name)
    planes = range(1, read_header(work.files[0]).shape[0] + 1) if known else range(0)
    # Without an angle for each plane, the engine goes by the order in the file.
    ordered = [angles[index] for index in planes] if set(planes) == set(angles) else []
    return replace(work, detail=Example({"input": work.files}, ordered))
