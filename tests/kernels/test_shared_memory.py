"""Every call that hopper accepts has tiles that fit in shared memory."""

import jax
import jax.numpy as jnp
import pytest

import jaxattn
from pallas_kernels import hopper
from pallas_kernels.common import centring
from pallas_kernels.common.contract import Hardware, Inputs, Masks, Options, Upstream
from pallas_kernels.hopper import memory
from pallas_kernels.mosaic import launching

Shape = jax.ShapeDtypeStruct


@pytest.mark.parametrize(
    ("dim", "value_dim"), [*((x, x) for x in (64, 128, 192, 256)), (64, 256), (256, 64), (192, 128)]
)
@pytest.mark.parametrize("backward", ["atomic", "workspace", "recompute"])
def test_the_greediest_call_fits(monkeypatch, dim, value_dim, backward):
    used = []

    def launch(body, out_type, shared, *size):
        used.append(memory.shared_bytes(shared))
        return lambda refs: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), out_type)

    def both_passes(inputs, masks):
        hopper.forward(inputs, masks, options, jnp.float32, False)
        out, lse, remainder, _ = hopper.forward(inputs, masks, options, jnp.bfloat16, True)
        upstream = centring.with_centre(Upstream(lse, out, lse, out, remainder), inputs, masks, options)
        return hopper.backward(inputs, masks, options, upstream, jnp.float32)

    monkeypatch.setattr(launching, "launch", launch)
    options = Options(
        hardware=Hardware("gpu", "H100", (9, 0), 132), scale=1.0, soft_cap=5.0, backward=backward
    )
    query, key = (Shape((1, 1024, heads, dim), "bfloat16") for heads in (2, 1))
    ids, pairs = Shape((1, 1024), "int32"), (1, 2, 1024, 1024)
    masks = Masks(None, None, None, ids, ids, Shape(pairs, "bool"), Shape((1, 2, 4), "uint32"))
    jax.eval_shape(
        both_passes,
        Inputs(query, key, key.update(shape=(1, 1024, 1, value_dim)), Shape(pairs, "float32")),
        masks,
    )
    assert len(used) == (4 if backward == "atomic" else 5)
    assert max(used) <= 232448


def test_a_call_that_would_not_fit_is_refused():
    def score_mod(s, b, h, q, k):
        return s + sum(jnp.sin(k * 1.0 * n) * q for n in range(1, 4))

    x = Shape((1, 128, 1, 256), "bfloat16")
    plan = jaxattn.explain(x, x, x, Shape((128, 128), "float32"), score_mod=score_mod, capability=(9, 0))
    assert "holds 2 values of a key" in plan.rejected["hopper"]
