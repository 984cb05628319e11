"""Converts input records to templates, the tokenized rows with gaps that a model fills."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from mdlm.checkpoints.description import Description
from mdlm.core.errors import InputError, located
from mdlm.data.files import Record
from mdlm.data.messages import user_turn
from mdlm.data.pairs import prompt_ids
from mdlm.data.tokenizers import Tokenizer
from mdlm.inference import prompts


def longest_row(model: Description) -> int:
    return prompts.LONGEST if model.slides else model.length


def as_chat(record: Record) -> Record:
    """Returns the record with its prompt as a user's turn, unless it is already a chat."""
    return record._replace(fields={"messages": user_turn(record.prompt)} | record.fields)


def _asking(record: Record, prompt: str) -> Record:
    """Returns the record with its prompt, or its chat's last turn, replaced."""
    if "messages" not in record.fields:
        return record._replace(prompt=prompt, ids=())
    *earlier, last = record.fields["messages"]
    return Record(
        prompt, record.fields | {"messages": [*earlier, {**last, "content": prompt}]}, record.where
    )


def _aligned(ids: list[int], others: list[int], tokenizer: Tokenizer) -> list[list[int]]:
    """Left-pads the shorter prompt with masks, so that both answers start at the same position."""
    size, prefix = max(len(ids), len(others)), tokenizer.roles.prefix
    start = len(prefix) if tuple(ids[: len(prefix)]) == prefix else 0
    return [[*x[:start], *[tokenizer.mask_id] * (size - len(x)), *x[start:]] for x in (ids, others)]


def missing_opening(model: Description, prompt: Sequence[int] = ()) -> list[int]:
    """Returns the token that starts every row under MDLM's packing, if `prompt` lacks it."""
    return [] if tuple(prompt[:1]) == model.opening else [*model.opening]


def continuation(
    model: Description,
    prompt: str,
    ids: Sequence[int],
    max_tokens: int | None,
    length: int = 0,
    negative: Sequence[int] = (),
) -> prompts.Template:
    sizes = length or longest_row(model), max_tokens, model.answer_length, model.block_size
    opening = missing_opening(model, ids)
    template = prompts.continuation_template(
        prompt, [*opening, *ids], model.tokenizer.mask_id, *sizes
    )
    return template._replace(negative=(*opening, *negative))


def make_templates(
    model: Description, records: Collection[Record], **options: Any
) -> list[prompts.Template]:
    """Checks and encodes every prompt, so that a bad one raises before any is run."""
    return list(stream_templates(model, records, **options))


def stream_templates(
    model: Description,
    records: Collection[Record],
    *,
    infill: bool = False,
    revise: bool = False,
    chat: bool = False,
    max_tokens: int | None = None,
    max_gap: int | None = None,
    negative_prompt: str | None = None,
    within_length: bool = False,
) -> Iterator[prompts.Template]:
    """Yields each record's template. `within_length` limits rows to the training length."""
    tokenizer, task, puzzles = model.tokenizer, model.task, model.task.fills_blanks
    length = model.length if puzzles or within_length else longest_row(model)
    if (infill or revise or puzzles) and (chat or any("messages" in r.fields for r in records)):
        raise InputError("a chat is continued, and has no gaps, drafts or puzzles; leave out one")
    if max_tokens is not None and (infill or revise or puzzles):
        raise InputError("max_tokens is not for gaps, drafts or puzzles; leave it out")
    if max_tokens is not None and max_tokens < 1:
        raise InputError(f"max_tokens is {max_tokens}; set it to 1 or more")
    if infill and puzzles:
        raise InputError("a model of puzzles does not infill; give a prompt with . for each blank")
    if infill and revise:
        raise InputError("a draft to revise has no gaps; give it as a prompt")
    if max_gap is not None and (
        max_gap < 1 or not any("<mask:?>" in r.prompt for r in records if infill)
    ):
        raise InputError("max_gap is the most tokens in a <mask:?>; leave it out, or set 1 or more")
    if negative_prompt is not None and (infill or revise or puzzles):
        raise InputError("a negative prompt is not for gaps, drafts or puzzles; leave it out")

    def template(record: Record) -> prompts.Template:
        prompt = record.prompt
        if record.ids and (infill or revise or puzzles):
            return prompts.ids_template(record.ids, tokenizer, length, revise)
        if record.ids and (chat or tokenizer.mask_id in record.ids):
            fix = "leave out chat" if chat else "pass infill=True to fill its masks"
            raise InputError(f"a prompt of token ids is continued as it is; {fix}")
        if puzzles:
            texts = task.between_blanks(prompt, revise)
            return prompts.puzzle_template(prompt, texts, tokenizer, length, revise)
        if infill:
            return prompts.infill_template(prompt, tokenizer, length, max_gap)
        if revise:
            return prompts.draft_template(prompt, tokenizer, length)
        record = as_chat(record) if chat else record
        ids, negative = prompt_ids(record, tokenizer), []
        if negative_prompt is not None:
            ids, negative = _aligned(
                ids, prompt_ids(_asking(record, negative_prompt), tokenizer), tokenizer
            )
        return continuation(model, prompt, ids, max_tokens, length, negative)

    for record in records:
        with located(record.where):
            made = template(record)
        yield made
