"""The one model file, and checkpoints. Both are safetensors, so no pickle is ever read."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from emrestore.contract.errors import UserError
from emrestore.io.atomic import write_bytes
from emrestore.io.model_header import FORMAT_VERSION, HEADER_KEY, opened
from emrestore.learning.model import Model, ModelInfo

#: The weights that the default denoiser of tomograms starts from, by benchmarks/pretrain.py.
START = Path(__file__).with_name("start.safetensors")


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Write named tensors with a JSON header. The same content gives the same bytes."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps({"format_version": FORMAT_VERSION, **header})
    write_bytes(path, safetensors.torch.save(plain, {HEADER_KEY: text}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read what `write_tensors` wrote."""
    with opened(path, "pt") as (file, header):
        return {name: file.get_tensor(name).clone() for name in file.keys()}, header  # noqa: SIM118


def write_model(path: Path, model: Model) -> None:
    """Write a model file."""
    write_tensors(path, model.network.state_dict(), dataclasses.asdict(model.info))


def read_model(path: Path) -> Model:
    """Read a model file."""
    weights, header = read_tensors(path)
    try:
        return Model.from_weights(ModelInfo(**header), weights)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UserError(f"{path} cannot be used as a model: {error}.") from error
