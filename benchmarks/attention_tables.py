"""The attention cases' results as Markdown."""

import math
import statistics
from collections.abc import Sequence

from benchmarks import report
from benchmarks.cases import BUILT_IN, DENSE, MODS, Case
from benchmarks.harness import Result
from benchmarks.jax_contenders import MOSAIC, OURS, TRITON
from benchmarks.report import PASSES
from benchmarks.torch_contenders import FLASH, FLASH4, FLEX

COLUMNS = (FLASH4, "cuDNN", MOSAIC, TRITON, FLEX, FLASH)  # each shows the fastest whose name starts so


def lead(results: Sequence[Result], case: Case, backward: bool) -> float:
    """jaxattn's speed over the fastest peer's."""
    theirs, ours = (report.seconds(results, case.name, name, backward) for name in (COLUMNS, OURS))
    return theirs / ours


def built_in(results: Sequence[Result]) -> str:
    title = "Attention in TFLOP/s, forward / forward + backward:"
    header = ["Case", "Family", OURS, *COLUMNS, "Over the fastest peer"]
    return report.table(title, header, _rows(results, BUILT_IN, COLUMNS)) + _summary(results)


def mods(results: Sequence[Result]) -> str:
    header = ["Case", "Family", OURS, FLEX, "Ratio"]
    return report.table("In TFLOP/s, forward / forward + backward:", header, _rows(results, MODS, [FLEX]))


def _rows(results: Sequence[Result], cases: Sequence[Case], peers: Sequence[str]) -> list[list[str]]:
    def rate(case: Case, name: str, backward: bool, operations: float) -> str:
        seconds = report.seconds(results, case.name, name, backward)
        tried = any(x.case == case.name and x.name.startswith(name) for x in results)
        return "failed" if tried and math.isnan(seconds) else report.number(operations / seconds / 1e12, 0)

    def row(case: Case) -> list[str]:
        counts = {backward: case.operations(backward) for backward in PASSES}
        rates = (" / ".join(rate(case, name, *count) for count in counts.items()) for name in (OURS, *peers))
        leads = " / ".join(report.number(lead(results, case, backward), 2) for backward in PASSES)
        return [case.name, report.family(results, case.name), *rates, leads]

    return [row(case) for case in cases if report.family(results, case.name)]


def _summary(results: Sequence[Result]) -> str:
    pairs = [[lead(results, case, backward) for backward in PASSES] for case in DENSE]
    if not (pairs := [pair for pair in pairs if not any(map(math.isnan, pair))]):
        return ""
    mean, least = (
        " / ".join(report.number(reduce(leads), 2) for leads in zip(*pairs, strict=True))
        for reduce in (statistics.geometric_mean, min)
    )
    cases = f"the {len(DENSE)}" if len(pairs) == len(DENSE) else f"only {len(pairs)} of the {len(DENSE)}"
    return f"\nOn {cases} dense cases, the last column's geometric mean is {mean} and its minimum {least}.\n"
