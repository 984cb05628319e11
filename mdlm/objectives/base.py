"""The interface of a training objective."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from mdlm.core.config import Require
from mdlm.objectives.rounds import Rounds
from mdlm.sampling import Denoiser, Rule


class Context(NamedTuple):
    """Extra inputs to `Objective.corrupt`. No gradient flows to any of them."""

    frozen: Denoiser | None = None  # The teacher, or the model that training started from.
    before: Denoiser | None = None  # The model at the start of this training step.
    step: Int[ArrayLike, ""] = 1
    update: Int[ArrayLike, ""] = 0  # The index of this optimizer update within the step.

    @property
    def teacher(self) -> Denoiser:
        """The frozen model, for an objective that `needs_frozen`."""
        assert self.frozen is not None
        return self.frozen


class Shared(NamedTuple):
    """Wraps a part of the noised examples that has no batch axis, such as the teacher model."""

    value: Any


@runtime_checkable
class Objective(Protocol):
    """The interface between a loss and the training step."""

    @property
    def needs_frozen(self) -> bool:
        """Whether `corrupt` reads `context.frozen`."""

    def corrupt(self, key: PRNGKeyArray, batch: Any, context: Context = ...) -> Any:
        """Returns the noised examples for a batch. All random draws happen here.

        Every leaf of the result has a leading batch axis, unless it is inside a `Shared`.
        """

    def loss(self, model: Denoiser, noised: Any) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Returns (loss sum, count) for a micro-batch. The step totals both and divides once."""


class RolloutSampler(NamedTuple):
    """The sampler that generates a step's rollouts. A `stack` of None means the config's own."""

    stack: str | Sequence[str | Rule] | None
    settings: dict[str, Any]


class Configurable:
    """Base class that describes an objective to the trainer before any model is built.

    Subclasses override what differs from the defaults. The training loop and the config checks use
    these attributes and methods, and never test an objective's name.
    """

    noise: ClassVar[str] = "mask"  # What the model learns to remove: mask, uniform or none.
    # The config fields in `OPTIONS` that this objective supports.
    options: ClassVar[tuple[str, ...]] = ()
    post_trains: ClassVar[bool] = False  # Starts from a trained masked model and keeps its kind.
    decodes: ClassVar[bool] = False  # Learns from decoding, and handles block models itself.
    distils: ClassVar[bool] = False  # Has a teacher, whose architecture may differ.
    rewarded: ClassVar[bool] = False  # Learns from the rewards of groups of its own rollouts.

    @classmethod
    def settings(cls, config: ConfigDict) -> dict[str, Any]:
        """Returns values for the dataclass fields that `build` cannot copy from the config."""
        return {}

    @classmethod
    def check(cls, config: ConfigDict, require: Require) -> None:
        """Validates the config for this objective by calling `require`."""

    @classmethod
    def check_teacher(cls, config: ConfigDict, teacher: ConfigDict, name: str) -> None:
        """Raises `InputError` if this objective cannot learn from the teacher."""

    @classmethod
    def abilities(cls, config: ConfigDict) -> set[str]:
        """Returns the `Denoiser` abilities that a model gains from this objective."""
        return set()

    @classmethod
    def schedule_rounds(cls, config: ConfigDict) -> Rounds | None:
        """Returns the rounds after which the student becomes the teacher, or None."""
        return None

    @classmethod
    def rollout_sampler(cls, config: ConfigDict, step: int) -> RolloutSampler | None:
        """Returns the sampler for this step's rollouts, or None to train directly on the data."""
        return None


# Config fields that only some objectives support, each with the fix to suggest for the others.
OPTIONS = {
    "teacher": "'', or use a :distill recipe",
    "model.history": "false, or use a :reflect recipe",
    "model.self_conditioning": "false, or use :gemma",
    "drafter.layers": "0, or use text:drafter",
    "objective.anneal_steps": "0, as it is for full-sequence masked training",
    "objective.data_weight": "0, as it is the only loss",
    "objective.prompt_dropout": "0, or up to 1 for masked and ar",
}

# The parameters that an objective may have besides its settings. `choose.build` fills them in.
SUPPLIED = "block_size", "updates", "mask_id", "vocab_size", "unused", "banned"
