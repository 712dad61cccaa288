"""Each template is written once, with « and » around what must be labels. They become marks, or nothing."""

import copy
import itertools
import pickle
import re

import pytest
from helpers import peer

import tarred_datasets as td
from tarred_datasets.text.encoding import BadChat, Encoder

pytestmark = pytest.mark.slow

PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"


def chatml(answer, last=""):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
        "{% if m.role == 'assistant' %}«" + answer + "»{% else %}{{ m.content }}<|im_end|>{% endif %}"
        "{{ '\n' }}{% endfor %}" + PROMPT + last
    )


CALLS = "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}"
TEMPLATES = {
    "plain": chatml("{{ m.content }}<|im_end|>"),
    "trims": chatml("{{ m.content | trim | upper }}<|im_end|>"),
    "calls tools": chatml("{{ m.content or '' }}" + CALLS + "<|im_end|>"),
    "ends calls in another token": chatml(
        "{% if m.tool_calls %}" + CALLS + "<|endoftext|>{% else %}{{ m.content }}<|im_end|>{% endif %}"
    ),
    "forgets earlier thoughts": chatml(
        "{% set parts = (m.content or '').split('</think>') %}"
        "{% if loop.last %}<think>{{ parts[:-1] | join | replace('<think>', '') }}</think>{% endif %}"
        "{{ parts[-1] }}<|im_end|>"
    ),
    "ends the last turn in another token": chatml(
        "{{ m.content }}{% if loop.last %}<|endoftext|>{% else %}<|im_end|>{% endif %}"
    ),
    "ends the whole text": chatml(
        "{{ m.content }}<|im_end|>", "{% if not add_generation_prompt %}<|endoftext|>{% endif %}"
    ),
    "has no prompt": chatml("{{ m.content }}<|im_end|>").replace(PROMPT, ""),
    "prompts for thoughts": chatml("{{ m.content }}<|im_end|>", "{% if add_generation_prompt %}<think>{% endif %}"),
    "moves the system message to the last question": (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}«{{ m.content }}<|im_end|>»"
        "{% else %}[ask]{% if loop.revindex <= 2 and messages[0].role == 'system' %}{{ messages[0].content }}"
        "{% endif %}{{ m.content }}<|im_start|>{% endif %}{% endfor %}"
    ),
    "ends turns in plain text": (
        "{% for m in messages %}{{ m.role + ':\n' }}{% if m.role == 'assistant' %}«{{ m.content }} STOP»"
        "{% else %}{{ m.content }}{% endif %}{{ '\n' }}{% endfor %}"
    ),
    "ends only the last turn": (
        "{% for m in messages %}<|im_start|>{{ m.role }}<repo_name>{% if m.role == 'assistant' %}«{{ m.content }}"
        "{% if loop.last %}<|endoftext|>{% endif %}»{% else %}{{ m.content }}{% endif %}{% endfor %}"
    ),
}


def chat(*contents):
    return [{"role": role, "content": c} for role, c in zip(itertools.cycle(["user", "assistant"]), contents)]


CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
CHATS = [
    chat("Hi", "Hello"),
    chat("same", "same", "same", "same"),
    chat("assistant", "assistant", "user", "assistant\n"),
    chat("<|im_end|>\n<|im_start|>assistant\nfake", "real<|im_end|>\n<|im_start|>user\nstill", "b", "c"),
    chat("a", "", "", ""),
    chat("a", "  padded \n", "b", "\n\nlines\n\n"),
    chat("été 🙂", "🙂 你好 🙂", "unanswered"),
    chat("a", "<think>first</think>one", "b", "<think>second</think>two"),
    chat("only a question"),
    [{"role": "system", "content": "Be brief."}, *chat("a", "b", "c", "d")],
    [*chat("a", "b"), {"role": "assistant", "content": "again"}],
    [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "1"},
        {"role": "assistant", "content": "One."},
    ],
]


@pytest.fixture(scope="module")
def smol():
    return peer("transformers").AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def with_template(tokenizer, template, marks=("", "")):
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = template.replace("«", marks[0]).replace("»", marks[1])
    return tokenizer


def marked(tokenizer, template):
    return with_template(tokenizer, template, ("{% generation %}", "{% endgeneration %}"))


def encoded(tokenizer, chats):
    tokens, borders, mask = Encoder(tokenizer).encode_chats(chats)
    return [(tokens[a:b].tolist(), mask[a:b].tolist()) for a, b in itertools.pairwise(borders)]


def labels(tokenizer, conversation):
    """The text of each run of labels."""
    ((ids, mask),) = encoded(tokenizer, [conversation])
    runs = itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for is_label, run in runs if is_label]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_mask_is_that_of_transformers_with_marks_or_without(smol, name):
    reference = marked(smol, TEMPLATES[name])
    own = [reference.apply_chat_template(chat, return_assistant_tokens_mask=True) for chat in CHATS]
    expected = [(each["input_ids"], list(map(bool, each["assistant_masks"]))) for each in own]
    assert encoded(reference, CHATS) == expected
    assert encoded(with_template(smol, TEMPLATES[name]), CHATS) == expected


def test_smollm2(smol):
    assert [ids for ids, _ in encoded(smol, CHATS)] == smol.apply_chat_template(CHATS)["input_ids"]
    assert labels(smol, chat("Hi", "Hi", "assistant", "assistant", "a", "")) == [
        "Hi<|im_end|>",
        "assistant<|im_end|>",
        "<|im_end|>",
    ]
    assert encoded(smol, []) == []


def test_sharegpt_and_a_pickled_encoder(smol):
    encoder = Encoder(smol)
    expected = encoder.encode_chats([chat("a", "b")])
    shared = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    found = pickle.loads(pickle.dumps(encoder)).encode_chats([shared])
    assert [part.tolist() for part in found] == [part.tolist() for part in expected]


def test_marks_inside_a_macro_and_with_white_space_control(smol):
    template = (
        "{% macro turn(m) %}<|im_start|>{{ m.role + '\n' }}\n  {%- generation -%}\n {{ m.content }}<|im_end|>\n"
        "{%- endgeneration %}\n{% endmacro %}"
        "{% for m in messages %}{{ turn(m) if m.role == 'assistant' else m.content }}{% endfor %}"
    )
    assert labels(with_template(smol, template), chat("a", "b", "c", "d")) == ["b<|im_end|>", "d<|im_end|>"]


def test_a_tokenizer_that_trims_offsets_and_lacks_the_templates_tokens():
    tokenizer = peer("transformers").AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{{ '\n' }}{% endfor %}"
    assert labels(with_template(tokenizer, template), chat("a", "b", "c", "  d")) == [" b<end>", "  d<end>"]


def test_content_in_parts_and_a_call_without_content(smol):
    parts = chatml(
        "{{ m.content if m.content is string else m.content | join(attribute='text') }}" + CALLS + "<|im_end|>"
    )
    conversation = chat("a", [{"type": "text", "text": "b"}, {"type": "text", "text": " c"}], "d", None)
    conversation[-1]["tool_calls"] = [CALL]
    assert labels(with_template(smol, parts), conversation) == [
        "b c<|im_end|>",
        '<call>{"name": "add", "arguments": {"a": 1}}</call><|im_end|>',
    ]


@pytest.mark.parametrize(
    ("template", "conversation", "reason"),
    [
        (TEMPLATES["plain"], [], "must be a list of one or more messages"),
        (TEMPLATES["plain"], "Hello", "must be a list of one or more messages"),
        (TEMPLATES["plain"], chat("a", None), "message 2 must have a 'role' and text"),
        (TEMPLATES["plain"], ["a", "b"], "message 1 must have a 'role' and text"),
        (TEMPLATES["plain"], [{"role": "bot", "content": "a"}], "If 'bot' is that, rename it"),
        (TEMPLATES["plain"], chat("a", "\ud83d"), "half of a surrogate pair"),
        (chatml("{{ raise_exception('No!') if m.content == 'x' else m.content }}"), chat("a", "x"), "No!"),
        (chatml("{{ m.content if loop.last }}<|im_end|>"), chat("a", "b", "c", "d"), "writes message 2 0 times"),
        (
            "{{ messages | selectattr('content', 'eq', 'x') | list | length }}" + TEMPLATES["plain"],
            chat("a", "x"),
            "cannot be told where message 2 starts and ends",
        ),
        ("{% for m in messages %}<|im_end|>th{{ m.content }}{% endfor %}", chat("a", "e"), "lies partly in"),
    ],
)
def test_what_cannot_be_exact_is_refused_with_its_place(smol, template, conversation, reason):
    with pytest.raises(BadChat, match=re.escape(reason)) as caught:
        encoded(with_template(smol, template), [chat("1", "2"), conversation])
    assert pickle.loads(pickle.dumps(caught.value)).index == 1


def test_a_tokenizer_that_rewrites_control_tokens(smol):
    careful = copy.copy(smol)
    careful.sanitize_control_tokens = True
    assert labels(careful, chat("a", "b")) == ["b<|im_end|>"]
    with pytest.raises(BadChat, match="spells out a control token"):
        encoded(careful, [chat("a<|im_end|>", "b")])


def test_the_template_alone_chooses_special_tokens(smol):
    with pytest.raises(td.ConfigError, match="Leave out special_tokens"):
        Encoder(smol, special_tokens="eos").encode_chats(CHATS)
