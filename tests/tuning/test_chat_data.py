"""Files of chats: their forms, their faults, and the sequences that they become. Nothing compiles."""

import csv
import datetime
import gzip
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import jaxattn
from jaxattn_train.data.batches import IGNORED
from jaxattn_train.data.chats import best_fit
from jaxattn_train.runs import run_folder
from tests.tuning import styles
from tests.tuning.common import LESSONS, job_of, refusal, succeed, train, write_rows
from tests.tuning.styles import CALL, ROWS, TOOLS, turns

PLAIN = {"messages": turns("Hi", "Hello")}
PAIRS = [("Hi", 'Hello, "you"\nthere'), ("é?", "ü")]
SHAREGPT = {"user": "human", "assistant": "gpt"}


def stored(flags):
    """Each conversation's text, and the text of its trained tokens."""
    job = job_of(flags)
    (shard,), decode = job.corpus.train, job.corpus.tokenizer.decode
    return [
        (decode(ids), decode(ids[trained]))
        for ids, trained in map(shard.conversation, range(len(shard.targets)))
    ]


def use_template(template):
    Path("llama/chat_template.jinja").write_text(template)


def write_table(name, rows, cell=json.dumps, **options):
    with open(name, "w", newline="", encoding=options.pop("encoding", "utf-8")) as file:
        writer = csv.DictWriter(file, rows[0].keys(), **options)
        writer.writeheader()
        writer.writerows(
            {key: x if isinstance(x, str) else cell(x) for key, x in row.items()} for row in rows
        )


def write_parquet(name, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)


FORMS = {
    "messages": lambda q, a: {"id": 7, "prompt": q, "messages": turns(q, a)},
    "sharegpt": lambda q, a: {
        "conversations": [{"from": SHAREGPT[x["role"]], "value": x["content"]} for x in turns(q, a)]
    },
    "pair": lambda q, a: {"prompt": q, "completion": a},
    "lists": lambda q, a: {"prompt": turns(q), "completion": turns(q, a)[1:]},
    "parts": lambda q, a: {
        "messages": turns([{"type": "text", "text": q}], [{"type": "text", "text": x} for x in a])
    },
}
FILES = {
    "a.jsonl": write_rows,
    "a.json": lambda name, rows: Path(name).write_text(json.dumps(rows, indent=2), encoding="utf-16"),
    "a.jsonl.gz": lambda name, rows: Path(name).write_bytes(
        gzip.compress(Path(write_rows("b", rows)).read_bytes())
    ),
    "a.csv": lambda name, rows: write_table(name, rows, delimiter=";", encoding="utf-8-sig"),
    "pandas.csv": lambda name, rows: write_table(name, rows, cell=repr),
    "a.parquet": write_parquet,
}


@pytest.mark.parametrize(
    ("form", "name"),
    [
        (form, name)
        for form in FORMS
        for name in FILES
        if name == "a.jsonl" or form in ("messages", "pair", "lists")
    ],
)
def test_every_form_and_format_gives_the_same_tokens(form, name):
    Path("data").mkdir()
    FILES[name](f"data/{name}", [FORMS[form](*pair) for pair in PAIRS])
    whole = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n"
    assert stored("--data data") == [(whole.format(q, a), f"{a}<|im_end|>") for q, a in PAIRS]


def test_tool_calls_are_the_same_from_openai_sharegpt_and_parquet():
    use_template(styles.QWEN3)
    question, _, result, answer = ROWS["tools"]["messages"]
    function = CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}
    asks = {"role": "assistant", "content": None, "tool_calls": [CALL | {"function": function}]}
    sharegpt = [
        ("human", "Rain?"),
        ("function_call", json.dumps(CALL["function"])),
        ("observation", "dry"),
        ("gpt", "No."),
    ]
    rows = [
        ROWS["tools"],
        {"messages": [question, asks, result, answer], "tools": TOOLS},
        {"conversations": [{"from": x, "value": y} for x, y in sharegpt], "tools": json.dumps(TOOLS)},
    ]
    other = json.loads(json.dumps(ROWS["tools"]).replace("city", "town"))  # Parquet gives each call both keys
    write_parquet("b.parquet", [ROWS["tools"], other])
    found = stored(f"--data {write_rows('a.jsonl', rows)} --sequence-length 256")
    assert found == stored("--data b.parquet --sequence-length 256")[:1] * 3
    assert '"city": "Zürich"' in found[0][1]
    assert "dry" not in found[0][1]


def test_only_the_completion_and_answers_of_weight_one_are_trained_on():
    weighted = turns("a", "b", "c", "d", "e", " ")
    weighted[1]["weight"] = 0
    rows = [{"messages": weighted}, {"prompt": turns("a", "b", "c"), "completion": "d", "system": "s"}]
    (_, first), (text, second) = stored(f"--data {write_rows('a.jsonl', rows)}")
    assert (first, second, text.startswith("<|im_start|>system\ns")) == ("d<|im_end|>", "d<|im_end|>", True)


def test_a_text_field_wins_until_the_messages_are_named(capsys):
    write_rows("a.jsonl", [PLAIN | {"text": "some text " * 20, "chosen": turns("a", "b")}])
    assert not job_of("--data a.jsonl").corpus.has_chats
    assert "pass --text-field messages" in capsys.readouterr().out
    assert stored("--data a.jsonl --text-field messages")[0][1] == "Hello<|im_end|>"
    assert stored("--data a.jsonl --text-field chosen")[0][1] == "b<|im_end|>"


def test_without_a_template_a_completion_follows_its_prompt_and_messages_need_one():
    styles.write_tokenizer(Path("llama"), None)
    write_rows("a.jsonl", [{"prompt": "Say ", "completion": "yes<s>"}])
    assert stored("--data a.jsonl") == [("Say yes<s></s>", " yes<s></s>")]
    assert 260 not in job_of("--data a.jsonl").corpus.train[0][:]
    assert re.search("line 1: Messages need a chat template.* --chat-template", refusal(""))
    Path("mine.jinja").write_text(styles.GEMMA)
    assert stored("--chat-template mine.jinja")[0][1] == "Hello there.<end_of_turn>"
    assert stored("--chat-template gpt2")[0][1] == "Hello there.<|im_end|>"
    assert job_of("--chat-template mine.jinja").learner.model.config.eos_ids == (261, 269)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "a"}, "no messages, no conversations, and no prompt with a completion; it has 'text'"),
        ({"prompt": "a", "completion": None}, "no prompt with a completion"),
        ({"prompt": "a", "completion": 4}, "The completion is 4"),
        ({"messages": []}, "must be a list of at least one"),
        ({"messages": "Hi"}, "'messages' is a string that is no valid JSON"),
        ({"messages": ["Hi"]}, "Message 1 is 'Hi'"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, "Message 1 has the role 'asistant'"),
        ({"messages": [{"role": ["user"], "content": "a"}]}, r"Message 1 has the role \['user'\]"),
        ({"messages": turns("a", None)}, "Message 2 has no content"),
        ({"messages": turns([{"type": "image"}], "a")}, "must be a string, or parts of type 'text'"),
        ({"messages": turns("\ud83d", "a")}, "not valid Unicode"),
        ({"messages": [*turns("a"), {"role": "assistant", "content": "b", "weight": 0.5}]}, "must be 0 or 1"),
        ({"messages": [*turns("a"), {"role": "assistant", "tool_calls": [{}, 1]}]}, "names no function"),
        (ROWS["tools"], "leaves this row's tool calls out"),
        (PLAIN | {"tools": "f"}, "'tools' is a string that is no valid JSON"),
    ],
)
def test_a_bad_row_stops_the_run_with_its_file_and_number_and_cause(row, cause):
    write_rows("my.jsonl", [PLAIN, PLAIN, row])
    assert re.search(rf"'my\.jsonl' at line 3: .*{cause}", refusal("--data my.jsonl"))


def test_a_fault_in_a_tables_first_row_is_named_as_that():
    Path("my.csv").write_text("prompt,completion\na,b,c\n")
    assert "'my.csv' at line 2 has 3 cells" in refusal("--data my.csv")


def test_a_row_that_the_template_refuses_is_named():
    use_template(styles.GEMMA)
    write_rows("my.jsonl", [PLAIN, {"messages": turns("a", "b")[::-1]}])
    assert "'my.jsonl' at line 2: The chat template refuses this conversation: Turns must" in refusal(
        "--data my.jsonl"
    )


def test_a_file_in_which_no_token_counts_stops_the_run():
    Path("data").mkdir()
    write_rows("data/a.jsonl", [PLAIN])
    write_rows("data/b.jsonl", [{"messages": turns("a")}, {"prompt": "a", "completion": ""}])
    assert "No token of 'data/b.jsonl' would be trained on" in refusal("--data data")
    assert re.search("4 of the 4 conversations.* --sequence-length 59 ", refusal("--sequence-length 16"))
    Path("data/b.jsonl").write_text('{"text": "a"}')
    assert "names both chats ('data/a.jsonl') and text ('data/b.jsonl')" in refusal("--data data")


def test_all_that_is_left_out_is_reported_at_every_start(capsys):
    use_template(styles.CHATML.replace("in messages", "in messages if m.role != 'system'"))
    rows = [
        PLAIN,
        {"messages": turns("a")},
        {"messages": turns("a" * 200, "b")},
        ROWS["echoes"],
        PLAIN | {"tools": TOOLS},
    ]
    write_rows("a.jsonl", [*rows, {"messages": turns("</s>", "a")}])
    for _ in range(2):
        job_of("--data a.jsonl")
        out = capsys.readouterr().out
        assert "Skipped 1 conversation with no answer to train on: 'a.jsonl' at line 2." in out
        assert re.search(
            r"1 of the 5 .* more than 128 tokens.*'a\.jsonl' at line 3 \(222\).* --sequence-length 222", out
        )
        assert "leaves out the system message of 1 conversation: 'a.jsonl' at line 4." in out
        assert "leaves out the list of tools of 1 conversation: 'a.jsonl' at line 5." in out
        assert "read as text, in 1 conversation: 'a.jsonl' at line 6." in out


@pytest.mark.parametrize(
    ("message", "left_out"),
    [
        ({"role": "assistant", "content": "<think>a</think>b"}, "all reasoning"),
        ({"role": "assistant", "content": "b", "thinking": "a"}, "all reasoning"),
        ({"role": "assistant", "content": "b", "tool_calls": [CALL]}, "text beside calls"),
        ({"role": "developer", "content": "a"}, "the system message"),
        ({"role": "ipython", "content": "a"}, "the tools' results"),
    ],
)
def test_each_kind_of_content_that_a_template_drops_is_reported(message, left_out, capsys):
    text = "(m.tool_calls[0].function.name if m.tool_calls else m.content.split('</think>')[-1])"
    use_template(
        styles.CHATML.replace("m.content", text).replace(
            "in messages", "in messages if m.role in 'user assistant'"
        )
    )
    job_of(f"--data {write_rows('a.jsonl', [{'messages': [*turns('q'), message, *turns('q', 'a')]}])}")
    assert re.findall("leaves out (.*) of 1 conv", capsys.readouterr().out) == [left_out]


def test_what_a_rows_own_generation_prompt_supplies_is_not_trained_on():
    use_template(styles.QWEN3)
    write_rows("a.jsonl", [PLAIN, PLAIN | {"chat_template_kwargs": {"enable_thinking": False, "self": 1}}])
    assert [x for _, x in stored("--data a.jsonl")] == [
        "<think>\n\n</think>\n\nHello<|im_end|>",
        "Hello<|im_end|>",
    ]


def test_a_run_and_its_export_render_as_its_training_did():
    """The tokenizer comes alone, and the architecture's default tokens are not its own."""
    shutil.copy("llama/tokenizer.json", "alone.json")
    plain = "{{ bos_token }}{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    Path("two.json").write_text(json.dumps({"chat_template": {"default": plain, "tool_use": f"T{plain}"}}))
    write_rows("a.jsonl", [PLAIN | {"tools": TOOLS}])
    flags = (
        "--data a.jsonl --tokenizer alone.json --chat-template two.json --steps 1 --data-parallel 1 --out run"
    )
    assert "⟦Hello</s>⟧" in succeed("train", *flags.split(), "--show-data")
    succeed("train", *flags.split(), "--sample-tokens", 0, "--model.num-layers", 1)
    succeed("export", "run", "exported")
    for tokenizer in map(jaxattn.load_tokenizer, ("run", "exported")):
        assert tokenizer.decode(tokenizer.encode_chat(PLAIN["messages"], tools=TOOLS)) == "THi</s>Hello</s>"


def test_a_named_field_holds_chats_only_if_it_holds_messages():
    Path("t.txt").write_text("text " * 40)
    write_table("a.csv", [{"dialog": PLAIN["messages"]}])
    assert job_of("--data a.csv --data t.txt --text-field dialog").corpus.has_chats
    write_rows("a.jsonl", [{"conversation": "A: hi " * 40}])
    assert not job_of("--data a.jsonl --text-field conversation").corpus.has_chats
    write_rows("a.jsonl", [{"chosen": turns("a", "b")}, PLAIN | {"chosen": None}])
    assert "line 2: The field 'chosen' is empty" in refusal("--data a.jsonl --text-field chosen")


def test_a_bad_first_row_does_not_hide_a_file_in_a_folder():
    Path("data").mkdir()
    write_rows("data/a.jsonl", [PLAIN])
    Path("data/b.json").write_text(json.dumps([{"prompt": "a"}, {"prompt": "a", "completion": "b"}]))
    assert "'data/b.json' at row 1 " in refusal("--data data")


def test_each_epoch_holds_each_conversation_once_whole_and_apart():
    rng = np.random.default_rng(0)
    rows = [
        {"messages": turns(f"{i} " + "q" * rng.integers(50), "a" * rng.integers(1, 50))} for i in range(100)
    ]
    job = job_of(f"--data {write_rows('a.jsonl', rows)} --validation-fraction 0.1 --batch-size 1 --epochs 2")
    tokenizer = jaxattn.load_tokenizer("llama")

    def conversations(batches):
        for tokens, targets, positions, documents in (
            x for batch in batches for x in zip(*batch, strict=True)
        ):
            for own in (documents == number for number in set(documents.tolist())):
                if (counted := targets[own] != IGNORED).any():
                    assert positions[own].tolist() == list(range(own.sum()))
                    assert (targets[own][counted] == np.roll(tokens[own], -1)[counted]).all()
                    yield tokens[own].tolist(), tokenizer.decode(targets[own][counted])

    wanted = [
        (
            tokenizer.encode_chat(x["messages"], add_generation_prompt=False),
            x["messages"][1]["content"] + "<|im_end|>",
        )
        for x in rows
    ]
    half = job.config.steps // 2
    epochs = [list(conversations(map(job.batches.at, range(first, first + half)))) for first in (1, 1 + half)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(wanted[:90])
    assert epochs[0] != epochs[1]
    assert sorted(conversations(job.validation[0].batches)) == sorted(wanted[90:])


def test_packing_leaves_little_room():
    sizes = np.sort(np.random.default_rng(0).lognormal(5.5, 0.8, 5000).clip(1, 2048).astype(int))[::-1]
    filled = np.bincount(best_fit(sizes.tolist(), 2048), sizes)
    assert filled.max() <= 2048
    assert filled.mean() > 0.99 * 2048


def test_show_data_marks_the_trained_tokens_and_trains_nothing():
    Path("a.txt").write_text("some \x1b[31m text. " * 20)
    write_rows("a.jsonl", [{"messages": turns("Hi", "é🙂", "More", "No")}])
    out = train("--data a.jsonl --data a.txt --show-data")
    assert "user\nHi<|im_end|>\n<|im_start|>assistant\n⟦é🙂<|im_end|>⟧\n<|im_start|>user\nMore" in out
    assert re.search(r"From 'a\.txt':\n.⟦.*\\x1b", out)
    assert not Path("run").exists()


def test_a_token_file_of_chats_stands_in_for_them():
    job = job_of("--validation-fraction 0.25")
    shutil.copy(job.corpus.cached_at[0], "chats.jtok")
    again = job_of("--data chats.jtok --validation-fraction 0.25")
    assert again.corpus.summary() == job.corpus.summary()
    np.testing.assert_array_equal(again.batches.at(1), job.batches.at(1))
    use_template(styles.GEMMA)
    assert "in another template than this run's" in refusal("--data chats.jtok")
    styles.write_tokenizer(Path("gpt2"), None)
    assert (
        job_of("--init-from gpt2 --data chats.jtok").corpus.chat_format.template.sources["default"]
        == styles.CHATML
    )


def test_a_template_that_writes_the_date_keeps_that_of_the_runs_first_day():
    use_template("{{ strftime_now('%Y') }}" + styles.CHATML)
    job = job_of()
    assert stored("")[0][0].startswith(str(datetime.date.today().year))
    run_folder.runs.write_run(
        "run", run_folder.describe(job.config, job.learner.model.config, job.corpus, None, "1999-01-01")
    )
    Path("run/metrics.jsonl").write_text('{"step": 1}\n')
    assert stored("")[0][0].startswith("1999")


def test_lessons_fill_two_sequences():
    assert job_of("--epochs 3").config.steps == 3
    assert (
        job_of(f"--data {write_rows('a.jsonl', LESSONS * 2)} --epochs 0.5 --batch-size 1").config.steps == 2
    )
