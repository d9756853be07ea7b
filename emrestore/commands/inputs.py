"""Opening halves and models, with the checks that need only headers."""

import hashlib
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from emrestore.bindings.mrc.header import unreadable
from emrestore.bindings.mrc.volume import MrcVolume
from emrestore.contract.checks import check_shapes
from emrestore.contract.errors import Problems, UserError
from emrestore.contract.imaging import Imaging
from emrestore.contract.options.base import ARCHIVE_ENDINGS
from emrestore.contract.options.training import CheckOptions
from emrestore.contract.pairing import PairPaths
from emrestore.contract.tilt_series import earlier_split
from emrestore.contract.volumes import Shape, Volume
from emrestore.io.model_header import opened

if TYPE_CHECKING:
    from emrestore.learning.model import Model
    from emrestore.learning.pairs import HalfPair


@dataclass(frozen=True)
class Halves:
    """Two halves and perhaps a mask, of one shape, whose voxels have not been looked at yet."""

    even: Volume
    odd: Volume
    mask: Volume | None
    #: What messages call the three.
    names: tuple[str, str, str]
    voxel_size_angstrom: float | None
    #: `pixels` or `tilts`, if they are known to be split so. The survey may also find the latter.
    split: str | None = None
    imaging: Imaging = field(default_factory=Imaging)

    def __post_init__(self) -> None:
        volumes = (self.even, self.odd, self.mask)
        check_shapes([volume.shape for volume in volumes if volume is not None], self.names)

    @property
    def shape(self) -> Shape:
        """The size as `(z, y, x)`."""
        return self.even.shape

    def survey(self, options: CheckOptions) -> "HalfPair":
        """Read every voxel once, to check and measure the halves."""
        from emrestore.learning.survey import Names, survey
        from emrestore.learning.wedge_check import confirmed_range

        pair = survey(self.even, self.odd, self.mask, Names(*self.names), options.trust_halves)
        imaging = self.imaging
        if imaging.tilt_range_deg and not imaging.is_trusted:
            tilts = confirmed_range(pair, imaging.tilt_range_deg, self.names[0])
            imaging = replace(imaging, tilt_range_deg=tilts)
        return replace(pair, imaging=imaging, same_views=pair.same_views and self.split != "tilts")


def open_halves(paths: PairPaths, options: CheckOptions) -> Halves:
    """Open a pair's files, and check their headers."""
    problems, volumes = Problems(), []
    for path in paths.files:
        with problems.gather():
            volumes.append(MrcVolume(path))
    problems.raise_any()
    even, odd, *mask = volumes
    if paths.even.samefile(paths.odd):
        raise UserError(
            f"{paths.even} and {paths.odd} are the same file, so they hold the same data. "
            "Give the even half and the odd half."
        )
    sizes = [size for half in (even, odd) if (size := half.header.voxel_size_angstrom)]
    size = options.voxel_size_angstrom or next(iter(sizes), None)
    names = str(paths.even), str(paths.odd), str(paths.mask)
    split = earlier_split(even.header.labels)
    halves = Halves(even, odd, next(iter(mask), None), names, size, split, paths.imaging)
    if sizes and max(sizes) > 1.01 * min(sizes) and not options.voxel_size_angstrom:
        raise UserError(
            f"{paths.even} has a voxel size of {sizes[0]:g} Å but {paths.odd} has {sizes[1]:g} Å. "
            "Reconstruct both halves with the same settings, or give --voxel-size-angstrom."
        )
    return halves


def check_model_file(path: Path) -> None:
    """Refuse, without loading torch, a file that is absent or has no model's header."""
    if path.name.lower().endswith(ARCHIVE_ENDINGS) and path.is_file():
        return
    with opened(path, "numpy"):
        pass


def model_digest(path: Path) -> str:
    """Identify a model by its content, so that a copy of it counts as the same model."""
    check_model_file(path)
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while chunk := file.read(2**20):
                digest.update(chunk)
    except OSError as error:
        raise unreadable(path, error) from error
    return digest.hexdigest()


def load_model(path: Path) -> "Model":
    """Read one of our models, or one of cryoCARE's."""
    import torch

    from emrestore.io import models
    from emrestore.learning.model import Model, ModelInfo

    if not path.name.lower().endswith(ARCHIVE_ENDINGS):
        return models.read_model(path)
    from emrestore.bindings import cryocare

    theirs = cryocare.read_model(path)
    if isinstance(theirs, bytes):
        with tempfile.NamedTemporaryFile(prefix=f"{path.name[:80]}-", buffering=0) as file:
            file.write(theirs)
            return models.read_model(Path(file.name))
    sizes = {"depth": theirs.depth, "channels": theirs.channels, "kernel": theirs.kernel}
    info = ModelInfo(
        {"name": "unet", **sizes}, normalisation={"mean": theirs.mean, "std": theirs.std}
    )
    try:
        return Model.from_weights(info, {k: torch.tensor(v) for k, v in theirs.weights.items()})
    except (TypeError, ValueError) as error:
        raise UserError(f"{path} cannot be used as a model: {error}.") from error
