"""Locks between processes, also across nodes. A lock ends with its holder, however that dies."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from emrestore.contract.errors import UserError

_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def lock_path(path: Path) -> Path:
    """Give the hidden file that exists while `path` is locked."""
    return path.with_name(f".{path.name}.lock")


@contextlib.contextmanager
def locked(path: Path, *, wait: bool, required: bool) -> Iterator[bool]:
    """Lock the name `path` for the block, and tell whether that was possible without `wait`.

    On a file system that has no locks, the block runs without one unless it is `required`.
    """
    lock = lock_path(path)
    lock.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with lock.open("ab") as file:
            try:
                # Unlike flock, these hold across the nodes of NFS, GPFS and Lustre alike.
                fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except (BlockingIOError, PermissionError):
                break
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                if required:
                    lock.unlink(missing_ok=True)
                    raise UserError(
                        f"The file system of {lock.parent} has no locks, which several workers "
                        "need. Choose another --output, or use one device and no shards."
                    ) from error
            # The holder that we waited for has removed the file that we opened.
            if not _is_at(file.fileno(), lock):
                continue
            try:
                yield True
            finally:
                with contextlib.suppress(OSError):
                    lock.unlink()
            return
    yield False


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return False
