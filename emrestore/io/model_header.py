"""The header of a model file or a checkpoint, which can be read without loading torch."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors

from emrestore.bindings.mrc.header import unreadable
from emrestore.contract.checks import METHODS_FOR_HALVES
from emrestore.contract.errors import UserError

FORMAT_VERSION = 1
HEADER_KEY = "emrestore"
_MAX_BYTES = 2**30
_DAMAGE = (OSError, KeyError, TypeError, ValueError, AttributeError, safetensors.SafetensorError)


@contextlib.contextmanager
def opened(path: Path, framework: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Give an open safetensors file, and our header in it."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise UserError(f"{path} is over the limit of 1 GiB for a model.")
        with safetensors.safe_open(path, framework) as file:
            header = json.loads((file.metadata() or {})[HEADER_KEY])
            if (version := header.pop("format_version")) != FORMAT_VERSION:
                raise UserError(f"{path} has model format {version}. Upgrade emrestore to read it.")
            yield file, header
    except (FileNotFoundError, PermissionError) as error:
        raise unreadable(path, error) from error
    except _DAMAGE as error:
        raise UserError(
            f"{path} is not an emrestore model, or is damaged ({error}). "
            "Give a .safetensors that emrestore wrote, or cryoCARE's .tar.gz."
        ) from error


def stored_header(path: Path) -> dict[str, Any]:
    """Give the header of one of our models, and an empty one for any other file."""
    with contextlib.suppress(UserError), opened(path, "numpy") as (_, header):
        return header
    return {}


def is_for_images(path: Path) -> bool:
    """Tell a model for images from one for half tomograms, and from a file that is no model."""
    return stored_header(path).get("method", "cryocare") not in METHODS_FOR_HALVES
