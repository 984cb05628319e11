"""Training objectives. Each file has one loss, with its settings and its checks."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from mdlm.core.config import Require
from mdlm.data.tokenizers import Tokenizer
from mdlm.objectives.rounds import Rounds
from mdlm.sampling import Denoiser, Rule


class Context(NamedTuple):
    """What an objective may consult as it makes its examples. No gradient reaches any of it."""

    frozen: Any = None  # The teacher, or the model that training started from.
    before: Any = None  # The model as the step found it.
    step: Int[ArrayLike, ""] = 1
    update: Int[ArrayLike, ""] = 0  # Which of the step's updates this is.


class Shared(NamedTuple):
    """Marks a part of the examples that has no batch axis, such as the teacher that scores them."""

    value: Any


@runtime_checkable
class Objective(Protocol):
    """What the training step needs of a loss."""

    @property
    def needs_frozen(self) -> bool:
        """Whether `corrupt` reads `context.frozen`."""

    def corrupt(self, key: PRNGKeyArray, batch: Any, context: Context = ...) -> Any:
        """Draws all randomness for the whole batch.

        Every leaf has the batch's leading axis, unless it is inside a `Shared`.
        """

    def loss(self, model: Denoiser, noised: Any) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """A sum and a count for some of those rows. The step adds them up and divides once."""


class RolloutSampler(NamedTuple):
    """The sampler that writes a step's rollouts. None is the recipe's own."""

    stack: str | Sequence[str | Rule] | None
    settings: dict[str, Any]


class Configurable:
    """What a run must know of an objective before it has a model. Override what differs.

    The training loop and its checks ask these, and never test an objective's name.
    """

    noise: ClassVar[str] = "mask"  # What the model learns to remove: mask, uniform or none.
    # The config fields, among those in `OPTIONS`, that it can follow.
    options: ClassVar[tuple[str, ...]] = ()
    post_trains: ClassVar[bool] = False  # It starts from a masked model, and keeps its kind.
    decodes: ClassVar[bool] = False  # It teaches decoding, and takes blocks into account itself.
    distils: ClassVar[bool] = False  # It has a teacher, which may differ in shape.
    rewarded: ClassVar[bool] = False  # It learns from the scores of a group of its own rollouts.

    @classmethod
    def settings(cls, config: ConfigDict) -> dict[str, Any]:
        """Values for those of its fields that `build` does not take from the config."""
        return {}

    @classmethod
    def check(cls, config: ConfigDict, require: Require) -> None:
        """Refuses a config that it cannot follow."""

    @classmethod
    def check_teacher(cls, config: ConfigDict, teacher: ConfigDict, name: str) -> None:
        """Refuses a teacher that it cannot learn from."""

    @classmethod
    def abilities(cls, config: ConfigDict) -> set[str]:
        """The abilities of a `Denoiser` that it teaches."""
        return set()

    @classmethod
    def schedule_rounds(cls, config: ConfigDict) -> Rounds | None:
        """Its rounds, if the student becomes the teacher from time to time."""
        return None

    @classmethod
    def rollout_sampler(cls, config: ConfigDict, step: int) -> RolloutSampler | None:
        """None if it learns from the data's own rows."""
        return None


# Config fields that only some objectives follow, and what each must be for the others.
OPTIONS = {
    "teacher": "'', or use a :distill recipe",
    "model.history": "false, or use a :reflect recipe",
    "model.self_conditioning": "false, or use :gemma",
    "objective.anneal_steps": "0, as it is for full-sequence masked training",
    "objective.data_weight": "0, as it is the only loss",
    "objective.prompt_dropout": "0, or up to 1 for masked and ar",
}


def build(kind: Any, config: ConfigDict, tokenizer: Tokenizer) -> Any:
    """An instance of the dataclass `kind`, whose fields take the values of their namesakes."""
    values = {
        **config.objective,
        "block_size": config.model.block_size,
        "updates": config.rollout.updates,
        "mask_id": tokenizer.mask_id,
        "vocab_size": tokenizer.size,
        "unused": tokenizer.unused,
        "banned": (*tokenizer.stops, *tokenizer.unused),
        **(kind.settings(config) if issubclass(kind, Configurable) else {}),
    }
    return kind(**{field.name: values[field.name] for field in dataclasses.fields(kind)})
