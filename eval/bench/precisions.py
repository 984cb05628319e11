"""Benchmark cases on narrow arithmetic: against llama.cpp, and against our own float32."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mdlm.checkpoints.opening import read_metadata
from mdlm.eval.bench import limits
from mdlm.eval.bench.setup import PASSAGE, Setup, Skipped, writer
from mdlm.eval.bench.text import MODERNBERT, SMOLLM2
from mdlm.eval.bench.timing import Disagreement, Result, race, unchecked
from mdlm.eval.bench.training import PLAIN_ADAMW, TrainingSteps
from mdlm.inference.decoding import banned_tokens
from mdlm.inference.language_model import LanguageModel
from mdlm.inference.loading import load
from mdlm.inference.templates import continuation
from mdlm.model.config import ARCHITECTURE, compute_dtype
from mdlm.sampling import Query

# Our options at each number of bits, and llama.cpp's formats.
_BITS: dict[int, tuple[dict[str, Any], tuple[str, ...]]] = {
    16: ({"dtype": "bfloat16"}, ("F16", "BF16")),
    8: ({"quantize": "int8"}, ("Q8_0",)),
}


def llama_cpp(setup: Setup) -> Result:
    """Times decoding after a short prompt, and reading a long prompt up to its first new token."""
    from mdlm.eval.bench.llama_cpp import modes

    path = setup.own.origin["path"] if setup.own else SMOLLM2
    exact: Any = load(path, dtype="float32")
    ids, races = np.resize(exact.tokenizer.encode(PASSAGE), 4 * setup.block).tolist(), []
    banned = np.flatnonzero(banned_tokens(exact.tokenizer, continues=False)).tolist()
    for bits, (options, kinds) in _BITS.items():
        model, peers = load(path, **options), modes(exact.denoiser, kinds)
        _check_logits(exact, peers, ids[: setup.block])
        for prompt, count in [(ids[: setup.block // 4], 4 * setup.block), (ids, 1)]:
            ours = writer(model, [continuation(model.description, "", prompt, count)], "ar")
            theirs = {
                name: functools.partial(peer.generate, prompt, count, banned)
                for name, peer in peers.items()
            }
            label = f"{'decoding' if count > 1 else 'reading a prompt'}, {bits} bits"
            work = max(count, len(prompt)), "tokens"
            timed = race(label, ours, theirs, _as_many, work=work, repeats=setup.repeats)
            if count > 1:
                races.append(limits.of_bandwidth(timed, model, count))
            else:
                races.append(limits.of_passes(timed, model, len(prompt), 1))
    ratios = {"ar_llama_cpp": min(timed["ratio"] for timed in races[::2])}  # Decoding alone.
    return {"checkpoint": exact.origin, "races": races, "ratios": ratios}


def _check_logits(exact: LanguageModel, peers: dict[str, Any], ids: Sequence[int]) -> None:
    query = Query.of(jnp.asarray([ids]), jnp.ones((1, len(ids)), bool))
    ours = np.asarray(jax.jit(lambda m: m.encode(query, None)[0])(exact.denoiser)[0, -1])
    for name, peer in peers.items():
        if not (error := np.std(peer.logits(ids, anew=True) - ours) / ours.std()) < 0.2:
            raise Disagreement(f"the logits of {name} are {error:.2g} of their spread from ours")


def _as_many(ours: Sequence[Any], theirs: Sequence[int]) -> Result:
    if ours[0].tokens != len(theirs):
        raise Disagreement("the peer's tokens are not as many as ours")
    return {}


def bfloat16(setup: Setup) -> Result:
    """Times `auto` against float32, in sampling from ModernBERT and in a LoRA step on SmolLM2."""
    paths = [setup.own.origin["path"]] * 2 if setup.own else [MODERNBERT, SMOLLM2]
    if compute_dtype("auto", 1024) == "float32":
        raise Skipped("auto is float32 on this machine")

    def sampling(dtype: str) -> Any:
        model = load(paths[0], dtype=dtype)
        return writer(model, setup.prompts(model, 4, setup.block), "confidence", steps=4)

    def adapting(dtype: str) -> TrainingSteps:
        parent = read_metadata(paths[1])
        fields = {f"model.{x}": parent.config.model[x] for x in ARCHITECTURE}
        fields |= {"model.dtype": dtype, "model.unroll": False, "train.batch_size": 2}
        return TrainingSteps(
            setup.recipe("text:lora", PLAIN_ADAMW | fields), parent.tokenizer.size, 1
        )

    timed = functools.partial(race, check=unchecked, repeats=setup.repeats)
    work, step = (4 * setup.block, "tokens"), adapting("auto")
    races = [timed("sampling", sampling("auto"), {"float32": sampling("float32")}, work=work)]
    races += [timed("a LoRA step", step, {"float32": adapting("float32")}, work=step.work)]
    return {"races": races}
