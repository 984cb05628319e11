"""`LanguageModel`, the text-in, text-out interface to a trained model."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from mdlm.checkpoints.description import Description
from mdlm.core.errors import InputError, located
from mdlm.data.chat import Messages, last_turn, with_template
from mdlm.data.files import Record
from mdlm.data.tokenizers import Tokenizer
from mdlm.inference.control.request import Controls
from mdlm.inference.decoding import Decoder
from mdlm.inference.per_prompt import PerPrompt, find_lists, shared_by_a_batch
from mdlm.inference.prompts import Template
from mdlm.inference.results import Generation
from mdlm.inference.samplers import Spec, resolve_sampler
from mdlm.inference.templates import longest_row, make_templates
from mdlm.sampling import Denoiser, Sampler


@dataclasses.dataclass(frozen=True)
class LanguageModel:
    """A model with its tokenizer and its recipe (training config). `mdlm.load` creates one."""

    denoiser: Denoiser = dataclasses.field(repr=False)
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    config: ConfigDict = dataclasses.field(repr=False)
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)  # Path, step and weights.
    # The calibrated `auto` sampler, if there is one.
    auto: dict[str, Any] | None = dataclasses.field(default=None, repr=False)

    @property
    def description(self) -> Description:
        return Description.of(self.config, self.tokenizer)

    def generate(
        self,
        prompts: str | Sequence[str | Messages],
        sampler: Spec = None,
        *,
        infill: bool = False,
        revise: bool = False,
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_tokens: int | list[int] | None = None,
        max_gap: int | None = None,
        stop: str | Sequence[str | int | Sequence[str | int]] = (),
        seed: int | list[int] = 0,
        batch_size: int | None = None,
        **settings: Any,
    ) -> list[Generation]:
        """Returns one `Generation` for each prompt, in order.

        Args:
            prompts: Literal texts, or puzzles for a Sudoku model. A list of messages is a chat.
            sampler: A name such as "confidence", a stack such as "less+asrd", a `Rule`, or a list
                of names and rules. The default is the model's own sampler.
            infill: Whether `<mask>`, `<mask:8>` and `<mask:?>` in the prompts mark gaps to fill,
                of one token, eight tokens and any length.
            revise: Whether the prompts are drafts to repair.
            chat: Whether each text is a user's turn in the model's chat template.
            chat_template_kwargs: The template's variables, such as `{"enable_thinking": False}`.
            max_tokens: The longest continuation. The default is the recipe's `data.answer_length`,
                or else what fits the model's length.
            max_gap: The most tokens in a `<mask:?>`. The default is 16, or fewer if needed to fit.
            stop: Strings or token ids that end a continuation, in addition to EOS.
            batch_size: The default is 32 rows, or fewer if those do not fit in memory.
            **settings: Sampler settings such as `temperature=0.8`, and constraints or guidance
                such as `regex="[0-9]+"` (see `Controls`).

        `max_tokens`, `stop`, `seed` and any of the `settings` may be a list with one value for
        each prompt.

        Example:
            >>> import mdlm
            >>> model = mdlm.load("tiny-sudoku")
            >>> (result,) = model.generate("53..7...." + "." * 72)
            >>> result.text[:2], len(result.text), result.finish
            ('53', 81, 'filled')
        """
        model = with_chat_template(self, arguments=chat_template_kwargs)
        prompts = [prompts] if isinstance(prompts, str) else prompts
        records = [_record(prompt, f"prompt {i}") for i, prompt in enumerate(prompts, 1)]
        options = settings | {"seed": seed, "max_tokens": max_tokens, "stop": stop}
        mode = {"infill": infill, "revise": revise, "chat": chat, "max_gap": max_gap}
        results: dict[int, Generation] = {}
        for indices, decoder, templates in [*_jobs(model, records, sampler, mode, options)]:
            results.update(zip(indices, decoder.generations(templates, batch_size), strict=True))
        return [results[index] for index in range(len(records))]

    def stream(
        self,
        prompt: str | Messages,
        sampler: Spec = None,
        *,
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str | int] = (),
        seed: int = 0,
        **settings: Any,
    ) -> Iterator[str]:
        """Yields the text that `generate` returns for one prompt, a finished block at a time.

        Args:
            prompt: A text, a list of chat messages, or a puzzle, whose solution comes in one piece.
            sampler: As in `generate`, like the remaining arguments.
            stop: Text that may be the start of a stop string is held back until that is known.
        """
        model = with_chat_template(self, arguments=chat_template_kwargs)
        controls = Controls.taken_from(settings)
        (template,) = make_templates(
            model.description,
            [_record(prompt, "prompt")],
            chat=chat,
            max_tokens=max_tokens,
            negative_prompt=controls.negative_prompt,
        )
        decoder = make_decoder(model, make_sampler(model, sampler, settings), stop, seed, controls)
        return (part for part in decoder.stream(template) if isinstance(part, str) and part)


def _jobs(
    model: LanguageModel,
    records: Sequence[Record],
    spec: Spec,
    mode: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Iterator[tuple[list[int], Decoder, list[Template]]]:
    """Groups the prompts that can share a program. Yields their indices, decoder and templates."""
    lists = find_lists(options, len(records))
    settings = {**options, **{name: values[0] for name, values in lists.items()}}
    seed, limit, stop = (settings.pop(name) for name in ("seed", "max_tokens", "stop"))
    controls = Controls.taken_from(settings)
    sampler = make_sampler(model, spec, settings, revise=mode["revise"])
    if shared := shared_by_a_batch(lists, sampler, controls):
        groups: dict[str, list[int]] = {}
        for index, value in enumerate(lists[shared]):
            groups.setdefault(repr(value), []).append(index)
        for group in groups.values():
            own = {name: [values[i] for i in group] for name, values in lists.items()}
            own = {**options, **own, shared: own[shared][0]}
            for indices, *job in _jobs(model, [records[i] for i in group], spec, mode, own):
                yield [group[i] for i in indices], *job  # type: ignore[misc]
        return
    about, mode = model.description, {**mode, "negative_prompt": controls.negative_prompt}
    if limits := lists.get("max_tokens"):
        pairs = zip(records, limits, strict=True)
        templates = [make_templates(about, [x], max_tokens=n, **mode)[0] for x, n in pairs]
    else:
        templates = make_templates(about, records, max_tokens=limit, **mode)
    decoder = make_decoder(model, sampler, stop, seed, controls)
    decoder = dataclasses.replace(decoder, per_prompt=PerPrompt.of(lists, sampler))
    yield [*range(len(records))], decoder, templates


def with_chat_template(
    model: LanguageModel,
    template: str | None = None,
    arguments: Mapping[str, Any] | str | None = None,
) -> LanguageModel:
    """Returns the model with another chat template, or with variables for its own."""
    if template is None and not arguments:
        return model
    return dataclasses.replace(model, tokenizer=with_template(model.tokenizer, template, arguments))


def _record(prompt: str | Messages, where: str) -> Record:
    if isinstance(prompt, str):
        return Record(prompt, {}, where)
    with located(where):
        return Record(last_turn(prompt), {"messages": prompt}, where)


def make_sampler(
    model: LanguageModel, spec: Spec, settings: Mapping[str, Any], *, revise: bool = False
) -> Sampler:
    """Builds a sampler with the recipe's settings, and checks that it suits the model and job."""
    if spec == "auto":
        if model.auto is None:
            raise InputError(
                "this checkpoint has no `auto` sampler for its step and weights; "
                "choose one with `python -m eval calibrate`"
            )
        spec, settings = model.auto["sampler"], {**model.auto["settings"], **settings}
    sampler = resolve_sampler(spec, model.description.sampler, settings)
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
        longest_row(model.description),
        sampler,
        stop,
        seed,
        controls or Controls(),
    )
