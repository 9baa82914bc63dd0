"""Read generation_config.json as transformers does. The flags of `jaxattn generate` override it."""

from pathlib import Path
from typing import Any

from jaxattn.errors import InputError
from jaxattn.inference.sampling import sampling_settings
from jaxattn.utils.files import read_json
from jaxattn.utils.settings import Settings
from jaxattn.utils.terminal import quoted

_DEFAULT_NEW_TOKENS = 256
_TRANSFORMERS_TOP_K = 50
# The keys that change transformers' output and are not applied, each with the value at which it is off.
_NOT_APPLIED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale"), 1),
    **dict.fromkeys(("typical_p", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "token_healing", "remove_invalid_values"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "constraints", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "top_h", "dola_layers", "max_time")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    "watermarking_config": None,
}


class GenerationConfig:
    """A key is read, and so checked, only where no flag replaces it. Without a file, decoding is greedy."""

    def __init__(self, path: Path | None) -> None:
        self.origin = quoted(path)
        self._values = {} if path is None else read_json(path)

    def not_applied(self) -> list[str]:
        return [key for key, off in _NOT_APPLIED.items() if self._values.get(key) not in (None, off, [], {})]

    def sampling(self, flags: dict[str, Any]) -> dict[str, Any]:
        """Return the sampling arguments of `generate`. `flags` holds those that were given, checked."""
        chosen = dict(flags)

        def fill(key: str, kind: type, default: Any) -> None:
            if key not in chosen:
                chosen[key] = self._take(key, kind, default)

        samples = flags.get("temperature") != 0 and self._take("do_sample", bool, False)
        if samples:
            fill("temperature", float, 1.0)
        if chosen.setdefault("temperature", 0.0):
            fill("top_k", int, _TRANSFORMERS_TOP_K if samples else None)
            fill("top_p", float, None)
            fill("min_p", float, None)
            if chosen["top_k"] in (0, -1):  # transformers' and vLLM's words for no limit
                chosen["top_k"] = None
        fill("repetition_penalty", float, 1.0)
        return self._checked(chosen)

    def stated_sampling(self) -> dict[str, Any]:
        """Only what the file itself says, for a server, whose API has defaults of its own."""
        kinds = {"top_k": int} | dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), float)
        stated = {key: value for key, kind in kinds.items() if (value := self._take(key, kind)) is not None}
        if stated.get("top_k") in (0, -1):
            del stated["top_k"]
        return self._checked(stated if self._take("do_sample", bool, True) else stated | {"temperature": 0.0})

    def _checked(self, chosen: dict[str, Any]) -> dict[str, Any]:
        try:
            sampling_settings([], **chosen)
        except InputError as error:
            raise InputError(f"In {self.origin}, {error}") from error
        return chosen

    def max_new_tokens(self, prompt: int, context: int) -> int:
        """The limit after a prompt of that length, or as many as fit the model's context."""
        if (count := self._take("max_new_tokens", int)) is not None:
            problem = f"max_new_tokens is {count}"
        elif (total := self._take("max_length", int)) is not None:
            count, problem = total - prompt, f"max_length is {total}, and the prompt has {prompt} tokens"
        else:
            count, problem = _DEFAULT_NEW_TOKENS, ""
        if count < 1 and prompt < context:
            raise InputError(f"In {self.origin}, {problem}, so no new token fits. Pass --max-new-tokens.")
        return max(1, min(count, context - prompt))

    def min_new_tokens(self, prompt: int) -> int:
        count = self._take("min_new_tokens", int)
        return max(0, self._take("min_length", int, 0) - prompt if count is None else count)

    def _take(self, key: str, kind: type, default: Any = None) -> Any:
        return Settings(self._values, self.origin).take(key, kind, default)
