"""Ending well when a scheduler or the user says so."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from emrestore.commands.progress import log

# Schedulers warn of a time limit with the last two.
_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Terminated(KeyboardInterrupt):
    """SIGTERM, as an exception."""


@contextlib.contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, Any], Any] | int) -> Iterator[None]:
    """Handle signals otherwise for the block. Ignored ones stay so, and threads get none."""
    is_main = threading.current_thread() is threading.main_thread()
    own = [n for n in numbers if is_main and signal.getsignal(n) not in (signal.SIG_IGN, None)]
    earlier = {number: signal.signal(number, handler) for number in own}
    try:
        yield
    finally:
        for number, one in earlier.items():
            signal.signal(number, one)


@contextlib.contextmanager
def tidy_on_sigterm(last_words: str = "") -> Iterator[None]:
    """Let SIGTERM unwind the block, which removes unfinished files, before it ends the process."""

    def unwind(number: int, _frame: object) -> None:
        # A worker may get one from the scheduler, and one from its parent.
        signal.signal(number, signal.SIG_IGN)
        raise Terminated

    def swallowed(event: Any) -> None:
        # Python drops what a finaliser raises, so the signal must come again once that has ended.
        if isinstance(event.exc_value, Terminated):
            signal.signal(signal.SIGTERM, unwind)
            threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGTERM)).start()
        else:
            usual_hook(event)

    is_default = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    usual_hook, is_main = sys.unraisablehook, threading.current_thread() is threading.main_thread()
    if is_main:
        sys.unraisablehook = swallowed
    try:
        with handling([signal.SIGTERM] * is_default, unwind):
            yield
    except Terminated:
        if is_default:
            if last_words:
                log.error("%s", last_words)
            signal.raise_signal(signal.SIGTERM)
        raise
    finally:
        if is_main:
            sys.unraisablehook = usual_hook


@contextlib.contextmanager
def held_signals() -> Iterator[list[int]]:
    """Hold back the signals to end until the block ends. A second Ctrl-C gets through."""
    signalled: list[int] = []

    def hold(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in signalled:
            raise KeyboardInterrupt
        signalled.append(number)

    try:
        with handling(_ENDINGS, hold):
            yield signalled
    finally:
        if signalled:
            signal.raise_signal(signalled[0])
