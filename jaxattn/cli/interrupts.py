"""Ctrl-C ends a command wherever it lands."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator

_RETRY_SECONDS = 0.02


@contextlib.contextmanager
def no_interrupt_lost() -> Iterator[None]:
    """Python drops an interrupt in JAX's collector callback, and a loading extension makes it an error."""
    report = sys.unraisablehook

    def send_again(dropped: "sys.UnraisableHookArgs") -> None:
        if dropped.exc_type is KeyboardInterrupt:  # at once, it would land in this hook and be dropped again
            timer = threading.Timer(_RETRY_SECONDS, os.kill, (os.getpid(), signal.SIGINT))
            timer.daemon = True
            timer.start()
        else:
            report(dropped)

    sys.unraisablehook = send_again
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, KeyboardInterrupt):
            cause = cause.__cause__
        if cause is None:
            raise
        raise KeyboardInterrupt from None
    finally:
        if sys.unraisablehook is send_again:  # else another hook now calls this one
            sys.unraisablehook = report
