"""What a command shows, and hides, while it reads or writes a model."""

import contextlib
import logging
from collections.abc import Callable, Iterator

import rich.console
import rich.progress


@contextlib.contextmanager
def orbax_log_hidden() -> Iterator[None]:
    """Each of Orbax's threads and tasks logs a traceback of the one failure that the command reports."""
    were_disabled = {logger: logger.disabled for logger in map(logging.getLogger, ("absl", "asyncio"))}
    for logger in were_disabled:
        logger.disabled = True
    try:
        yield
    finally:
        for logger, was_disabled in were_disabled.items():
            logger.disabled = was_disabled


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Show the stage of the work and its share done, on a terminal only."""
    console = rich.console.Console(soft_wrap=True)
    with rich.progress.Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        tasks: dict[str, rich.progress.TaskID] = {}

        def update(stage: str, done: float) -> None:
            if stage not in tasks:
                tasks[stage] = bar.add_task(stage, total=1.0)
            bar.update(tasks[stage], completed=done)

        yield update
