"""Making one tomogram with a TRec network, slice by slice."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from emrestore.bindings.imod.geometry import make_plan
from emrestore.bindings.imod.tables import view_list_text
from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.bindings.mrc.writing import Layout, writing
from emrestore.commands.progress import Meter, log
from emrestore.commands.tomograms import settled_series, tomogram_figures, tomogram_layout
from emrestore.commands.views import Views
from emrestore.contract.errors import UserError
from emrestore.contract.options.fit import FitReconstructOptions
from emrestore.contract.options.tomography import GeometryOptions
from emrestore.contract.tilt_series import TiltSeries
from emrestore.contract.volumes import Box, box_shape, describe, pieces, whole
from emrestore.io.atomic import scratch
from emrestore.io.volumes import new_mrc
from emrestore.learning import devices
from emrestore.learning.model import Model, on_device
from emrestore.learning.networks.trec import TRec
from emrestore.tomography.slices import Agreement, flatness, noise_over_signal
from emrestore.tomography.slicing import Slicing

_MOST_ERROR_PX = 0.5
_LARGEST_BATCH = 256
# Images whose mean is so many standard deviations above zero are taken for counts.
_COUNTS_LEVEL = 1.0
_DARK_SHARE, _MOST_EXCESS_MISFIT = 0.05, 0.3


def make_tomogram(
    series: TiltSeries, model: Model, options: FitReconstructOptions, path: Path
) -> dict[str, Any]:
    """Write a series' tomogram, and give the figures for its record."""
    device = devices.choose_device(options.device)
    series = settled_series(series, options.only(GeometryOptions), device, path)
    # Specimen that trimming leaves out is still in the images, so it is reconstructed too.
    plan, full = (
        make_plan(one, options.bin) for one in (series, dataclasses.replace(series, trimming=None))
    )
    box = tuple(
        slice(start, start + size) for start, size in zip(plan.trimmed, plan.geometry.shape)
    )
    slicing = Slicing(full.geometry)
    if slicing.error_px > _MOST_ERROR_PX:
        raise UserError(
            f"The X tilts, Z factors or local alignments of {series.source} bend its slices by "
            f"{slicing.error_px:.1f} pixels, over FIT's limit of {_MOST_ERROR_PX}. Raise --bin."
        )
    rows, roles = slicing.needed(box), ["full"] if series.full else ["even", "odd"]
    layout = Layout.new((rows.stop - rows.start, *slicing.slices.shape), None, [])
    with scratch(path.with_suffix(".slices")) as slices_path:
        with Views(series, device).aligned(full, "frames", roles, path) as stacks:
            maker = _SliceMaker(series, model, slicing, list(stacks.values()), device)
            with writing(slices_path, layout) as write:
                for part, values in maker.make(rows):
                    write((part, *whole(layout.shape)[1:]), values.cpu().numpy())
        made, title = MrcVolume(slices_path), "FIT. The missing wedge is inferred."
        with new_mrc(path, tomogram_layout(series, plan, title)) as write:
            for z in range(box[0].start, box[0].stop):
                lines = made[slice(None), slice(z, z + 1), box[2]][:, 0]
                place: Box = (
                    slice(z - box[0].start, z - box[0].start + 1),
                    *whole(box_shape(box))[1:],
                )
                write(place, slicing.plane(lines, rows.start, z, box[1])[None])
    notes = [*series.notes, *maker.notes(plan.voxel_size_angstrom)]
    for note in notes:
        log.warning("%s: %s", series.name, note)
    log.info(
        "Wrote %s: %s. What no view measured is inferred.", path, describe(plan.geometry.shape)
    )
    return tomogram_figures(series, plan, device) | {"misfit": maker.misfit, "notes": notes}


class _SliceMaker:
    """Applies the network to batches of slices, and watches whether they are like its training."""

    def __init__(
        self,
        series: TiltSeries,
        model: Model,
        slicing: Slicing,
        stacks: list[MrcVolume],
        device: torch.device,
    ) -> None:
        self._series, self._slicing, self._stacks, self._device = series, slicing, stacks, device
        self._network, self._facts = (
            cast(TRec, on_device(model.network, device).eval()),
            model.info.options,
        )
        slices, is_slab = slicing.slices, self._facts["specimen"] == "slab"
        each = self._network.prediction_bytes_per_voxel * math.prod(slices.shape)
        each += 120 * len(slices.lines) * slices.cells
        self._batch = int(np.clip(0.6 * devices.working_bytes(device) / each, 1, _LARGEST_BATCH))
        is_round = tuple(self._facts["round_shape"] or ()) == slices.shape
        self._agreement = Agreement(slices, is_slab, is_round, device, self._batch)
        self._offsets, self._gains = self._levels() if is_slab else (torch.zeros(1), torch.ones(1))
        self._noises: list[float] = []
        self._squares = np.zeros(2)

    def make(self, rows: slice) -> Iterator[tuple[slice, Tensor]]:
        """Yield the `(slice, z, x)` slices of some rows, counted from the first."""
        count = rows.stop - rows.start
        if self._facts["specimen"] == "object":
            self._check_background(np.linspace(rows.start, rows.stop, 16).astype(int))
        with Meter(f"Reconstructing {self._series.name}") as meter, torch.inference_mode():
            for part in pieces(slice(0, count), self._batch):
                # The last batch is filled up, so that all use the same taps.
                numbers = np.arange(part.start, part.start + self._batch).clip(max=count - 1)
                sinograms = self._sinograms(rows.start + numbers)
                estimate = self._network.estimate(sinograms, self._agreement)
                residual = sinograms - estimate.level * self._agreement.slab_lengths
                residual -= self._agreement.slices.project(estimate.slices * estimate.scale)
                inside = self._agreement.lengths >= 0.9 * self._agreement.slab_lengths
                kept = slice(0, part.stop - part.start)
                self._squares += [
                    float(v[kept, inside].square().sum()) for v in (residual, sinograms)
                ]
                self._noises += noise_over_signal(sinograms[kept]).tolist()
                yield part, (estimate.slices * estimate.scale + estimate.level)[kept]
                meter.update(part.stop / count)

    @property
    def misfit(self) -> float:
        """The RMS of what the slices leave unexplained, over that of the images."""
        return round(math.sqrt(self._squares[0] / max(self._squares[1], 1e-30)), 4)

    def notes(self, voxel_size_angstrom: float) -> list[str]:
        """Say how the images were taken, and where they are unlike the model's training."""
        notes, noise = [], float(np.median(self._noises))
        if self._gains.numel() > 1:
            notes.append("The images are taken for counts, and each is divided by its mean.")
        least, most = self._facts["voxel_range"] or (0, math.inf)
        if not 0.85 * least <= voxel_size_angstrom <= 1.15 * most:
            notes.append(f"The model's simulated cells had voxels of {least:g} to {most:g} Å.")
        if self.misfit > noise / math.hypot(1, noise) + _MOST_EXCESS_MISFIT:
            notes.append(
                f"The tomogram leaves {self.misfit:.0%} of the images UNEXPLAINED, more than their "
                "noise. Check the alignment, the thickness and the model."
            )
        if noise > 1.5 * self._facts["most_noise"]:
            notes.append(
                "The images are noisier than any that the model was trained on, so noise may come "
                "out as structure. Train with a higher --noise."
            )
        return notes

    def _sinograms(self, rows: np.ndarray) -> Tensor:
        total = torch.stack([self._slicing.sinograms(stack, rows) for stack in self._stacks]).sum(0)
        return ((total - self._offsets) / self._gains).to(self._device)

    def _levels(self) -> tuple[Tensor, Tensor]:
        """Give each view's mean and, if the images are counts, what makes them relative."""
        moments = []
        for view in range(self._stacks[0].shape[0]):
            image = np.sum([stack[(slice(view, view + 1),)] for stack in self._stacks], axis=0)
            moments.append([image.mean(dtype=np.float64), image.std()])
        means, spreads = torch.tensor(moments, dtype=torch.float32).T[..., None]
        if (means - _COUNTS_LEVEL * spreads).median() <= 0:
            return means, torch.ones(1)
        is_dark = (means < _DARK_SHARE * means.median()).flatten().tolist()
        if dark := [view for view, flag in zip(self._series.used, is_dark, strict=True) if flag]:
            raise UserError(
                f"{self._series.source} has dark views. Add --exclude {view_list_text(dark)}"
            )
        return means, means

    def _check_background(self, rows: np.ndarray) -> None:
        if float(flatness(self._sinograms(rows)).median()) > 2 * self._facts["most_flatness"] + 1:
            raise UserError(
                f"The model is for objects on a background of 0, but the images of "
                f"{self._series.source} have another. Subtract it, or train with --specimen slab."
            )
