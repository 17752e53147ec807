"""Letting a training step finish after Ctrl-C, so that the run can be saved where it is."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferred_interrupt(wanted: bool) -> Iterator[threading.Event]:
    """In the block, a first Ctrl-C only sets the event. A second one interrupts as usual."""
    pressed = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not (wanted and in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler):
        yield pressed
        return

    def note(*_: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
