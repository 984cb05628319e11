"""Chats of every kind, and tokenizers in the layouts that published models use."""

import json

import tokenizers
from commands import TEXT
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from mdlm.data import chat, pairs
from mdlm.data.tokenizers import HuggingFaceTokenizer, Roles

LAYOUTS = "byte_level", "prepend", "metaspace"  # The last two are Llama 2's old and new files.
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Port"}}}
TOOL = {"name": "tide", "description": "High water", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": TOOL}]
CALL = {"name": "tide", "arguments": {"port": "Hull"}}
CALLS = [{"id": "call00001", "type": "function", "function": CALL}]


def turn(role, content, **others):
    return {"role": role, "content": content, **others}


CHATS = {
    "turns": {
        "messages": [
            *(turn("user", "the fox?"), turn("assistant", "The quick one.")),
            *(turn("user", "And é?"), turn("assistant", "\nthe dog ")),
        ]
    },
    "system": {
        "messages": [turn("system", "Be brief."), turn("user", "Who?"), turn("assistant", "Me.")]
    },
    "tools": {
        "messages": [
            *(turn("user", "Tide at Hull?"), turn("assistant", "", tool_calls=CALLS)),
            turn("tool", "06:10", tool_call_id="call00001", name="tide"),
            turn("assistant", "At 06:10."),
        ],
        "tools": TOOLS,
    },
    "reasoning": {
        "messages": [
            *(turn("user", "2+2?"), turn("assistant", "4", reasoning_content="two and two")),
            *(turn("user", "3+3?"), turn("assistant", "6", reasoning_content="three twice")),
        ]
    },
    "think": {"messages": [turn("user", "2+2?"), turn("assistant", "<think>\ntwo\n</think>\n\n4")]},
}


def inner_tokenizer(layout, special=(), ordinary=()):
    """A small BPE whose ids 0 and 1 are `<s>` and `</s>`. It starts a text with `<s>`."""
    inner, options = tokenizers.Tokenizer(models.BPE(byte_fallback=True)), {}
    if layout == "byte_level":
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = decoders.ByteLevel()
        options["initial_alphabet"] = pre_tokenizers.ByteLevel.alphabet()
    else:
        inner.pre_tokenizer = pre_tokenizers.Metaspace()
    names = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=names, show_progress=False, **options
    )
    inner.train_from_iterator([TEXT], trainer)
    stored = json.loads(inner.to_str())
    inner = tokenizers.Tokenizer.from_str(
        json.dumps(stored | {"added_tokens": stored["added_tokens"][:2]})
    )
    if layout != "byte_level":
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
        inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if layout == "prepend":
        steps = normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")
        inner.normalizer, inner.pre_tokenizer = normalizers.Sequence([*steps]), None
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    inner.add_special_tokens([*special])
    inner.add_tokens([tokenizers.AddedToken(x, normalized=False) for x in ordinary])
    return inner


def both_tokenizers(inner, template=""):
    """Returns our tokenizer and that of `transformers`."""
    import transformers

    size = inner.get_vocab_size()
    roles = Roles(size=size + 1, eos_id=1, mask_id=size, prefix=(0,), bos_id=0)
    ours, theirs = (tokenizers.Tokenizer.from_str(inner.to_str()) for _ in range(2))
    ours = chat.with_template(HuggingFaceTokenizer(ours, roles), template)
    ours.prefix_chats = not template
    names = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    return ours, transformers.PreTrainedTokenizerFast(tokenizer_object=theirs, **names)


def rows_of(fields, tokenizer, as_chat=False):
    records = pairs.pair_records("here", json.loads(json.dumps(fields)), as_chat)
    return [pairs.encode_pair(record, tokenizer) for record in records]


def their_rows(fields, theirs):
    """Yields the ids of the prompt for each assistant turn, and those of the chat up to it."""
    messages, options = fields["messages"], {"tools": fields.get("tools"), "return_dict": False}
    for i, message in enumerate(messages):
        if message["role"] == "assistant":
            yield (
                theirs.apply_chat_template(messages[:i], add_generation_prompt=True, **options),
                theirs.apply_chat_template(messages[: i + 1], **options),
            )
