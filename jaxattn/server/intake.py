"""From a request's body to the engine's requests. All that can be wrong with it is found here."""

import collections
import contextlib
import secrets
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxattn.engine.engine import Engine
from jaxattn.errors import InputError
from jaxattn.server.choices import Choice
from jaxattn.server.errors import ApiError
from jaxattn.server.fields import ChatFields, Fields, TextFields
from jaxattn.server.wire import Format
from jaxattn.text.messages import checked_messages
from jaxattn.text.model_tokenizer import ModelTokenizer
from jaxattn.utils.terminal import quoted

_TEXT_TOKENS = 16  # OpenAI's default for /v1/completions
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Order(NamedTuple):
    choices: list[Choice]
    format: Format
    is_followed: bool
    """Its tokens are read as they come, for a stream or for stop strings."""


class _Prompt(NamedTuple):
    ids: list[int]
    echo: str | None = None


class Intake:
    """Any thread may use it."""

    def __init__(
        self, engine: Engine, tokenizer: ModelTokenizer, name: str, sampling: Mapping[str, Any], capacity: int
    ) -> None:
        self.name = name
        self._engine, self._tokenizer, self._capacity = engine, tokenizer, capacity
        self._sampling = {"temperature": 1.0, **sampling}
        self._eos_ids = {chat: tokenizer.stop_ids(chat=chat) for chat in (False, True)}
        self._longest_token = max(map(len, tokenizer.tokenizer.backend.get_vocab()))

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"The model {quoted(name)} is not served here; {quoted(self.name)} is."
            raise ApiError(404, message, param="model", code="model_not_found")

    def text(self, body: bytes) -> Order:
        fields = TextFields.parse(body)
        self._check(fields, len(given := fields.prompts()))
        prompts = (self._prompt(x, fields.echo) for x in given)  # none is read after one that is too long
        return self._order(fields, prompts, fields.max_tokens, fields.logprobs)

    def chat(self, body: bytes) -> Order:
        fields = ChatFields.parse(body)
        self._check(fields, 1)
        if fields.top_logprobs and not fields.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        limits = {fields.max_tokens, fields.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens differ. Give one.", param="max_tokens")
        with _blaming("messages"):
            messages = checked_messages(fields.messages)
            # Each message takes at least one token.
            self._refuse_unread(
                sum(max(len(x["content"]), self._longest_token) for x in messages), "messages"
            )
            for message in messages:
                if message["role"] == "developer":  # OpenAI's newer name, which few templates know
                    message["role"] = "system"
            prompt = _Prompt(self._tokenizer.encode_chat(messages))
        likeliest = fields.top_logprobs if fields.logprobs else None
        return self._order(fields, [prompt], next(iter(limits), None), likeliest)

    def _prompt(self, given: str | list[int], echo: bool) -> _Prompt:
        with _blaming("prompt"):
            if isinstance(given, str):
                self._refuse_unread(len(given), "prompt")
                return _Prompt(self._tokenizer.encode(given), given if echo else None)
            if len(given) > self._engine.max_length:  # decoding millions would hold up every stream
                raise self._too_long(f"the prompt has {len(given)}", "prompt")
            return _Prompt(given, self._tokenizer.decode(given) if echo else None)

    def _check(self, fields: Fields, prompts: int) -> None:
        self.check_model(fields.model)
        if (count := prompts * fields.n) > self._capacity:  # a 429 would have it retried for ever
            message = f"This request makes {count} choices, and the server holds {self._capacity}. Split it."
            raise ApiError(400, message, param="n" if fields.n > 1 else "prompt")
        if (token := max(map(int, fields.logit_bias), default=0)) >= (
            vocab := self._engine.config.vocab_size
        ):
            message = f"logit_bias holds {token}, and this model takes the ids 0 to {vocab - 1}."
            raise ApiError(400, message, param="logit_bias")

    def _refuse_unread(self, characters: int, param: str) -> None:
        """Megabytes take seconds to tokenise."""
        if characters > self._engine.max_length * self._longest_token:
            raise self._too_long("the prompt alone is longer", param)

    def _too_long(self, problem: str, param: str) -> ApiError:
        message = f"This model's maximum context length is {self._engine.max_length} tokens, and {problem}."
        return ApiError(400, message, param=param, code="context_length_exceeded")

    def _order(
        self, fields: Fields, prompts: Iterable[_Prompt], limit: int | None, likeliest: int | None
    ) -> Order:
        is_chat = isinstance(fields, ChatFields)
        param, settings = "messages" if is_chat else "prompt", self._settings(fields, is_chat)
        stops, scores = [stop for stop in fields.stop if stop], likeliest is not None
        copies: collections.Counter[tuple[int, ...]] = collections.Counter()
        choices: list[Choice] = []
        for ids, echo in prompts:
            room = self._engine.max_length - len(ids)
            count = max(1, room if is_chat else min(room, _TEXT_TOKENS)) if limit is None else limit
            if count > room:
                raise self._too_long(f"the prompt has {len(ids)}, with {count} more to come", param)
            own: dict[str, Any] = {"max_new_tokens": count, "top_logprobs": likeliest or 0}
            own["prompt_logprobs"] = scores and echo is not None
            for copy in range(fields.n):
                with _blaming(param):
                    request = self._engine.request(ids, copy=copies[tuple(ids)] + copy, **own, **settings)
                choices.append(
                    Choice(
                        len(choices),
                        request,
                        self._tokenizer.tokenizer,
                        stops=stops,
                        scores=scores,
                        echo=echo,
                        continues=not is_chat,
                        counts_prompt=not copy,
                    )
                )
            copies[tuple(ids)] += fields.n
        includes_usage = fields.stream and bool(fields.stream_options.include_usage)
        form = Format(self.name, is_chat, fields.stream, includes_usage)
        return Order(choices, form, fields.stream or bool(stops))

    def _settings(self, fields: Fields, is_chat: bool) -> dict[str, Any]:
        given = {name: value for name in _SAMPLING if (value := getattr(fields, name)) is not None}
        if given.get("top_k") in (0, -1):
            given["top_k"] = None
        if given.get("top_p") == 0:  # the likeliest token always stays
            given |= {"top_p": None, "top_k": 1}
        return {
            **self._sampling,
            **given,
            "seed": secrets.randbits(64) if fields.seed is None else fields.seed,
            "eos_id": () if fields.ignore_eos else self._eos_ids[is_chat],
            "presence_penalty": fields.presence_penalty,
            "frequency_penalty": fields.frequency_penalty,
            "logit_bias": {int(token): bias for token, bias in fields.logit_bias.items()},
        }


@contextlib.contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ApiError(400, str(error), param=param) from None
