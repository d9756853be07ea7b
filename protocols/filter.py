"""The classical filters."""

from __future__ import annotations

import typing
from typing import Any

from pwem.objects import SetOfImages

from emrestore.contract.options.base import PredictionOptions
from emrestore.contract.options.segmentation import FILTER_USERS, FilterSettings
from emrestore_plugin.engine import run_engine
from emrestore_plugin.forms import add_options, checked_options, read_options
from emrestore_plugin.protocols.base import Offer, Work
from emrestore_plugin.protocols.images_input import RestoresImages

_NAMES = {
    "nad": "edge-enhancing non-linear anisotropic diffusion [Frangakis2001]",
    "gaussian": "a Gaussian",
    "median": "a median",
}


class ProtEmrestoreFilter(RestoresImages):
    """Applies a classical filter: non-linear anisotropic diffusion, a Gaussian or a median.

    These are the baselines that a learnt denoiser has to beat.
    """

    _label = "filter"
    _possibleOutputs = {"filtered": SetOfImages}
    _references = ["Frangakis2001"]
    output_name = "filtered"

    def _defineParams(self, form: Any) -> None:
        form.addSection("Input")
        self._define_images(form)
        self._define_in_3d(form)
        add_options(form, FilterSettings, only=["method"])
        choices = typing.get_args(FilterSettings.types()["method"])
        for name, methods in FILTER_USERS.items():
            condition = f"method in {[choices.index(method) for method in methods]}"
            add_options(form, FilterSettings, only=[name], condition=condition)
        add_options(form, PredictionOptions)
        self._define_compute_params(form)

    def _filter(self) -> dict[str, Any]:
        values = read_options(self, FilterSettings)
        return {name: value for name, value in values.items() if self.evalParamCondition(name)}

    def _settings(self) -> dict[str, Any]:
        memory = checked_options(self, PredictionOptions)
        FilterSettings.from_mapping(self._filter())
        return {**self._filter(), **memory, "kind": self._chosen_kind()}

    def _offer(self) -> Offer:
        return self._offer_images()

    def _process(self, name: str, work: Work) -> Any:
        result = self._result_file(name, "filtered", work)
        files = {"input": work.files[0], "output": result}
        run_engine(self, "filter", name, overwrite=True, **files, **self._settings())
        return self._restored(work, result)

    def _summary(self) -> list[str]:
        count = self._published_count()
        return [f"{count} item(s) filtered.", *self._failure_summary()]

    def _methods(self) -> list[str]:
        if not hasattr(self, self.output_name):
            return []
        values = self._filter()
        name = _NAMES[values.pop("method")]
        settings = ", ".join(f"{key} {value:g}" for key, value in values.items())
        return [f"The images were filtered with {name}, in emrestore ({settings})."]
