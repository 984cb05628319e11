"""`mdlm.make_loss`, which makes any objective a plain function for a hand-written training loop."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from ml_collections import ConfigDict

from mdlm.core import arguments as kinds
from mdlm.core.config import complete, flatten
from mdlm.core.errors import InputError
from mdlm.core.plugins import is_plugin
from mdlm.data.files import Record
from mdlm.data.rows import Batch
from mdlm.inference.language_model import LanguageModel
from mdlm.inference.scorers import checked_score
from mdlm.model.stacks import has_unstacked_layers
from mdlm.model.transformer import Transformer
from mdlm.objectives.base import Context
from mdlm.objectives.choose import make_objective, objective_class
from mdlm.objectives.grpo import advantages
from mdlm.objectives.rollouts import Rollouts
from mdlm.sampling.denoiser import abilities, noise
from mdlm.tasks import Scorer
from mdlm.training.checks import check_loss
from mdlm.training.plugins import plugin_fields
from mdlm.training.rollouts import RolloutWriter

_MODULE = kinds.Kind(
    "a model's `module`", lambda x: isinstance(x, Transformer) and not has_unstacked_layers(x)
)


@kinds.checks(
    model=kinds.instance("a model from mdlm.load", LanguageModel),
    objective=kinds.TEXT | kinds.NONE,
    reward=kinds.FUNCTION | kinds.NONE,
)
def make_loss(
    model: LanguageModel,
    objective: str | None = None,
    *,
    reward: Scorer | None = None,
    **settings: Any,
) -> Callable[..., Float[Array, ""]]:
    """Returns `loss(module, batch, key, teacher=None)`, which can be jitted and differentiated.

    It noises the batch or generates rollouts from its prompts, applies any dropout, and returns the
    mean loss. `teacher` is the frozen module that distillation and GRPO's KL penalty need.

    Args:
        model: The model whose `module` is to be trained.
        objective: A value of `objective.name`, such as "masked". The default is the model's own.
        reward: GRPO's `reward(text, example)`, where `example["prompt"]` is the prompt.
        **settings: Fields of the config's `objective` and `rollout` sections, such as `max_t=0.5`.

    Example:
        >>> import jax, mdlm
        >>> model = mdlm.load("tiny-sudoku")
        >>> loss = mdlm.make_loss(model, "masked", max_t=0.5)
        >>> jax.jit(loss)(model.module, model.batch("123456789"), jax.random.key(0)).shape
        ()
    """
    config = _config(model, objective, settings)
    name, kind = config.objective.name, objective_class(config)
    fits = kind.noise == noise(model.denoiser) or (
        kind.noise == "none" and config.objective.next_token
    )
    if not fits or "edit" in kind.abilities(config) - abilities(model.denoiser):
        raise InputError(
            f"the objective {name} is for another kind of model; convert this one with mdlm.train, "
            "from a recipe of that kind with `init`"
        )
    check_loss(config)
    if kind.rewarded and reward is None:
        raise InputError(f"the objective {name} needs a reward; give reward=FUNCTION")
    if reward is not None and not kind.rewarded:
        raise InputError(f"the objective {name} uses no reward; leave it out, or use grpo")
    built, writer = (
        make_objective(config, model.tokenizer),
        RolloutWriter.of(config, model.tokenizer),
    )
    sampler = writer.sampler(step=1)

    def advantage(tokens: Any, order: Any, kept: Any) -> Float[np.ndarray, "P G"]:
        assert reward is not None
        answers = map(writer.texts, *map(np.asarray, (tokens, order, kept)))
        scores = [checked_score(reward, Record(x, {}, "reward"), text) for x, text in answers]
        rewards = np.reshape([x or 0.0 for x in scores], (-1, writer.group))
        return advantages(rewards).astype(np.float32)

    @kinds.checks(
        module=_MODULE, batch=kinds.instance("a Batch", Batch), teacher=_MODULE | kinds.NONE
    )
    @kinds.checks(key=kinds.instance("a key from jax.random.key", jax.Array))
    def loss(
        module: Transformer, batch: Batch, key: PRNGKeyArray, teacher: Transformer | None = None
    ) -> Float[Array, ""]:
        if teacher is None and built.needs_frozen:
            raise InputError(
                f"the objective {name} needs a teacher; give a frozen copy of a module"
            )
        context = Context(*jax.lax.stop_gradient((teacher, module)))
        noise_key, rollout_key, dropout_key = jax.random.split(key, 3)
        rows: Batch | Rollouts = batch
        if sampler is not None:
            source = context.before if kind.rewarded else context.teacher
            assert source is not None
            rows = rollouts = writer.write(source, sampler, batch, rollout_key)
            if kind.rewarded:
                shape = jax.ShapeDtypeStruct((len(batch.tokens), writer.group), jnp.float32)
                written = rollouts.tokens, rollouts.order, rollouts.kept
                rows = rollouts._replace(advantage=jax.pure_callback(advantage, shape, *written))
        noised = built.corrupt(noise_key, rows, context)
        total, count = built.loss(module.with_dropout(dropout_key), noised)
        return total / jnp.maximum(count, 1)

    return loss


def _config(model: LanguageModel, name: str | None, settings: dict[str, Any]) -> ConfigDict:
    fields, own_name = flatten(model.config), model.config.objective.name
    if name is None and (is_plugin(own_name) or is_plugin(model.config.objective.schedule)):
        raise InputError("the model was trained with code of its own; name the objective to use")
    if name is not None:  # Another objective starts from the defaults, whatever the model's were.
        kept = "objective.next_token", "objective.diffusion_weight", "objective.uniform_loss"
        sections = "objective.", "rollout.", "schedule."
        fields = {k: x for k, x in fields.items() if k in kept or not k.startswith(sections)}
    given = {
        f"{'rollout' if k in model.config.rollout else 'objective'}.{k}": x
        for k, x in settings.items()
    }
    # Nothing here depends on the training step, and the caller supplies the teacher.
    fields |= {"objective.anneal_steps": 0, "objective.round_steps": 1, "init": "the model"}
    fields |= given | {"objective.name": name or own_name}
    fields["sampler.name"] = "ancestral" if fields["sampler.name"] == "ancestral" else "confidence"
    of_loss = {k: x for k, x in fields.items() if k.startswith(("objective.", "schedule."))}
    return complete(fields | plugin_fields(of_loss, given))  # No data source or task is imported.
