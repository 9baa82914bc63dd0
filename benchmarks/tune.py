"""Times the hopper family's tile settings beside their neighbours: `python -m benchmarks.tune [CASE...]`."""

import dataclasses
import functools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax

from benchmarks import harness, jax_contenders, report
from benchmarks.cases import ATTENTION, Case
from pallas_kernels.hopper import backward_pass, forward_pass, tiles

NEIGHBOURS: dict[Any, dict[str, tuple[int, ...]]] = {
    (forward_pass, "forward_tiles"): {"warpgroups": (2, 3), "stages": (2, 3, 4), "l2_mib": (4, 8, 16)},
    (backward_pass, "backward_tiles"): {"stages": (2, 3, 4), "key_stages": (1, 2), "l2_mib": (6, 12, 24)},
}


def contenders(case: Case) -> Iterator[harness.Contender | harness.Result]:
    _, attend = jax_contenders.ours(case)
    yield from jax_contenders.attention(case, {"as it is": lambda: attend})
    for (module, chooser), settings in NEIGHBOURS.items():
        is_forward = module is forward_pass
        present: Any = (
            tiles.forward_tiles(case.dim, case.length) if is_forward else tiles.backward_tiles(case.dim)
        )
        for field, values in settings.items():
            for value in set(values) - {getattr(present, field)}:
                jax.clear_caches()  # traces hold the tiles that they saw
                with mock.patch.object(
                    module, chooser, return_value=dataclasses.replace(present, **{field: value})
                ):
                    makers = {f"{chooser} {field}={value}": lambda: attend}
                    yield from jax_contenders.attention(case, makers, passes=(not is_forward,))


def main() -> None:
    names, cases = sys.argv[1:] or ["gpt2-1k", "d64-8k", "d128-4k", "gqa-8k"], {x.name: x for x in ATTENTION}
    if unknown := sorted(set(names) - set(cases)):
        sys.exit(f"No case is called {unknown[0]!r}; choose from {', '.join(cases)}.")
    results, lost = harness.run({name: functools.partial(contenders, cases[name]) for name in names})
    for name in lost:
        print(f"{name} crashed or took too long.")
    for result in results:
        outcome = report.problem(result) or (result.timing and f"{result.timing.seconds * 1e6:.1f} us")
        print(f"{result.case:10} {'both' if result.backward else 'forward':8} {result.name:30} {outcome}")


if __name__ == "__main__":
    main()
