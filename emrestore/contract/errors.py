"""The errors that a user can mend."""

from __future__ import annotations

import contextlib
import tempfile
from typing import Iterator

#: How a rank words the loss of another, which is seldom the first cause.
RANK_LOST = "Another rank has ended, or cannot be reached."


class UserError(Exception):
    """A problem with the inputs, the options or the machine. Its message says what to do."""


def no_room(folder: object, error: OSError) -> UserError:
    """Word the error of a temporary file that cannot be written."""
    elsewhere = " Or set TMPDIR." * (str(folder) == tempfile.gettempdir())
    return UserError(
        f"A temporary file cannot be written in {folder}: {error.strerror}. "
        f"Free some space there.{elsewhere}"
    )


class Problems:
    """Gathers the problems of many checks, so that the user can mend them all in one go."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def add(self, message: str) -> None:
        """Note one problem."""
        if message not in self.messages:
            self.messages.append(message)

    @contextlib.contextmanager
    def gather(self) -> Iterator[None]:
        """Note a `UserError` raised inside the block, and go on after the block."""
        try:
            yield
        except UserError as error:
            self.add(str(error))

    def raise_any(self) -> None:
        """Raise one `UserError` with a line for each problem, if there is any."""
        if self.messages:
            raise UserError("\n".join(self.messages))
