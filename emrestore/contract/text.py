"""Reading the small text files that come with images."""

from __future__ import annotations

from pathlib import Path

from emrestore.contract.errors import UserError

_MAX_BYTES = 2**26


def read_text(path: Path) -> str:
    """Read a file as UTF-8, with any line ends. Other bytes are kept, as in a file's name."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise UserError(f"{path} is over the limit of 64 MiB for a text file.")
        text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    if "\0" in text:
        raise UserError(f"{path} is not plain text. Save it as ASCII or UTF-8.")
    return text
