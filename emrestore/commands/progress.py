"""Telling the user what is going on."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator
from types import TracebackType

from tqdm import tqdm


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # One write, so that workers' lines do not mix. A log on a full disk must not end the run.
        with contextlib.suppress(OSError):
            print(f"{self.format(record)}\n", end="", file=sys.stderr, flush=True)  # noqa: T201


log = logging.getLogger("emrestore")
log.addHandler(_printer := _Printer())
log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


@contextlib.contextmanager
def hushed(up_to: int = logging.WARNING) -> Iterator[None]:
    """Print no log lines of this level or less, until the block ends or `speak_up` is called."""
    earlier = _printer.level
    _printer.setLevel(up_to + 1)
    try:
        yield
    finally:
        _printer.setLevel(earlier)


def speak_up() -> None:
    """Print log lines again."""
    _printer.setLevel(logging.NOTSET)


def tell(answer: str) -> None:
    """Print what a command was asked for. Progress and notes go to `log`, on standard error."""
    print(answer, flush=True)  # noqa: T201


class Meter:
    """Shows how far some work is and how long it has left: a bar in a terminal, or log lines.

    A thread does the showing, so work that has stalled is seen to have stalled.
    """

    first_line_seconds = 3.0
    #: Off for workers that share a terminal.
    draws_bars = True

    def __init__(self, title: str) -> None:
        self._title, self._ended = title, threading.Event()
        self._fraction, self._text, self._updated = 0.0, "starting", time.monotonic()
        self._began = self._updated
        self._thread = threading.Thread(target=self._show, daemon=True)

    def update(self, fraction: float, detail: str = "", seconds_left: float | None = None) -> None:
        """Note the share that is done. By default the time left follows from the pace so far."""
        self._fraction, self._updated = fraction, time.monotonic()
        if seconds_left is None:
            seconds_left = (self._updated - self._began) * (1 - fraction) / fraction
        self._text = ", ".join(filter(None, [detail, f"{tqdm.format_interval(seconds_left)} left"]))

    def describe(self, fraction: float, text: str) -> None:
        """Note the share that is done of work whose pace says nothing of the time left."""
        self._fraction, self._text, self._updated = fraction, text, time.monotonic()

    def __enter__(self) -> "Meter":
        self._thread.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._ended.set()
        self._thread.join()

    def _status(self, patience_seconds: float) -> str:
        idle = time.monotonic() - self._updated
        return self._text + f" (no progress for {idle:.0f} s)" * (idle > patience_seconds)

    def _show(self) -> None:
        if self.draws_bars and sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            layout = "{desc} {percentage:3.0f}%|{bar}|{postfix}"
            with tqdm(desc=self._title, total=1, bar_format=layout, leave=False) as bar:
                while not self._ended.wait(0.5):
                    bar.n = self._fraction
                    bar.set_postfix_str(self._status(30))
            return
        wait = self.first_line_seconds
        while not self._ended.wait(wait):
            log.info("%s: %.0f%%, %s", self._title, 100 * self._fraction, self._status(wait))
            wait = min(30, 2 * wait)
