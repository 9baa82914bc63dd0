"""Ctrl-C ends a command wherever it lands.

JAX and Orbax catch every exception in places, and Python drops one in a callback of the garbage collector.
So an interrupt is repeated until the command has ended.
"""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

_REPEAT_SECONDS = 0.05


@contextlib.contextmanager
def no_interrupt_lost() -> Iterator[None]:
    """After Ctrl-C the block ends in `KeyboardInterrupt`, whatever error a library has made of it."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield  # a job in the background ignores Ctrl-C
        return
    interrupts = _Interrupts()
    signal.signal(signal.SIGINT, interrupts.handle)
    try:
        yield
    finally:
        interrupts.stop()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if interrupts.pressed:
            raise KeyboardInterrupt


class _Interrupts:
    def __init__(self) -> None:
        self.pressed = False
        self._is_repeat = False
        self._stopped = threading.Event()
        self._repeater = threading.Thread(target=self._repeat, daemon=True)

    def handle(self, number: int, frame: FrameType | None) -> None:
        is_repeat, self._is_repeat = self._is_repeat, False
        if self._stopped.is_set():
            return
        if not self.pressed:
            self.pressed = True
            self._repeater.start()
        # Only the user may cut short the tidying up after an interrupt.
        if not _is_loading(frame) and not (is_repeat and sys.exception() is not None):
            raise KeyboardInterrupt

    def stop(self) -> None:
        self._stopped.set()
        if self.pressed:
            self._repeater.join()

    def _repeat(self) -> None:
        while not self._stopped.wait(_REPEAT_SECONDS):
            self._is_repeat = True
            os.kill(os.getpid(), signal.SIGINT)


def _is_loading(frame: FrameType | None) -> bool:
    """An interrupt can make an extension abort as it loads, and JAX logs one in a plugin as its failure."""
    return any(
        "importlib._bootstrap" in caller.f_code.co_filename
        or caller.f_code.co_name == "discover_pjrt_plugins"
        for caller, _ in traceback.walk_stack(frame)
    )
