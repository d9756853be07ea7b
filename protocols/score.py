"""Scoring against a reference."""

from __future__ import annotations

import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyworkflow.object import Float

from emrestore.contract.errors import UserError
from emrestore.contract.image_names import find_partners, no_partner
from emrestore.contract.jobs import Record, read_record
from emrestore.contract.options.scoring import MeasureOptions
from emrestore.contract.score_plots import score_text
from emrestore_plugin.conversion import Series, file_name
from emrestore_plugin.engine import run_engine
from emrestore_plugin.forms import add_options, checked_options
from emrestore_plugin.protocols.base import Offer, Work
from emrestore_plugin.protocols.images_input import ImagesInput, pixel_size_nm


class ProtEmrestoreScore(ImagesInput):
    """Compares images or volumes with a reference: PSNR, SSIM, and FRC or FSC.

    The output is the input with its scores as columns, by which it can be sorted and filtered.
    """

    _label = "score"
    output_name = "scored"

    def _defineParams(self, form: Any) -> None:
        form.addSection("Input")
        self._define_images(form)
        self._define_images(
            form,
            "reference",
            label="Reference",
            help="One reference for all the images, or one for each, paired by name.",
        )
        add_options(form, MeasureOptions)
        form.addParallelSection(threads=1, mpi=0)

    def _settings(self) -> dict[str, Any]:
        values = checked_options(self, MeasureOptions)
        return {**values, "kind": "volume" if self._kind() == "volume" else "images"}

    def _offer(self) -> Offer:
        images, references = self._offer_images(), self._offer_images("reference")
        if references.is_open or not images.work:
            # Names cannot be paired until all the references are known.
            return Offer({}, references.is_open or images.is_open)
        if not references.work:
            raise UserError('"Reference" is empty.')
        partners = find_partners(list(images.work), list(references.work))
        if len(references.work) == 1:
            partners = [0] * len(partners)
        offered, work = list(references.work.values()), {}
        for (name, image), index in zip(images.work.items(), partners):
            if index is not None:
                files, problem = [image.files[0], offered[index].files[0]], offered[index].problem
                work[name] = replace(image, files=files, problem=image.problem or problem)
            elif not images.is_open:
                work[name] = replace(image, problem=no_partner(name, ('"Images"', '"Reference"')))
        return Offer(work, images.is_open)

    def _process(self, name: str, work: Work) -> Any:
        folder = Path(self._getExtraPath(name))
        for earlier in folder.glob("*.score.*"):
            earlier.unlink()
        files = {"input": work.files[0], "reference": work.files[1], "output": folder}
        size_nm = pixel_size_nm(work)
        outcome = run_engine(
            self, "score", name, pixel_size_nm=size_nm, **files, **self._settings()
        )
        figures, item = outcome.items[0].figures, work.source.clone()
        holder = item.series if isinstance(item, Series) else item
        pixels = figures["resolution_pixels"]["0.5"]
        holder._emrestore_psnr_db = Float(figures["psnr_db"])
        holder._emrestore_ssim = Float(figures["ssim"])
        holder._emrestore_resolution_angstrom = Float(pixels and size_nm and pixels * size_nm * 10)
        return item

    def records(self) -> dict[str, Record]:
        """Give the engine's record of each score, by name."""
        return {
            name: read_record(next(Path(self._getExtraPath(file_name(name))).glob("*.score.json")))
            for name in self._published()
        }

    def compared(self, name: str) -> tuple[Path, Path]:
        """Give the files of an image and of its reference."""
        image, reference = self._offer().work[name].files
        return image, reference

    def _summary(self) -> list[str]:
        scores = [record.figures for record in self.records().values()]
        lines = [score_text(scores[0])] if len(scores) == 1 else [f"{len(scores)} scored."]
        if len(scores) > 1 and all(one["psnr_db"] is not None for one in scores):
            psnr, ssim = (statistics.mean(one[k] for one in scores) for k in ("psnr_db", "ssim"))
            lines.append(f"Mean PSNR {psnr:.2f} dB, mean SSIM {ssim:.4f}.")
        return [*lines, *self._failure_summary()]

    def _methods(self) -> list[str]:
        records = list(self.records().values())
        if not records:
            return []
        fitted = ", after fitting brightness and contrast" * bool(self.match_intensity.get())
        return [
            f"PSNR, SSIM (7-pixel window) and {records[0].figures['curve']} were measured against "
            f"a reference with emrestore {records[0].version}{fitted}."
        ]
