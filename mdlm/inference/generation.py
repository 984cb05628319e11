"""Turns the arguments of a request into its samplers, decoders and templates."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mdlm.checkpoints.description import Model
from mdlm.core.arguments import IDS, TEXT, instance, list_of
from mdlm.core.errors import InputError, located
from mdlm.core.progress import say_once
from mdlm.data.files import Record
from mdlm.data.messages import read_messages
from mdlm.data.tokenizers import Tokenizer
from mdlm.inference.control.request import Controls
from mdlm.inference.decoding import Decoder
from mdlm.inference.per_prompt import PerPrompt, find_lists, shared_by_a_batch
from mdlm.inference.prompts import Template
from mdlm.inference.samplers import Spec, is_built_in, resolve_sampler
from mdlm.inference.templates import longest_row, make_templates
from mdlm.sampling import Sampler
from mdlm.sampling.denoiser import noise

_PROMPT = TEXT | IDS | list_of("a list of chat messages", instance("a dict", Mapping))


def plan_jobs(
    model: Model,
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
            for indices, *job in plan_jobs(model, [records[i] for i in group], spec, mode, own):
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


def as_records(prompts: Any, tokenizer: Tokenizer, name: str = "prompts") -> list[Record]:
    """Reads one prompt, or several. Each is a text, a list of token ids or a list of messages."""
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    prompts = [prompts] if prompts and IDS.accepts(prompts) else prompts

    def record(prompt: Any, where: str) -> Record:
        _PROMPT.check(f"an item of {name}", prompt)
        if isinstance(prompt, str):
            return Record(prompt, {}, where)
        with located(where):
            if not IDS.accepts(prompt) or not len(prompt):
                messages = read_messages(prompt)
                return Record(messages[-1]["content"], {"messages": messages}, where)
            ids = tokenizer.checked_ids(name, prompt)
            return Record(tokenizer.decode(ids), {}, where, tuple(ids))

    return [record(x, f"{name.removesuffix('s')} {i}") for i, x in enumerate(prompts, 1)]


def default_sampler(model: Model) -> str:
    """Returns the name of the model's own sampler, unless that would import code."""
    name = model.description.sampler["name"]
    if is_built_in(name):
        return name
    other = {"none": "ar", "uniform": "uniform"}.get(noise(model.denoiser), "confidence")
    say_once(f"Using {other}. To run the checkpoint's own sampler, which is code, name it: {name}")
    return other


def make_sampler(
    model: Model, spec: Spec, settings: Mapping[str, Any], *, revise: bool = False
) -> Sampler:
    """Builds a sampler with the recipe's settings, and checks that it suits the model and job."""
    if spec == "auto":
        if model.auto is None:
            raise InputError(
                "this checkpoint has no `auto` sampler for its step and weights; "
                "choose one with `python -m eval calibrate`"
            )
        if model.origin.get("step") is None and not is_built_in(name := model.auto["sampler"]):
            raise InputError(f"this export's `auto` sampler is code; to run it, name it: {name}")
        spec, settings = model.auto["sampler"], {**model.auto["settings"], **settings}
    sampler = resolve_sampler(spec or default_sampler(model), model.description.sampler, settings)
    try:
        sampler.check(model.denoiser)
    except ValueError as error:
        raise InputError(str(error)) from None
    if revise and not any(rule.repairs for rule in sampler.rules):
        raise InputError("this sampler cannot repair a draft; use `reflect` or `revise`")
    return sampler


def make_decoder(
    model: Model,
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
