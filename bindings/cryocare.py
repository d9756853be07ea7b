"""cryoCARE's model archive, read without TensorFlow.

Nothing is extracted to disk, and the pickle in the archive (`history.dat`) is never read.
"""

from __future__ import annotations

import gzip
import io
import json
import math
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from emrestore.contract.errors import UserError

# The largest network that cryoCARE's Scipion form suggests takes 17 MB.
_MAX_BYTES, _MAX_JSON_BYTES, _MAX_MEMBERS = 2**30, 2**20, 1000
_WEIGHT_FILES = ("weights_best.h5", "weights_last.h5")
_OUR_MODEL = "emrestore.safetensors"
# What tarfile, json and h5py raise for a damaged file. A false length gives the MemoryError.
_DAMAGE = (
    *(OSError, EOFError, TypeError, ValueError, OverflowError, RuntimeError, MemoryError),
    *(tarfile.TarError, zlib.error),
)
_REQUIRED_SETTINGS = {
    "n_dim": 3,
    "n_channel_in": 1,
    "n_channel_out": 1,
    "probabilistic": False,
    "unet_residual": True,
    "unet_last_activation": "linear",
}


@dataclass(frozen=True)
class CryocareModel:
    """A trained network, with weights named and ordered as our U-Net has them."""

    depth: int
    channels: int
    kernel: int
    mean: float
    std: float
    weights: dict[str, NDArray[np.float32]]


def read_model(path: Path) -> CryocareModel | bytes:
    """Read the `.tar.gz` that `cryoCARE_train.py` writes, or give back what `archive_of` took."""
    try:
        files = _read_members(path)
        if _OUR_MODEL in files:
            return files[_OUR_MODEL]
        config, norm = json.loads(files["config.json"]), json.loads(files["norm.json"])
        _check_settings(path, config)
        model = CryocareModel(
            depth=config["unet_n_depth"],
            channels=config["unet_n_first"],
            kernel=config["unet_kern_size"],
            mean=float(norm["mean"]),
            std=float(norm["std"]),
            weights=_read_weights(files.get(_WEIGHT_FILES[0]) or files[_WEIGHT_FILES[1]]),
        )
    except KeyError as error:
        raise UserError(
            f"{path} is not a whole cryoCARE model: it lacks {error.args[0]}. "
            "Give the .tar.gz that cryoCARE writes when its training ends."
        ) from error
    except _DAMAGE as error:
        raise UserError(f"{path} cannot be read as a cryoCARE model: {error}") from error
    if not (math.isfinite(model.mean) and 0 < model.std < math.inf):
        raise UserError(
            f"{path} has a mean of {model.mean} and a standard deviation of {model.std}, so its "
            "training failed, as cryoCARE's does on float16 or NaN data. Train a new model."
        )
    return model


def archive_of(model: Path) -> bytes:
    """Wrap one of our models as the .tar.gz that RELION and cryoCARE's configurations expect."""
    content, member, packed = model.read_bytes(), tarfile.TarInfo(_OUR_MODEL), io.BytesIO()
    member.size = len(content)
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.addfile(member, io.BytesIO(content))
    return gzip.compress(packed.getvalue(), mtime=0)


def _read_members(path: Path) -> dict[str, bytes]:
    files = {}
    with tarfile.open(path) as archive:
        for count, member in enumerate(archive, 1):
            if member.offset_data + member.size > _MAX_BYTES:
                raise ValueError("it unpacks to more than the limit of 1 GiB")
            name = PurePosixPath(member.name).name
            if member.issparse() or count > _MAX_MEMBERS:
                raise ValueError(f"it holds a sparse file, or more than {_MAX_MEMBERS:,} files")
            if member.isfile() and name in ("config.json", "norm.json", _OUR_MODEL, *_WEIGHT_FILES):
                if name in files:
                    raise ValueError("it holds more than one model")
                if name.endswith(".json") and member.size > _MAX_JSON_BYTES:
                    raise ValueError(f"its {name} is over the limit of 1 MiB")
                stream = archive.extractfile(member)
                files[name] = stream.read() if stream else b""
    return files


def _check_settings(path: Path, config: dict[str, Any]) -> None:
    for name, required in _REQUIRED_SETTINGS.items():
        if config[name] != required:
            raise UserError(
                f"{path} has {name} = {config[name]}, but cryoCARE's models have {required}. "
                "Other CSBDeep models are not supported."
            )


def _read_weights(content: bytes) -> dict[str, NDArray[np.float32]]:
    weights = {}
    with h5py.File(io.BytesIO(content), "r") as file:
        datasets: list[h5py.Dataset] = []
        file.visititems(lambda _, x: datasets.append(x) if isinstance(x, h5py.Dataset) else None)
        if sum(dataset.nbytes for dataset in datasets) > len(content):
            raise ValueError("its weights file claims more weights than it holds")
        for dataset in datasets:
            # HDF5 would read other files for these, or load a plugin for a filter.
            if dataset.external or dataset.is_virtual or dataset.chunks:
                raise ValueError("its weights are not stored as Keras stores them")
            layer, *_, kind = dataset.name.strip("/").split("/")
            # Keras names the last convolution itself, with a suffix that varies.
            prefix = "head" if layer.startswith("conv3d") else f"layers.{layer}"
            values = np.asarray(dataset, np.float32)
            if kind.startswith("kernel"):
                weights[f"{prefix}.weight"] = values.transpose(4, 3, 0, 1, 2)
            else:
                weights[f"{prefix}.bias"] = values
    return weights
