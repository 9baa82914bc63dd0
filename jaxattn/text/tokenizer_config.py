"""What the files beside a tokenizer.json add to it, read as transformers reads them."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers

from jaxattn.errors import InputError
from jaxattn.utils.files import read_json
from jaxattn.utils.settings import Settings
from jaxattn.utils.terminal import quoted

if TYPE_CHECKING:  # it imports JAX
    from jaxattn.model.config import GPTConfig

SETTINGS_FILE = "tokenizer_config.json"
_NAMES_FILE = "special_tokens_map.json"
_ADDED_FILE = "added_tokens.json"
CONFIG_FILES = (SETTINGS_FILE, _NAMES_FILE, _ADDED_FILE)

type Files = Mapping[str, Path]  # a tokenizer's, by name

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_LLAMA = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_GPT2 = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_CLASS_DEFAULTS = {
    **dict.fromkeys(("GPT2Tokenizer", "GPTNeoXTokenizer", "CodeGenTokenizer"), _GPT2),
    **dict.fromkeys(("LlamaTokenizer", "CodeLlamaTokenizer"), _LLAMA),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "GemmaTokenizer": {role: f"<{role[:3]}>" for role in (*_LLAMA, "pad_token")},
}


def special_tokens(files: Files, config: "GPTConfig | None" = None) -> dict[str, str]:
    """The texts of bos_token, eos_token and their like. `config` tells the class where the files do not."""
    values = _read(files)
    kind = _class_of(values)
    if config is not None and not kind:
        from jaxattn.architectures import default_tokenizer_class  # tokenising alone does without JAX

        kind = default_tokenizer_class(config)
    named = _named(_CLASS_DEFAULTS.get(kind, {}) | values)
    return {role: token.content for role, token in named.items()}


def apply_config(backend: tokenizers.Tokenizer, files: Files) -> None:
    """Give `backend` the tokens that only `files` list, and the prefix space that they ask for."""
    if not (values := _read(files)):
        return
    present = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    for index, token, path in _numbered(values, files):
        if token == present.get(token.content) or (token.content in present and path.name == _ADDED_FILE):
            continue
        is_new = backend.token_to_id(token.content) is None
        backend.add_tokens([token])
        if is_new and (given := backend.token_to_id(token.content)) != index:
            raise InputError(
                f"{quoted(path)} gives {quoted(token.content)} the id {index}, but tokenizer.json lacks that "
                f"token, and its next free id is {given}. Make the two files agree."
            )
    if tokens := _unnumbered(values, backend):
        backend.add_special_tokens(tokens)
    _set_prefix_space(backend, values, files)


def _read(files: Files) -> dict[str, Any]:
    values = read_json(files[SETTINGS_FILE]) if SETTINGS_FILE in files else {}
    if values.get("added_tokens_decoder") is None:  # that key came to replace the two older files
        if _NAMES_FILE in files:
            values |= read_json(files[_NAMES_FILE])
        if _ADDED_FILE in files:
            values[_ADDED_FILE] = read_json(files[_ADDED_FILE])
    return values


def _class_of(values: dict[str, Any]) -> str:
    return str(values.get("tokenizer_class") or "").removesuffix("Fast")


def _token(value: Any, origin: str = "a special token's entry", **flags: bool) -> AddedToken | None:
    """A token is stored as its text, or as an object with its text and flags."""
    fields = value if isinstance(value, dict) else {"content": value}
    if not (isinstance(text := fields.get("content"), str) and text):
        return None
    settings = Settings(fields, origin)
    stated = {flag: settings.take(flag, bool) for flag in _FLAGS if fields.get(flag) is not None}
    return AddedToken(text, **stated | flags)


def _named(values: dict[str, Any]) -> dict[str, AddedToken]:
    """The special tokens by role, in the order in which transformers gives new ones their ids."""
    extra = values.get("extra_special_tokens")
    roles = {key: values.get(key) for key in (*_ROLES, *values) if key.endswith("_token")}
    roles |= extra if isinstance(extra, dict) else {}
    return {role: token for role, value in roles.items() if (token := _token(value, special=True))}


def _numbered(values: dict[str, Any], files: Files) -> list[tuple[int, AddedToken, Path]]:
    """The tokens whose ids are stated, in that order, each with its file."""
    listed = []
    if _ADDED_FILE in values:
        path, special = files[_ADDED_FILE], {token.content for token in _special(values)}
        listed = [(i, {"content": x, "special": x in special}) for x, i in values[_ADDED_FILE].items()]
    elif "added_tokens_decoder" in values and (path := files.get(SETTINGS_FILE) or files[_NAMES_FILE]):
        listed = list(Settings(values, quoted(path)).take("added_tokens_decoder", dict, {}).items())
    numbered = []
    for index, value in listed:
        if not (str(index).strip().isdecimal() and (token := _token(value, quoted(path)))):
            raise InputError(
                f"In {quoted(path)}, the added token {quoted(value)} with the id {quoted(index)} needs a "
                "text and a whole number. Mend it, or fetch the file again."
            )
        numbered.append((int(index), token, path))
    return sorted(numbered, key=lambda entry: entry[0])


def _special(values: dict[str, Any]) -> list[AddedToken]:
    extra = values.get("extra_special_tokens") or values.get("additional_special_tokens")
    others = (_token(value, special=True) for value in (extra if isinstance(extra, list) else ()))
    return [*_named(values).values(), *filter(None, others)]


def _unnumbered(values: dict[str, Any], backend: tokenizers.Tokenizer) -> list[AddedToken]:
    """The special tokens that `backend` would still split."""

    def is_known(text: str) -> bool:
        return backend.token_to_id(text) is not None

    defaults = _CLASS_DEFAULTS.get(_class_of(values), {})
    values = {role: text for role, text in defaults.items() if is_known(text)} | values
    whole = {token.content for token in backend.get_added_tokens_decoder().values()}
    tokens = [x for x in _special(values) if x.content not in whole]
    tokens = [x for x in tokens if len(x.content) > 1 or not is_known(x.content)]
    # No text needs a new token for padding or the like, and the model seldom has a row for it.
    in_texts = {token.content for token in _special(values | dict.fromkeys(_ROLES[2:]))}
    while tokens and tokens[-1].content not in in_texts and not is_known(tokens[-1].content):
        tokens.pop()
    return tokens


def _set_prefix_space(backend: tokenizers.Tokenizer, values: dict[str, Any], files: Files) -> None:
    kind, splitter = _class_of(values), backend.pre_tokenizer
    settings = Settings(values, quoted(files.get(SETTINGS_FILE, _NAMES_FILE)))
    wanted = settings.take("add_prefix_space", bool, None)
    is_gpt2 = kind in ("GPT2Tokenizer", "") and isinstance(splitter, pre_tokenizers.ByteLevel)
    if is_gpt2 and wanted is not None:
        splitter.add_prefix_space = wanted
    is_sentencepiece = splitter is None or isinstance(splitter, pre_tokenizers.Metaspace)
    if kind != "LlamaTokenizer" or not is_sentencepiece or backend.token_to_id("▁") is None:
        return
    if backend.token_to_id("<|end|>") is not None:  # Phi-3 names that class, and transformers knows better
        return
    # Older files put a space after every special token too, which only `legacy` asks for.
    scheme = "never" if wanted is False else "always" if settings.take("legacy", bool, False) else "first"
    if scheme == (splitter.prepend_scheme if splitter else "always"):
        return
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    strip = [] if scheme == "never" else [decoders.Strip(" ", left=1)]
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    backend.decoder = decoders.Sequence(steps)
    # The library keeps matching added tokens as the old normaliser spelt them until they are added again.
    backend.add_tokens(list(backend.get_added_tokens_decoder().values()))
