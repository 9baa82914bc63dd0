"""A kernel that updates an array in place must get it in the buffer that it returns, also inside a loop."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxattn
from jaxattn import ops
from jaxattn.model.weights import FlatModel, abstract_model
from jaxattn.ops.fp8 import fp8_product
from tests.inference.test_decoding import LLAMA, SLOTS, token_step
from tests.kernels import absent_gpu

Shape, BF16 = jax.ShapeDtypeStruct, jnp.bfloat16


def loss():
    shapes = Shape((2, 2048, 64), BF16), Shape((2, 8192, 64), BF16), Shape((2, 2048), jnp.int32)
    return jax.vmap(jax.grad(ops.cross_entropy)), shapes


def decode_attention():
    cache = Shape((2, 1, 4096, 2, 64), BF16)
    shapes = Shape((2, 1, 1, 4, 64), BF16), cache, cache, Shape((2, 1), jnp.int32)
    return lambda *x: jax.lax.map(lambda y: jaxattn.decode_attention(*y), x), shapes


def fp8_casts():
    return jax.vmap(fp8_product, (0, None)), (Shape((2, 8192, 1024), BF16), Shape((128, 1024), BF16))


def steps(batch):
    with jax.default_device(None):
        model = FlatModel.of(abstract_model(LLAMA, dtype=BF16, param_dtype=BF16))
    ids, cache = Shape((2, batch), jnp.int32), (Shape((2, batch, SLOTS, 1, 64), BF16),) * 2
    shapes = model, ids, cache, cache, ids, Shape((2, batch), bool)
    return lambda model, *x: jax.lax.map(lambda y: token_step(model.whole(), *y), x), shapes


def compiled(case, *arguments):
    function, shapes = case(*arguments)
    return absent_gpu.compile_program(function, *shapes).as_text()


def sliced_in_place(program):
    """The aliased operands and results of kernels that XLA has fused with a slice of them."""
    found = []
    for fusion in re.findall(r"^%dynamic-slice-fusion.*?^}", program, re.MULTILINE | re.DOTALL):
        if call := re.search(r"custom-call\((.*?)\).*output_to_operand_aliasing=(.*?\)\})", fusion):
            operands = re.findall(r"%[\w.-]+", call[1])
            aliased = [operands[int(i)] for i in re.findall(r": \((\d+),", call[2])]
            found += [x for x in aliased if not re.search(rf"{re.escape(x)} = \S+ parameter", fusion)]
            found += re.findall(r"(%\S+) = \S+ dynamic-update-slice", fusion)
    return found


@pytest.fixture(scope="module")
def h100():
    with absent_gpu.process_for("H100") as run:
        yield run


@pytest.mark.slow
@pytest.mark.parametrize("case", [(loss,), (decode_attention,), (fp8_casts,), (steps, 1), (steps, 2)])
def test_no_slice_is_fused_with_an_array_that_is_updated_in_place(h100, case):
    program = h100(compiled, *case)
    assert "output_to_operand_aliasing" in program
    assert sliced_in_place(program) == []
