"""Every layout of a record means the same in training, in prompt files and in evaluation."""

import json
import re

import numpy as np
import pytest
from chats import turn

from mdlm import InputError
from mdlm.core.config import complete
from mdlm.core.progress import say_once
from mdlm.data import chat, layouts
from mdlm.data.files import Reading, stream_records
from mdlm.data.pairs import prompt_ids
from mdlm.data.tokenizers import ByteTokenizer
from mdlm.inference.scorers import expected
from mdlm.inference.templates import as_chat
from mdlm.training.sources import load_source

ASKED, ANSWERED = turn("user", "Hi"), turn("assistant", "Yo")
CHAT, BRIEF = "User: Hi\nAssistant:\n", "System: Be brief.\nUser: Hi\nAssistant:\n"
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]
PARTS = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]


def saved(folder, *records):
    (path := folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return path


def trained_on(path, objective="masked", **fields):
    """Returns the prompt and the target of each training row."""
    fields = {"path": str(path), "held_out": 0.0} | fields
    config = complete({f"data.{k}": x for k, x in fields.items()} | {"objective.name": objective})
    source = load_source(config)
    batch, decode = source.train.batch(np.arange(source.train.size)), source.tokenizer.decode
    return [
        (decode(x[~target]), decode(x[target]))
        for x, target in zip(batch.tokens, batch.targets, strict=True)
    ]


@pytest.mark.parametrize(
    ("record", "options", "prompt", "target"),
    [
        ({"prompt": "1+1=", "response": 2}, {}, "1+1=", "2"),
        ({"prompt": "1/2=", "answer": 0.5}, {}, "1/2=", "0.5"),
        ({"prompt": "Hi", "Completion": "Yo"}, {}, "Hi", "Yo"),
        ({"question": "Hi", "answer": "Yo"}, {}, "Question: Hi\nAnswer:", " Yo"),
        ({"question": "Hi", "answer": "Yo"}, {"chat": True}, CHAT, "Yo"),
        ({"instruction": "Hi", "input": "", "output": "Yo"}, {}, "Hi\n\n", "Yo"),
        ({"Instruction": "Hi", "Input": "Al", "Output": "Yo"}, {}, "Hi\n\nAl\n\n", "Yo"),
        ({"instruction": "Hi", "input": None, "output": "Yo"}, {"chat": True}, CHAT, "Yo"),
        ({"system": "Be brief.", "prompt": "Hi", "response": "Yo"}, {}, "Be brief.\n\nHi", "Yo"),
        ({"system": "Be brief.", "prompt": "Hi", "response": "Yo"}, {"chat": True}, BRIEF, "Yo"),
        ({"System": "Be brief.", "messages": [ASKED, ANSWERED]}, {}, BRIEF, "Yo"),
        (
            {"system_prompt": "Be brief.", "question": "Hi", "response": "Yo"},
            {"chat": True},
            BRIEF,
            "Yo",
        ),
        ({"instruction": "Hi", "context": "Al", "response": "Yo"}, {}, "Hi\n\nAl\n\n", "Yo"),
        ({"conversations": SHAREGPT}, {}, CHAT, "Yo"),
        ({"messages": json.dumps(SHAREGPT)}, {}, CHAT, "Yo"),
        (
            {"messages": [turn("USER", PARTS), turn("Assistant", "Yo", tool_calls=None)]},
            {},
            CHAT,
            "Yo",
        ),
        ({"messages": [ASKED], "response": "Yo"}, {}, CHAT, "Yo"),
        ({"prompt": [ASKED], "completion": [ANSWERED]}, {}, CHAT, "Yo"),
        ({"prompt": [ASKED], "completion": "Yo"}, {}, CHAT, "Yo"),
        ({"prompt": "Hi", "completion": [ANSWERED]}, {}, CHAT, "Yo"),
        ({"Q": "Hi", "a": "Yo", "prompt": "no"}, {"columns": "prompt=q, response=A"}, "Hi", "Yo"),
        ({"text": "no", "prompt": "Hi", "output": "Yo"}, {"columns": "text="}, "Hi", "Yo"),
        (
            {"log": [{"who": "user", "said": "Hi"}, {"who": "bot", "said": "Yo"}]},
            {"columns": "messages=log,role=who,content=said"},
            *(CHAT, "Yo"),
        ),
    ],
)
def test_a_layout_is_trained_on_as_it_is_asked(tmp_path, record, options, prompt, target):
    path = saved(tmp_path, record)
    assert trained_on(path, **options) == [(prompt, target)]
    (read,) = stream_records(path, Reading(**options))
    tokenizer = chat.with_template(ByteTokenizer(), chat.PLAIN)
    assert (
        bytes(prompt_ids(as_chat(read) if "chat" in options else read, tokenizer))
        == prompt.encode()
    )
    assert str(expected(read.fields)) == target.strip()


@pytest.mark.parametrize(
    ("record", "targets"),
    [
        ({"messages": [ASKED, turn("Assistant", "a"), ASKED, turn("assistant", "b")]}, "ab"),
        ({"messages": [ASKED, turn("assistant", "a", weight=0), ASKED, turn("gpt", "b")]}, "b"),
        ({"messages": [ASKED, turn("ai", "a"), ASKED, turn("ai", "b", train=False)]}, "a"),
        ({"messages": [ASKED, turn("assistant", "a"), ASKED]}, "a"),
        ({"prompt": [ASKED, turn("assistant", "a"), ASKED], "completion": "b"}, "b"),
        ({"instruction": "Hi", "output": "b", "history": [["Hi", "a"]]}, "ab"),
    ],
)
def test_which_turns_are_targets(tmp_path, record, targets):
    rows = trained_on(saved(tmp_path, record), tokenizer="chars")
    earlier = {"a": "", "b": "User: Hi\nAssistant: a\n"}
    assert rows == [(earlier[target] + CHAT, target) for target in targets]


def test_a_table_is_read_by_its_own_column_names(tmp_path):
    (path := tmp_path / "data.csv").write_text("Sums\nSum;Total\n1+1=;2\n")
    assert trained_on(path, columns="prompt=sum,response=total") == [("1+1=", "2")]


@pytest.mark.parametrize(
    ("name", "kept", "refused"), [("weight", "1.0", "0"), ("label", "True", "FALSE")]
)
def test_a_tables_weights_and_labels_count_as_in_json(tmp_path, name, kept, refused):
    (path := tmp_path / "data.csv").write_text(
        f"prompt,response,{name}\na,b,{kept}\nc,d,\ne,f,{refused}"
    )
    with pytest.raises(InputError, match=f"line 4: training cannot honour `{name}`"):
        trained_on(path)


def test_a_part_that_the_layout_leaves_out_is_named(tmp_path, capsys):
    say_once.cache_clear()
    record = {"prompt": "Hi", "response": "Yo", "instruction": "Hi", "input": "", "context": "Al"}
    assert trained_on(saved(tmp_path, record)) == [("Hi", "Yo")]
    assert re.findall(r"`(\w+)` is not read", capsys.readouterr().err) == ["context"]


def test_a_reward_needs_no_response(tmp_path):
    for record in ("1+1=", {"prompt": "1+1=", "answer": 2}):
        assert trained_on(saved(tmp_path, record), "grpo") == [("1+1=", "")]


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"q": "Hi", "a": "Yo"}, {}, "line 1: no `prompt` .*--config.data.columns"),
        ({"q": "Hi"}, {"columns": "prompt=query"}, "line 1: no field 'query' among"),
        ({"q": "Hi"}, {"columns": "q=prompt"}, "unknown field 'q'; put the standard name first"),
        ({"q": "Hi"}, {"columns": "prompt"}, "write it as in prompt=query"),
        ({"prompt": "Hi", "response": ["Yo"]}, {}, "line 1: `response` is .*; write it as a str"),
        ({"prompt": "Hi", "response": float("nan")}, {}, "line 1: `response` is nan"),
        ({"prompt": "Hi", "response": None}, {}, "line 1: no `response`"),
        ({"prompt": "Hi", "completion": "Yo", "label": False}, {}, "cannot honour `label`"),
        ({"prompt": "Hi", "response": "Yo", "weight": 0.5}, {}, "cannot honour `weight`"),
        ({"prompt": "Hi", "response": "Yo", "images": ["a.png"]}, {}, "cannot honour `images`"),
        ({"prompt": "Hi", "response": "Yo", "tools": [{}]}, {}, "`tools` need a chat"),
        ({"messages": [ASKED, ANSWERED | {"weight": 0.5}]}, {}, "message 2: `weight` is 0.5"),
        ({"messages": [ASKED, ANSWERED | {"weight": 0}]}, {}, "every assistant turn .* weight 0"),
        ({"messages": [ASKED, turn("assistant", None)]}, {}, "message 2: the `content` is null"),
        ({"messages": [turn("user", [{"type": "image"}]), ANSWERED]}, {}, "type 'image'"),
        ({"messages": [ASKED, ANSWERED, ASKED, turn("asistant", "Yo")]}, {}, "role 'asistant'"),
        ({"system": "a", "messages": [turn("system", "b"), ASKED, ANSWERED]}, {}, "differs"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, record, options, message):
    with pytest.raises(InputError, match=message):
        trained_on(saved(tmp_path, record), **options)


def test_self_instruct_keeps_the_input_of_its_instance():
    record = {"instruction": "Add.", "instances": [{"input": "1 2", "output": "3"}]}
    assert layouts.standard(record, as_chat=True) == {"prompt": "Add.\n\n1 2", "output": "3"}
    with pytest.raises(InputError, match="has 2 `instances`"):
        layouts.standard(record | {"instances": record["instances"] * 2}, as_chat=True)
