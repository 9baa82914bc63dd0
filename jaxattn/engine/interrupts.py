"""Ctrl-C inside a step would lose the donated cache, or leave pages on offer that were never written."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def holding_ctrl_c() -> Iterator[Callable[[], bool]]:
    """Ctrl-C is only noted. Gives a function that says whether it was pressed."""
    handler, presses = signal.getsignal(signal.SIGINT), list[int]()
    # Only the main thread gets signals, and a job in the background ignores this one.
    is_heard = threading.current_thread() is threading.main_thread() and callable(handler)
    if is_heard:
        signal.signal(signal.SIGINT, lambda number, _: presses.append(number))
    try:
        yield lambda: bool(presses)
    finally:
        if is_heard:
            signal.signal(signal.SIGINT, handler)
