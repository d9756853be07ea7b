"""Writing so that a partial file never has a final name."""

import contextlib
import glob
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path

from emrestore.bindings.mrc.header import unreadable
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
    temporary = path.with_name(f".{path.name}.{owner_mark()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A killed run leaves its temporary file, which is as large as a tomogram.
        for stale in path.parent.glob(f".{glob.escape(path.name)}.*.part"):
            if stale == temporary or not is_in_use(stale):
                stale.unlink(missing_ok=True)
        yield temporary
    except OSError as error:
        # The block may read its inputs as well.
        named = Path(os.fsdecode(error.filename)) if error.filename else temporary
        if named.suffix != ".part" and named not in path.parents:
            raise unreadable(named, error) from error
        raise UserError(f"{path} cannot be written: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def owner_mark() -> str:
    """Give the part of a temporary file's name that tells whose it is."""
    return f"{socket.gethostname()}-{os.getpid()}"


def is_in_use(temporary: Path) -> bool:
    """Tell whether the process that made a temporary file still runs on this machine."""
    owner = re.search(rf"\.{re.escape(socket.gethostname())}-(\d{{1,9}})\.part$", temporary.name)
    if owner:
        with contextlib.suppress(ProcessLookupError):
            with contextlib.suppress(PermissionError):
                os.kill(int(owner[1]), 0)
            return True
    return False


def write_bytes(path: Path, content: bytes) -> None:
    """Write a whole file atomically."""
    with replacing(path) as temporary:
        temporary.write_bytes(content)
