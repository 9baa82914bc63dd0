"""Who runs which attention case, and in which process."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from benchmarks import jax_contenders, torch_contenders
from benchmarks.cases import ATTENTION, BUILT_IN, DENSE, Case
from benchmarks.harness import Contender, Job, Result
from benchmarks.report import PASSES

PROCESSES, MOST_FOR_ONE = 19, 10  # each holds a few GB of the card


class Entrant(NamedTuple):
    name: str
    peer: str | None  # its name in `--peers`
    run: Callable[[str, Sequence[Case]], Iterator[Contender | Result]]
    cases: Sequence[Case]
    effort: int  # of compiling a case, beside the others'


_JAX, _TORCH = jax_contenders.contender, torch_contenders.contender
ENTRANTS = (
    Entrant(jax_contenders.OURS, None, _JAX, ATTENTION, 4),
    Entrant(torch_contenders.FLASH4, "flash4", _TORCH, [x for x in BUILT_IN if not x.bias], 4),
    Entrant(jax_contenders.CUDNN, "cudnn", _JAX, BUILT_IN, 2),
    Entrant(torch_contenders.CUDNN, "cudnn", _TORCH, [x for x in BUILT_IN if x in DENSE or x.bias], 1),
    Entrant(jax_contenders.MOSAIC, "tokamax", _JAX, BUILT_IN, 3),
    Entrant(jax_contenders.TRITON, "tokamax", _JAX, DENSE, 3),
    Entrant(torch_contenders.FLEX, "flex", _TORCH, ATTENTION, 5),
    Entrant(torch_contenders.FLASH, "flash", _TORCH, [x for x in DENSE if not x.value_dim], 1),
)
PEERS = tuple(dict.fromkeys(x.peer for x in ENTRANTS if x.peer))


def entrants(names: Collection[str], peers: Collection[str]) -> list[Entrant]:
    """jaxattn and the chosen peers, each with the cases that it takes among those named."""
    chosen = (x for x in ENTRANTS if x.peer is None or x.peer in peers)
    return [x._replace(cases=cases) for x in chosen if (cases := [y for y in x.cases if y.name in names])]


def jobs(chosen: Sequence[Entrant]) -> dict[str, Job]:
    """No two entrants share a process, so none is hurt by another's crash."""
    effort = sum(x.effort * len(x.cases) for x in chosen)
    found: dict[str, Job] = {}
    for x in chosen:
        count = min(round(PROCESSES * x.effort * len(x.cases) / effort) or 1, len(x.cases), MOST_FOR_ONE)
        for cases in (x.cases[first::count] for first in range(count)):
            label = f"{x.name} on {' '.join(case.name for case in cases)}"
            found[label] = functools.partial(x.run, x.name, cases)
    return found


def missing(chosen: Sequence[Entrant], results: Sequence[Result]) -> list[Result]:
    """A failure for each call that has no result."""
    return [
        Result(case.name, x.name, backward, failure="crashed or took too long")
        for x in chosen
        for case in x.cases
        for backward in PASSES
        if not any(
            (y.case, y.backward) == (case.name, backward) and y.name.startswith(x.name) for y in results
        )
    ]
