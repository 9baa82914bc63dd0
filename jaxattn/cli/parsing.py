"""From a command's words to its typed arguments."""

from typing import Any

import tyro

from jaxattn.cli.terminal import printable


def parse[A](kind: type[A], argv: list[str], prog: str, *, negated_flags: bool = False, **options: Any) -> A:
    """`negated_flags` gives each --flag a --no-flag. `options` are those of `tyro.cli`."""
    config = [] if negated_flags else [tyro.conf.FlagCreatePairsOff]
    # tyro echoes a wrong argument as it is, so it first sees them with control characters spelled out.
    if (spelled := [printable(argument) for argument in argv]) != argv:
        tyro.cli(kind, args=spelled, prog=prog, config=config, **options)
    return tyro.cli(kind, args=argv, prog=prog, config=config, **options)
