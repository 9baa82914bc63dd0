"""`--draft`: from the flag to the engine's arguments."""

from collections.abc import Callable
from typing import Any

from jaxattn.checkpoints.opening import open_source
from jaxattn.checkpoints.source import Source
from jaxattn.cli.generation import loaded
from jaxattn.cli.options import EngineOptions, ModelOptions
from jaxattn.engine.drafts import NGRAM, check_vocabulary
from jaxattn.engine.speculation import MOST_ROWS
from jaxattn.errors import InputError
from jaxattn.inference import checks
from jaxattn.text.model_tokenizer import ModelTokenizer
from jaxattn.text.tokenizer import TOKENIZER_FILE, Tokenizer
from jaxattn.utils.terminal import quoted


def check_draft_flags(options: EngineOptions) -> None:
    if options.draft_tokens is not None:
        checks.whole_number("--draft-tokens", options.draft_tokens, 1, MOST_ROWS - 1)
        if options.draft is None:
            raise InputError(
                f"--draft-tokens needs a draft. Add --draft {NGRAM}, or --draft with a small model."
            )


def open_draft(
    options: EngineOptions, source: Source, tokenizer: ModelTokenizer
) -> Callable[[], dict[str, Any]]:
    """Check a draft model before any weight is read. The result loads it, for the engine's arguments."""
    arguments = {"draft": options.draft, "draft_tokens": options.draft_tokens}
    if options.draft is None or options.draft == NGRAM:
        return lambda: arguments
    own = ModelOptions(options.draft, dtype=options.dtype, keep_float32=options.keep_float32)
    draft = open_source(own.source, None, None)
    check_vocabulary(source.config, draft.config, tokenizer.vocab_size)
    files = draft.tokenizer_files()
    if TOKENIZER_FILE in files and _words(Tokenizer.from_files(files)) != _words(tokenizer.tokenizer):
        raise InputError(
            f"{quoted(own.source)} has another tokenizer. Choose a --draft of the model's own family."
        )

    def load() -> dict[str, Any]:
        with loaded(draft, own, f"--draft {NGRAM}") as model:
            return arguments | {"draft": model}

    return load


def _words(tokenizer: Tokenizer) -> dict[str, int]:
    """The models of a family often name their added tokens differently."""
    return tokenizer.backend.get_vocab(with_added_tokens=False)
