"""What the commands tell the user about a source and its conversion, as plain text."""

import math

from jaxattn.checkpoints.conversion import Conversion
from jaxattn.checkpoints.fp16.probe import Probe
from jaxattn.checkpoints.fp16.report import FP16_MAX, Fp16Report
from jaxattn.checkpoints.source import Source
from jaxattn.model.weights import named_weights
from jaxattn.text.tokenizer import TOKENIZER_FILE


def describe_source(source: Source) -> str:
    config = source.config
    has_tokenizer = TOKENIZER_FILE in source.tokenizer_files()
    pieces = (piece.packed for weight in source.weights.values() for piece in weight.pieces)
    kinds = sorted(source.stored_dtypes) + sorted({x.scheme for x in pieces if x})
    summary = (
        f"Model: {source.num_values:,} parameters in {' and '.join(kinds)}; "
        f"{config.num_layers} layers, width {config.width}, {config.num_heads}/{config.kv_heads} heads, "
        f"vocabulary {config.vocab_size:,}; {'with its' if has_tokenizer else 'no'} {TOKENIZER_FILE}."
    )
    return "\n".join([summary, *source.notes])


def describe_conversion(conversion: Conversion) -> str:
    report, lines = conversion.report, []
    if report is not None:
        lines += _ranges(report)
        lines += _forward_pass(report.probe) if report.probe else []
    if conversion.dtype.name == "bfloat16" and conversion.source.stored_dtypes != {"bfloat16"}:
        lines.append("The weights are rounded to bf16's 8 significant bits. --dtype float32 avoids that.")
    if conversion.float32_parts:
        lines.append(f"Kept in float32: {', '.join(conversion.float32_parts)}.")
    if report is None or report.overflow is None:
        lines += [f"Warning: {warning}" for warning in conversion.warnings]
    if report is not None and report.overflow is None and not report.warnings:
        lines.append("The model survives fp16 on this test.")
    return "\n".join(lines)


def describe_rounding(conversion: Conversion) -> str:
    """Once the weights have been read: a row for each layer, and a column for each of its matrices."""
    layers: dict[str, dict[str, float]] = {}
    for name, error in conversion.errors.items():
        if name.startswith("blocks."):
            _, layer, matrix = name.removesuffix(".weight").split(".", 2)
            layers.setdefault(layer, {})[matrix] = error
    matrices = list(dict.fromkeys(matrix for own in layers.values() for matrix in own))
    lines = ["The error of rounding, as a share of each matrix's norm:"] if conversion.errors else []
    lines += ["  ".join(["  layer", *matrices])] if layers else []
    for layer, own in layers.items():
        cells = ((f"{own[x]:.2%}" if x in own else "-").rjust(len(x)) for x in matrices)
        lines.append("  ".join([layer.rjust(7), *cells]))
    if (head := conversion.errors.get("head.weight")) is not None:
        lines.append(f"  The head, in int8: {head:.2%}")
    shapes = named_weights(conversion.model(conversion.source.config)).values()
    size = sum(math.prod(x.shape) * x.dtype.itemsize for x in shapes)
    bits = 8 * size / conversion.source.num_values
    return "\n".join([*lines, f"The weights take {size / 1e9:.3g} GB, or {bits:.1f} bits each."])


def _ranges(report: Fp16Report) -> list[str]:
    tensors = [tensor for tensor in report.tensors if tensor.part is not None]
    lines = [
        f"fp16 weights: of {sum(tensor.size for tensor in tensors):,} values, "
        f"{sum(tensor.overflows for tensor in tensors):,} overflow and "
        f"{sum(tensor.zeros for tensor in tensors):,} round to zero; "
        f"the largest is {max(tensor.largest for tensor in tensors):.4g}. Norms stay in float32."
    ]
    if touched := [tensor for tensor in tensors if tensor.overflows or tensor.zeros]:
        rows = [("tensor", "values", "largest", "overflow", "to zero")]
        rows += [
            (t.name, f"{t.size:,}", f"{t.largest:.4g}", f"{t.overflows:,}", f"{t.zeros:,}") for t in touched
        ]
        # A name may hold a line break, and a row is one line.
        rows = [(name if name.isprintable() else repr(name), b, c, d, e) for name, b, c, d, e in rows]
        width = max(len(row[0]) for row in rows)
        lines += [f"  {name:<{width}}" + "".join(f"{cell:>13}" for cell in cells) for name, *cells in rows]
    return lines


def _forward_pass(probe: Probe) -> list[str]:
    part = max(probe.parts, key=lambda name: probe.parts[name].peak)
    return [
        f"fp16 activations: on {probe.tokens} tokens the largest is {probe.parts[part].peak:,.0f}, "
        f"in {part}, and the limit is {FP16_MAX:,.0f}. "
        f"The residual stream, which stays in float32, reaches {probe.residual_peak:,.0f}.",
        f"fp16 logits: at most {probe.logit_difference:.3g} from float32's, which reach "
        f"{probe.logit_peak:.3g}. The top token is the same at {probe.same_top_token} of {probe.tokens}.",
    ]
