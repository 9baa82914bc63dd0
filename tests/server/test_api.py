"""The official client against a real server."""

import functools

import jax
import numpy as np
import openai
import pytest

from tests.inference import tiny
from tests.server import served
from tests.server.served import EOS, HELLO, TOKENIZER, only

# The client says so of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

PROMPT = "The keeper of the light, né 日本"
IDS = TOKENIZER.encode(PROMPT)
ENDLESS = {"ignore_eos": True}


@pytest.fixture
def complete(client):
    return functools.partial(client.completions.create, model="org/tiny", prompt=PROMPT, extra_body=ENDLESS)


@pytest.fixture
def chat(client):
    return functools.partial(
        client.chat.completions.create, model="org/tiny", messages=HELLO, extra_body=ENDLESS
    )


def logprobs_after_each(ids):
    return np.asarray(jax.nn.log_softmax(tiny.logits_after_each(served.model(), ids)))


def greedy(ids, count):
    new = []
    for _ in range(count):
        new.append(int(logprobs_after_each(ids + new)[-1, : TOKENIZER.vocab_size].argmax()))
    return new


def test_it_lists_its_model_and_knows_no_other(client, complete):
    assert [model.id for model in client.models.list()] == ["org/tiny"]
    assert client.models.retrieve("org/tiny").object == "model"
    for call in (lambda: client.models.retrieve("gpt-4"), lambda: complete(model="gpt-4")):
        with pytest.raises(openai.NotFoundError, match="org/tiny") as caught:
            call()
        assert caught.value.code == "model_not_found"


@pytest.mark.parametrize("prompt", [PROMPT, IDS, [PROMPT], [IDS]], ids=["text", "ids", "texts", "lists"])
def test_a_completion_is_the_plain_models_and_has_16_tokens(complete, prompt):
    result = complete(prompt=prompt, temperature=0)
    (choice,) = result.choices
    assert (choice.text, choice.finish_reason) == (TOKENIZER.decode(greedy(IDS, 16)), "length")
    assert (result.object, result.model, choice.logprobs) == ("text_completion", "org/tiny", None)
    usage = result.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (len(IDS), 16, len(IDS) + 16)


def test_a_chat_goes_through_the_template_and_may_fill_the_context(chat):
    result = chat(temperature=0, max_completion_tokens=9)
    message = result.choices[0].message
    expected = TOKENIZER.decode(greedy(TOKENIZER.encode_chat(HELLO), 9))
    assert (result.object, message.role, message.content) == ("chat.completion", "assistant", expected)
    parts = [{"role": "developer", "content": [{"type": "text", "text": "x" * 250}]}, *HELLO]
    usage = chat(messages=parts).usage
    assert usage.prompt_tokens == len(TOKENIZER.encode_chat([parts[0] | {"role": "system"}, *HELLO]))
    assert usage.total_tokens == tiny.CONTEXT


def test_an_eos_ends_the_text_and_counts_as_a_token(complete, chat):
    options = {"logit_bias": {str(EOS): 100}, "extra_body": {}}
    result = complete(logprobs=0, **options)
    (choice,) = result.choices
    assert (choice.text, choice.finish_reason, result.usage.completion_tokens) == ("", "stop", 1)
    assert choice.logprobs.tokens == ["</s>"]  # lm-evaluation-harness drops the last entry unseen
    (choice,) = chat(logprobs=True, **options).choices
    assert (choice.message.content, choice.finish_reason, choice.logprobs.content) == ("", "stop", [])


def test_choices_follow_their_prompts_and_a_prompt_counts_once(complete):
    both = complete(prompt=[PROMPT, "Hi"], n=3, seed=5)
    assert [choice.index for choice in both.choices] == list(range(6))
    assert len({choice.text for choice in both.choices}) == 6
    assert [x.text for x in complete(prompt="Hi", n=2, seed=5).choices] == [x.text for x in both.choices[3:5]]
    assert (both.usage.prompt_tokens, both.usage.completion_tokens) == (len(IDS + TOKENIZER.encode("Hi")), 96)
    assert complete().usage.prompt_tokens_details.cached_tokens == (len(IDS) - 1) // 16 * 16


def test_it_samples_at_temperature_1_with_a_new_seed_unless_told_otherwise(complete):
    def text(**options):
        return complete(**options).choices[0].text

    assert text() != text()
    assert text(seed=1) == text(seed=1, temperature=1) != text(seed=2)
    assert text(top_p=0) == text(temperature=0) == text(extra_body=ENDLESS | {"top_k": 1})
    assert text(seed=1) == text(seed=1, extra_body=ENDLESS | {"top_k": -1})


def test_the_models_own_defaults_give_way_to_a_requests(another, complete):
    expected = [complete(temperature=x, seed=1).choices[0].text for x in (0, 1)]
    with another(sampling={"temperature": 0.0}) as server:
        for fields, text in zip(({}, {"temperature": 1}), expected, strict=True):
            _, body = served.call(server.url, body={"prompt": PROMPT, "seed": 1, **fields, **ENDLESS})
            assert body["choices"][0]["text"] == text


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_penalties_reach_the_engine(complete, penalty):
    def variety(value):
        result = complete(temperature=0, max_tokens=40, logit_bias=only("abcdefghijkl"), **{penalty: value})
        return len(set(result.choices[0].text))

    assert variety(-2) < variety(2) <= 12


@pytest.mark.parametrize("prompt", [PROMPT, IDS], ids=["text", "ids"])
@pytest.mark.parametrize("count", [0, 3])
def test_echo_gives_the_prompts_log_probabilities(complete, prompt, count):
    (choice,) = complete(prompt=prompt, echo=True, logprobs=2, max_tokens=count, temperature=0).choices
    ids, found = IDS + greedy(IDS, count), choice.logprobs
    expected = logprobs_after_each(ids)[:-1]
    assert choice.text == (PROMPT if prompt is PROMPT else TOKENIZER.decode(IDS)) + TOKENIZER.decode(
        ids[len(IDS) :]
    )
    assert (found.token_logprobs[0], found.top_logprobs[0], found.text_offset[0]) == (None, None, 0)
    np.testing.assert_allclose(
        found.token_logprobs[1:], expected[np.arange(len(ids) - 1), ids[1:]], atol=1e-4
    )
    best = [max(x.values()) for x in found.top_logprobs[1:]]
    np.testing.assert_allclose(best, expected[:, : TOKENIZER.vocab_size].max(1), atol=1e-4)
    assert all(token in top for token, top in zip(found.tokens[1:], found.top_logprobs[1:], strict=True))
    assert choice.text[found.text_offset[found.tokens.index("k")]] == "k"
    assert "bytes:\\xe6" in found.tokens


def test_a_chats_log_probabilities_have_each_tokens_bytes(chat):
    (choice,) = chat(max_tokens=30, seed=0, logprobs=True, top_logprobs=3).choices
    content = choice.logprobs.content
    assert b"".join(bytes(x.bytes) for x in content).decode(errors="replace") == choice.message.content
    assert [len(x.top_logprobs) for x in content] == [3] * 30
    first = np.sort(logprobs_after_each(TOKENIZER.encode_chat(HELLO))[-1, : TOKENIZER.vocab_size])[:-4:-1]
    np.testing.assert_allclose([x.logprob for x in content[0].top_logprobs], first, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{}, {"echo": True, "logprobs": 1}, {"stop": ["abb", "ccc"], "logit_bias": only("abc"), "logprobs": 0}],
)
def test_a_stream_adds_up_to_the_whole_answer(complete, options):
    options = options | {"n": 2, "seed": 3, "max_tokens": 60}
    whole = complete(**options)
    *chunks, last = complete(stream=True, stream_options={"include_usage": True}, **options)
    for choice in whole.choices:
        own = [x.choices[0] for x in chunks if x.choices[0].index == choice.index]
        assert "".join(x.text for x in own) == choice.text
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        if "logprobs" in options:
            assert [token for x in own for token in x.logprobs.tokens] == choice.logprobs.tokens
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert {(x.id, x.usage) for x in chunks} == {(last.id, None)}


def test_the_clients_own_helper_assembles_a_chat_stream(client, chat):
    options = {"model": "org/tiny", "messages": HELLO, "seed": 2, "max_tokens": 40, "extra_body": ENDLESS}
    with client.chat.completions.stream(**options) as stream:
        kinds = {event.chunk.object for event in stream if event.type == "chunk"}
        (choice,) = stream.current_completion_snapshot.choices
    assert kinds == {"chat.completion.chunk"}
    assert (choice.message.role, choice.message.content) == (
        "assistant",
        chat(**options).choices[0].message.content,
    )


def test_a_stop_string_ends_the_text_and_the_count_where_it_first_appears(complete):
    options = {"seed": 0, "max_tokens": 200, "logit_bias": only("abc")}
    text = complete(**options).choices[0].text
    place = text.index(stop := text[20:26])
    result = complete(stop=stop, **options)
    assert (result.choices[0].text, result.choices[0].finish_reason) == (text[:place], "stop")
    assert result.usage.completion_tokens == place + 6


def test_harmless_values_of_what_it_lacks_pass(chat):
    harmless = {"tools": [], "tool_choice": "none", "user": "me", "response_format": {"type": "text"}}
    assert chat(max_tokens=1, stop=None, functions=None, store=False, **harmless).usage.completion_tokens == 1


def test_a_nan_ends_its_own_request_alone(server, complete):
    expected, poisoned = complete(temperature=0, max_tokens=50).choices[0].text, [5, served.POISON, 6]
    with served.held(server):  # so that they share steps
        good = complete(temperature=0, max_tokens=50, stream=True)
        bad = complete(prompt=poisoned, stream=True)
    with pytest.raises(openai.APIError, match="not finite"):
        list(bad)
    assert "".join(x.choices[0].text for x in good) == expected
    with pytest.raises(openai.InternalServerError, match="not finite") as caught:
        complete(prompt=poisoned, echo=True, logprobs=1, max_tokens=0)
    assert (caught.value.code, caught.value.type) == ("not_finite", "server_error")


def test_an_offer_of_http_2_is_passed_over(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    assert served.call(server.url, body={"prompt": "Hi"}, headers=served.JSON | offer)[0] == 200


def test_a_message_has_a_refusal_and_a_stream_may_decline_obfuscation(chat):
    assert chat(max_tokens=1).choices[0].message.to_dict()["refusal"] is None
    assert list(chat(max_tokens=1, stream=True, stream_options={"include_obfuscation": False}))
    with pytest.raises(openai.BadRequestError, match="include_obfuscation"):
        chat(max_tokens=1, stream=True, stream_options={"include_obfuscation": True})


def test_a_fault_in_a_stream_is_its_last_event(complete, monkeypatch):
    monkeypatch.setattr("jaxattn.server.choices.Choice.read", lambda _: 1 / 0)
    with pytest.raises(openai.APIError, match="has a fault"):
        list(complete(stream=True))
