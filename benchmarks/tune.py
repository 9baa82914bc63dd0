"""Times the first entries of the hopper family's tile table beside their neighbours, and rewrites it."""

import functools
import json
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import tyro

from benchmarks import harness, jax_contenders, report
from benchmarks.cases import ATTENTION
from pallas_kernels.hopper import tiles

type Entry = dict[str, Any]

# A list of the table: the case that it is timed on, and the backward strategy if it has one.
ROWS = {
    "forward.64": ("gpt2-1k", None),
    "tall_forward.64": ("d64-8k", None),
    "forward.128": ("d128-4k", None),
    "long_forward.128": ("full-16k", None),
    "forward.256": ("d256-4k", None),
    "keys.64": ("gpt2-1k", "atomic"),
    "keys.128": ("d128-4k", "atomic"),
    "keys.256": ("d256-4k", "recompute"),
    "plain_keys.64": ("gpt2-1k", "recompute"),
    "plain_keys.128": ("llama-1k", "recompute"),
    "plain_keys.192": ("mla-4k", "recompute"),
    "queries.64": ("gpt2-1k", "recompute"),
    "queries.128": ("d128-4k", "recompute"),
    "queries.256": ("d256-4k", "recompute"),
    "bias.64": ("bias-2k", "atomic"),
}
CHOICES = {
    "stages": (2, 3, 4, 5),
    "value_stages": (1, 2, 3, 4),
    "key_stages": (1, 2),
    "query_stages": (1, 2),
    "bias_stages": (1, 2),
    "l2_mib": (4, 8, 12, 24),
}
DEFAULTS: dict[str, Any] = {
    "forward": tiles.ForwardTiles,
    "keys": tiles.KeyTiles,
    "queries": tiles.QueryTiles,
    "bias": tiles.BiasTiles,
}
LEAST_GAIN = 1.02  # less is noise


def neighbours(kernel: str, entry: Entry) -> Iterator[Entry]:
    """The entry itself, then those that differ from it by one notch of one setting."""
    yield entry
    for name, values in CHOICES.items():
        if (value := entry.get(name, getattr(DEFAULTS[kernel.split("_")[-1]], name, None))) in values:
            at = values.index(value)
            yield from (entry | {name: other} for other in values[max(at - 1, 0) : at + 2] if other != value)


def contenders(row: str) -> Iterator[harness.Contender | harness.Result]:
    (kernel, dim), (name, backward) = row.split("."), ROWS[row]
    [case] = [case for case in ATTENTION if case.name == name]
    attend = functools.partial(jax_contenders.ours(case)[1], backward=backward or "auto")

    def using(entry: Entry) -> jax_contenders.Attend:
        jax.clear_caches()  # traces hold the tiles that they saw
        tiles.TABLE[kernel] = {dim: [entry]}
        return attend

    entries = neighbours(kernel, tiles.TABLE[kernel][dim][0])
    makers = {f"{row} {json.dumps(entry)}": functools.partial(using, entry) for entry in entries}
    # An entry that does not fit must fail, not pass for one of the ordinary list.
    with mock.patch.dict(tiles.TABLE, {kernel.split("_")[-1]: {}}):
        yield from jax_contenders.attention(case, makers, passes=(backward is not None,))


def table_text() -> str:
    lines = [line for line in tiles.TABLE_FILE.read_text(encoding="utf-8").splitlines() if line[:1] == "#"]
    for kernel, lists in tiles.TABLE.items():
        lines += ["", f"[{kernel}]"]
        for dim, entries in lists.items():
            settings = (", ".join(f"{name} = {value}" for name, value in entry.items()) for entry in entries)
            lines += [f"{dim} = [", *(f"    {{ {text} }}," for text in settings), "]"]
    return "\n".join(lines) + "\n"


def main(*, only: tuple[str, ...] = (), write: bool = False) -> None:
    """Times tile settings beside their neighbours.

    Args:
        only: Lists of the table, such as keys.128.
        write: Put a neighbour first in the table where it is clearly faster.
    """
    if unknown := sorted(set(only) - set(ROWS)):
        sys.exit(f"The table has no list {unknown[0]!r} to tune; choose from {', '.join(ROWS)}.")
    results, lost = harness.run({row: functools.partial(contenders, row) for row in only or ROWS})
    times: dict[str, dict[str, float]] = {}
    for result in results:
        row, entry = result.name.split(" ", 1)
        if (problem := report.problem(result)) or result.timing is None:
            print(f"{result.name}: {'does not fit' if 'StopIteration' in str(problem) else problem}")
        else:
            times.setdefault(row, {})[entry] = result.timing.seconds
            print(f"{result.name}: {result.timing.seconds * 1e6:.1f} us")
    for row, seconds in times.items():
        kernel, dim = row.split(".")
        entries, best = tiles.TABLE[kernel][dim], min(seconds, key=seconds.__getitem__)
        if seconds.get(json.dumps(entries[0]), 0) > LEAST_GAIN * seconds[best]:
            print(f"{row} is faster with {best}.")
            entries[:] = [json.loads(best), *(entry for entry in entries if entry != json.loads(best))]
    if lost:
        sys.exit(f"These crashed or took too long, so the table is left as it is: {', '.join(lost)}.")
    if write:
        tiles.TABLE_FILE.write_text(table_text(), encoding="utf-8")


if __name__ == "__main__":
    tyro.cli(main)
