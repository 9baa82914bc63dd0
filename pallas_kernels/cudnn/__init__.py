"""A thin call of JAX's cuDNN attention, for those who ask for it. JAX differentiates it.

It gives no usable lse, so it has `attend` in place of the two passes. What cuDNN would get wrong is put
right around the call where that is cheap, and is otherwise refused.
"""

import jax
import jax.numpy as jnp

from pallas_kernels.common import masking
from pallas_kernels.common.contract import Inputs, Masks, Options, Strategy


def refusal(inputs: Inputs, masks: Masks, options: Options) -> str | None:
    capability, (query, key, value, bias) = options.hardware.capability, inputs
    (_, queries, _, dim), keys = query.shape, key.shape[1]
    if capability is None or capability < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or more"
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it takes bfloat16 and float16, not {query.dtype}"
    if dim % 8 or dim > (256 if capability[0] == 9 else 128):
        return f"it takes head dims that are multiples of 8, up to 256 on 9.x and else 128, not {dim}"
    if value.shape[3] != dim:
        return f"JAX's call of it takes only values of the keys' head dim, {dim}, not {value.shape[3]}"
    if (largest := max(x.size for x in jax.tree.leaves((inputs, masks.dense)))) >= 2**31:
        return f"it takes fewer than 2**31 elements an array, not {largest}"
    absent = {
        "query_offset": masks.query_offset,
        "segment_ids": masks.query_segments,
        "logits_soft_cap": options.soft_cap,
        "dropout": masks.dropout_seeds,
        "score_mod": options.mods.score,
        "mask_mod": options.mods.mask,
    }
    for name, given in absent.items():
        if given is not None:
            return f"it takes no {name}"
    if options.scale <= 0:
        return f"it takes a positive scale, not {options.scale}"
    if options.right not in (None, 0) or (
        options.left is not None and (options.right != 0 or options.left < 0)
    ):
        return "it takes only windows that end at the query's own position"
    has_lengths = masks.query_lengths is not None or masks.key_lengths is not None
    has_scores = bias is not None or masks.dense is not None
    if options.left is not None and (has_lengths or has_scores or queries > keys):
        return "it takes a window only without lengths, bias and mask, and with no more queries than keys"
    if has_scores and (has_lengths or queries % 2 or keys % 2):
        return "it takes a bias or a mask only with even numbers of queries and keys, and without lengths"
    if bias is not None and (bias.dtype != query.dtype or bias.shape[2:] != (queries, keys)):
        return "it takes a bias only in the query's dtype, and with an entry for each query and key"
    return None


def strategies(inputs: Inputs, masks: Masks, options: Options) -> list[Strategy]:
    return [Strategy("atomic", deterministic=False)]


def attend(inputs: Inputs, masks: Masks, options: Options) -> jax.Array:
    (query, key, value, bias), mask = inputs, masks.dense
    queries, keys = query.shape[1], key.shape[1]
    empty = None
    if bias is not None or mask is not None:
        # cuDNN gives a row that sees nothing the mean of the values, or NaN. So open it, and zero its output.
        seen = jnp.tri(queries, keys, keys if options.right is None else 0, dtype=bool)[None, None]
        seen &= True if mask is None else mask
        seen &= True if bias is None else bias != -jnp.inf
        empty = ~seen.any(-1, keepdims=True)
        if bias is None:
            mask = seen | empty
        else:
            bias, mask = jnp.where(empty, 0, bias if mask is None else jnp.where(mask, bias, -jnp.inf)), None

    def at_least_one(lengths: jax.Array | None, limit: int) -> jax.Array | None:
        """A row of no keys then sees one whose value is 0."""
        return None if lengths is None else jnp.clip(lengths, 1, limit)

    def even(x: jax.Array, lengths: jax.Array | None) -> jax.Array:
        """JAX refuses to differentiate odd lengths."""
        return jnp.pad(masking.zero_past(x, lengths), ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)))

    key_lengths = at_least_one(masks.key_lengths, keys)
    if key_lengths is None and keys % 2 and not (options.right == 0 and queries <= keys):
        key_lengths = jnp.full(len(key), keys, jnp.int32)
    out = jax.nn.dot_product_attention(
        even(query, masks.query_lengths),
        even(key, masks.key_lengths),
        even(value, masks.key_lengths),
        bias,
        mask,
        scale=options.scale,
        is_causal=options.right == 0,
        query_seq_lengths=at_least_one(masks.query_lengths, queries),
        key_value_seq_lengths=key_lengths,
        local_window_size=None if options.left is None else (options.left, 0),
        implementation="cudnn",
    )
    out = masking.zero_past(out[:, :queries], masks.query_lengths)
    return out if empty is None else jnp.where(empty.swapaxes(1, 2), 0, out)
