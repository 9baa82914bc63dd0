"""The triton kernels compile to machine code for each card, within its shared and tensor memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from pallas_kernels.common.contract import Hardware
from tests.kernels import absent_gpu

pytest.importorskip("triton", reason="Triton is for Linux only")

from tests.kernels.triton_compiler import compile_kernel, launches

Shape = jax.ShapeDtypeStruct

CARDS = ("A100", "A10", "L4", "H100", "B200", "RTX5090")
NUMBERS = {"bf16": ("bfloat16", None), "fp16": ("float16", None), "tf32": ("float32", None)}
NUMBERS["exact"] = "float32", "highest"
BACKWARDS = ("recompute", "atomic", "workspace")
TENSOR_MEMORY_COLUMNS = 512


def hardware(card):
    major, minor, multiprocessors, *_ = absent_gpu.GPUS[card]
    return Hardware("gpu", card, (major, minor), multiprocessors)


def calls(dim, dtype, features, backward, sharding=None):
    """A function that trains and decodes, and its arguments. `features` is plain, labels or everything."""
    batch, length, heads = 4, 2048 if features == "plain" else 2000, 16
    dim, value_dim = dim if isinstance(dim, tuple) else (dim, dim)
    query, key = (Shape((batch, length, count, dim), dtype, sharding=sharding) for count in (heads, 4))
    inputs, more = {"query": query, "key": key, "value": key.update(shape=(batch, length, 4, value_dim))}, {}
    options = {"implementation": "triton", "is_causal": True, "backward": backward, "workspace_limit": 2**31}
    if features != "plain":
        more |= {"segment_ids": Shape((batch, length), jnp.int32), "dropout_rng": Shape((2,), jnp.uint32)}
        more |= dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), Shape((batch,), jnp.int32))
        options |= {"dropout_rate": 0.1, "local_window_size": 500, "logits_soft_cap": 30.0}
    if features == "everything":
        inputs |= {
            "bias": Shape((1, heads, length, length), jnp.float32),
            "sinks": Shape((heads,), jnp.float32),
        }
        more["mask"] = Shape((batch, 1, length, length), bool)

    def train_and_decode(inputs, more):
        out, pull = jax.vjp(lambda x: jaxattn.dot_product_attention(**x, **more, **options), inputs)
        new = inputs["query"][:, : 1 if features == "plain" else 16]
        lengths = jnp.arange(batch, dtype=jnp.int32)
        return pull(out), jaxattn.decode_attention(
            new, inputs["key"], inputs["key"], lengths, implementation="triton"
        )

    return train_and_decode, inputs, more


def check(card, dim, numbers, features, backwards):
    """Returns each kernel's machine code."""
    dtype, precision = NUMBERS[numbers]
    with jax.default_matmul_precision(precision):
        launched = [
            x for name in backwards for x in launches(hardware(card), *calls(dim, dtype, features, name))
        ]
    names = {x.kernel.__name__.removeprefix("attention_") for x in launched}
    assert names >= {"forward", "bwd_dkdv", "decode"}
    assert ("bwd_dbias" in names) == (features == "everything")
    assert ("bwd_dq" in names) == (backwards != ["atomic"])
    compiled = {x: compile_kernel(x) for x in dict.fromkeys(launched)}
    for kernel, code in compiled.items():
        what = f"{kernel.kernel.__name__} with {kernel.call.tiles}"
        assert code.shared_memory <= absent_gpu.GPUS[card][3], what
        assert code.tensor_memory_columns <= TENSOR_MEMORY_COLUMNS, what
        assert "mma" in code.instructions, what
    return list(compiled.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "dim"),
    [
        ("A10", 64),
        *((card, 128) for card in CARDS),
        *(
            pytest.param(card, dim, marks=pytest.mark.exhaustive)
            for card in ("A100", "H100", "B200")
            for dim in (96, (192, 128), (40, 200))
        ),
    ],
    ids=str,
)
def test_a_plain_call_compiles_with_hardly_a_spill(card, dim):
    assert max(code.spilled_bytes for code in check(card, dim, "bf16", "plain", ["recompute"])) <= 64


@pytest.mark.slow
def test_head_dim_72_takes_the_products_of_80():
    """On this card every instruction does the same work. Both dims have the same tiles."""
    narrow, wide = (
        launches(hardware("A100"), *calls(dim, "bfloat16", "plain", "recompute"))[:2] for dim in (72, 128)
    )
    for pair in zip(narrow, wide, strict=True):
        counts = [compile_kernel(x).instructions.count("mma.sync") for x in pair]
        assert counts[0] * 128 == counts[1] * 80 > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "dim", "numbers", "features", "backward"),
    [
        ("A100", 256, "bf16", "everything", "recompute"),
        ("A100", 80, "exact", "labels", "workspace"),
        ("A10", 256, "exact", "everything", "recompute"),
        ("A10", 128, "fp16", "everything", "atomic"),
        ("L4", 80, "bf16", "everything", "workspace"),
        ("L4", 256, "fp16", "plain", "recompute"),
        ("H100", 64, "exact", "everything", "workspace"),
        ("H100", 256, "tf32", "plain", "recompute"),
        ("B200", 128, "bf16", "everything", "atomic"),
        ("B200", 256, "fp16", "labels", "recompute"),
        ("B200", 64, "exact", "plain", "workspace"),
        ("RTX5090", 64, "bf16", "everything", "recompute"),
        ("RTX5090", 128, "tf32", "labels", "atomic"),
    ],
)
def test_demanding_calls_fit(card, dim, numbers, features, backward):
    check(card, dim, numbers, features, [backward])


@pytest.mark.gpu
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("numbers", ["bf16", "tf32", "exact"])
@pytest.mark.parametrize(
    ("dim", "features"),
    [
        (64, "plain"),
        (128, "plain"),
        (256, "plain"),
        (64, "everything"),
        (80, "everything"),
        (256, "everything"),
        ((192, 128), "everything"),
        ((40, 200), "plain"),
    ],
)
def test_every_call_fits(card, dim, numbers, features):
    """It needs no card, only the many cores that come with one."""
    check(card, dim, numbers, features, BACKWARDS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dim", "page_size", "options"),
    [(64, 16, {}), (128, 16, {}), (128, 48, {"local_window_size": 500, "logits_soft_cap": 30.0})],
)
def test_pages_are_copied_ahead_in_whole_vectors(dim, page_size, options):
    """From a pool of more than 2**31 elements, for single tokens and for chunks."""

    def attend(*arrays):
        sinks = jnp.zeros(32) if options else None
        return jaxattn.paged_attention(*arrays, **options, sinks=sinks, implementation="triton")

    query, pages = Shape((2048, 32, dim), "bfloat16"), Shape((2**19, page_size, 8, dim), "bfloat16")
    table, lengths = Shape((256, 8192), "int32"), Shape((256,), "int32")
    launched = launches(hardware("A100"), attend, query, pages, pages, table, lengths, lengths)
    assert [(x.call.queries, x.call.splits) for x in launched] == [(1, 1), (16, 1)]
    for code in map(compile_kernel, launched):
        assert code.spilled_bytes == 0
        assert code.shared_memory <= absent_gpu.GPUS["A100"][3]
        assert "cp.async.cg" in code.instructions  # of 16 bytes
        assert "cp.async.ca" not in code.instructions
        assert code.instructions.count("ld.global") < 64  # no page is looked up for each element


def sharded_program():
    mesh = jax.sharding.Mesh(np.reshape(absent_gpu.devices("A100", 4), (2, 2)), ("batch", "heads"))
    sharding = jax.NamedSharding(mesh, jax.P("batch", None, "heads"))
    function, *shapes = calls(64, "bfloat16", "plain", "recompute", sharding)
    return absent_gpu.compile_program(function, *shapes).as_text()


@pytest.mark.exhaustive
def test_a_whole_program_compiles_and_gathers_nothing_from_sharded_inputs():
    with absent_gpu.process_for("A100") as run:
        text = run(sharded_program)
    assert text.count('custom_call_target="triton_kernel_call"') == 4
    assert "all-gather" not in text
