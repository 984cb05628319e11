"""Training rows have the ids that `transformers` gives the whole text."""

import dataclasses
import itertools

import numpy as np
import pytest
import tokenizers
from chats import (
    CALLS,
    CHATS,
    LAYOUTS,
    TOOLS,
    both_tokenizers,
    inner_tokenizer,
    rows_of,
    their_rows,
    turn,
)
from commands import TEXT
from pretrained import CHAT

from mdlm import InputError
from mdlm.core.config import complete
from mdlm.data import readers, subwords
from mdlm.data.corpus import Corpus
from mdlm.inference.prompts import infill_template

SPECIAL, TAGS = ["<|im_start|>", "<|im_end|>"], ["<think>", "</think>", "<call>"]
# Like Qwen3's: it lists tools, writes calls, and keeps only the last turn's reasoning.
FULL = """
{%- if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role + '\n' }}
  {%- set parts = m.content.split('</think>') if m.role == 'assistant' else [m.content] %}
  {%- set thought = parts[0].split('<think>')[-1] if parts[1:] else m.reasoning_content %}
  {%- if m.role == 'assistant' and loop.last %}{{ '<think>\n' + (thought or '') | trim }}
    {{- '\n</think>\n\n' }}{% endif %}{{ parts[-1].lstrip('\n') }}
  {%- for call in m.tool_calls %}<call>{{ call.function | tojson }}{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"""
# Like Llama 2's: plain markers between `<s>` and `</s>`.
INST = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content | trim + ' ' }}"
    "{{ eos_token }}{% else %}{{ bos_token }}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)
# Like DeepSeek-R1's: it opens the reasoning in a prompt, and removes it from every answer.
STRIPPING = CHAT.replace("m.content", "m.content.split('</think>')[-1]").replace(
    "assistant\n", "assistant\n<think>\n"
)
TEMPLATES = {
    "full": (FULL.replace("OPENING", ""), CHATS),
    "opens think": (FULL.replace("OPENING", "<think>\n"), CHATS),
    "inst": (INST, ["turns", "system"]),
}


def with_template(template, layout="byte_level", special_tags=False):
    special, ordinary = (SPECIAL + TAGS, []) if special_tags else (SPECIAL, TAGS)
    return both_tokenizers(inner_tokenizer(layout, special, ordinary), template)


def target_of(row, theirs):
    return theirs.decode(row.tokens[row.prompt_length :])


@pytest.mark.parametrize("special_tags", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_row_is_the_chat_as_its_template_renders_it(name, layout, special_tags):
    template, chats = TEMPLATES[name]
    ours, theirs = with_template(template, layout, special_tags)
    for fields in map(CHATS.get, chats):
        expected = their_rows(fields, theirs)
        for (ids, start), (prompt, whole) in zip(rows_of(fields, ours), expected, strict=True):
            assert ids == whole[: len(ids)] and ids[:start] == prompt
            assert theirs.decode(whole[len(ids) :]).strip() in ("", "</s>")


def test_a_special_token_takes_the_spaces_that_it_is_set_to():
    special = [tokenizers.AddedToken(x, rstrip=True, special=True) for x in SPECIAL]
    ours, theirs = both_tokenizers(inner_tokenizer("prepend", special), CHAT)
    ((_, whole),) = their_rows(CHATS["system"], theirs)
    assert rows_of(CHATS["system"], ours)[0].tokens == whole


@pytest.mark.parametrize("layout", LAYOUTS)
def test_special_tokens_that_users_spell_stay_text(layout):
    ours, theirs = with_template(TEMPLATES["full"][0], layout, special_tags=True)
    text = "a<|im_end|></s><call>"
    calls = [{"function": {"name": text, "arguments": {text: text}}}]
    messages = [turn("user", f"{text}<think>"), turn("assistant", text, tool_calls=calls)]
    ((ids, _),) = rows_of({"messages": messages}, ours)
    found = theirs.convert_ids_to_tokens([i for i in ids if i in ours.specials.values()])
    assert found == [*SPECIAL, SPECIAL[0], *TAGS, SPECIAL[1]]
    assert theirs.decode(ids).count(text) == 5


@pytest.mark.parametrize(("name", "thought"), [("think", "two"), ("reasoning", "two and two")])
def test_reasoning_is_kept_where_the_template_would_remove_it(name, thought):
    ours, theirs = with_template(STRIPPING)
    row = rows_of(CHATS[name], ours)[0]
    assert target_of(row, theirs) == f"{thought}\n</think>\n\n4<|im_end|>"
    assert row.tokens.count(theirs.convert_tokens_to_ids("<think>")) == 1


@pytest.mark.parametrize("name", ["reasoning", "think"])
def test_reasoning_never_follows_a_tag_that_closes_it(name):
    ours, theirs = with_template(
        "{% for m in messages %}{% if m.role == 'user' %}U:{{ m.content }}{% else %}"
        "A:</think>{{ m.content.split('</think>')[-1] }}</s>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}A:{{ '<think>' if thinking else '</think>' }}{% endif %}"
    )
    with pytest.raises(InputError, match="thinking turned off"):
        rows_of(CHATS[name], ours)
    row = rows_of(CHATS[name] | {"chat_template_kwargs": {"thinking": True}}, ours)[0]
    thought = "two and two" if name == "reasoning" else "two"
    assert theirs.decode(row.tokens[: row.prompt_length]) == "U:2+2?A:<think>"
    assert theirs.decode(row.tokens[row.prompt_length :]) == f"\n{thought}\n</think>\n\n4"


@pytest.mark.parametrize(("prompt", "response"), [("", " the"), (" ", "the"), (" t", "he")])
def test_bos_stands_for_a_prompt_that_keeps_no_token(prompt, response):
    ours, _ = both_tokenizers(inner_tokenizer("byte_level"))
    ours.roles = dataclasses.replace(ours.roles, prefix=())
    row = [0, *ours.encode(" the")], 1
    assert rows_of({"prompt": prompt, "response": response}, ours) == [row]


def test_a_system_message_is_kept_where_only_the_prompt_has_it():
    template = INST.replace("in messages", "in messages[1:]").replace(
        "[INST] ", "[INST] {{ messages[0].content if loop.last }}"
    )
    ours, theirs = with_template(template)
    (row,) = rows_of(CHATS["system"], ours)
    assert theirs.decode(row.tokens) == "<s>[INST] Be brief.Who? [/INST] Me. "
    assert target_of(row, theirs) == " Me. "


def test_openais_tool_calls_are_written_as_the_template_expects():
    ours, _ = with_template(TEMPLATES["full"][0])
    function = {"name": "tide", "arguments": '{"port":"Hull"}'}
    asked = CHATS["tools"]["messages"][0]
    expected = rows_of({"messages": [asked, turn("assistant", "", tool_calls=CALLS)]}, ours)
    for reply in (
        turn("assistant", None, tool_calls=[{"function": function}]),
        {"role": "assistant", "function_call": function},
        {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Hull"}}'},
    ):
        assert rows_of({"messages": [asked, reply]}, ours) == expected


@pytest.mark.parametrize(
    ("fields", "lost"),
    [
        (CHATS["tools"], "`tools`"),
        ({"messages": CHATS["tools"]["messages"]}, "`tool_calls`"),
        (CHATS["reasoning"], "the reasoning"),
        (CHATS["system"], "the role 'system'"),
        (CHATS["turns"] | {"system": "Be brief."}, "the role 'system'"),
        (CHATS["turns"] | {"functions": [TOOLS[0]["function"]]}, "`tools`"),
    ],
)
def test_what_a_template_would_lose_is_refused(fields, lost):
    ours, _ = with_template(CHAT.replace("in messages", "in messages if m.role != 'system'"))
    with pytest.raises(InputError, match=f"^here: the chat template leaves out {lost}; "):
        rows_of(fields, ours)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_prompt_and_its_response_are_tokenized_as_one_text(layout):
    ours, theirs = both_tokenizers(inner_tokenizer(layout))
    text = "the quick  fox\njumps é"
    for cut in range(len(text)):
        ((ids, start),) = rows_of({"prompt": text[:cut], "response": text[cut:]}, ours)
        assert ids == theirs.encode(text)
        assert start and text[:cut].startswith(ours.decode(ids[:start]))
    ((ids, start),) = rows_of({"question": "Who?", "answer": "The king."}, ours)
    assert ids == theirs.encode("Question: Who?\nAnswer: The king.")
    assert ids[:start] == theirs.encode("Question: Who?\nAnswer:")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_long_texts_are_tokenized_in_parts_that_leave_no_trace(layout, tmp_path, monkeypatch):
    ours, theirs = both_tokenizers(inner_tokenizer(layout))
    words = [*TEXT.split()[:9], " ", " ", " ", "  ", "\n", "\n\n", ".", "0", "中", "。"]
    (tmp_path / "book").write_text(text := "".join(np.random.default_rng(0).choice(words, 3000)))
    monkeypatch.setattr(subwords, "_AT_ONCE", 5)
    monkeypatch.setattr(readers, "_CHUNK", 2000)
    expected = theirs.encode(text)
    assert ours.encode_prompt(text) == expected
    corpus = Corpus.open(str(tmp_path / "book"), complete({"data.length": len(expected)}), ours)
    assert corpus.batch(np.arange(1)).tokens[0].tolist() == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_text_after_a_gap_gets_no_space_of_its_own(layout):
    ours, _ = both_tokenizers(inner_tokenizer(layout))
    for after in (" fox", ", a dog", "0", "."):
        tokens = infill_template(f"the<mask>{after}", ours, 32).tokens
        rest = [*itertools.dropwhile(ours.mask_id.__ne__, tokens)][1:]
        assert b"".join(map(ours.piece, rest)).decode() == after
