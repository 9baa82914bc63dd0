"""Checks and times jaxattn beside its peers on this GPU, and writes their tables in the docs."""

import functools
import importlib.metadata
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import tyro

from benchmarks import attention, attention_tables, families, harness, jax_contenders, report, variants
from benchmarks.cases import ATTENTION, BUILT_IN, COLUMN_SUMS, DENSE, MODS, Case
from benchmarks.record import Record
from jaxattn.hardware import current_hardware

DOCS = Path(__file__).parent.parent / "docs"
SUMS = "column-sums"
GROUPS = {"attention": ATTENTION, "dense": DENSE, "mods": MODS}
NAMES = (*(case.name for case in ATTENTION), SUMS, *variants.GROUPS, families.GROUP)
LIBRARIES = ("jax", "triton", "nvidia-cudnn-cu13", "tokamax", "torch", "flash-attn-4")


def main(
    *,
    only: tuple[str, ...] = (),
    peers: tuple[str, ...] = attention.PEERS,
    details: Path | None = None,
    load: Path | None = None,
    patience: float = 600,
) -> None:
    """Checks and times jaxattn beside its peers, and rewrites each table of the docs that it measured whole.

    Args:
        only: Names of attention cases, or of the groups attention, dense, mods, column-sums, lengths,
            float16, strategies and families.
        peers: Those that run the attention cases, or none.
        details: A JSON file for each contender's error and time by kernel.
        load: Measure nothing, and take the results from a file that --details wrote.
        patience: Seconds to wait for compilation.
    """
    for kind, given, known in (
        ("case", only, (*GROUPS, *NAMES)),
        ("peer", peers, (*attention.PEERS, "none")),
    ):
        if unknown := sorted(set(given) - set(known)):
            sys.exit(f"No {kind} is called {unknown[0]!r}; choose from {', '.join(known)}.")
    if load is None:
        asked = {*only, *(case.name for name in only for case in GROUPS.get(name, ()))}
        record = _measure([name for name in NAMES if name in asked or not only], peers, details, patience)
    else:
        try:
            record = Record.load(load)
        except (OSError, ValueError, TypeError, KeyError) as error:
            sys.exit(f"Cannot read {load} as a file that --details wrote: {error}")
    _publish(record)


def _measure(names: list[str], peers: Sequence[str], details: Path | None, patience: float) -> Record:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if (hardware := current_hardware()).capability is None:
        sys.exit(f"The benchmarks need an NVIDIA GPU, and JAX finds only {hardware}.")
    record = Record(
        f"{hardware.name}; {', '.join(filter(None, map(_version, LIBRARIES)))}.\n", names, [*peers]
    )

    def keep(*results: harness.Result) -> None:
        record.results += results
        if details is not None:
            record.save(details)

    keep()  # a path that cannot be written fails before the wait
    entrants = attention.entrants(names, peers)
    last = families.jobs() if families.GROUP in names else {}
    if SUMS in names:
        last[SUMS] = functools.partial(jax_contenders.column_sums, COLUMN_SUMS)
    # In waves, as all processes together would not fit in the card's memory.
    for jobs in (attention.jobs(entrants), variants.jobs(names), last):
        record.lost += harness.run(jobs, patience, keep)[1]
    record.finished = True
    keep(*attention.missing(entrants, record.results))
    return record


def _publish(record: Record) -> None:
    results = record.results
    problems = [x for x in results if report.problem(x)]
    ours = [x for x in problems if x.name.startswith((jax_contenders.OURS, "XLA"))]

    def compared(cases: Sequence[Case], peers: Sequence[str]) -> bool:
        # Without a peer, a ratio would flatter.
        leads = (attention_tables.lead(results, case, x) for case in cases for x in report.PASSES)
        return set(peers) <= set(record.peers) and not any(map(math.isnan, leads))

    def ran(*groups: str) -> bool:
        return set(groups) <= set(record.names) and not record.lost and not ours

    page, others = DOCS / "benchmarks.md", report.sums_table(results) + variants.tables(results)
    sections = (
        (page, "attention", attention_tables.built_in(results), compared(BUILT_IN, attention.PEERS)),
        (DOCS / "variants.md", "measured", attention_tables.mods(results), compared(MODS, ["flex"])),
        (page, "measured", others, ran(SUMS, *variants.GROUPS)),
        (page, families.GROUP, families.table(results), ran(families.GROUP)),
    )
    print(record.heading + "".join(text for _, _, text, _ in sections))
    for x in problems:
        print(f"{x.case}, {x.name}{', backward' * x.backward}: {report.problem(x)}")
    if not record.finished:
        sys.exit("The run was interrupted, so the docs are left as they are.")
    for path, marker, text, whole in sections:
        if whole:
            report.replace_section(path, record.heading + text, marker)
        if text:
            print(f"{'Rewrote' if whole else 'Left alone'}: the section {marker!r} of docs/{path.name}.")
    if failures := [*record.lost, *dict.fromkeys(f"{x.name} on {x.case}" for x in ours)]:
        sys.exit(f"These failed, crashed or took too long: {'; '.join(failures)}.")


def _version(package: str) -> str | None:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return None


if __name__ == "__main__":
    tyro.cli(main)
