"""Files of a Hugging Face hub id, through the hub's own client and cache."""

import os
import re
from pathlib import Path

from jaxattn.checkpoints.files import PathLike
from jaxattn.errors import CheckpointError
from jaxattn.quoting import quoted

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_ENDINGS = (".json", ".safetensors", ".bin", ".pt", ".pth", ".ckpt")


class HubUnreachableError(CheckpointError):
    """The files are not in the cache, and the hub did not give them."""


def download(source: PathLike, patterns: list[str], *, in_subfolders: bool = False) -> Path:
    """Return a local folder with those files of the hub id `source` that match `patterns`.

    If none does, the folder may not exist. What reads as a mistyped path is refused without asking the hub.
    """
    absent = (
        f"{quoted(source)} does not exist. Give a file, a folder, or a hub id such as "
        "'openai-community/gpt2'."
    )
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source) or source.endswith(_FILE_ENDINGS):
        raise CheckpointError(absent)
    if os.path.isdir(owner := os.path.dirname(source)):
        raise CheckpointError(
            f"{absent} If it is a hub id, work in another folder: {quoted(owner)} here makes it a path."
        )
    import huggingface_hub  # slow to import, and local sources do without it
    from huggingface_hub import errors

    problem = f"{quoted(source)} is no file or folder here, and"
    ignored = None if in_subfolders else ["*/*"]  # the client's * matches a slash too
    try:
        folder = huggingface_hub.snapshot_download(source, allow_patterns=patterns, ignore_patterns=ignored)
        return Path(folder)
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{problem} its hub repository is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CheckpointError(
            f"{problem} the hub has no such model. Check the spelling; a private one needs `hf auth login`."
        ) from error
    except Exception as error:  # the client lets its HTTP library's errors through, and that library varies
        reason = str(error).strip().partition("\n")[0]
        raise HubUnreachableError(f"{problem} fetching it from the hub failed: {reason}") from error
