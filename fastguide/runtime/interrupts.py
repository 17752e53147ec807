"""Letting a training step finish after Ctrl-C or SIGTERM, so that the run can be saved where it is."""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

log = logging.getLogger(__name__)

STOCK_HANDLERS: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


@contextlib.contextmanager
def deferred_signals(wanted: bool) -> Iterator[list[int]]:
    """In the block, Ctrl-C and SIGTERM are only added to the list. One that the program ignores or handles is left so.

    A second Ctrl-C interrupts as usual. A second SIGTERM does not, since a scheduler and a launcher each send one.
    """
    received: list[int] = []
    allowed = wanted and threading.current_thread() is threading.main_thread()
    ours = [number for number, stock in STOCK_HANDLERS.items() if allowed and signal.getsignal(number) is stock]

    def note(number: int, _: object) -> None:
        received.append(number)
        if number == signal.SIGINT:
            signal.signal(number, STOCK_HANDLERS[number])

    for number in ours:
        signal.signal(number, note)
    try:
        yield received
    finally:
        for number in ours:
            signal.signal(number, STOCK_HANDLERS[number])


def stop_for(received: list[int], message: str) -> NoReturn:
    """Ends the program as these signals would have, with `message` as the last word."""
    if signal.SIGTERM not in received:
        raise KeyboardInterrupt(message)
    log.warning("terminated: %s", message)
    raise SystemExit(128 + signal.SIGTERM)
