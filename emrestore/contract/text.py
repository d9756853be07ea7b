"""Reading the small text files that come with images."""

from __future__ import annotations

from pathlib import Path

from emrestore.contract.errors import UserError

#: The limit for a file that has a line or so for each view. Parsed, text is 100 times as large.
SMALL_MIB = 2


def read_text(path: Path, most_mib: int = 64) -> str:
    """Read a file as UTF-8, with any line ends. Other bytes are kept, as in a file's name."""
    try:
        if path.stat().st_size > most_mib * 2**20:
            raise UserError(f"{path} is over the limit of {most_mib} MiB for such a file.")
        text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    if "\0" in text:
        raise UserError(f"{path} is not plain text. Save it as ASCII or UTF-8.")
    return text
