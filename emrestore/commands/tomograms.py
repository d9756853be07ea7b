"""Making the tomograms of one tilt series: align, check the overlay, back-project and write."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import interpolate

from emrestore import __version__
from emrestore.bindings.imod.geometry import ROTATED, make_plan, rounding_matters
from emrestore.bindings.imod.trimming import read_reference
from emrestore.bindings.mrc.header import read_header
from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.bindings.mrc.writing import Layout
from emrestore.commands.progress import log
from emrestore.commands.views import Halving, Views
from emrestore.commands.workers import side_by_side
from emrestore.contract.options.tomography import GeometryOptions, TomogramOptions
from emrestore.contract.tilt_series import SPLIT_TITLES, Plan, RampFilter, Reference, TiltSeries
from emrestore.contract.volumes import Box, box_shape, describe, whole
from emrestore.io.volumes import new_mrc
from emrestore.learning.devices import choose_device, describe_device
from emrestore.tomography.filters import view_weights
from emrestore.tomography.reconstruction import Channel, Reconstructor

# The planes, rows and columns that are compared with a project's own tomogram.
_PROBE = (48, 16, 512)
_GOOD_OVERLAY = 0.7


def make_tomograms(
    series: TiltSeries, options: TomogramOptions, device_name: str, outputs: dict[str, Path]
) -> dict[str, Any]:
    """Write `full`, or `even` and `odd`, or all three, and give the figures for their record."""
    maker = _Maker(series, options, choose_device(device_name), list(outputs))
    with maker.aligned(next(iter(outputs.values()))) as channels:
        overlay = maker.settle_overlay(channels)
        maker.write(channels, outputs)
    plan = maker.plan
    for note in maker.notes:
        log.warning("%s: %s", series.name, note)
    fit = f" It correlates at {overlay:.3f} with the project's own." if overlay is not None else ""
    size = f"{describe(plan.geometry.shape)} at {plan.voxel_size_angstrom:g} Å"
    log.info("Wrote %s: %s.%s", " and ".join(map(str, outputs.values())), size, fit)
    figures = {"halves": series.earlier_split or maker.halving, "overlay": overlay}
    return tomogram_figures(series, plan, maker.views.device) | figures | {"notes": maker.notes}


def tomogram_figures(series: TiltSeries, plan: Plan, device: torch.device) -> dict[str, Any]:
    """Describe a tomogram for its record."""
    angles = series.used_angles_deg
    return {
        "device": describe_device(device),
        "shape": plan.geometry.shape,
        "voxel_size_angstrom": plan.voxel_size_angstrom,
        "centre_voxel": plan.geometry.centre_voxel.round(3).tolist(),
        "binning": plan.binning,
        "views": len(angles),
        "tilt_range_deg": [angles[0], angles[-1]],
    }


def tomogram_layout(series: TiltSeries, plan: Plan, title: str) -> Layout:
    """Give a tomogram the header by which it overlays IMOD's rotated one."""
    labels = [*read_header(series.stacks[0][0].path).labels, f"emrestore {__version__}: {title}"]
    size = plan.voxel_size_angstrom
    return Layout.new(
        plan.geometry.shape, size, labels, imod_origin=plan.origin, imod_angles=ROTATED
    )


def settled_series(
    series: TiltSeries, options: GeometryOptions, device: torch.device, beside: Path
) -> TiltSeries:
    """Settle a series' rounding as `make_tomograms` does, where that makes a difference."""
    if not rounding_matters(series.reconstruction):
        return series
    maker = _Maker(series, TomogramOptions(**vars(options), split="none"), device, ["full"])
    with maker.aligned(beside) as channels:
        maker.settle_overlay(channels)
    return replace(maker.series, notes=tuple(maker.notes))


def coarse_overlay(series: TiltSeries, tomogram: Path, binning: int, beside: Path) -> float:
    """Correlate a series' tomogram with a restored one, at a resolution where noise is slight."""
    trimmed, own = make_plan(series, binning).trimmed, make_plan(series).binning
    held = tuple(slice(start, start + n) for start, n in zip(trimmed, read_header(tomogram).shape))
    reference = Reference(tomogram, held, False, False, binning / own)
    options = TomogramOptions(split="none", bin=binning)
    maker = _Maker(replace(series, reference=reference), options, torch.device("cpu"), ["full"])
    with maker.aligned(beside) as channels:
        return maker.overlay(maker.plan, channels, pooling=3)


class _Maker:
    """What has been settled for one series, and the steps that need it."""

    def __init__(
        self, series: TiltSeries, options: TomogramOptions, device: torch.device, wanted: list[str]
    ) -> None:
        self.series, self._options = series, options
        self.views = Views(series, device)
        self.halving: Halving
        self.halving, notes = self.views.choose_halving(options.split)
        self.notes, self.plan = [*series.notes, *notes], make_plan(series, options.bin)
        if self.halving == "pixels" and self.plan.binning == 1:
            self.plan = make_plan(series, 2)
            self.notes.append(
                "The series is unbinned, so the pixel split gives twice the voxel size, over the "
                "same field. --split tilts keeps the voxel size."
            )
        if not (
            series.pixel_size_angstrom or read_header(series.stacks[0][0].path).voxel_size_angstrom
        ):
            self.notes.append("The stack has no pixel size, so 1 Å stands in for it, as in IMOD.")
        settings, name = series.reconstruction, options.filter
        self._ramp = settings.filter if name == "imod" else RampFilter(name, cutoff=None)
        # Where it can be, the full tomogram is this share of the halves' sum.
        self._share = None
        adds_up = self.halving in ("frames", "pixels") and settings.log_offset is None
        if adds_up and "full" in wanted and (len(wanted) > 1 or not series.full):
            self._share = self.views.share_of_halves() if self.halving == "frames" else 0.5
        self._roles = ["even", "odd"] if self._share else wanted
        self._sources = ["full"] if self.halving == "tilts" else self._roles

    @contextlib.contextmanager
    def aligned(self, beside: Path) -> Iterator[dict[str, Channel]]:
        """Align the stacks into hidden files, which last for the block."""
        with self.views.aligned(self.plan, self.halving, self._sources, beside) as stacks:
            yield self._channels(stacks)

    def _channels(self, aligned: dict[str, MrcVolume]) -> dict[str, Channel]:
        """Weigh the views of each tomogram that is back-projected."""
        settings = self.series.reconstruction
        angles, offset = settings.angles_deg[self.series.used], settings.log_offset
        levels = [stack.header.fields for stack in aligned.values()]
        if offset is not None and any(offset + max(s.dmin, s.dmean - s.rms) < 0 for s in levels):
            self.notes.append(
                "The project asks for LOG, but many values are negative: none was taken."
            )
            offset = None
        channels = {}
        for role in self._roles:
            images, views = aligned.get(role) or aligned["full"], slice(None)
            if self.halving == "tilts" and role != "full":
                views = slice(int(role == "odd"), None, 2)
            weights, level = np.zeros(len(angles)), images.header.fields
            weights[views] = view_weights(angles[views]) if settings.weighs_views else 1
            weights *= settings.scale[1] / len(angles[views])
            mean, logarithm = float(level.dmean), None
            if offset is not None:
                logarithm = offset, max(1e-3 * float(level.dmax - level.dmin), 1e-20)
                mean = math.log10(max(mean + offset, logarithm[1]))
            channels[role] = Channel(images, weights, 0.2 * weights[views].mean() * mean, logarithm)
        return channels

    def settle_overlay(self, channels: dict[str, Channel]) -> float | None:
        """Give the correlation with the project's own tomogram, and round as that was rounded."""
        series, settings = self.series, self.series.reconstruction
        is_open = self._options.imod_version == "auto" and rounding_matters(settings)
        if series.reference is None:
            if is_open:
                self.notes.append(
                    f"The tilt axis is rounded as in IMOD {settings.imod_version}. With no "
                    "tomogram in the project that cannot be checked: see --imod-version."
                )
            return None
        fits = []
        for version in (4, 5) if is_open else (settings.imod_version,):
            rounded = replace(series, reconstruction=replace(settings, imod_version=version))
            plan = make_plan(rounded, self.plan.binning)
            fits.append((self.overlay(plan, channels), rounded, plan))
        overlay, self.series, self.plan = max(fits, key=lambda fit: fit[0])
        version = self.series.reconstruction.imod_version
        own = series.reference.path.name
        if is_open:
            self.notes.append(
                f"The tilt axis is rounded as in IMOD {version}, which fits {own} best."
            )
        if overlay < _GOOD_OVERLAY:
            self.notes.append(
                f"It may NOT overlay {own}: they correlate at only {overlay:.2f}. That one had "
                "other filters or corrections, or the .com files have changed since it was made."
            )
        return round(overlay, 4)

    def overlay(self, plan: Plan, channels: dict[str, Channel], pooling: int = 1) -> float:
        """Correlate a central box with the series' reference, in blocks of `pooling` voxels."""
        box = tuple(
            slice((size - length) // 2, (size + length) // 2)
            for size, most in zip(plan.geometry.shape, _PROBE)
            for length in [min(most, size - size // 4)]
        )
        parts = [channels["full"]] if "full" in channels else list(channels.values())
        probe = Reconstructor(plan.geometry.cropped(box), parts, self._ramp, self.views.device)
        ours = torch.cat([values.sum(0) for _, values in probe.make(whole(box_shape(box)))]).cpu()
        theirs = torch.from_numpy(read_reference(self.series, plan, box))
        common = [-(-min(sizes) // pooling) for sizes in zip(ours.shape, theirs.shape)]
        both = torch.cat(
            [interpolate(one[None, None], common, mode="area") for one in (ours, theirs)]
        )
        return float(both.flatten(1).double().corrcoef()[0, 1].nan_to_num(0))

    def write(self, channels: dict[str, Channel], outputs: dict[str, Path]) -> None:
        """Back-project, and write each tomogram."""
        settings, plan = self.series.reconstruction, self.plan
        exact = self._options.exact or settings.exact
        reconstructor = Reconstructor(
            plan.geometry, list(channels.values()), self._ramp, self.views.device, exact
        )

        def work(piece: Box) -> None:
            for box, values in reconstructor.make(piece):
                volumes = dict(zip(channels, values.cpu().numpy()))
                for role, volume in volumes.items():
                    writers[role](box, volume + added if added else volume)
                if self._share:
                    full = np.add(volumes["even"], volumes["odd"], out=volumes["even"])
                    plain = self._share == 1 and not added
                    writers["full"](box, full if plain else full * self._share + added)

        added, pieces = settings.scale[0] * settings.scale[1], reconstructor.pieces()
        with contextlib.ExitStack() as stack:
            writers = {
                role: stack.enter_context(new_mrc(path, self._layout(role)))
                for role, path in outputs.items()
            }
            title = f"Reconstructing {self.series.name}"
            side_by_side(title, work, pieces, reconstructor.bytes_needed(pieces[0]))

    def _layout(self, role: str) -> Layout:
        title = "weighted back-projection"
        if role != "full":
            title = f"{role} tomogram, {SPLIT_TITLES[self.series.earlier_split or self.halving]}"
        return tomogram_layout(self.series, self.plan, title)
