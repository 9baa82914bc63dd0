"""transformers' config keys for RoPE, which all families share."""

import math
from collections.abc import Collection

from jaxattn.architectures.family import Key, Values, read_keys, write_keys
from jaxattn.errors import CheckpointError
from jaxattn.model.config import GPTConfig
from jaxattn.model.config_checks import MAX_SIZE
from jaxattn.model.rope import yarn_gain
from jaxattn.utils.settings import Settings

_FACTOR = Key("factor", "rope_factor", float)
_ORIGINAL = Key("original_max_position_embeddings", "rope_original_context", int)
_GAIN = Key("attention_factor", "rope_attention_factor", float, None)
SCALINGS = {
    "linear": (_FACTOR,),
    "llama3": (
        _FACTOR,
        Key("low_freq_factor", "rope_low_freq_factor", float),
        Key("high_freq_factor", "rope_high_freq_factor", float),
        _ORIGINAL,
    ),
    "yarn": (
        _FACTOR,
        Key("beta_fast", "rope_beta_fast", float, 32.0),
        Key("beta_slow", "rope_beta_slow", float, 1.0),
        Key("truncate", "rope_truncate", bool, True),
        _GAIN,
        _ORIGINAL,
    ),
    "longrope": (
        Key("short_factor", "rope_short_factors", list),
        Key("long_factor", "rope_long_factors", list),
        _FACTOR,
        _GAIN,
        _ORIGINAL,
    ),
}


def read(settings: Settings, model: Values, usual: float, scalings: Collection[str], partial: bool) -> Values:
    """Version 4 has rope_theta and rope_scaling; version 5 has both in rope_parameters.

    `model` has the fields so far. The family has a `usual` theta, takes `scalings`, and may be `partial`.
    """
    old, new = settings.take("rope_scaling", dict, {}), settings.take("rope_parameters", dict, {})
    rope = Settings(old or new, f"{'rope_scaling' if old else 'rope_parameters'} of {settings.origin}")
    theta = rope.take("rope_theta", float, settings.take("rope_theta", float, None))
    if theta is None and new.get("rope_theta", usual) != usual:
        raise CheckpointError(f"{settings.origin} has both rope_scaling and rope_parameters. Keep one.")
    fields = {
        "rope_theta": settings.take("rope_theta", float, usual, assumed=True) if theta is None else theta
    }
    share = rope.take(key := "partial_rotary_factor", float, settings.take(key, float, 1))
    if share != 1:
        if not (partial and 0 < share < 1):
            raise settings.unsupported(key, share)
        fields["rope_dim"] = int((model["head_dim"] or model["width"] // max(model["num_heads"], 1)) * share)
    kind = rope.take("rope_type", str, rope.take("type", str, "default"))
    original = settings.take(_ORIGINAL.name, int, rope.take(_ORIGINAL.name, int, model["context_length"]))
    if kind == "default":
        rope.require("factor", 1)
    elif kind in scalings:
        defaults = {_ORIGINAL.name: original}
        if kind == "longrope":
            defaults[_FACTOR.name] = model["context_length"] / max(original, 1)
        fields |= {"rope_scaling": kind} | read_keys(rope, SCALINGS[kind], **defaults)
    else:
        raise rope.unsupported("rope_type", kind, ("default", *scalings))
    if kind == "yarn" and math.isfinite(factor := fields["rope_factor"]):
        over, under = (rope.take(key, float, 0) for key in ("mscale", "mscale_all_dim"))
        if min(over, under) < 0:
            raise rope.unsupported("mscale", min(over, under))
        if over and under and fields["rope_attention_factor"] is None:
            fields["rope_attention_factor"] = yarn_gain(factor, over) / yarn_gain(factor, under)
        # Qwen's instructions add the scaling, and leave max_position_embeddings as it was.
        fields["context_length"] = max(model["context_length"], int(min(max(factor * original, 0), MAX_SIZE)))
    rope.finish(strict=True)
    return fields


def write(config: GPTConfig) -> Values:
    """The keys of version 4, which version 5 and the inference servers read too."""
    scaling = None
    if (kind := config.rope_scaling) != "none":
        stated = {key: x for key, x in write_keys(config, SCALINGS[kind]).items() if x is not None}
        scaling = {"rope_type": kind} | stated
    return {"rope_theta": config.rope_theta, "rope_scaling": scaling}


def idle_fields(config: GPTConfig) -> set[str]:
    """Those that have no effect on this model, and so need not survive an export."""
    own = {key.field for key in SCALINGS.get(config.rope_scaling, ())}
    idle = {key.field for keys in SCALINGS.values() for key in keys} - own
    if config.rope_scaling == "yarn":  # which `read` may lengthen
        idle.add("context_length")
    return idle | (set() if config.position_encoding == "rope" else {"rope_theta"})
