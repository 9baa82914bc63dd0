"""Copies the headline figures from the docs' tables into the README, and draws its chart. Needs no GPU."""

import itertools
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import report

ROOT = Path(__file__).parent.parent
CHART = "docs/speed.png"
LEAD = "Over the fastest peer"
ATTENTION = {
    "gpt2-1k": "GPT-2, length 1k",
    "gpt2xl-1k": "GPT-2 XL, 1k",
    "qwen-2k": "Qwen, 2k",
    "d64-8k": "Head dim 64, 8k",
    "vit-257": "ViT, 257",
    "dit-d72": "Head dim 72, 1k",
    "phi-d96": "Head dim 96, 4k",
    "llama-1k": "Llama, 1k",
    "d128-4k": "Head dim 128, 4k",
    "gqa-8k": "Grouped heads, 8k",
    "full-16k": "Unmasked, 16k",
    "video-32k": "Unmasked, 32k",
    "mla-4k": "Keys 192, values 128, 4k",
    "d256-4k": "Head dim 256, 4k",
    "window-8k": "Sliding window, 8k",
    "packed-8k": "Packed documents, 8k",
    "bias-2k": "Learned bias, 2k",
}
PEERS = ("cuDNN", "tokamax", "FlashAttention 4", "FlexAttention", "PyTorch")  # how their columns start
TRAINING = {"gpt2-124m": "GPT-2 124M", "gpt2-xl": "GPT-2 XL", "llama-1b": "Llama 3.2 1B shape"}

type Ratios = dict[str, float]


def cells(page: str, name: str) -> list[dict[str, str]]:
    """The rows of the first table with the heading `name` in a page of the docs."""
    lines = (ROOT / "docs" / page).read_text(encoding="utf-8").splitlines()
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    header = next(row for row in rows if name in row)
    body = itertools.islice(itertools.takewhile(bool, rows), 1, None)
    return [dict(zip(header, row, strict=True)) for row in body]


def column(page: str, name: str) -> dict[str, list[float]]:
    """The figures under the heading `name`, by the first cell of their row."""
    return {next(iter(row.values())): [float(x) for x in row[name].split("/")] for row in cells(page, name)}


def measured_peers() -> str:
    """Names only those that have a figure in the attention table."""
    timed = {name for row in cells("benchmarks.md", LEAD) for name, cell in row.items() if cell[0].isdigit()}
    *others, last = (peer for peer in PEERS if any(name.startswith(peer) for name in timed))
    return f"{', '.join(others)} and {last}" if others else last


def ratios() -> tuple[Ratios, Ratios, Ratios]:
    """Attention's forward, its forward + backward, and the training step."""
    attention, steps = column("benchmarks.md", LEAD), column("training.md", "Over the peer")
    forward, both = ({ATTENTION[case]: pair[part] for case, pair in attention.items()} for part in (0, 1))
    return forward, both, {label: steps[case][0] for case, label in TRAINING.items() if case in steps}


def table() -> str:
    peers = f"The fastest of {measured_peers()}"
    forward, both, steps = (_span(x) for x in ratios())
    rows = [
        ["[Attention](docs/benchmarks.md), forward", peers, forward],
        ["Attention, forward + backward", peers, both],
        ["[A training step](docs/training.md#speed)", "`torch.compile` with cuDNN and fused AdamW", steps],
    ]
    title = f"![Bars of jaxattn's speed over its peers', case by case]({CHART})"
    return report.table(title, ["What", "Peer", "Speed over the peer's"], rows) + "\n"


def chart() -> Figure:
    forward, both, steps = ratios()
    figure = Figure(figsize=(8, 2.4 + 0.35 * len(both)), dpi=110, layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[len(both), 0.7 * len(steps)])
    _bars(top, forward, offset=-0.21, height=0.4, color="#9ecae1", label="Forward")
    _bars(top, both, offset=0.21, height=0.4, color="#2171b5", label="Forward + backward")
    _bars(bottom, steps, offset=0, height=0.6, color="#2171b5", label="Step")
    top.legend(loc="lower right", bbox_to_anchor=(1, 0.99), ncols=2, frameon=False, fontsize=8)
    top.set_title("Attention, over the fastest peer", loc="left")
    bottom.set_title("Training step, over torch.compile", loc="left")
    bottom.set_xlabel("Speed over the peer's, in bfloat16")
    for axes in (top, bottom):
        axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
        axes.invert_yaxis()
        axes.margins(x=0.08, y=0.03)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _bars(axes: Axes, values: Ratios, *, offset: float, height: float, color: str, label: str) -> None:
    places = range(len(values))
    bars = axes.barh([y + offset for y in places], list(values.values()), height, color=color, label=label)
    axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(places, list(values))


def _span(values: Ratios) -> str:
    return f"{min(values.values()):.2f} to {max(values.values()):.2f}"


if __name__ == "__main__":
    report.replace_section(ROOT / "README.md", table())
    chart().savefig(ROOT / CHART)
