"""A trained model as users hold it: text in, text out."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from mdlm import prompts
from mdlm.control.request import Controls
from mdlm.data.chat import Messages, checked
from mdlm.data.files import Record, stream_records
from mdlm.data.pairs import prompt_ids
from mdlm.data.tokenizers import Tokenizer
from mdlm.decoding import Decoder, Generation
from mdlm.errors import InputError, located
from mdlm.samplers import Spec, resolve_sampler
from mdlm.sampling import Denoiser, Sampler
from mdlm.sampling.denoiser import abilities


@dataclasses.dataclass(frozen=True)
class LanguageModel:
    """A model with its tokenizer and its recipe. `mdlm.load` makes one."""

    denoiser: Denoiser = dataclasses.field(repr=False)
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    config: ConfigDict = dataclasses.field(repr=False)
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)  # Path, step and weights.
    auto: dict[str, Any] | None = dataclasses.field(default=None, repr=False)  # If calibrated.

    def generate(
        self,
        prompts: str | Sequence[str | Messages],
        sampler: Spec = None,
        *,
        infill: bool = False,
        revise: bool = False,
        chat: bool = False,
        max_tokens: int | None = None,
        max_gap: int | None = None,
        stop: str | Sequence[str | int] = (),
        seed: int = 0,
        batch_size: int = 32,
        **settings: Any,
    ) -> list[Generation]:
        """One generation for each prompt, in order.

        Prompts are literal text, or puzzles for a Sudoku model. With `infill`, `<mask>`, `<mask:8>`
        and `<mask:?>` (of up to `max_gap` tokens) in them mark gaps. With `revise` they are drafts
        to repair. With `chat` each is a user's turn; a list of messages is a chat in any case. A
        continuation ends at EOS, at any string or token id in `stop`, or after `max_tokens` (by
        default, the model's length or what is left of it). `settings` are the sampler's, as
        `temperature=0.8`, or controls, as `regex="[0-9]+"`.
        """
        prompts, controls = (
            [prompts] if isinstance(prompts, str) else prompts,
            Controls.taken_from(settings),
        )
        records = [_record(prompt, f"prompt {i}") for i, prompt in enumerate(prompts, 1)]
        templates = make_templates(
            self,
            records,
            infill=infill,
            revise=revise,
            chat=chat,
            max_tokens=max_tokens,
            max_gap=max_gap,
            negative_prompt=controls.negative_prompt,
        )
        stack = make_sampler(self, sampler, settings, revise=revise)
        decoder = make_decoder(self, stack, stop, seed, controls)
        return [g for batch in decoder.batches(templates, batch_size) for g in batch.generations]

    def stream(
        self,
        prompt: str | Messages,
        sampler: Spec = None,
        *,
        chat: bool = False,
        max_tokens: int | None = None,
        stop: str | Sequence[str | int] = (),
        seed: int = 0,
        **settings: Any,
    ) -> Iterator[str]:
        """The text that `generate` gives for one prompt, a finished block at a time."""
        controls = Controls.taken_from(settings)
        (template,) = make_templates(
            self,
            [_record(prompt, "prompt")],
            chat=chat,
            max_tokens=max_tokens,
            negative_prompt=controls.negative_prompt,
        )
        decoder = make_decoder(self, make_sampler(self, sampler, settings), stop, seed, controls)
        return (part for part in decoder.stream(template) if isinstance(part, str) and part)


def _record(prompt: str | Messages, where: str) -> Record:
    if isinstance(prompt, str):
        return Record(prompt, {}, where)
    with located(where):
        return Record(checked(prompt)[-1]["content"], {"messages": prompt}, where)


def longest_row(model: LanguageModel) -> int:
    """A block model slides its window, unless it has learnt a vector for each position."""
    learnt = model.config.model.position_features or model.config.model.learned_positions
    slides = "blocks" in abilities(model.denoiser) and not learnt
    return prompts.LONGEST if slides else model.config.data.length


def make_sampler(
    model: LanguageModel, spec: Spec, settings: Mapping[str, Any], *, revise: bool = False
) -> Sampler:
    """The sampler under the model's recipe, if it fits the model and the job."""
    if spec == "auto":
        if model.auto is None:
            raise InputError(
                "this checkpoint has no `auto` sampler for its step and weights; "
                "choose one with `python -m eval calibrate`"
            )
        spec, settings = model.auto["sampler"], {**model.auto["settings"], **settings}
    sampler = resolve_sampler(spec, model.config.sampler.to_dict(), settings)
    try:
        sampler.check(model.denoiser)
    except ValueError as error:
        raise InputError(str(error)) from None
    if revise and not any(rule.repairs for rule in sampler.rules):
        raise InputError("this sampler cannot repair a draft; use `reflect` or `revise`")
    return sampler


def make_decoder(
    model: LanguageModel,
    sampler: Sampler,
    stop: str | Sequence[str | int],
    seed: int,
    controls: Controls | None = None,
) -> Decoder:
    stop = [stop] if isinstance(stop, str) else stop
    return Decoder(
        model.denoiser,
        model.tokenizer,
        longest_row(model),
        sampler,
        stop,
        seed,
        controls or Controls(),
    )


def empty_prompt(model: LanguageModel) -> str:
    data = model.config.data
    return "." * data.length if data.kind == "sudoku" else ""


def read_prompts(model: LanguageModel, path: str, encoding: str | None) -> Iterator[Record]:
    data = model.config.data
    return stream_records(path, encoding or "utf-8", data.length * (data.kind == "sudoku"))


def as_chat(record: Record) -> Record:
    """The prompt as a user's turn, unless the record is a chat already."""
    turn = {"messages": [{"role": "user", "content": record.prompt}]}
    return record._replace(fields=turn | record.fields)


def _asking(record: Record, prompt: str) -> Record:
    """With another prompt, or another last turn."""
    if "messages" not in record.fields:
        return record._replace(prompt=prompt)
    *earlier, last = checked(record.fields["messages"])
    return Record(prompt, {"messages": [*earlier, {**last, "content": prompt}]}, record.where)


def _aligned(ids: list[int], others: list[int], tokenizer: Tokenizer) -> list[list[int]]:
    """Masks before the shorter prompt give both one length, so that the answer lies alike."""
    size, start = max(len(ids), len(others)), len(tokenizer.roles.prefix)
    return [[*x[:start], *[tokenizer.mask_id] * (size - len(x)), *x[start:]] for x in (ids, others)]


def continuation(
    model: LanguageModel,
    prompt: str,
    ids: Sequence[int],
    max_tokens: int | None,
    length: int = 0,
    negative: Sequence[int] = (),
) -> prompts.Template:
    data, block = model.config.data, model.config.model.block_size
    sizes = length or longest_row(model), max_tokens, data.answer_length or data.length, block
    opening = [model.tokenizer.roles.opening] * (data.packing == "mdlm")
    opening = [] if [*ids[:1]] == opening else opening
    template = prompts.continuation_template(
        prompt, [*opening, *ids], model.tokenizer.mask_id, *sizes
    )
    return template._replace(negative=(*opening, *negative))


def make_templates(
    model: LanguageModel, records: Collection[Record], **options: Any
) -> list[prompts.Template]:
    """Checks and encodes every prompt, so that a bad one is refused before any is run."""
    return list(stream_templates(model, records, **options))


def stream_templates(
    model: LanguageModel,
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
    """`within_length` keeps a model that could slide its window to the length it was trained on."""
    tokenizer, data = model.tokenizer, model.config.data
    puzzles = data.kind == "sudoku"
    length = data.length if puzzles or within_length else longest_row(model)
    if (infill or revise or puzzles) and (chat or any("messages" in r.fields for r in records)):
        raise InputError("a chat is continued, and has no gaps, drafts or puzzles; leave out one")
    if max_tokens is not None and (infill or revise or puzzles):
        raise InputError("max_tokens is not for gaps, drafts or puzzles; leave it out")
    if max_tokens is not None and max_tokens < 1:
        raise InputError(f"max_tokens is {max_tokens}; set it to 1 or more")
    if infill and puzzles:
        raise InputError("a Sudoku model does not infill; give a prompt with . for each blank")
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
        if puzzles:
            return prompts.puzzle_template(prompt, tokenizer, length, revise)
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
