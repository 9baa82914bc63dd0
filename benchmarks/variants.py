"""jaxattn against itself: odd lengths, float16, and the three backward strategies."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from benchmarks import jax_contenders, report
from benchmarks.cases import ATTENTION, Case
from benchmarks.harness import Contender, Job, Result
from benchmarks.jax_contenders import Attend

GROUPS = LENGTHS, FLOAT16, STRATEGIES = "lengths", "float16", "strategies"
BACKWARDS = ("atomic", "workspace", "recompute")
WORKSPACE_LIMIT = 16 * 2**30

# Their workspaces are within the default limit.
SMALL = (
    Case("char-256", 64, 256, 6, 6, 64),
    Case("d128-1k", 4, 1024, 16, 16, 128),
    Case("d256-1k", 4, 1024, 8, 8, 256),
    Case("full-512", 16, 512, 12, 12, 64, causal=False),
)
CASES = {case.name: case for case in (*ATTENTION, *SMALL)}
ODD_LENGTHS = {"gpt2-1k": 1000, "gpt2xl-1k": 1000, "d64-8k": 8191, "gqa-8k": 8191}
IN_FLOAT16 = ("gpt2-1k", "d64-8k", "gqa-8k", "d256-4k")
# One process for each. The workspaces of 8 GiB share one, and so their memory.
BY_STRATEGY = (
    ("char-256", "full-512"),
    ("d128-1k", "d256-1k"),
    ("gpt2-1k", "bias-2k"),
    ("d128-4k", "d256-4k"),
    ("gqa-8k", "window-8k"),
)


def jobs(groups: Collection[str]) -> dict[str, Job]:
    """A variant is timed right after its baseline, in the same process."""
    changed: dict[str, list[Case]] = {}
    for name in ODD_LENGTHS if LENGTHS in groups else ():
        changed.setdefault(name, [_baseline(name)]).append(_odd(name))
    for name in IN_FLOAT16 if FLOAT16 in groups else ():
        changed.setdefault(name, [_baseline(name)]).append(_float16(name))
    chosen: dict[str, Job] = {
        f"variants of {name}": functools.partial(_both_passes, cases) for name, cases in changed.items()
    }
    for names in BY_STRATEGY if STRATEGIES in groups else ():
        chosen[f"strategies of {' and '.join(names)}"] = functools.partial(_each_strategy, names)
    return chosen


def tables(results: Sequence[Result]) -> str:
    measured = {result.case for result in results}

    def rate(case: Case, backward: bool) -> float:
        return case.operations(backward) / report.seconds(results, case.name, jax_contenders.OURS, backward)

    def compared(name: str, variant: Case) -> list[str]:
        rates = [[rate(case, backward) for backward in report.PASSES] for case in (_baseline(name), variant)]
        return [
            report.family(results, variant.name),
            *(" / ".join(report.number(x / 1e12, 0) for x in pair) for pair in rates),
            " / ".join(report.number(new / old, 2) for old, new in zip(*rates, strict=True)),
        ]

    def cost(name: str, backward: str) -> str:
        found = (x for x in results if x.case == _by_strategy(name).name and x.name.endswith(backward))
        if (result := next(found, None)) is None or report.problem(result) or result.timing is None:
            return "failed"
        return f"{result.timing.seconds * 1e3:.3f} ms, {math.ceil(result.temporary_bytes / 2**20)} MiB"

    return (
        report.table(
            "Lengths that fill no whole tile, in TFLOP/s, forward / forward + backward:",
            ["Case", "Length", "Family", "At the case's length", "At this one", "Ratio"],
            [
                [name, str(length), *compared(name, _odd(name))]
                for name, length in ODD_LENGTHS.items()
                if _odd(name).name in measured
            ],
        )
        + report.table(
            "float16 in TFLOP/s, forward / forward + backward:",
            ["Case", "Family", "bfloat16", "float16", "Ratio"],
            [
                [name, *compared(name, _float16(name))]
                for name in IN_FLOAT16
                if _float16(name).name in measured
            ],
        )
        + report.table(
            "Time and temporary memory of forward + backward, by strategy:",
            ["Case", "Batch, length, heads/KV heads, dim", "Family", *(f"`{name}`" for name in BACKWARDS)],
            [
                [
                    name,
                    f"{case.batch}, {case.length}, {case.heads}/{case.kv_heads}, {case.dim}",
                    report.family(results, _by_strategy(name).name),
                    *(cost(name, backward) for backward in BACKWARDS),
                ]
                for name, case in CASES.items()
                if _by_strategy(name).name in measured
            ],
        )
    )


def _baseline(name: str) -> Case:
    return dataclasses.replace(CASES[name], name=f"{name} as it is")


def _odd(name: str) -> Case:
    return dataclasses.replace(CASES[name], name=f"{name} at {ODD_LENGTHS[name]}", length=ODD_LENGTHS[name])


def _float16(name: str) -> Case:
    return dataclasses.replace(CASES[name], name=f"{name} in float16", dtype="float16")


def _by_strategy(name: str) -> Case:
    return dataclasses.replace(CASES[name], name=f"{name} by strategy")


def _maker(attend: Attend, **options: Any) -> Callable[[], Attend]:
    return lambda: functools.partial(attend, **options)


def _both_passes(cases: Sequence[Case]) -> Iterator[Contender | Result]:
    for case in cases:
        name, attend = jax_contenders.ours(case)
        yield from jax_contenders.attention(case, {name: _maker(attend)})


def _each_strategy(names: Sequence[str]) -> Iterator[Contender | Result]:
    for case in map(_by_strategy, names):
        name, attend = jax_contenders.ours(case)
        makers = {
            f"{name} {backward}": _maker(attend, backward=backward, workspace_limit=WORKSPACE_LIMIT)
            for backward in BACKWARDS
        }
        yield from jax_contenders.attention(case, makers, passes=(True,))
