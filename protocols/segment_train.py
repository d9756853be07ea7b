"""Training a segmentation model."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from emrestore.contract.image_names import ending_of
from emrestore.contract.options.segmentation import HoldOutOptions, LabelOptions
from emrestore.contract.options.training import CheckOptions, TrainingOptions
from emrestore_plugin.conversion import file_name, link
from emrestore_plugin.forms import add_options, read_options
from emrestore_plugin.objects import EmrestoreModel
from emrestore_plugin.protocols.base import Offer, Work
from emrestore_plugin.protocols.labels_input import COORDINATES, LabelsInput
from emrestore_plugin.protocols.training_base import MODEL, TrainsModel


class ProtEmrestoreSegmentTrain(TrainsModel, LabelsInput):
    """Learns to segment tomograms, stacks or micrographs from a few labels.

    The labels are masks, which may be sparse, or the coordinates of particles. To see what
    restoration brings, train on the raw and on the restored data with the same labels.
    """

    _label = "segment train"
    _references = ["Buchholz2021"]
    command = "segment"

    def _defineParams(self, form: Any) -> None:
        form.addSection("Input")
        about = "Tomograms, stacks or micrographs. Those without labels are left out."
        self._define_images(form, pointerClass="SetOfTomograms,SetOfMicrographs", help=about)
        self._define_in_3d(form)
        self._define_labels(form, "Labels", "What to learn from.", optional=False)
        masks = f"labels_from != {COORDINATES}"
        add_options(form, LabelOptions, only=["zero_background"], condition=masks)
        form.addSection("Training")
        self._define_start_model(form)
        add_options(form, TrainingOptions, leave_out=["cryocare"])
        add_options(form, HoldOutOptions)
        self._define_compute_params(form)

    def _settings(self) -> dict[str, Any]:
        training, checks = (read_options(self, one) for one in (TrainingOptions, HoldOutOptions))
        TrainingOptions.from_mapping(training)
        allowed = HoldOutOptions.from_mapping(checks).allow_other_voxel_size
        size, start = self.images.get().getSamplingRate() or None, self.start_model.get()
        if start is not None:
            start.check_suits(CheckOptions(size, allowed), self._chosen_kind(), "segment")
        return {
            **training,
            **checks,
            **self._label_settings(),
            "kind": self._chosen_kind(),
            "pixel_size_nm": size and size / 10,
            "model": start and start.getFileName(),
            "train_only": True,
        }

    def _offer(self) -> Offer:
        images = self._offer_images()
        if images.is_open:
            return Offer(is_open=True)
        chosen = {name: one for name, one in self._with_labels(images).work.items() if one.detail}
        files = [path for one in chosen.values() for path in one.files] + self._start_files()
        problem = next((one.problem for one in chosen.values() if one.problem), "")
        more = [one.more for one in chosen.values()]
        return Offer({MODEL: Work(files, None, chosen, problem, more)} if chosen else {})

    def _process(self, name: str, work: Work) -> EmrestoreModel:
        folder, images, labels = Path(self._getExtraPath("images")), [], []
        shutil.rmtree(folder, ignore_errors=True)
        for number, (item_name, item) in enumerate(work.detail.items(), start=1):
            stem = f"{number}_{file_name(item_name)}"
            images.append(link(item.files[0], folder / f"{stem}{ending_of(item.files[0])}"))
            labels.append(item.detail.placed(folder / "labels", stem))
        return self._train_on(input=images, labels=labels)

    def _summary(self) -> list[str]:
        figures = self.figures()
        if not figures:
            return [self._progress_line(), *self._failure_summary()]
        return [
            f"Trained on {figures['images']} item(s): {figures['steps']} steps in "
            f"{figures['train_seconds']:.0f} s on {figures['device']}.",
            figures["summary"],
            *figures["notes"],
        ]

    def _methods(self) -> list[str]:
        figures = self.figures()
        if not figures:
            return []
        labels = "particle positions" if figures["classes"]["radii"] else "masks"
        return [
            f"A {figures['architecture']['axes']}D segmentation network was trained on {labels} in "
            f"{figures['images']} item(s), after [Buchholz2021], with emrestore "
            f"{figures['version']} ({figures['steps']} steps)."
        ]
