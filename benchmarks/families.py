"""Each family but `hopper`, asked for by name, beside the peer that serves the same cards."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jaxattn
from benchmarks import jax_contenders, report, torch_contenders
from benchmarks.cases import ATTENTION, Case
from benchmarks.harness import Contender, Job, Result
from benchmarks.jax_contenders import OURS, Attend

GROUP = "families"
CASES = tuple(case for case in ATTENTION if case.name in ("gpt2-1k", "d64-8k", "d128-4k"))
CHUNKED = "tokamax xla_chunked"


class Match(NamedTuple):
    family: str
    peer: str
    dtype: str

    def on(self, case: Case) -> Case:
        return dataclasses.replace(case, name=f"{case.name} for {self.family}", dtype=self.dtype)


MATCHES = (
    Match("turing", torch_contenders.EFFICIENT, "float16"),
    Match("triton", torch_contenders.FLASH, "bfloat16"),
    Match("xla", CHUNKED, "bfloat16"),
)


def jobs() -> dict[str, Job]:
    """Compiling takes most of the time, so each family and case has a process."""
    in_torch: dict[str, Job] = {
        match.peer: functools.partial(
            torch_contenders.contender, match.peer, [*map(match.on, CASES)], (True,)
        )
        for match in MATCHES
        if match.peer != CHUNKED
    }
    return in_torch | {
        match.on(case).name: functools.partial(_in_jax, match, match.on(case))
        for match in MATCHES
        for case in CASES
    }


def table(results: Sequence[Result]) -> str:
    def row(match: Match, case: Case) -> list[str]:
        ours, theirs = (report.seconds(results, match.on(case).name, x, True) for x in (OURS, match.peer))
        rates = [report.number(case.operations(True) / seconds / 1e12, 0) for seconds in (ours, theirs)]
        ratio = report.number(theirs / ours, 2)
        return [f"`{match.family}`", case.name, match.dtype, rates[0], match.peer, rates[1], ratio]

    return report.table(
        "Forward + backward in TFLOP/s:",
        ["Family", "Case", "Dtype", OURS, "Peer", "The peer's", "Ratio"],
        [
            row(match, case)
            for match in MATCHES
            for case in CASES
            if report.family(results, match.on(case).name)
        ],
    )


def _in_jax(match: Match, case: Case) -> Iterator[Contender | Result]:
    def ours() -> Attend:
        return functools.partial(jaxattn.dot_product_attention, is_causal=True, implementation=match.family)

    makers = {f"{OURS} {match.family}": ours}
    if match.peer == CHUNKED:
        makers[CHUNKED] = lambda: jax_contenders.tokamax(case, "xla_chunked")
    return jax_contenders.attention(case, makers, passes=(True,))
