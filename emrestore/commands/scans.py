"""Restoring SEM images and stacks, whether they are files or arrays."""

import math
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emrestore.commands.progress import Meter, log
from emrestore.commands.scenes import named_stack
from emrestore.contract.errors import UserError
from emrestore.contract.options.base import DeviceOptions, Options, PredictionOptions
from emrestore.contract.options.images import ImageOptions
from emrestore.contract.options.sem import LEAST_SIDE, MAX_SIGMA_PX, BlurOptions
from emrestore.contract.psf_file import read_noise, read_psf
from emrestore.contract.volumes import Box, Shape, Volume, box_shape, describe, whole
from emrestore.sem.blur import Blur

# Up to this many pixels a slice is read once, which spares decoding a compressed file many times.
_HELD_PIXELS = 2**25


class ScanSettings:
    """The options, with the content of the files that they name."""

    def __init__(self, options: Options) -> None:
        self.options, self.own = options, options.only(BlurOptions)
        self._psf = read_psf(self.own.psf) if self.own.psf else None
        self.noise_fields = read_noise(self.own.noise) if self.own.noise else None

    def scan(self, volume: Volume, name: str, pixel_size_nm: float | None) -> "Scan":
        """Check that the settings suit a `(z, y, x)` volume."""
        blur, notes = self._blur(name, pixel_size_nm)
        least = max(LEAST_SIDE, math.ceil(4 * blur.major) if blur else 0)
        if min(volume.shape[1:]) < least:
            raise UserError(
                f"{name} is {describe(volume.shape[1:])}, and needs at least {least} pixels a side."
            )
        return Scan(volume, name, blur, self, notes)

    def _blur(self, name: str, size: float | None) -> tuple[Blur | None, list[str]]:
        if self._psf is None:
            return Blur.round(self.own.sigma) if self.own.sigma else None, []
        sigma, own_size = self._psf["gaussian_sigma_px"], self._psf.get("pixel_size_nm")
        blur, notes = Blur.round(sigma), []
        if ellipse := self._psf.get("elliptical"):
            # The one number rules, should someone have changed it.
            axes = ellipse["major_sigma_px"], ellipse["minor_sigma_px"]
            major, minor = (axis * sigma * math.sqrt(2) / math.hypot(*axes) for axis in axes)
            turn = 90 * (minor > major)
            blur = Blur(max(major, minor), min(major, minor), ellipse["angle_deg"] + turn)
        if self._psf.get("on_target") is False:
            notes.append("The PSF is a rough one, from outlines in a specimen.")
        if not (size and own_size):
            lacking = "image" if own_size else "PSF"
            said = f"The {lacking} has no pixel size, so the PSF's pixels are taken as the image's."
            return blur, notes + [said] * bool(size or own_size)
        if math.isclose(size, own_size, rel_tol=1e-3):
            return blur, notes
        blur = blur.rescaled(own_size / size)
        if blur.major > MAX_SIGMA_PX or (sigma < 0.6 and own_size > 2 * size):
            raise UserError(
                f"{self.own.psf} was measured on pixels of {own_size:.4g} nm, which are too coarse "
                f"for the {size:.4g} nm of {name}. Measure at about the image's magnification, or "
                "correct its --pixel-size-nm."
            )
        said = f"The PSF was rescaled from {own_size:.4g} to {size:.4g} nm a pixel."
        return blur, [*notes, said]


@dataclass(frozen=True)
class _Slice:
    volume: Volume
    z: int

    @property
    def shape(self) -> Shape:
        return self.volume.shape[1:]

    def __getitem__(self, box: Box) -> Any:
        return self.volume[(slice(self.z, self.z + 1), *box)][0]


@dataclass
class Scan:
    """One image or stack on its way through."""

    volume: Volume
    name: str
    blur: Blur | None
    settings: ScanSettings
    notes: list[str]
    _slices: list[dict[str, Any]] = field(default_factory=list)
    _device: str = ""

    def pieces(self) -> Iterator[tuple[Box, NDArray[Any]]]:
        """Yield `(z, y, x)` boxes with the result in each, slice after slice."""
        from emrestore.learning.devices import choose_device, describe_device
        from emrestore.sem.noise import NoiseModel, NoNoiseError
        from emrestore.sem.nonlocal_means import NonLocalMeans
        from emrestore.sem.restoration import Restorer, copied

        options, own, fields = self.settings.options, self.settings.own, self.settings.noise_fields
        device, done = choose_device(options.only(DeviceOptions).device), 0
        means, noise = (
            NonLocalMeans(own.patch, own.search),
            NoiseModel(**fields) if fields else None,
        )
        self._device, depth = describe_device(device), self.volume.shape[0]
        with Meter(f"Restoring {self.name} on {self._device}") as meter:
            for z in range(depth):
                plane: Volume = _Slice(self.volume, z)
                if math.prod(plane.shape) <= _HELD_PIXELS:
                    plane = plane[whole(plane.shape)]
                try:
                    try:
                        restorer = Restorer(plane, self.blur, device, means, own.smoothing, noise)
                        self._slices.append(restorer.figures())
                        pieces = restorer.pieces(options.only(PredictionOptions).tile_memory_gb)
                    except NoNoiseError:
                        if z == depth - 1 and not self._slices:
                            raise
                        pieces = copied(plane)
                    for box, values in pieces:
                        yield (slice(z, z + 1), *box), values[None]
                        done += math.prod(box_shape(box))
                        meter.update(done / math.prod(self.volume.shape))
                except UserError as error:
                    where = f", slice {z + 1}" * (depth > 1)
                    raise UserError(f"{self.name}{where}: {error}") from error

    def figures(self) -> dict[str, Any]:
        """Once the pieces are out, give the figures of a result record, and log its notes."""
        notes, depth = list(self.notes), self.volume.shape[0]
        if len(self._slices) < depth:
            notes.append(f"{depth - len(self._slices)} blank slice(s) were copied as they are.")
        if 2 * sum(one["too_sharp"] for one in self._slices) > len(self._slices):
            notes.append(
                "The image has finer detail than this PSF would let through, so the result may "
                "ring. Use a narrower PSF."
            )
        for note in notes:
            log.warning("%s: %s", self.name, note)
        typical = sorted(self._slices, key=lambda one: one["noise"]["sd"])[len(self._slices) // 2]
        return {
            "method": self.settings.own.method,
            "blur": self.blur and asdict(self.blur),
            "noise": typical["noise"],
            "lambda": typical["lambda"],
            "shape": self.volume.shape,
            "device": self._device,
            "notes": notes,
        }


@dataclass(frozen=True)
class _ArrayOptions(PredictionOptions, DeviceOptions, BlurOptions):
    """The options that do not concern image files."""


def deconvolve_image(
    image: NDArray[Any],
    psf: str | os.PathLike[str] | None = None,
    *,
    pixel_size_nm: float | None = None,
    **options: Any,
) -> NDArray[np.float32]:
    """Remove the blur and the noise of a `(y, x)` image, or of a `(z, y, x)` stack's slices."""
    settings = ScanSettings(_ArrayOptions.from_mapping({"psf": psf, **options}))
    stack = named_stack(image, "The image").stack
    scan = settings.scan(stack, "The image", ImageOptions(pixel_size_nm).pixel_size_nm)
    result = np.empty(stack.shape, np.float32)
    for box, values in scan.pieces():
        result[box] = values
    scan.figures()
    return result.reshape(np.shape(image))
