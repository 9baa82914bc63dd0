"""A step's kernel time by kind, and the least time that each kind could take."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.timing import Event
from benchmarks.train.cases import Case
from jaxattn_train.utilisation import attention_operations, fp8_weights, matrix_weights

STEPS = 6
OPERATIONS, BYTES = 833e12, 3193e9  # a second, on an H100: of an 8192-cube product, and of a pure read
FP8_OPERATIONS = 1450e12

# The first that matches a kernel's name, or the scope that XLA fused it from, gives its kind.
_PATTERNS = {
    "matrix products": r"^(nvjet|gemm_fusion|triton_gemm|product_and_)|cublas|cutlass|xmma",
    "fp8 casts": r"fp8_cast|fp8_recast",  # with the activations that they apply
    "optimizer": r"/optimizer/",
    "cross-entropy": r"cross_entropy",
    "attention": r"attention|rope",
    "activations": r"activation",
    "norms": r"norm",
    "other": r"",
}
_FUSION = re.compile(r"^\s*(?:ROOT )?%?([\w.-]+) = (.*?) fusion\((.*)$", re.MULTILINE)


class Kernel(NamedTuple):
    kind: str
    name: str
    launches: float
    seconds: float
    """Of all its launches in one step."""
    origin: str
    """An XLA fusion's scope and results. Equal fusions share the kernel of the first."""


def kernels(events: Sequence[Event], program: str) -> list[Kernel]:
    """Longest first. `events` are those of `STEPS` steps of the compiled `program`."""
    origins = {}
    for name, results, rest in _FUSION.findall(program):
        scope = re.search(r'op_name="([^"]*)"', rest)
        shapes = dict.fromkeys(re.findall(r"\w+\[[\d,]*\]", results))
        origins[re.sub(r"\W", "_", name)] = f"{scope[1] if scope else ''} {' '.join(shapes)}"
    times = collections.defaultdict(list)
    for event in events:
        times[event.name].append(event.seconds)
    found = []
    for name, each in times.items():
        origin = origins.get(name, "")
        kind = next(kind for kind, pattern in _PATTERNS.items() if re.search(pattern, f"{name} {origin}"))
        found.append(Kernel(kind, name, len(each) / STEPS, sum(each) / STEPS, origin))
    return sorted(found, key=lambda kernel: -kernel.seconds)


def by_kind(found: Sequence[Kernel]) -> dict[str, float]:
    return {kind: sum(kernel.seconds for kernel in found if kernel.kind == kind) for kind in _PATTERNS}


def listing(found: Sequence[Kernel]) -> str:
    lines = [
        f"{x.seconds * 1e3:8.3f} {x.launches:8.1f} {x.seconds / x.launches * 1e6:8.1f}  "
        f"{x.kind:<16} {x.name}  {x.origin}"
        for x in found
    ]
    return "\n".join(
        [f"{'ms':>8} {'launches':>8} {'us each':>8}  {'kind':<16} kernel and origin", *lines, ""]
    )


def timeline(events: Sequence[Event]) -> str:
    """The last step's launches in order, each with the time for which the card was idle before it."""
    lines, busy_until = [], events[0].start
    for event in events:
        lines.append(
            f"{max(event.start - busy_until, 0) / 1e3:8.1f} {event.seconds * 1e6:8.1f}  {event.name}"
        )
        busy_until = max(busy_until, event.start + event.seconds * 1e9)
    return "\n".join([f"{'us idle':>8} {'us':>8}  kernel", *lines[-(len(events) // STEPS) :], ""])


def floors(case: Case) -> dict[str, float]:
    """Seconds a step, if each pass read its operands once and wrote its results once."""
    shape, tokens = case.shape, case.tokens
    stream = 4 if case.dtype == "float16" else 2
    # Forward: the stream and an update in, the stream and its norm out. Backward: the stream, its gradient
    # and the norm's in, and the stream's gradient out.
    norm = 3 * stream + 5 * 2
    activation = 2 * (3 + 5 if shape.gated_mlp else 2 + 3)
    # The gradient twice; weight and moments in and out; the 16-bit copy.
    update = 2 * 2 + 2 * 3 * 4 + 2
    activations = activation * shape.num_layers * shape.inner_width * tokens / BYTES
    # A cast reads 2 bytes and writes 2, of each weight, input and gradient outside the activation.
    in_fp8, heads = fp8_weights(shape) if case.fp8 else 0, 2 * (shape.num_heads + shape.kv_heads)
    cast = in_fp8 + (4 * shape.width + heads * shape.head_size) * shape.num_layers * tokens
    return {
        "matrix products": 6
        * tokens
        * ((matrix_weights(shape) - in_fp8) / OPERATIONS + in_fp8 / FP8_OPERATIONS),
        "fp8 casts": 4 * cast / BYTES + activations if case.fp8 else 0,
        "attention": 3.5 * attention_operations(shape, case.length) * tokens / OPERATIONS,
        "norms": norm * (2 * shape.num_layers + 1) * shape.width * tokens / BYTES,
        "activations": 0,  # the products' epilogues, as is the loss
        "cross-entropy": 0,
        "optimizer": update * matrix_weights(shape) / BYTES,
        "other": 0,
    }
