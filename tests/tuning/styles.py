"""Chat templates in the styles of well-known models, conversations, and a tokenizer that knows their markers.

`make_references` shares them, so nothing here imports jaxattn.
"""

import json

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

SPECIALS = [
    "<s>",
    "</s>",
    "<|im_start|>",
    "<|im_end|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<start_of_turn>",
    "<end_of_turn>",
    "[INST]",
    "[/INST]",
    "[TOOL_CALLS]",
    "[TOOL_RESULTS]",
    "<|user|>",
    "<|assistant|>",
    "<|end|>",
]
WORDS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

CHATML = r"""
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

# It always has a system turn, trims each message, and ends a tool call with another token.
LLAMA3 = r"""
{%- macro header(role) %}{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' }}{% endmacro %}
{%- set has_system = messages[0].role == 'system' %}
{{- bos_token ~ header('system') ~ ('Functions: ' ~ tools | tojson ~ '\n' if tools else '') }}
{{- (messages[0].content | trim if has_system else '') ~ '<|eot_id|>' }}
{%- for m in messages[1 if has_system else 0:] %}
    {{- header('ipython' if m.role == 'tool' else m.role) }}
    {%- if 'tool_calls' in m %}
        {%- set f = m.tool_calls[0].function %}
        {{- {'name': f.name, 'parameters': f.arguments} | tojson ~ '<|eom_id|>' }}
    {%- else %}{{ m.content | trim ~ '<|eot_id|>' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}"""

# The system message joins the first question, the assistant is "model", and turns must alternate.
GEMMA = r"""
{%- set system = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join %}
{{- bos_token }}
{%- for m in messages if m.role != 'system' %}
    {%- if m.role != loop.cycle('user', 'assistant') %}
        {{- raise_exception('Turns must alternate.') }}
    {%- endif %}
    {{- '<start_of_turn>' ~ loop.cycle('user', 'model') ~ '\n' }}
    {{- system ~ '\n\n' if loop.first and system else '' }}
    {{- m.content | trim ~ '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""

# It has no generation prompt, and the system message moves to whichever question is the last.
MISTRAL = r"""
{%- set questions = messages | selectattr('role', 'eq', 'user') | list %}
{{- bos_token }}
{%- for m in messages %}
    {%- if m.role == 'user' %}
        {%- set is_last = m is sameas questions[-1] %}
        {{- '[INST] ' ~ (tools | tojson if tools and is_last else '') }}
        {{- (messages[0].content ~ '\n\n' if is_last and messages[0].role == 'system' else '') }}
        {{- m.content ~ '[/INST]' }}
    {%- elif m.role == 'tool' %}{{ '[TOOL_RESULTS] ' ~ m.content }}
    {%- elif m.tool_calls %}
        {{- '[TOOL_CALLS] ' ~ m.tool_calls | map(attribute='function') | list | tojson ~ eos_token }}
    {%- elif m.role == 'assistant' %}{{ ' ' ~ m.content | trim ~ eos_token }}{% endif %}
{%- endfor %}"""

# Reasoning is kept only after the last question.
QWEN3 = r"""
{%- set ns = namespace(asked=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}{{ '<|im_start|>system\n' ~ tools | tojson ~ '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
    {{- '<|im_start|>' ~ ('user' if m.role == 'tool' else m.role) ~ '\n' }}
    {%- if m.role == 'assistant' %}
        {%- set parts = m.content.split('</think>') %}
        {%- set thought = m.reasoning_content or (parts[0].replace('<think>', '') if parts[1:] else '') %}
        {%- if loop.index0 > ns.asked and (thought or loop.last) %}
            {{- '<think>\n' ~ thought.strip() ~ '\n</think>\n\n' }}
        {%- endif %}
        {{- parts[-1].lstrip('\n') }}
        {%- for call in m.tool_calls or [] %}
            {{- '<tool_call>\n' ~ call.function | tojson ~ '\n</tool_call>' }}
        {%- endfor %}
    {%- else %}{{ m.content }}{% endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' ~ ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}"""

TEMPLATES = {"chatml": CHATML, "llama3": LLAMA3, "gemma": GEMMA, "mistral": MISTRAL, "qwen3": QWEN3}

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}


def turns(*contents, system=None):
    messages = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(contents)]
    return ([{"role": "system", "content": system}] if system else []) + messages


ROWS = {
    # The answers also occur in the questions and in the headers, where a search for them would go wrong.
    "echoes": {"messages": turns("Say yes", "yes", "Who speaks?", "assistant", system="Say yes.")},
    "spaces": {"messages": turns(" a <b> ", "\n\n é🙂 \n", "Thanks", "  ok", "Bye")},
    "reasoning": {
        "messages": turns("1+1?", "<think>\nadd\n</think>\n\n2", "2+2?", "<think>\nagain\n</think>\n\n4")
    },
    "tools": {
        "messages": [
            {"role": "user", "content": "Rain?"},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": "dry"},
            {"role": "assistant", "content": "No."},
        ],
        "tools": TOOLS,
    },
}
CASES = [
    (style, row) for style in TEMPLATES for row in ROWS if row != "tools" or style not in ("chatml", "gemma")
]


def write_tokenizer(folder, template, **settings):
    """Some merges join the end of a header to the start of an answer."""
    merges = [("Ċ", "Ċ"), ("Ġ", "y"), ("Ġ", "Ġ"), ("e", "s")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(models.BPE({x: i for i, x in enumerate(pieces)}, merges))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    backend.add_special_tokens(SPECIALS)
    backend.add_tokens(WORDS)
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
    } | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    return folder


# They pack into two sequences of 128 tokens, so each step of batch size 2 sees them all.
LESSONS = [
    turns("Hi", "Hello there."),
    turns("2+2?", "4", "3+3?", "It is 6."),
    turns("Sky?", "Blue"),
    turns("A", "B c"),
]
ADAPTERS = {
    "all": ("llama", {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}),
    "uneven": (
        "llama",
        {
            **{
                "r": 2,
                "lora_alpha": 3,
                "use_rslora": True,
                "target_modules": ["q_proj", "v_proj", "up_proj"],
            },
            **{"rank_pattern": {"v_proj": 5}, "alpha_pattern": {"layers.1.mlp.up_proj": 7}},
            "exclude_modules": ["layers.0.self_attn.q_proj"],
        },
    ),
    "gpt2": (
        "gpt2",
        {"r": 3, "lora_alpha": 6, "target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
    ),
}
TOKENS = [[5, 200, 17, 262, 3, 99, 41, 263]]
LEARNING_RATE = 0.01
