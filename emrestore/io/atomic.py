"""Writing so that a partial file never has a final name."""

import contextlib
import glob
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from emrestore.contract.errors import UserError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path beside `path`, and rename it when the block ends well."""
    with scratch(path) as temporary:
        yield temporary
        temporary.replace(path)


@contextlib.contextmanager
def scratch(path: Path) -> Iterator[Path]:
    """Give a hidden path that is named after `path`, and is gone when the block ends."""
    temporary = path.with_name(f".{path.name}.{socket.gethostname()}-{os.getpid()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A killed run leaves its temporary file, which is as large as a tomogram.
        for stale in path.parent.glob(f".{glob.escape(path.name)}.*.part"):
            stale.unlink(missing_ok=True)
        yield temporary
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    """Write a whole file atomically."""
    with replacing(path) as temporary:
        temporary.write_bytes(content)
