"""The decoding kernels compile for an H100, with nothing around them. No GPU is needed."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

from jaxattn import decode_attention, paged_attention
from tests.kernels import absent_gpu

Shape = jax.ShapeDtypeStruct


@pytest.fixture(scope="module")
def on_h100():
    with absent_gpu.process_for("H100") as run:
        yield run


def compiled(shape, kv_heads, slots, dtype, window=None, kind=None, implementation=None):
    query, lengths = Shape(shape, dtype), Shape(shape[:1], jnp.int32)
    if kind is not None:
        mesh = jax.make_mesh((2, 2), ("rows", "heads"), (kind,) * 2, devices=absent_gpu.devices("H100", 4))
        query = query.update(sharding=jax.NamedSharding(mesh, jax.P("rows", None, "heads")))
        lengths = lengths.update(sharding=jax.NamedSharding(mesh, jax.P("rows")))
    cache = query.update(shape=(shape[0], slots, kv_heads, shape[3]))
    attend = functools.partial(decode_attention, local_window_size=window, implementation=implementation)
    return absent_gpu.compile_program(attend, query, cache, cache, lengths)


def report(*call):
    """The operations of the program, and what ptxas said."""
    operations = re.findall(r" = .*? ([a-z-]+)\(", compiled(*call).as_text())
    free = "parameter", "bitcast", "get-tuple-element", "tuple"
    return [name for name in operations if name not in free], absent_gpu.take_ptxas_report()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "kernels"),
    [
        (((16, 1, 32, 64), 8, 8192, "bfloat16"), 2),
        (((40, 16, 32, 256), 2, 1001, "float16", 300), 2),
        (((1, 4, 12, 104), 12, 8192, "bfloat16", 20), 1),
        (((4, 1, 8, 128), 2, 999, "float16", None, jax.sharding.AxisType.Auto), 2),
    ],
    ids=str,
)
def test_the_kernels_stand_alone_and_spill_nothing(on_h100, call, kernels):
    operations, ptxas = on_h100(report, *call)
    assert operations == ["custom-call"] * kernels
    assert re.findall(r"(\d+) bytes spill stores", ptxas) == ["0"] * kernels
    assert "Performance Loss" not in ptxas


def paged_report(dim, page, options):
    query, pages = Shape((512, 8, dim), "bfloat16"), Shape((500, page, 2, dim), "bfloat16")
    table, rows = Shape((20, 64), jnp.int32), Shape((20,), jnp.int32)
    sinks = Shape((8,), jnp.float32) if options else None

    def attend(*arrays):
        return paged_attention(*arrays[:-1], sinks=arrays[-1], **options, implementation="hopper")

    program = absent_gpu.compile_program(attend, query, pages, pages, table, rows, rows, sinks)
    return program.as_text(), absent_gpu.take_ptxas_report()


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [(128, 16, {}), (64, 64, {"logits_soft_cap": 30.0, "local_window_size": 99}), (256, 48, {})],
    ids=str,
)
def test_the_paged_kernels_copy_no_page_and_spill_nothing(on_h100, call):
    text, ptxas = on_h100(paged_report, *call)
    assert not re.search(r"\[500,\S* (copy|fusion)\(", text)
    gathers = re.findall(r"-> bf16\S* \{\n(.*?)\n\}", text.partition("ENTRY")[0], re.DOTALL)
    assert {" reduce(" in x for x in gathers} == {False}, "each element searches for its request"
    assert re.findall(r"(\d+) bytes spill stores", ptxas) == ["0"] * 5
    assert "Performance Loss" not in ptxas


def xla_temporary_bytes(slots, kind):
    program = compiled((2, 1, 4, 64), 4, slots, "bfloat16", None, kind, "xla")
    assert "all-gather" not in program.as_text()
    return program.memory_analysis().temp_size_in_bytes


@pytest.mark.slow
@pytest.mark.parametrize("kind", [None, jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str)
def test_xla_neither_copies_nor_gathers_the_cache(on_h100, kind):
    assert on_h100(xla_temporary_bytes, 65536, kind) == on_h100(xla_temporary_bytes, 4096, kind)


def batched_text():
    query, cache = Shape((3, 2, 1, 8, 64), "bfloat16"), Shape((2, 999, 2, 64), "bfloat16")
    attend = jax.vmap(decode_attention, (0, None, None, 0))
    text = absent_gpu.compile_program(attend, query, cache, cache, Shape((3, 2), jnp.int32)).as_text()
    absent_gpu.take_ptxas_report()
    return text


@pytest.mark.slow
def test_vmap_does_not_repeat_a_shared_cache(on_h100):
    text = on_h100(batched_text)
    assert text.count('custom_call_target="mosaic_gpu') == 2
    assert not re.search(r"\[(3,2|6),999", text)
