"""The sizes, models and prompts that the benchmark cases use."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax
from ml_collections import ConfigDict

from mdlm.checkpoints.run_folder import model_config
from mdlm.data.files import Record
from mdlm.data.pairs import prompt_ids
from mdlm.data.tokenizers import CharTokenizer
from mdlm.inference.control.request import Controls
from mdlm.inference.generation import make_decoder, make_sampler
from mdlm.inference.language_model import LanguageModel
from mdlm.inference.loading import load
from mdlm.inference.prompts import Template
from mdlm.inference.results import Generation
from mdlm.inference.templates import continuation
from mdlm.model.params import abstract_model, init_params, with_params
from mdlm.model.storage import for_sampling
from mdlm.training.recipe import load_recipe

PASSAGE = (
    "The river rises in the hills to the north of the town, and for most of the year it is "
    "shallow enough to cross on foot. In spring the snow melts, the water covers the lower "
    "fields, and the farmers move their sheep to higher ground. The first bridge was built of "
    "wood, and it lasted for only nine winters before a flood carried it away. "
)


class Skipped(Exception):
    """Raised when a case does not apply to this machine or model. The message says why."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    repeats: int = 3
    compiled: bool = True  # Whether the peers also run under torch.compile.
    dtype: str | None = None  # None is each model's own.
    own: LanguageModel | None = None
    records: Sequence[Record] = ()  # The user's prompts.
    batches: tuple[int, ...] = (1, 16)
    block: int = 32  # Tokens in a prompt, and in a sampled block.
    puzzles: int = 256
    queue: int = 2000  # The number of prompts in the `refill` case.
    steps: int = 20  # The number of training steps in one timing.
    lengths: tuple[int, ...] = (1024, 2048, 4096, 8192)
    shrunk: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Overrides every recipe.

    def model(self, name: str) -> LanguageModel:
        return self.own or load(name, dtype=self.dtype)

    def recipe(self, spec: str, fields: Mapping[str, Any]) -> ConfigDict:
        fields = {"model.dtype": self.dtype or "auto", **fields}
        return load_recipe(spec, {k: str(v) for k, v in {**fields, **self.shrunk}.items()}, None)

    def prompts(self, model: LanguageModel, rows: int, tokens: int) -> list[Template]:
        """Returns `rows` templates, from the user's prompts or one-block slices of `PASSAGE`."""
        if self.records:
            records = itertools.islice(itertools.cycle(self.records), rows)
            ids = [prompt_ids(record, model.tokenizer) for record in records]
        else:
            prefix, text = model.tokenizer.roles.prefix, model.tokenizer.encode(PASSAGE)
            ids = [[*prefix, *text[row:]][: self.block_of(model)] for row in range(rows)]
        return [continuation(model.description, "", each, tokens) for each in ids]

    def block_of(self, model: LanguageModel) -> int:
        return min(self.block, model.config.data.length // 2)


def without_weights(config: ConfigDict, vocabulary: int) -> LanguageModel:
    """Returns an abstract model with one character per token, so equal texts mean equal tokens."""
    characters = map(chr, itertools.chain(range(0xD800), itertools.count(0xE000)))
    tokenizer = CharTokenizer("".join(itertools.islice(characters, vocabulary - 2)))
    return LanguageModel(abstract_model(model_config(config, tokenizer)), tokenizer, config)


def random_model(config: ConfigDict, vocabulary: int) -> LanguageModel:
    model = without_weights(config, vocabulary)
    shape = model_config(config, model.tokenizer)

    @jax.jit
    def weights() -> Any:
        params = init_params(shape, jax.random.key(0))
        # A random model's logits are so flat that rounding errors would decide the argmax.
        params["head"] *= 30
        return optax.tree.cast(params, shape.precision)

    return dataclasses.replace(model, denoiser=with_params(shape, for_sampling(shape, weights())))


def writer(
    model: LanguageModel, templates: Sequence[Template], sampler: str, **settings: Any
) -> Callable[[], list[Generation]]:
    """Returns a function that decodes the templates greedily in one batch, with EOS banned."""

    def write() -> list[Generation]:
        stack = make_sampler(model, sampler, {"temperature": 0.0, **settings})
        decoder = make_decoder(model, stack, (), 0, Controls(ban=model.tokenizer.stops))
        return decoder.generations(templates, len(templates))

    return write
