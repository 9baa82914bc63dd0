"""What the shared suites know of each family: its dtype, its stated scope, and how to run a test on it."""

import contextlib
import importlib
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jaxattn
from tests.kernels.conftest import ON_GPU

KERNELS = ("hopper", "triton", "turing")
FAMILIES = ("xla", *KERNELS)
TURING_DIM = 128

slow_without_gpu = [] if ON_GPU else [pytest.mark.slow]


def on(family, *values, quick=False, interpreted=True, typical=True, **keywords):
    """A parameter set: slow in an interpreter unless `quick`, and for a GPU only unless `interpreted`.

    CI leaves out those that are not `typical`.
    """
    marks = [] if family == "xla" or quick else slow_without_gpu if interpreted else [pytest.mark.gpu]
    return pytest.param(family, *values, marks=marks + [pytest.mark.exhaustive] * (not typical), **keywords)


every_family = pytest.mark.parametrize("family", [on(family) for family in FAMILIES], indirect=True)
every_kernel = pytest.mark.parametrize("family", [on(family) for family in KERNELS], indirect=True)


def dtype_for(family, dtype=jnp.bfloat16):
    """A T4 has no bf16, so fp16 stands in for it."""
    return jnp.float16 if family == "turing" and dtype == jnp.bfloat16 else dtype


def dim_for(family, dim):
    return 8 * -(-dim // 16) if family == "turing" and dim > TURING_DIM else dim


def within_scope(family, call):
    """`turing` must refuse wide heads and the backwards that it lacks. It gets the nearest call instead."""
    if family == "hopper" and max(call[name].shape[-1] for name in ("key", "value")) > 256:
        return {
            name: x for name, x in call.items() if name not in ("bias", "backward")
        }  # see test_wide_heads
    if family != "turing":
        return call
    for names in (("query", "key"), ("value",)):
        if (dim := dim_for(family, wanted := call[names[0]].shape[-1])) != wanted:
            with pytest.raises(jaxattn.UnsupportedError, match=f"turing: .*up to {TURING_DIM}, not {wanted}"):
                jaxattn.dot_product_attention(**call, implementation=family)
            call = call | {name: call[name][..., :dim] for name in names}
    if reason := jaxattn.explain(**call, implementation="xla").rejected.get(family):
        assert reason == f"it has no {call.get('backward')} backward for this call"
        call = call | {"backward": "deterministic"}
    return call


@contextlib.contextmanager
def traced_passes(*families):
    """Gives a list of (family, pass, keys) for each pass of these families that is traced meanwhile."""
    seen = []

    def noted(family, module, name):
        def run(*args, real=getattr(module, name)):  # noqa: B008
            seen.append((family, name, (args[1] if name == "decode" else args[0].key).shape[1]))
            return real(*args)

        return mock.patch.object(module, name, run)

    jax.clear_caches()  # a cached trace would go unseen
    with contextlib.ExitStack() as stack:
        for family in families:
            for name, part in (("forward", ""), ("backward", ""), ("decode", ".decode")):
                stack.enter_context(
                    noted(family, importlib.import_module(f"pallas_kernels.{family}{part}"), name)
                )
        yield seen
