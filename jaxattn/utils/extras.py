"""The libraries that only one command or option needs."""

import importlib

from jaxattn.errors import InputError


def require(module: str, *, needed_by: str, extra: str | None = None) -> None:
    """Import `module`, or say how to get the library, which pip knows by the same name, or our `extra`."""
    library = module.partition(".")[0]
    wanted = library if extra is None else f"'jaxattn[{extra}]'"
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{needed_by} needs {library} ({error}). Install it with: pip install {wanted}"
        ) from error
