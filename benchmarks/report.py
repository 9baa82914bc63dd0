"""Results as Markdown tables, and their place in the docs."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks.cases import COLUMN_SUMS
from benchmarks.harness import Result
from benchmarks.jax_contenders import OURS

# Relative errors above these are wrong results, not rounding.
ATTENTION_TOLERANCE, SUM_TOLERANCE = 1e-2, 1e-5
PASSES = (False, True)  # without and with the backward
SUM_BYTES = {f"{rows} x {width}": rows * width * 2 + width * 4 for rows, width in COLUMN_SUMS}


def problem(result: Result) -> str | None:
    """Why a result does not count."""
    tolerance = SUM_TOLERANCE if result.case in SUM_BYTES else ATTENTION_TOLERANCE
    if result.error is not None and result.error > tolerance:
        return f"wrong by {result.error:.1e}"
    return result.failure


def seconds(
    results: Sequence[Result], case: str, name: str | tuple[str, ...], backward: bool = False
) -> float:
    """Of the fastest contender whose name starts so, or NaN if none has a result that counts."""
    found = (x for x in results if (x.case, x.backward) == (case, backward) and x.name.startswith(name))
    return min((x.timing.seconds for x in found if x.timing and not problem(x)), default=math.nan)


def family(results: Sequence[Result], case: str) -> str:
    """The one that served jaxattn on this case: "-" if none did, and "" if the case was not run."""
    names = (x.name.split() for x in results if x.case == case and x.name.startswith(OURS))
    return next(([*words, "-"][1] for words in names), "")


def sums_table(results: Sequence[Result]) -> str:
    def row(case: str) -> list[str]:
        ours, theirs = (seconds(results, case, name) for name in (OURS, "XLA"))
        return [
            case,
            *(number(SUM_BYTES[case] / x / 1e9, 0) for x in (ours, theirs)),
            number(theirs / ours, 2),
        ]

    rows = [row(case) for case in SUM_BYTES if family(results, case)]
    return table("Column sums in GB/s:", ["Rows x width", "`bias_grad`", "XLA", "Over XLA"], rows)


def replace_section(page: Path, text: str, marker: str = "measured") -> None:
    section = re.compile(rf"(?<=<!-- {marker} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    page.write_text(section.sub(lambda _: text, page.read_text(encoding="utf-8")), encoding="utf-8")


def number(x: float, digits: int) -> str:
    return "-" if math.isnan(x) else f"{x:.{digits}f}"


def table(title: str, header: list[str], rows: list[list[str]]) -> str:
    lines = "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
    return f"\n{title}\n\n{lines}" if rows else ""
