"""Reading, converting and writing models.

A file becomes tensors (`formats`), which `matching` accounts for against a config (`configs`); the
result is a `Source`, which `conversion` loads or stores and `export` writes for transformers.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxattn.checkpoints.conversion import load, save

__all__ = ["load", "save"]


def __getattr__(name: str) -> Any:
    # Orbax and JAX take seconds to import, and users of `files` or `hub` need neither.
    if name in __all__:
        from jaxattn.checkpoints import conversion

        return getattr(conversion, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
