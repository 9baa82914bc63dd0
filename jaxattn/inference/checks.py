"""Checks of what generation is asked for. They run on the host, before anything is compiled."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxattn.errors import InputError
from jaxattn.model.gpt import GPT

type Ids = NDArray[np.int32]

INT32_MAX = 2**31 - 1


def check_model(model: Any) -> None:
    if not isinstance(model, GPT):
        raise InputError(f"model is a {type(model).__name__}; pass a GPT, such as jaxattn.load returns.")
    if isinstance(model.final_norm.weight.get_value(), jax.ShapeDtypeStruct):
        raise InputError(
            "model has shapes in place of weights, as from eval_shape; pass one that jaxattn.GPT or "
            "jaxattn.load has made."
        )


def _scalar(x: Any) -> Any:
    is_array = isinstance(x, np.generic | np.ndarray | jax.Array)
    return x.item() if is_array and x.ndim == 0 and jnp.issubdtype(x.dtype, jnp.number) else x


def whole_number(name: str, x: Any, least: float = -math.inf, most: float = math.inf, cure: str = "") -> int:
    refuse_traced(name, x)
    x = _scalar(x)
    if isinstance(x, bool) or not isinstance(x, int) or not least <= x <= most:
        bounds = (f" from {least}" if least > -math.inf else "") + (f" to {most}" if most < math.inf else "")
        raise InputError(f"{name} is {x!r:.80}; pass a whole number{bounds}{cure}.")
    return x


def real_number(name: str, x: Any) -> float:
    refuse_traced(name, x)
    x = _scalar(x)
    if isinstance(x, bool) or not isinstance(x, int | float) or not abs(x) < 1e300:
        raise InputError(f"{name} is {x!r:.80}; pass a finite number.")
    return float(x)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def refuse_traced(name: str, tree: Any) -> None:
    if is_traced(tree):
        raise InputError(
            f"{name} is traced. generate and stream compile themselves, so call them outside jax.jit; "
            "inside it, use prefill and decode_step."
        )


def token_ids(name: str, ids: Any, vocab_size: int) -> Ids:
    """A flat list of ids in the vocabulary, which may be empty."""
    if isinstance(ids, str):
        raise InputError(f"{name} is text; encode it with the model's tokenizer, and pass the token ids.")
    try:
        array = np.asarray(ids if hasattr(ids, "shape") else list(ids))
    except (TypeError, ValueError):
        refuse_traced(name, ids)
        array = None
    if array is None or array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"{name} is {ids!r:.80}; pass a flat list of whole numbers.")
    for outside in array[(array < 0) | (array >= vocab_size)][:1]:
        raise InputError(
            f"{name} holds {outside}, and this model takes the ids 0 to {vocab_size - 1}. "
            "Use the model's own tokenizer."
        )
    return array.astype(np.int32)


def eos_ids(eos_id: Any, vocab_size: int) -> Ids:
    """None, one id or several, as a flat list."""
    several = isinstance(eos_id, Iterable) and getattr(eos_id, "ndim", 1) > 0
    return token_ids("eos_id", eos_id if several else [] if eos_id is None else [eos_id], vocab_size)


def prompt_rows(prompts: Any, vocab_size: int) -> list[Ids]:
    if isinstance(prompts, jax.Array):
        refuse_traced("prompts", prompts)
        prompts = np.asarray(prompts)  # iterating on the device would compile
    if isinstance(prompts, str):
        raise InputError("prompts is text; encode it with the model's tokenizer, and pass [ids].")
    if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping) or getattr(prompts, "ndim", 1) == 0:
        raise InputError(f"prompts is a {type(prompts).__name__}; pass a list of token lists.")
    rows = []
    for index, prompt in enumerate(prompts):
        if isinstance(prompt, numbers.Number):
            raise InputError("prompts is a flat list; pass a list of token lists, as in [[1, 2, 3]].")
        rows.append(token_ids(f"prompts[{index}]", prompt, vocab_size))
        if not rows[-1].size:
            raise InputError(f"prompts[{index}] is empty; give it at least one token, such as the BOS id.")
    if not rows:
        raise InputError("prompts is empty; pass at least one list of tokens.")
    return rows
