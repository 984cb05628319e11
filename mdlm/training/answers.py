"""Has the model in `init` answer a file of prompts, and serves the answers as training rows."""

import hashlib
import json
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int
from ml_collections import ConfigDict

from mdlm.checkpoints.description import Description
from mdlm.core.errors import InputError, explained
from mdlm.core.paths import Location
from mdlm.core.progress import progress, say
from mdlm.core.sizes import round_up
from mdlm.data import readers
from mdlm.data.files import Reading, Record, stream_records
from mdlm.data.rows import Batch
from mdlm.data.tokenizers import Tokenizer
from mdlm.inference.bulk import Results
from mdlm.inference.generation import default_sampler, make_decoder, make_sampler
from mdlm.inference.loading import load
from mdlm.inference.prompts import Template
from mdlm.inference.templates import as_chat, make_templates
from mdlm.parallel import hosts
from mdlm.sampling.denoiser import abilities
from mdlm.tasks import Source
from mdlm.tasks.text import with_own_template
from mdlm.training.sources import with_stored_source


class Answers(NamedTuple):
    """Rows of a prompt and the tokens that were generated. A cut-off answer gets no EOS."""

    templates: list[Template]
    answers: list[list[int]]
    config: ConfigDict
    tokenizer: Tokenizer

    @property
    def size(self) -> int:
        return len(self.answers)

    def batch(self, rows: Int[np.ndarray, " B"]) -> Batch:
        length, starts = self.config.data.length, [self.templates[i].context for i in rows]
        tokens = np.full((len(rows), length), -1, np.int32)
        for row, index, start in zip(tokens, rows, starts, strict=True):
            ids = [*self.templates[index].tokens[:start], *self.answers[index]][:length]
            if ids[-1] in self.tokenizer.stops:
                end = round_up(len(ids), self.config.model.block_size or length)
                row[:end] = self.tokenizer.eos_id
            row[: len(ids)] = ids
        return Batch.of(tokens, np.array(starts, int))


def answered_source(
    config: ConfigDict, tokenizer: Tokenizer, workdir: Location, mesh: Mesh
) -> Source:
    """Returns the data, with answers that are read from `workdir` or else generated there."""
    data = with_stored_source(config).data
    about = Description.of(config, tokenizer := with_own_template(tokenizer, data))
    prompts, held_out = _prompts(data.path, about, data), data.validation_path
    cut = len(prompts) - (0 if held_out else round(len(prompts) * data.held_out))
    if not cut:
        raise InputError(f"{data.path} leaves no prompt to train on; lower --config.data.held_out")
    prompts += _prompts(held_out, about, data) if held_out else []
    records, templates = [x for x, _ in prompts], [x for _, x in prompts]
    job = [config.init, config.rollout.temperature, config.seed, [x.tokens for x in templates]]
    digest = hashlib.sha256(json.dumps(job).encode()).hexdigest()
    # Prompts of like length share a compiled program, and so can take each other's places.
    order = np.argsort([x.context for x in templates], kind="stable")
    path = workdir / f"answers-{digest[:12]}.jsonl"
    if hosts.from_first(
        lambda: not path.exists() or path.with_suffix(".jsonl.unfinished").exists()
    ):
        _generate(config, [templates[i] for i in order], path, mesh)
    hosts.agree(digest)  # Waits until the first host has closed the file.
    with explained(f"{path} is damaged", "delete it", ValueError, LookupError, TypeError):
        stored = [json.loads(line)["token_ids"] for line in path.read_text().splitlines()]
        answers = [stored[i] for i in np.argsort(order)]
    rows, count = Answers(templates, answers, config, tokenizer), config.train.validation_rows
    validation = np.arange(cut, len(records))[:: max((len(records) - cut) // count, 1)][:count]
    train = rows._replace(templates=templates[:cut], answers=answers[:cut])
    held = [records[i] for i in validation]
    return Source(tokenizer, train, rows.batch(validation), digest, records.__getitem__, held, True)


def _prompts(spec: str, about: Description, data: ConfigDict) -> list[tuple[Record, Template]]:
    """Reads prompts as `sample.py` does, and checks that each leaves room for an answer."""
    if readers.is_data_set(spec):
        raise InputError(
            f"prompts to answer are read from files; save those of {spec} as JSON Lines"
        )
    reading = Reading(data.encoding, data.columns, data.chat)
    records = [x for path in readers.files_of(spec) for x in stream_records(path, reading)]
    records = [*map(as_chat, records)] if data.chat else records
    pairs = zip(records, make_templates(about, records, max_tokens=data.own_answers), strict=True)
    fitting = []
    for record, template in pairs:
        if template.context < data.length - 1:
            fitting.append((record, template))
        elif not data.skip_long:
            raise InputError(
                f"{record.where}: the prompt takes {template.context} tokens of a row's "
                f"{data.length}; raise --config.data.length, or set --config.data.skip_long=true"
            )
    if skipped := len(records) - len(fitting):
        say(f"{spec}: left out {skipped:,} of {len(records):,} prompts, as too long to answer")
    return fitting


def _generate(config: ConfigDict, templates: list[Template], path: Location, mesh: Mesh) -> None:
    model = load(config.init, mesh=mesh, dtype=config.model.dtype)
    name = "ar" if "next_token" in abilities(model.denoiser) else default_sampler(model)
    sampler = make_sampler(model, name, {"temperature": config.rollout.temperature})
    decoder = make_decoder(model, sampler, (), config.seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    with Results(str(path), {}, len(templates)) as results:
        bar: Any = {"initial": results.count, "total": len(templates), "unit": "row"}
        with progress(desc="Answering", **bar) as done:
            for batch in decoder.batches(templates, None, results.count):
                results.add(x.to_json({}) | {"token_ids": x.token_ids} for x in batch.generations)
                done.update(len(batch.generations))
