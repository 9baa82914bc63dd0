"""The results as Markdown. A side that was not run leaves dashes."""

import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp

from benchmarks.report import number, table
from benchmarks.train import profile
from benchmarks.train.cases import Case
from benchmarks.train.runs import Result
from jaxattn_train.utilisation import operations_per_token, peak_operations

type Results = Mapping[tuple[str, str], Result]  # by the case's name and the side


def tables(cases: Sequence[Case], results: Results) -> str:
    devices, versions = (sorted({x[key] for x in results.values()}) for key in ("device", "version"))
    apart = " Not all figures are from one run." * (len({x["run"] for x in results.values()}) > 1)
    heading = f"{', '.join(devices)}; {', '.join(versions)}.{apart}\n"
    return heading + _speeds(cases, results) + _starts(cases, results) + _kinds(cases, results)


def _speeds(cases: Sequence[Case], results: Results) -> str:
    def cells(case: Case, result: Result | None) -> list[str]:
        if result is None:
            return ["-"] * 5
        rate = case.tokens / result["step_seconds"]
        peak = peak_operations(result["device"], jnp.dtype(case.dtype)) or math.nan
        return [
            f"{result['step_seconds'] * 1e3:.1f}",
            f"{rate:,.0f}",
            number(100 * rate * operations_per_token(case.shape, case.length, fp8=case.fp8) / peak, 1),
            number(result["peak_bytes"] / 2**30 or math.nan, 1),
            number(result["losses"][-1] or math.nan, 2),
        ]

    rows = []
    for case in cases:
        ours, peer = results.get((case.name, "ours")), results.get((case.preset, "peer"))
        lead = peer["step_seconds"] / ours["step_seconds"] if ours and peer else math.nan
        both = [" / ".join(pair) for pair in zip(cells(case, ours), cells(case, peer), strict=True)]
        if (case.name, "ours") in results or (case.name, "peer") in results:
            rows.append([case.name, f"{case.config.batch_size} x {case.length}", *both, number(lead, 2)])
    header = ["Case", "Batch", "ms a step", "Tokens/s", "MFU, %", "Peak GiB", "Last loss", "Over the peer"]
    return table("jaxattn / `torch.compile` in bfloat16:", header, rows)


def _starts(cases: Sequence[Case], results: Results) -> str:
    rows = [
        [case.name, *(number(ours[key], 0) for key in ("cold_start", "cached_start"))]
        for case in cases
        if "cached_start" in (ours := results.get((case.name, "ours"), {}))
    ]
    header = ["Case", "Cold", "From the compilation cache"]
    return table("Seconds from the command to the end of the first step:", header, rows)


def _kinds(cases: Sequence[Case], results: Results) -> str:
    columns = {}
    for case in cases:
        if times := results.get((case.name, "ours"), {}).get("kinds"):
            pairs = {kind: (times[kind], floor) for kind, floor in profile.floors(case).items()}
            pairs["all"] = sum(times.values()), sum(floor for _, floor in pairs.values())
            columns[case.name] = {
                kind: f"{x * 1e3:.1f} / {floor * 1e3:.1f}" for kind, (x, floor) in pairs.items()
            }
    kinds = next(iter(columns.values()), {})
    rows = [[kind.capitalize(), *(column[kind] for column in columns.values())] for kind in kinds]
    return table("Kernel time in ms a step / its floor:", ["Kind", *columns], rows)
