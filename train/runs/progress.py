"""Show a run's progress: a bar on a terminal, and a line now and then in a log."""

import datetime
import sys
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from jaxattn.utils.terminal import say

from .metrics import SOURCE_LOSS, Row, Throughput

_SECONDS_BETWEEN_LINES = 10


def bar_console() -> Console:
    """Never interactive on a pipe, even under FORCE_COLOR: rich would end the process when it closes."""
    return Console(force_interactive=None if sys.stdout.isatty() else False)


class ProgressDisplay:
    def __init__(self, first_step: int, steps: int) -> None:
        self._steps = steps
        console = bar_console()
        self._bar = Progress(
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
            disable=not console.is_interactive,
        )
        self._task = self._bar.add_task("", total=steps, completed=first_step)
        self._next_line = 0.0
        self._bar.start()

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, row: Row, throughput: Throughput) -> None:
        step = row["step"]
        left = datetime.timedelta(seconds=round((self._steps - step) * throughput.seconds_per_step))
        status = f"loss {row['loss']:.4f}  {throughput}  {left} left"
        if "loss_scale" in row:
            status += f"  scale {row['loss_scale']:.10g} ({row['skipped']} skipped)"
        if "expert_load_max" in row:
            status += f"  experts' load {row['expert_load_min']:.2f} to {row['expert_load_max']:.2f}"
        self._bar.update(self._task, completed=step, description=status)

        line_due = self._bar.disable and time.monotonic() >= self._next_line
        if line_due or "val_loss" in row or step == self._steps:
            validation = f"  validation loss {row['val_loss']:.4f}" if "val_loss" in row else ""
            own = (
                f"{key.removeprefix(SOURCE_LOSS)} {x:.4f}"
                for key, x in row.items()
                if key.startswith(SOURCE_LOSS)
            )
            validation += f" ({each})" if (each := ", ".join(own)) else ""
            say(f"step {step:>{len(str(self._steps))}}/{self._steps}  {status}{validation}")
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
