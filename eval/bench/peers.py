"""The PyTorch baselines: our weights loaded in `transformers`, with sampling and training loops."""

import copy
import dataclasses
import functools
import tempfile
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from jaxtyping import Bool, Float, Int
from ml_collections import ConfigDict
from torch import Tensor

from mdlm.checkpoints import hub
from mdlm.checkpoints.convert.exporting import export
from mdlm.core.sizes import round_up
from mdlm.eval.bench.setup import Skipped
from mdlm.eval.bench.timing import CORES, Disagreement, Side, is_exact
from mdlm.inference.decoding import banned_tokens
from mdlm.inference.language_model import LanguageModel
from mdlm.model.params import params_of, with_params
from mdlm.objectives.masked import Noised
from mdlm.sampling import Query

Rows = Sequence[Sequence[int]]
DEVICE = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"


class Peer(torch.nn.Module):
    """Our model converted to `transformers`. Banned tokens get zero probability, as in ours."""

    def __init__(self, model: LanguageModel, banned: Sequence[int], trains: bool = False) -> None:
        super().__init__()
        torch.set_num_threads(CORES)
        torch.compiler.reset()  # Otherwise earlier cases use up the recompilation limit.
        ours: Any = model.denoiser
        beside_us = DEVICE == "cuda" or jax.default_backend() == "cpu"
        self.precision = ours.config.precision if beside_us else "float32"
        self.device, dtype = torch.device(DEVICE), "float32" if trains else self.precision
        self.inner = _converted(model, dtype)
        self.banned, self.features = torch.tensor(banned, device=DEVICE), None
        if ids := ours.config.position_features:
            features = np.asarray(ours.features[...], np.float32)[np.array(ids)].sum(1)
            self.features = torch.tensor(features).to(DEVICE, getattr(torch, dtype))
        self.exact = is_exact(ours.config.precision)
        self.about = {"device": DEVICE, "precision": self.precision, "threads": CORES}
        self.about["logit_error"] = self._checked_against(model)

    @classmethod
    def sampling(cls, model: LanguageModel) -> "Peer":
        banned = np.flatnonzero(banned_tokens(model.tokenizer, continues=False))
        return cls(model, [*banned.tolist(), model.tokenizer.mask_id])

    def forward(
        self, ids: Int[Tensor, "B L"], present: Int[Tensor, "B L"] | None = None, last: int = 0
    ) -> Float[Tensor, "B W V"]:
        """Returns the logits. As in our model, the head runs only on the `last` positions."""
        inputs, inner = {"input_ids": ids}, self.inner
        if self.features is not None:
            inputs = {"inputs_embeds": self.inner.get_input_embeddings()(ids) + self.features}
        if inner.config.model_type == "modernbert":
            hidden = inner.model(**inputs, attention_mask=present).last_hidden_state
            logits = inner.decoder(inner.head(hidden[:, -last:]))
        else:
            logits = inner(**inputs, attention_mask=present, logits_to_keep=last).logits
        return logits.index_fill_(-1, self.banned, -torch.inf)

    def _checked_against(self, model: LanguageModel) -> float:
        """Checks one row's logits against ours. Returns the RMS error over our logits' std."""
        ours: Any = model.denoiser
        length = len(ours.config.position_features) or min(16, model.config.data.length)
        ids = np.random.default_rng(0).integers(model.tokenizer.size, size=(1, length))
        query = Query.of(jnp.asarray(ids), jnp.ones(ids.shape, bool))
        logits = jax.jit(lambda m, q: m.encode(q, None)[0] if m.config.causal else m(q, length))
        with torch.inference_mode():
            theirs = self(torch.tensor(ids, device=DEVICE)).float().cpu().numpy()
        allowed = ~np.isneginf(theirs)
        expected = np.asarray(logits(ours, query))[allowed]
        error = float(np.sqrt(np.mean((expected - theirs[allowed]) ** 2)) / expected.std())
        if not error < (1e-3 if self.exact else 0.2):
            raise Disagreement(f"the peer's logits are {error:.2g} of their spread from ours")
        return error


def _converted(model: LanguageModel, dtype: str) -> Any:
    ours: Any = model.denoiser
    params = {name: x for name, x in params_of(ours).items() if name != "features"}
    plain = with_params(dataclasses.replace(ours.config, position_features=()), params)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        kind = export(dataclasses.replace(model, denoiser=plain), folder).removeprefix("a2d-")
        if kind not in transformers.CONFIG_MAPPING:
            raise Skipped("transformers has no model of this architecture")
        fields = hub.read_json(folder / "config.json")
        del fields["model_type"]
        fields |= {"is_causal": ours.config.causal, "use_cache": False, "pad_token_id": None}
        auto = "AutoModelForMaskedLM" if kind == "modernbert" else "AutoModelForCausalLM"
        config = transformers.AutoConfig.for_model(kind, **fields)
        options = {"config": config, "dtype": getattr(torch, dtype), "attn_implementation": "sdpa"}
        inner = getattr(transformers, auto).from_pretrained(folder, **options)
        for weight in inner.parameters():  # Copies from the mapped file to aligned memory.
            weight.data = weight.data.to(DEVICE, copy=True)
    return inner


def _modes(compiled: bool) -> dict[str, Callable[[Any], Any]]:
    modes: dict[str, Callable[[Any], Any]] = {"torch eager": lambda function: function}
    if compiled:
        from torch._inductor import config

        config.freezing = True  # In inference, this prepacks the weights for CPU kernels.
        modes["torch compiled"] = functools.partial(torch.compile, dynamic=False)
    if compiled and DEVICE == "cuda":
        modes["torch graphs"] = functools.partial(
            torch.compile, dynamic=False, mode="reduce-overhead"
        )
    return modes


class _Driven(torch.nn.Module):
    """A model adapter for `LLaDA2Pipeline`. Unpadded batches skip the slower masked attention."""

    def __init__(self, run: Callable[..., Any], padded: bool) -> None:
        super().__init__()
        self.run, self.padded, self.device, self.passes = run, padded, torch.device(DEVICE), 0

    def forward(self, ids: Int[Tensor, "B L"], attention_mask: Int[Tensor, "B L"], **_: Any) -> Any:
        self.passes += 1
        return types.SimpleNamespace(logits=self.run(ids, attention_mask if self.padded else None))


def refining(
    peer: Peer, prompts: Rows, mask_id: int, block: int, steps: int, compiled: bool
) -> dict[str, Side]:
    """Returns `LLaDA2Pipeline` runners, one per mode, that return their tokens and passes.

    Prompts are padded to end at a block boundary, so exactly one block is generated.
    """
    from diffusers import BlockRefinementScheduler, LLaDA2Pipeline

    width = round_up(max(map(len, prompts)), block)
    ids = torch.tensor([[0] * (width - len(x)) + [*x] for x in prompts])
    present = torch.tensor([[0] * (width - len(x)) + [1] * len(x) for x in prompts])
    settings: dict[str, Any] = {"gen_length": block, "block_length": block, "output_type": "seq"}
    settings |= {"num_inference_steps": steps, "mask_token_id": mask_id, "eos_early_stop": False}
    # No confidence passes this threshold, so each step commits its quota.
    settings |= {"temperature": 0.0, "threshold": 2.0, "editing_threshold": 0.0}

    def side(mode: Callable[[Any], Any]) -> Side:
        model = _Driven(mode(functools.partial(peer.forward, last=block)), padded=not present.all())
        pipeline: Any = LLaDA2Pipeline(model, BlockRefinementScheduler())
        pipeline.set_progress_bar_config(disable=True)

        @torch.inference_mode()
        def run() -> tuple[Rows, int]:
            model.passes = 0
            output = pipeline(input_ids=ids, attention_mask=present, **settings)
            return output.sequences.tolist(), model.passes

        return run

    return {name: side(mode) for name, mode in _modes(compiled).items()}


def solving(peer: Peer, puzzles: Rows, mask_id: int, rows: int, compiled: bool) -> dict[str, Side]:
    """Returns Sudoku solvers that fill each puzzle's most confident cell in every pass.

    They use their own loop, because `LLaDA2Pipeline` cannot fill scattered blanks.
    """

    def step(ids: Int[Tensor, "B L"]) -> Int[Tensor, "B L"]:
        confidence, tokens = peer(ids).float().softmax(-1).max(-1)
        masks = ids == mask_id
        surest = confidence.masked_fill(~masks, -1).argmax(-1, keepdim=True)
        return ids.scatter(1, surest, torch.where(masks, tokens, ids).gather(1, surest))

    @torch.inference_mode()
    def run(step: Callable[..., Any]) -> Rows:
        grids = []
        for ids in torch.tensor(puzzles, device=DEVICE).split(rows):
            for _ in range(int((ids == mask_id).sum(1).max())):
                ids = step(ids).clone()  # A CUDA graph reuses its output.
            grids += ids.tolist()
        return grids

    return {name: functools.partial(run, mode(step)) for name, mode in _modes(compiled).items()}


def generating(peer: Peer, prompt: Sequence[int], tokens: int, compiled: bool) -> dict[str, Side]:
    """Returns runners of `transformers`' `generate` that return their tokens and passes."""
    ids = torch.tensor([prompt], device=DEVICE)
    peer.inner.generation_config = transformers.GenerationConfig(
        do_sample=False, use_cache=True, max_new_tokens=tokens, suppress_tokens=peer.banned.tolist()
    )

    @torch.inference_mode()
    def run(**options: Any) -> tuple[Rows, int]:
        written = peer.inner.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return written[:, len(prompt) :].tolist(), written.shape[1] - len(prompt)

    static = functools.partial(run, cache_implementation="static")
    sides: dict[str, Side] = {"torch eager": run}
    sides["torch static"] = functools.partial(static, disable_compile=True)
    if "torch compiled" in _modes(compiled):
        config: Any = transformers.CompileConfig()
        config._compile_all_devices = True  # Otherwise `generate` does not compile on a CPU.
        unfrozen = torch._inductor.config.patch(freezing=False)  # It would freeze the cache too.
        sides["torch compiled"] = unfrozen(functools.partial(static, compile_config=config))
    return sides


def training(
    peer: Peer, config: ConfigDict, lessons: Sequence[Noised], mask_id: int, compiled: bool
) -> dict[str, Side]:
    """Returns runners that each train a copy of `peer` on noised batches and return the losses."""
    settings, mixed = config.optimizer, peer.precision == "bfloat16"
    data = [
        [torch.tensor(np.asarray(x), device=DEVICE) for x in arrays]
        for arrays in ((np.int64(x.batch.tokens), x.masked, x.weight * x.masked) for x in lessons)
    ]

    def side(mode: Callable[[Any], Any]) -> Side:
        model = copy.deepcopy(peer).train()
        weights, betas = [*model.parameters()], (0.9, settings.beta2)
        optimizer = torch.optim.AdamW(
            weights, settings.learning_rate, betas, weight_decay=0.0, fused=True
        )

        @mode
        def loss_of(
            ids: Int[Tensor, "B L"], masked: Bool[Tensor, "B L"], weight: Float[Tensor, "B L"]
        ) -> Float[Tensor, ""]:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed):
                logits = model(ids.masked_fill(masked, mask_id)).flatten(0, 1)
                nll = torch.nn.functional.cross_entropy(logits, ids.flatten(), reduction="none")
            return (nll * weight.flatten()).mean()

        def run() -> list[float]:
            losses = []
            for train_batch in data:
                optimizer.zero_grad()
                (loss := loss_of(*train_batch)).backward()
                torch.nn.utils.clip_grad_norm_(weights, settings.clip_norm, foreach=True)
                optimizer.step()
                losses.append(loss.detach().clone())
            return torch.stack(losses).tolist()

        return run

    return {name: side(mode) for name, mode in _modes(compiled).items()}
