"""A trained network, with all that is needed to apply it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from emrestore.learning.networks.base import Network
from emrestore.learning.networks.classifiers import PyramidClassifier, UNetClassifier
from emrestore.learning.networks.filling import FillingNet
from emrestore.learning.networks.pyramid import PyramidNet
from emrestore.learning.networks.sres import SRes
from emrestore.learning.networks.subvoxel import SubvoxelNet
from emrestore.learning.networks.trec import TRec
from emrestore.learning.networks.unet import UNet

_NETWORKS: dict[str, type[Network]] = {
    "subvoxel": SubvoxelNet,
    "filling": FillingNet,
    "unet": UNet,
    "pyramid": PyramidNet,
    "trec": TRec,
    "sres": SRes,
    "pyramid-classifier": PyramidClassifier,
    "unet-classifier": UNetClassifier,
}
_ARCHITECTURE_LIMITS = {
    "channels": 1024,
    "coarse_channels": 1024,
    "blocks": 32,
    "depth": 6,
    "kernel": 9,
    "axes": 3,
    "batch_norm": 1,
    "window": 255,
    "rings": 255,
    "width": 1024,
    "heads": 32,
    "encoder": 16,
    "decoder": 16,
    "stages": 16,
    "reads_fbp": 1,
    "paper": 1,
    "outputs": 64,
}
_IMAGE_METHODS = {"noise2void", "care", "cryocare-pairs", "cryocare-tilts"}
_WEDGE_KEYS = {"tilt_ranges_deg", "corrects_ctf"}
_METHODS = {"cryocare", "dewedge", "fit-trec", "fit-sres", "segment", *_IMAGE_METHODS}


@dataclass(frozen=True)
class ModelInfo:
    """The header of a model file."""

    #: The network's `name`, and its constructor's arguments.
    architecture: dict[str, Any]
    #: `cryocare` and `dewedge` are for half tomograms, and `fit-` ones are transformers.
    method: str = "cryocare"
    #: `mean`: one pass over the mean of the halves. `halves`: the mean of a pass over each.
    applied_to: Literal["mean", "halves"] = "halves"
    #: A fixed `mean` and `std`, as cryoCARE's own models have. None standardises each tomogram.
    #: A model for images has those of a typical training image, and that image's `grain`.
    normalisation: dict[str, float] | None = None
    voxel_size_angstrom: float | None = None
    #: The training options that were in force. Empty for a model that cryoCARE trained.
    options: dict[str, Any] = field(default_factory=dict)
    #: The SNR on the held-out rows of the training tomograms, as a result record has it.
    snr: dict[str, Any] | None = None
    #: Rows of step, training loss and validation loss.
    curve: list[Any] = field(default_factory=list)
    #: What was measured of the training images' noise, and how training dealt with it.
    noise: dict[str, Any] | None = None
    #: What a segmentation model tells apart: the fields of `labels.Classes`.
    classes: dict[str, Any] | None = None
    #: A `dewedge` model's `tilt_ranges_deg` in training, and whether it `corrects_ctf`.
    wedge: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        fixed = self.normalisation or {"mean": 0, "std": 1}
        if not (math.isfinite(fixed["mean"]) and 0 < fixed["std"] < math.inf):
            raise ValueError("its normalisation is not finite")
        if self.method not in _METHODS or self.applied_to not in ("mean", "halves"):
            raise ValueError(f"its method, {self.method} on {self.applied_to}, is unknown")
        if self.method in _IMAGE_METHODS and not 0 < fixed["grain"] < math.inf:
            raise ValueError("its normalisation is not finite")
        if (self.method == "dewedge") != (set(self.wedge or ()) == _WEDGE_KEYS):
            raise ValueError("its account of the missing wedge does not suit its method")
        if not 0 < (self.voxel_size_angstrom or 1) < math.inf:
            raise ValueError("its voxel size is not positive")


@dataclass(frozen=True)
class Model:
    """A network with its header."""

    network: Network
    info: ModelInfo

    @classmethod
    def from_weights(cls, info: ModelInfo, weights: Mapping[str, Tensor]) -> "Model":
        """Rebuild a stored model. Raises ValueError if the weights do not suit the header."""
        network = empty_network(info.architecture)
        if {k: v.shape for k, v in network.state_dict().items()} != {
            k: v.shape for k, v in weights.items()
        }:
            raise ValueError("its weights do not fit its architecture")
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise ValueError("its weights hold NaN or infinite values, so its training failed")
        types = {name: tensor.dtype for name, tensor in network.state_dict().items()}
        network.load_state_dict({k: v.to(types[k]) for k, v in weights.items()}, assign=True)
        return cls(network, info)


def empty_network(architecture: Mapping[str, Any]) -> Network:
    """Build a network whose weights have shapes but, as yet, no memory."""
    sizes = {name: size for name, size in architecture.items() if name != "name"}
    if not all(1 <= size <= _ARCHITECTURE_LIMITS[name] for name, size in sizes.items()):
        raise ValueError(f"its architecture, {dict(architecture)}, is outside the limits")
    with torch.device("meta"):
        return _NETWORKS[architecture["name"]](**sizes)


def new_network(architecture: Mapping[str, Any], start: Model | None, seed: int) -> Network:
    """Build a network to train: a copy of `start`'s, or one with random weights."""
    network = empty_network(architecture).to_empty(device="cpu")
    if start:
        network.load_state_dict(start.network.state_dict())
    else:
        network.initialise(torch.Generator().manual_seed(seed))
    return network


def on_device(network: Network, device: torch.device) -> Network:
    """Move a network, with its weights in the order that convolutions are fastest in."""
    order = torch.channels_last_3d if network.axes == 3 else torch.channels_last
    network.to(device, memory_format=order)  # type: ignore[call-overload]
    return network
