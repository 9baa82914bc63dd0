"""`hopper` above head dim 256, where it has kernels of their own."""

import jax
import numpy as np
import pytest

import jaxattn
from tests.kernels.families import on
from tests.kernels.reference import check, operands
from tests.kernels.test_contract import BF16, CAUSAL, DROPOUT, F16, documents, ints

LENGTHS = {"query_seq_lengths": ints(70), "key_value_seq_lengths": ints(60)}
CASES = {
    "512": ((1, 100, 100, 2, 1, 512, BF16), CAUSAL),
    "264-40": ((1, 75, 131, 1, 1, (264, 40), F16), LENGTHS | DROPOUT | {"logits_soft_cap": 2.0}),
    "72-328": ((1, 140, 140, 1, 1, (72, 328), BF16), {"segment_ids": documents(64, 76)}),
}


@pytest.mark.parametrize(
    ("family", "name"), [on("hopper", name, typical=name == "264-40") for name in CASES], indirect=["family"]
)
def test_matches_the_reference(family, name):
    shape, options = CASES[name]
    check(family, **operands(*shape), **options)


def test_a_bias_is_refused_by_name():
    x = jax.ShapeDtypeStruct((1, 64, 1, 264), BF16)
    plan = jaxattn.explain(x, x, x, np.zeros((64, 64), BF16), capability=(9, 0))
    assert plan.rejected["hopper"] == "it takes a bias only up to head dim 256"
